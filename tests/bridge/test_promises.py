"""The promises, where LangGraph runs the graph."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Annotated, TypedDict

import anyio
import pytest
from langgraph.config import get_stream_writer
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from anabranch import RunAborted
from anabranch.integrations.langgraph import from_langgraph


def extend_in_place(log, more):
    log.extend(more)
    return log


class State(TypedDict):
    log: Annotated[list, extend_in_place]


def chain(*nodes):
    named = [(f"n{index}", node) for index, node in enumerate(nodes)]
    return StateGraph(State).add_sequence(named).add_edge(START, "n0").compile()


def stuck(cleaned, started=lambda: get_stream_writer()("started")):
    async def node(state):
        started()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    return node


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("way", ["break", "abort", "scope"])
async def test_leaving_stops_and_joins_the_nodes(way, nested):
    cleaned = []
    graph = chain(chain(stuck(cleaned)) if nested else stuck(cleaned))
    with anyio.CancelScope() as scope:
        async with from_langgraph(graph).stream_events({"log": []}) as run:
            async for event in run:
                if event["method"] == "custom":
                    break
            if way == "abort":
                run.abort()
            elif way == "scope":
                scope.cancel()
                await anyio.sleep_forever()
    assert (cleaned, run.status) == ([True], "cancelled")
    with pytest.raises(RunAborted):
        await run.output


async def test_cancelling_ainvoke_joins_the_nodes():
    cleaned, started = [], threading.Event()
    async with anyio.create_task_group() as group:
        group.start_soon(from_langgraph(chain(stuck(cleaned, started.set))).ainvoke, {"log": []})
        await anyio.to_thread.run_sync(started.wait)
        group.cancel_scope.cancel()
    assert cleaned == [True]


def test_sync_code_leaves_cleanly():
    cleaned = []
    with from_langgraph(chain(stuck(cleaned))).stream_events({"log": []}) as run:
        assert next(iter(run.custom)) == "started"
    assert cleaned == [True]
    assert from_langgraph(chain(lambda state: {"log": [1]})).invoke({"log": []}) == {"log": [1]}


async def test_a_blocking_node_is_joined():
    finished = []

    def node(state):
        get_stream_writer()("started")
        threading.Event().wait(0.1)
        finished.append(True)

    async with from_langgraph(chain(node)).stream_events({"log": []}) as run:
        await anext(aiter(run.custom))
    assert finished == [True]


async def test_a_step_waits_for_demand():
    ran = []

    async def node(state):
        ran.append(True)
        return {"log": [1]}

    async with from_langgraph(chain(node, node, node)).stream_events({"log": []}) as run:
        values = aiter(run.values)
        for steps in range(2):
            assert await anext(values) == {"log": [1] * steps}
            await anyio.wait_all_tasks_blocked()
            assert len(ran) == steps
    assert len(ran) == 1


async def test_snapshots_and_updates_stay_as_they_were():
    async def node(state):
        return {"log": [len(state["log"])]}

    async with from_langgraph(chain(node, node)).stream_events({"log": []}) as run:
        assert await run.output == {"log": [0, 1]}
        assert [state["log"] async for state in run.values] == [[], [0], [0, 1]]
        assert [u async for u in run.updates] == [{"n0": {"log": [0]}}, {"n1": {"log": [1]}}]


async def test_runs_share_a_loop_and_see_the_caller_s_context():
    user = ContextVar("user")

    async def node(state):
        await anyio.sleep(0)  # as an HTTP client does, this asks which backend runs
        return {"log": [asyncio.get_running_loop(), user.get()]}

    logs = []
    for name in "ab":
        user.set(name)
        async with from_langgraph(chain(node)).stream_events({"log": []}) as run:
            logs.append((await run.output)["log"])
    assert logs == [[logs[0][0], "a"], [logs[0][0], "b"]]


async def test_a_burst_larger_than_a_batch_arrives_in_order():
    async def node(state):
        write = get_stream_writer()
        for n in range(3000):
            write(n)

    async with from_langgraph(chain(node)).stream_events({"log": []}) as run:
        assert [n async for n in run.custom] == list(range(3000))


async def test_a_wide_fan_out_lets_readers_run_while_it_is_announced():
    async def work(state):
        return {"log": ["done"]}

    builder = StateGraph(State).add_node("child", chain(work))
    builder.add_conditional_edges(START, lambda _: [Send("child", {"log": []}) for _ in range(70)])
    async with from_langgraph(builder.compile()).stream_events({"log": []}) as run:
        batches = [batch async for batch in run.subgraphs.batches()]
    assert max(map(len, batches)) <= 32
    assert [child.status for batch in batches for child in batch] == ["completed"] * 70


async def test_a_failure_in_a_wide_fan_out_stops_the_rest_while_the_reader_is_away():
    started, stopped = [], threading.Semaphore(0)
    all_started = asyncio.Event()

    async def work(state):
        started.append(True)
        if len(started) == 40:
            all_started.set()
        await all_started.wait()
        if state["log"] == [0]:
            raise ValueError("boom")
        try:
            await asyncio.Event().wait()
        finally:
            stopped.release()

    builder = StateGraph(State).add_node("child", chain(work))
    builder.add_conditional_edges(START, lambda _: [Send("child", {"log": [n]}) for n in range(40)])
    async with from_langgraph(builder.compile()).stream_events({"log": []}) as run:
        await anext(aiter(run.subgraphs))
        assert await anyio.to_thread.run_sync(lambda: stopped.acquire(timeout=10))
        with pytest.raises(ValueError, match="boom"):
            await run.output


def test_the_program_s_own_executor_does_the_work_and_is_joined():
    threads = []

    def node(state):
        get_stream_writer()("started")
        threading.Event().wait(0.1)
        threads.append(threading.current_thread().name)

    async def program():
        await from_langgraph(chain(lambda state: None)).ainvoke({"log": []})
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1, "own"))
        async with from_langgraph(chain(node)).stream_events({"log": []}) as run:
            await anext(aiter(run.custom))
        assert threads == ["own_0"]

    asyncio.run(program())
