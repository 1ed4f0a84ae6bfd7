from contextvars import ContextVar
from functools import partial

import anyio
import pytest
from support import State, chain

from anabranch import END, START, GraphRecursionError, Send, StateGraph


def fan_out(worker, count):
    builder = StateGraph(State).add_node("worker", worker)
    sends = [Send("worker", index) for index in range(count)]
    return builder.add_conditional_edges(START, lambda _: sends).compile()


async def test_the_recursion_limit_allows_exactly_that_many_steps():
    builder = chain(count=lambda state: {"n": state["n"] + 1})
    graph = builder.add_conditional_edges(
        "count", lambda s: END if s["n"] == 3 else "count"
    ).compile()
    assert (await graph.ainvoke({"n": 0}, {"recursion_limit": 3}))["n"] == 3
    with pytest.raises(GraphRecursionError, match="2 steps"):
        await graph.ainvoke({"n": 0}, {"recursion_limit": 2})


@pytest.mark.parametrize(("limit", "at_once"), [(1, 1), (3, 3), (50, 12), (None, 12)])
async def test_max_concurrency_bounds_a_step_and_keeps_the_order_of_writes(limit, at_once):
    started, release = [], anyio.Event()

    async def worker(index):
        started.append(index)
        await release.wait()
        return {"log": [index]}

    async def invoke():
        output = await fan_out(worker, 12).ainvoke({}, {"max_concurrency": limit})
        assert output == {"log": list(range(12))}

    async with anyio.create_task_group() as group:
        group.start_soon(invoke)
        await anyio.wait_all_tasks_blocked()
        assert len(started) == at_once
        release.set()


async def test_queued_tasks_do_not_start_after_a_failure():
    started = []

    async def worker(index):
        started.append(index)
        raise KeyError(index)

    with pytest.raises(KeyError):
        await fan_out(worker, 9).ainvoke({}, {"max_concurrency": 2})
    assert started == [0]


async def test_configurable_reaches_nodes_routers_and_subgraphs():
    def read(state, config):
        return {"log": [config["configurable"]]}

    inner = chain(read=read).compile()

    async def call(state):
        return await inner.ainvoke({}, {"configurable": {"b": 2}})

    builder = chain(inner=inner).add_node(call)
    builder.add_conditional_edges("inner", lambda _, config: config["configurable"]["a"])
    output = await builder.compile().ainvoke({}, {"configurable": {"a": "call"}})
    assert output == {"log": [{"a": "call"}, {"a": "call", "b": 2}]}


async def test_an_argument_that_a_partial_binds_is_left_alone():
    node = partial(lambda state, config: {"log": [config]}, config="mine")
    assert await chain(node=node).compile().ainvoke({}) == {"log": ["mine"]}


async def test_nodes_see_the_callers_context_variables():
    user = ContextVar("user")
    user.set("me")
    assert await fan_out(lambda _: {"log": [user.get()]}, 2).ainvoke({}) == {"log": ["me", "me"]}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ([], "config is a dict"),
        ({"thread_id": 1}, "no key 'thread_id'.*'configurable'"),
        ({"recursion_limit": 0}, "recursion_limit.*1 or more"),
        ({"max_concurrency": "2"}, "max_concurrency.*whole number"),
        ({"configurable": "x"}, "configurable.*is a dict"),
    ],
)
async def test_a_bad_config_names_its_key(config, words):
    with pytest.raises((TypeError, ValueError), match=words):
        await chain(node=lambda _: None).compile().ainvoke({}, config)
