"""Under `invoke`, plain code that runs alone runs on the caller's thread."""

import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypedDict

import anyio
import pytest

from anabranch import END, START, Message, MessagesState, StateGraph, ToolNode, get_stream_writer


class Count(TypedDict, total=False):
    n: int


def only(node, state=Count):
    return StateGraph(state).add_node("a", node).add_edge(START, "a")


def test_nodes_routers_tools_and_subgraphs_can_use_the_callers_connection():
    with closing(sqlite3.connect(":memory:")) as database:
        used = []

        def use(name, result=None):
            used.append(database.execute("select ?", [name]).fetchone()[0])
            return result

        def look_up():
            """Reads the database."""
            return use("tool", "found")

        async def quick(state):
            return None

        called = only(lambda _: use("called")).compile()
        inner = only(lambda _: use("node") or called.invoke({})).compile()
        builder = StateGraph(MessagesState).add_node("inner", inner).add_node(quick)
        builder.add_node(ToolNode([look_up])).add_edge("inner", "quick")
        builder.add_conditional_edges(START, lambda _: use("entry", "inner"))
        builder.add_conditional_edges("quick", lambda _: use("router", "tools"))
        asked = Message("ai", tool_calls=[{"id": "1", "name": "look_up", "args": {}}])
        assert builder.compile().invoke({"messages": [asked]})["messages"][-1].text == "found"
    assert used == ["entry", "node", "called", "router", "tool"]


def test_tasks_of_one_step_still_run_side_by_side():
    both = threading.Barrier(2, timeout=10)
    builder = only(lambda _: both.wait() * 0 or None)
    builder.add_node("b", lambda _: {"n": both.wait() * 0}).add_edge(START, "b")
    assert builder.compile().invoke({}) == {"n": 0}


@pytest.mark.parametrize("way", ["invoke", "stream"])
@pytest.mark.parametrize("after", ["plain", "async"])
def test_one_callers_router_does_not_hold_up_another(way, after):
    all_routing = threading.Barrier(4, timeout=10)

    async def quick(state):
        return {"n": 1}

    def router(state):
        all_routing.wait()
        return END

    builder = only(quick if after == "async" else lambda _: {"n": 1})
    graph = builder.add_conditional_edges("a", router).compile()

    def streamed(given):
        with graph.stream_events(given) as run:
            return run.output

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(graph.invoke if way == "invoke" else streamed, [{}] * 4)] == [
            {"n": 1}
        ] * 4


def test_ctrl_c_reaches_the_node_itself():
    unwound = []

    def stuck(state):
        try:
            signal.raise_signal(signal.SIGINT)
            threading.Event().wait()
        finally:
            unwound.append(True)

    with pytest.raises(KeyboardInterrupt):
        only(stuck).compile().invoke({})
    assert unwound == [True]


def test_ctrl_c_in_a_tool_under_a_plain_hook_spares_later_runs():
    def stuck():
        signal.raise_signal(signal.SIGINT)

    tools = ToolNode([stuck], wrap_tool_call=lambda request, execute: execute(request))
    reply = Message("ai", tool_calls=[{"id": "1", "name": "stuck", "args": {}}])
    with pytest.raises(KeyboardInterrupt):
        only(tools, MessagesState).compile().invoke({"messages": [reply]})
    assert only(lambda _: {"n": 1}).compile().invoke({}) == {"n": 1}


async def test_an_exit_in_a_graph_that_a_worker_calls_reaches_that_worker():
    def leave(state):
        raise SystemExit(3)

    def call(state):
        try:
            only(leave).compile().invoke({})
        except SystemExit as exit:
            return {"n": exit.code}

    assert await only(call).compile().ainvoke({}) == {"n": 3}


@pytest.mark.parametrize("busy_with", ["emitting", "a graph"])
def test_a_timeout_around_a_subgraph_stops_its_plain_node(busy_with):
    began = threading.Event()

    async def wait(state):
        began.set()
        await anyio.sleep_forever()

    def plain(state):
        if busy_with == "a graph":
            only(wait).compile().invoke({})
        began.set()
        while True:
            get_stream_writer()(1)

    async def impatient(state):
        async with anyio.create_task_group() as group:
            group.start_soon(only(plain).compile().ainvoke, {})
            await anyio.to_thread.run_sync(began.wait)
            group.cancel_scope.cancel()
        return {"n": 1}

    assert only(impatient).compile().invoke({}) == {"n": 1}
