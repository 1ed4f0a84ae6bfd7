"""A run on one worker and its client on another, against one worker with the in-memory log.

Each worker has a process of its own: uvicorn, or hypercorn in the trio column. They share the
machine with a private redis-server and with the clients, which speak HTTP over loopback.
"""

import asyncio
import atexit
import gc
import itertools
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from threading import Thread
from typing import TypedDict

import anyio
import hypercorn.trio
import trio
import uvicorn
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

import anabranch
from anabranch.server import InMemoryLog, ServerLimits, create_app
from anabranch.server.redis import RedisLog
from benchmarks.harness import Workload
from tests.services import RedisServer

TITLE = "Two workers on Redis"
PEER = "one worker, in memory"
STREAMS, RATE, TIMEOUT = 200, 20, 30

running = ExitStack()
atexit.register(running.close)


class Plan(TypedDict):
    events: int
    interval: float
    offset: float


def app_on(log):
    gates = []

    async def emit(plan):
        """Each event is the time of its sending, on a clock that all processes share."""
        send = anabranch.get_stream_writer().send
        gates.append(gate := anyio.Event())
        await send("ready")
        await gate.wait()
        start = anyio.current_time() + plan["offset"]
        for n in range(plan["events"]):
            await anyio.sleep_until(start + n * plan["interval"])
            await send(time.monotonic())
        await anyio.sleep(2 * plan["interval"])  # or the last events would queue behind 200 endings

    async def go(request):
        while gates:
            gates.pop().set()
        return PlainTextResponse(f"cpu={time.process_time()}")

    graph = anabranch.StateGraph(Plan).add_node("emit", emit).add_edge("__start__", "emit")
    app = create_app({"emit": graph.compile()}, log=log, limits=ServerLimits(max_runs=2 * STREAMS))
    return Starlette(routes=[Route("/go", go, methods=["POST"]), Mount("/", app)])


def serve(kind, descriptor):
    url = sys.stdin.readline().strip()
    # So that it ends even if the benchmark is killed.
    Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    app = app_on(RedisLog(url, ttl=5) if url else InMemoryLog(ttl=5))
    gc.freeze()
    if kind == "hypercorn":
        config = hypercorn.Config()
        config.bind, config.backlog, config.loglevel = [f"fd://{descriptor}"], STREAMS, "WARNING"
        trio.run(hypercorn.trio.serve, app, config)
    else:
        config = uvicorn.Config(app, log_level="warning", ws="none")
        uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


def start_worker(kind, url):
    with socket.create_server(("127.0.0.1", 0), backlog=STREAMS) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-m", __name__, kind, str(listener.fileno())]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
        running.enter_context(process).stdin.write(f"{url}\n".encode())
        process.stdin.flush()
        return listener.getsockname()[1]


@cache
def ports_of(kind):
    """The worker that has the runs, and the one that has their clients."""
    if kind == "memory":
        return (start_worker("uvicorn", ""),) * 2
    server = running.enter_context(
        RedisServer(running.enter_context(tempfile.TemporaryDirectory()))
    )
    return start_worker(kind, server.url), start_worker(kind, server.url)


async def request(port, line, body, until):
    """The raw response: a client library would cost more than the server does."""
    text = json.dumps(body) if body else ""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"{line} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\nLast-Event-ID: 0\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
    )
    return await reader.readuntil(until), reader, writer


async def go(port):
    """Starts the worker's waiting runs. Returns its CPU time so far."""
    _, reader, writer = await request(port, "POST /go", None, b"cpu=")
    seconds = float(await reader.read())
    writer.close()
    return seconds


async def start_and_join(ports, plan):
    body = {"assistant_id": "emit", "input": plan, "stream_mode": "custom"}
    body |= {"stream_resumable": True, "on_disconnect": "continue"}
    head, _, writer = await request(ports[0], "POST /runs/stream", body, b'"ready"')
    writer.close()
    path = re.search(rb"\nlocation: (\S+)", head)[1].decode()
    return await request(ports[1], f"GET {path}", None, b'"ready"')


async def receive(head, reader, writer):
    chunks = [(0, head)]
    while chunk := await reader.read(2**20):
        chunks.append((time.monotonic(), chunk))
    writer.close()
    return chunks


def delays_in(chunks):
    whole = b"".join(chunk for _, chunk in chunks)
    ids = [int(number) for number in re.findall(rb"\nid: (\d+)\n", whole)]
    if ids != list(range(1, len(ids) + 1)) or b'"status":"success"' not in whole[-200:]:
        raise AssertionError(f"A stream has a gap or no end: {whole[-300:]}")
    arrivals, arrived, received = iter(chunks), 0, 0
    for sent in re.finditer(rb"data: (\d+\.\d+)\n", whole):
        while received < sent.end():
            arrived, chunk = next(arrivals)
            received += len(chunk)
        yield arrived - float(sent[1])


async def observe(ports, size, interval):
    plan = {"events": size // STREAMS, "interval": interval}
    plans = [plan | {"offset": interval * n / STREAMS} for n in range(STREAMS)]
    async with asyncio.timeout(TIMEOUT):
        clients = await asyncio.gather(*(start_and_join(ports, plan) for plan in plans))
        workers = list(dict.fromkeys(reversed(ports)))
        before, start = [await go(port) for port in workers], time.monotonic()
        streams = await asyncio.gather(*(receive(*client) for client in clients))
        wall = time.monotonic() - start
        cpu = [await go(port) - spent for port, spent in zip(workers, before, strict=True)]
    delays = [delay for chunks in streams for delay in delays_in(chunks)]
    return len(delays), {
        "median": statistics.median(delays),
        "p99": statistics.quantiles(delays, n=100)[98],
        "wall": wall / size,
        "running": cpu[-1] / size,
        "serving": cpu[0] / size,
    }


@cache
def observed(kind, size, interval, turn):
    """Workloads of one size and pace report on the same rounds."""
    return asyncio.run(observe(ports_of(kind), size, interval))


def workload(name, figure, size, interval):
    def contestant(kind):
        turns = itertools.count()

        def run(size):
            count, figures = observed(kind, size, interval, next(turns))
            return count, figures[figure] * 1e6

        return run

    peers = {PEER: contestant("memory")}
    return Workload(name, size, contestant("uvicorn"), peers, "own", {}, contestant("hypercorn"))


PACED = f"{STREAMS} streams of {RATE} events a second"
WORKLOADS = [
    workload(f"{PACED}: median delay, emit to client", "median", 4000, 1 / RATE),
    workload(f"{PACED}: p99 delay", "p99", 4000, 1 / RATE),
    workload(f"{PACED}: CPU of the run's worker", "running", 4000, 1 / RATE),
    workload(f"{PACED}: CPU of the client's worker", "serving", 4000, 1 / RATE),
    workload(f"{STREAMS} streams at half that pace: p99 delay", "p99", 4000, 2 / RATE),
    workload(f"{STREAMS} streams at full speed: time per event", "wall", 8000, 0),
]

if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
