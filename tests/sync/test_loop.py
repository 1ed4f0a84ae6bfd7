"""The loop that sync runs share: its lifetime, contexts and Ctrl-C."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import anyio
import pytest
from support import chain

from anabranch import get_stream_writer

request_id = ContextVar("request_id", default=None)


def invoke(graph):
    return graph.invoke({})


def stream(graph):
    with graph.stream_events({}) as run:
        return run.output


either_way = pytest.mark.parametrize("call", [invoke, stream])


def test_runs_share_one_loop():
    async def node(state):
        return {"n": asyncio.get_running_loop()}

    graph = chain(node=node).compile()
    with ThreadPoolExecutor(4) as pool:
        outputs = [*pool.map(lambda call: call(graph), [invoke, stream] * 4), invoke(graph)]
    assert len({output["n"] for output in outputs}) == 1


@either_way
@pytest.mark.parametrize("kind", [ValueError, SystemExit, KeyboardInterrupt])
def test_no_exception_ends_the_loop(call, kind):
    def node(state):
        raise kind("stop")

    with pytest.raises(kind, match="stop"):
        call(chain(node=node).compile())
    assert call(chain(node=lambda state: {"n": 1}).compile())["n"] == 1


@either_way
def test_nodes_see_the_callers_context_and_leave_it_alone(call):
    async def first(state):
        return {"log": [request_id.get()]}

    def second(state):
        seen = request_id.get()
        request_id.set("changed")
        return {"log": [seen]}

    graph = chain(first=first, second=second).compile()
    token = request_id.set("mine")
    assert call(graph)["log"] == ["mine", "mine"]
    assert request_id.get() == "mine"
    request_id.reset(token)
    assert call(graph)["log"] == [None, None]


@either_way
async def test_a_sync_run_is_independent_of_the_loop_whose_worker_makes_it(call):
    graph = chain(node=lambda state: {"n": 1}).compile()

    def work():
        anyio.from_thread.run_sync(scope.cancel)
        return call(graph)

    with anyio.CancelScope() as scope:
        output = await anyio.to_thread.run_sync(work)
    assert output["n"] == 1


PROGRAM = """
import signal, time, anyio
from typing import TypedDict
from anabranch import START, StateGraph

signal.signal(signal.SIGINT, signal.default_int_handler)

class State(TypedDict):
    n: int

async def waiting(state, writer):
    try:
        writer(0)
        print("running", flush=True)
        await anyio.sleep_forever()
    finally:
        print("unwound", flush=True)

def blocking(state, writer):
    try:
        print("running", flush=True)
        while True:
            writer(0)
            time.sleep(0.001)
    finally:
        print("unwound", flush=True)

def build(node):
    return StateGraph(State).add_node("node", node).add_edge(START, "node").compile()
"""


def start(code):
    command = [sys.executable, "-W", "error", "-c", PROGRAM + code]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        return *process.communicate(timeout=20), process.returncode
    finally:
        process.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("node", ["waiting", "blocking"])
@pytest.mark.parametrize(
    "line", ["graph.invoke({})", "with graph.stream_events({}) as run: list(run.custom)"]
)
def test_ctrl_c_unwinds_the_run_and_leaves_the_loop_usable(node, line):
    code = f"""
graph = build({node})
try:
    {line}
except KeyboardInterrupt:
    print(build(lambda state: dict(n=1)).invoke(dict()))
"""
    with start(code) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        assert finish(process) == ("unwound\n{'n': 1}\n", "", 0)


@pytest.mark.parametrize("node", ["waiting", "blocking"])
def test_a_run_left_open_does_not_keep_the_program_alive(node):
    code = f"""
def items():
    with build({node}).stream_events(dict()) as run:
        yield from run.custom
reader = items()
next(reader)
"""
    with start(code) as process:
        assert finish(process) == ("running\nunwound\n", "", 0)


@pytest.mark.parametrize("where", ["on the loop", "in its own node's thread"])
def test_a_generator_that_holds_a_run_can_be_dropped_anywhere(where):
    held, ready, dropped = [], threading.Event(), threading.Event()

    def drop(state):
        held.clear()
        dropped.set()

    def flood(state):
        get_stream_writer()("first")
        ready.wait()
        if where != "on the loop":
            drop(state)

    async def drop_on_the_loop(state):
        drop(state)

    def items():
        with chain(flood=flood, more=flood).compile().stream_events({}) as run:
            yield from run.custom

    held.append(items())
    assert next(held[0]) == "first"
    ready.set()
    if where == "on the loop":
        chain(drop=drop_on_the_loop).compile().invoke({})
    assert dropped.wait(10)
    assert chain(node=lambda state: {"n": 1}).compile().invoke({})["n"] == 1
