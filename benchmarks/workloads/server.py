"""Wall time per event over loopback, against LangGraph's `astream` behind sse-starlette.

Each server has a process of its own: uvicorn, or hypercorn in the trio column. The workloads of
1,000 streams also fail unless anabranch's server gives its memory back.
"""

import asyncio
import atexit
import gc
import json
import os
import re
import resource
import socket
import subprocess
import sys
import time
from functools import cache, partial
from threading import Thread

import anyio
import hypercorn.trio
import langgraph.graph
import trio
import uvicorn
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

import anabranch
from anabranch.server import InMemoryLog, ServerLimits, create_app
from benchmarks import graphs
from benchmarks.harness import Workload

TITLE = "The server"
PEER = "LangGraph astream, sse-starlette"
CROWD, TTL, TIMEOUT = 1000, 3, 120


class Crowd(graphs.State):
    streams: int


def together(library, node):
    """No run emits before all have started, so that the streams are truly concurrent."""
    waiting = []

    async def gather(state):
        waiting.append(everyone := anyio.Event())
        if len(waiting) == state["streams"]:
            while waiting:
                waiting.pop().set()
        await everyone.wait()
        await node(state)

    builder = library.StateGraph(Crowd).add_node("node", gather)
    return builder.add_edge("__start__", "node").compile()


def our_app():
    log = InMemoryLog(ttl=TTL)
    nodes = {"tokens": graphs.our_tokens, "events": graphs.our_events}
    served = {name: together(anabranch, node) for name, node in nodes.items()}

    async def memory(request):
        await log.get("")  # a log expires its runs when it is used
        gc.collect()
        return JSONResponse({"blocks": sys.getallocatedblocks()})

    app = create_app(served, log=log, limits=ServerLimits(max_runs=CROWD))
    return Starlette(routes=[Route("/memory", memory, methods=["POST"]), Mount("/", app)])


def their_app():
    tokens = together(langgraph.graph, graphs.their_tokens)
    events = together(langgraph.graph, graphs.their_events)

    async def frames(body):
        if body["assistant_id"] == "tokens":
            async for chunk, _ in tokens.astream(body["input"], stream_mode="messages"):
                yield {"event": "messages", "data": json.dumps({"content": chunk.content})}
        else:
            async for item in events.astream(body["input"], stream_mode="custom"):
                yield {"event": "custom", "data": json.dumps(item)}
        yield {"event": "end", "data": '{"status":"success"}'}

    async def stream(request):
        return EventSourceResponse(frames(await request.json()))

    return Starlette(routes=[Route("/runs/stream", stream, methods=["POST"])])


def serve(kind, descriptor):
    # So that it ends even if the benchmark is killed.
    Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    app = their_app() if kind == "peer" else our_app()
    gc.collect()
    gc.freeze()  # so that nobody pays to collect the peers' modules
    if kind == "hypercorn":
        config = hypercorn.Config()
        config.bind, config.backlog, config.loglevel = [f"fd://{descriptor}"], 2 * CROWD, "WARNING"
        trio.run(hypercorn.trio.serve, app, config)
    else:
        config = uvicorn.Config(app, log_level="warning", ws="none")
        uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


@cache
def port_of(kind):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * CROWD), hard))
    with socket.create_server(("127.0.0.1", 0), backlog=2 * CROWD) as listener:
        command = [sys.executable, "-m", __name__, kind, str(listener.fileno())]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
        atexit.register(process.communicate)
        return listener.getsockname()[1]


async def post(port, path, body):
    """The raw response: a client library would cost more than the server does."""
    text = json.dumps(body)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
    )
    try:
        return await reader.read()
    finally:
        writer.close()


def post_many(kind, count, path, body):
    async def all_at_once(port):
        async with asyncio.timeout(TIMEOUT):
            return await asyncio.gather(*(post(port, path, body) for _ in range(count)))

    return asyncio.run(all_at_once(port_of(kind)))


def arrived(response):
    ids = [int(number) for number in re.findall(rb"\nid: (\d+)\n", response)]
    if ids != list(range(1, len(ids) + 1)) or b'"status":"success"' not in response[-200:]:
        raise AssertionError(f"A stream has a gap or no end: {response[-300:]}")
    return response.count(b'"word "') + response.count(b"event: custom")


def blocks_in_use(kind):
    (response,) = post_many(kind, 1, "/memory", {})
    return json.loads(response.partition(b"\r\n\r\n")[2])["blocks"]


def streamed(kind, graph, streams, paced, resumable, size):
    body = {
        "assistant_id": graph,
        "input": {"size": size // streams, "streams": streams, "paced": paced},
        "stream_mode": "messages-tuple" if graph == "tokens" else "custom",
        "stream_resumable": resumable,
    }
    before = None
    if streams == CROWD and kind != "peer":
        # First, a run that loads whatever is imported on first use.
        post_many(kind, 1, "/runs/stream", body | {"input": {"size": 1, "streams": 1}})
        before = blocks_in_use(kind)
    start = time.perf_counter()
    responses = post_many(kind, streams, "/runs/stream", body)
    spent = time.perf_counter() - start
    if before is not None:
        time.sleep(TTL)
        kept = blocks_in_use(kind) - before
        if kept > 5 * CROWD:
            raise AssertionError(f"{kind} kept {kept} memory blocks beyond its {before}")
    return sum(map(arrived, responses)), spent / size * 1e6


def workload(name, size, graph, streams, paced, resumable):
    ours, on_trio, peer = (
        partial(streamed, kind, graph, streams, paced, resumable)
        for kind in ("uvicorn", "hypercorn", "peer")
    )
    name += ", resumable" * resumable
    return Workload(name, size, ours, {PEER: peer}, "own", {PEER: 2}, on_trio)


WORKLOADS = [
    workload(*row, resumable)
    for row in [
        ("Tokens over HTTP, paced", 10_000, "tokens", 1, True),
        ("Custom events over HTTP, paced", 10_000, "events", 1, True),
        ("Custom events over HTTP, burst", 10_000, "events", 1, False),
        ("Tokens over 1,000 streams, paced", 100_000, "tokens", CROWD, True),
    ]
    for resumable in (False, True)
]

if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
