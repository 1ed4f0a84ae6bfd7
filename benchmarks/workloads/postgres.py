"""A private PostgreSQL behind a proxy that adds 2 ms to each round trip.

The proxy has a process of its own. It, the server and the runs share the machine.
"""

import atexit
import multiprocessing
import operator
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager
from functools import cache
from typing import Annotated, TypedDict
from uuid import uuid4

import anyio

from anabranch import START, Send, StateGraph
from anabranch.checkpoint import PostgresSaver
from benchmarks.harness import Workload
from tests.services import PostgresServer, Proxy

TITLE = "PostgreSQL, 2 ms away"
DELAY = 0.002

running = ExitStack()
atexit.register(running.close)


class State(TypedDict, total=False):
    size: int
    done: Annotated[int, operator.add]


def serve_proxy(target, pipe):
    """Sends its port, and then its count of round trips whenever it is asked."""
    with Proxy(target, DELAY) as proxy:
        pipe.send(proxy.port)
        while pipe.recv():
            pipe.send(proxy.round_trips)


@cache
def distant_server():
    folder = running.enter_context(tempfile.TemporaryDirectory())
    server = running.enter_context(PostgresServer(folder))
    pipe, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve_proxy, args=(server.port, theirs), daemon=True).start()
    return server.url.replace(f":{server.port}/", f":{pipe.recv()}/"), pipe


@asynccontextmanager
async def connected(**options):
    async with PostgresSaver(distant_server()[0], **options) as saver:
        await saver.alist_threads(limit=1)
        yield saver


def new_thread():
    return {"configurable": {"thread_id": uuid4().hex}}


async def work(state):
    return {"done": 1}


def three_steps(saver):
    builder = StateGraph(State)
    for before, name in zip([START, "a", "b"], "abc", strict=True):
        builder.add_node(name, work).add_edge(before, name)
    return builder.compile(checkpointer=saver)


def scatter(saver):
    builder = StateGraph(State).add_node("work", work)
    builder.add_conditional_edges(START, lambda state: [Send("work", {})] * state["size"])
    return builder.compile(checkpointer=saver)


def short_runs(clock):
    async def contestant(size):
        results = []

        async def run():
            results.append((await graph.ainvoke({}, new_thread()))["done"])

        async with connected() as saver:
            graph, start = three_steps(saver), clock()
            async with anyio.create_task_group() as group:
                for _ in range(size):
                    group.start_soon(run)
            return results.count(3), (clock() - start) * 1e6 / size

    return contestant


async def longest_read_beside_a_send(size):
    """Reads from another Python thread, so that the wait is for the saver and not for the loop."""
    waits, results = [], []

    def read():
        while not results:
            start = time.perf_counter()
            graph.get_state(other)
            waits.append(time.perf_counter() - start)
            time.sleep(0.02)

    async with connected() as saver, anyio.create_task_group() as group:
        graph, other = three_steps(saver), new_thread()
        await graph.ainvoke({}, other)
        group.start_soon(anyio.to_thread.run_sync, read)
        try:
            done = (await scatter(saver).ainvoke({"size": size}, new_thread()))["done"]
        finally:
            results.append("ended")
    return done, max(waits) * 1e6


WORKLOADS = [
    Workload("Runs of three steps, 200 at once", 200, short_runs(time.perf_counter), {}, "own"),
    Workload("The same, in the worker's CPU time", 200, short_runs(time.process_time), {}, "own"),
    Workload(
        "The longest read beside a 10,000-way Send", 10_000, longest_read_beside_a_send, {}, "own"
    ),
]
