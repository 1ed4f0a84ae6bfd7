"""Graphs that a node calls or streams."""

import anyio
import pytest
from support import State, chain, collect

from anabranch import START, Send, StateGraph, get_stream_writer


async def double(state):
    get_stream_writer()(state["n"])
    return {"n": state["n"] * 2}


INNER = chain(double=double).compile(name="inner")


async def awaits(state):
    return await INNER.ainvoke(state)


def blocks(state):
    return INNER.invoke(state)


async def streams(state):
    async with INNER.stream(state, stream_mode="values") as chunks:
        return (await collect(chunks))[-1]


def streams_in_a_thread(state):
    with INNER.stream(state, stream_mode="values") as chunks:
        return list(chunks)[-1]


async def watches(state):
    async with INNER.stream_events(state) as run:
        assert await collect(run.custom) == [state["n"]]
        return await run.output


def watches_in_a_thread(state):
    with INNER.stream_events(state) as run:
        assert list(run.custom) == [state["n"]]
        return run.output


CALLERS = [INNER, awaits, blocks, streams, streams_in_a_thread, watches, watches_in_a_thread]


@pytest.mark.parametrize("caller", CALLERS)
async def test_a_graph_used_in_a_node_is_a_subgraph(caller):
    graph = chain(caller=caller).compile()
    async with graph.stream_events({"n": 1}) as run:
        [child] = await collect(run.subgraphs)
        assert (child.graph_name, child.status) == ("inner", "completed")
        assert await collect(child.custom) == [1]
        assert await collect(child.updates) == [{"double": {"n": 2}}]
        assert await collect(run.custom) == []
        assert await child.output == await run.output == {"n": 2, "log": []}
    assert await graph.ainvoke({"n": 1}) == {"n": 2, "log": []}


@pytest.mark.parametrize("caller", CALLERS)
def test_a_sync_run_nests_too(caller):
    with chain(caller=caller).compile().stream({"n": 1}, stream_mode="custom", subgraphs=True) as s:
        assert [(len(namespace), data) for namespace, data in s] == [(1, 1)]


@pytest.mark.parametrize("caller", CALLERS)
async def test_a_subgraphs_error_arrives_as_itself(caller):
    with pytest.raises(KeyError, match="'n'"):
        await chain(caller=caller).compile().ainvoke({})


async def test_each_call_is_a_subgraph_of_its_own():
    async def thrice(state):
        async with anyio.create_task_group() as group:
            for n in range(3):
                group.start_soon(INNER.ainvoke, {"n": n})

    async with chain(thrice=thrice).compile().stream_events({}) as run:
        children = await collect(run.subgraphs)
        assert len({child.path for child in children}) == 3
        assert sorted([(await child.output)["n"] for child in children]) == [0, 2, 4]


async def test_namespaces_are_relative_to_whoever_streams():
    middle = chain(inner=INNER).compile()

    async def nodes_above(graph):
        async with graph.stream({"n": 1}, stream_mode="custom", subgraphs=True) as chunks:
            return [[part.partition(":")[0] for part in path] async for path, _ in chunks]

    async def outer(state):
        assert await nodes_above(middle) == [["inner"]]

    assert await nodes_above(chain(outer=outer).compile()) == [["outer", "inner"]]


async def test_a_node_that_stops_reading_cancels_only_its_subgraph():
    endless = chain(double=double).add_edge("double", "double").compile()

    async def peek(state):
        async with endless.stream(state) as chunks:
            return (await anext(chunks))["double"]

    async with chain(peek=peek).compile().stream_events({"n": 1}) as run:
        assert (await run.output)["n"] == 2
        assert [child.status async for child in run.subgraphs] == ["cancelled"]


async def test_plain_nodes_that_call_plain_nodes_do_not_starve():
    leaf = chain(leaf=lambda state: {"log": [state["n"]]}).compile()
    builder = StateGraph(State).add_node("call", lambda n: {"log": leaf.invoke({"n": n})["log"]})
    builder.add_conditional_edges(START, lambda _: [Send("call", n) for n in range(150)])
    assert await builder.compile().ainvoke({}) == {"log": list(range(150))}
