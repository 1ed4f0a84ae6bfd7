"""Watching does not change the result."""

from copy import deepcopy
from typing import Annotated, TypedDict

import pytest
from support import chain, collect, parallel

from anabranch import END, START, Send, StateGraph, StreamTransformer, TasksTransformer, Writes


def extend(left, right):
    left.extend(right)
    return left


class Boxes(TypedDict, total=False):
    log: Annotated[list, extend]
    items: list
    table: dict
    tags: set


def boxes():
    return {"log": [0], "items": [0], "table": {0: 0}, "tags": {0}}


def fresh(state):
    return boxes()


def edit(state):
    state["items"].append(1)
    state["table"][1] = 1
    tags = state["tags"]
    (tags.add if isinstance(tags, set) else tags.append)(1)  # a server is sent a list
    return {"log": [1]}


def wreck(state):
    for value in state.values():
        for write in value.items if isinstance(value, Writes) else [value]:
            write.clear()
    state.clear()


def wreck_event(method, data):
    if method == "values":
        wreck(data)
    elif method == "updates":
        for update in data.values():
            wreck(update)
    elif method == "tasks":
        wreck(data.get("input") or data.get("result") or {})


class Vandal(StreamTransformer):
    def init(self):
        return {}

    def process(self, event):
        wreck_event(event["method"], event["params"]["data"])
        return True


FLAT = chain(Boxes, fresh=fresh, edit=edit).compile()


async def watch_and_wreck(state):
    async with FLAT.stream_events(state, transformers=[Vandal]) as run:
        return await run.output


GRAPHS = [
    FLAT,
    chain(Boxes, child=FLAT, edit=edit).compile(),
    chain(Boxes, child=watch_and_wreck, edit=edit).compile(),
    chain(Boxes, edit=edit)
    .add_conditional_edges(START, lambda s: Send("fresh", s))
    .add_node(fresh)
    .compile(),
]


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("transformers", [[], [Vandal], [TasksTransformer, Vandal]])
async def test_the_output_is_that_of_ainvoke_whatever_transformers_edit(graph, transformers):
    async with graph.stream_events(boxes(), transformers=transformers) as run:
        assert await run.output == await graph.ainvoke(boxes())


@pytest.mark.parametrize("graph", GRAPHS)
async def test_a_reader_that_edits_what_it_reads_does_not_touch_the_state(graph):
    async with graph.stream_events(boxes()) as run:
        async for event in run:
            wreck_event(event["method"], event["params"]["data"])
        wreck(await run.output)
        assert await run.output == await graph.ainvoke(boxes())


async def test_editing_a_subgraphs_output_does_not_touch_its_parent():
    async with GRAPHS[1].stream_events(boxes()) as run:
        async for child in run.subgraphs:
            wreck(await child.output)
        assert await run.output == await GRAPHS[1].ainvoke(boxes())


async def test_snapshots_and_updates_stay_as_they_were():
    async with FLAT.stream_events(boxes()) as run:
        await run.output
        assert await collect(run.updates) == [{"fresh": boxes()}, {"edit": {"log": [1]}}]
        assert await collect(run.values) == [
            boxes(),
            {**boxes(), "log": [0, 0]},
            {"log": [0, 0, 1], "items": [0, 1], "table": {0: 0, 1: 1}, "tags": {0, 1}},
        ]


@pytest.mark.parametrize("graph", GRAPHS)
async def test_every_chunk_stays_as_it_was_read(graph):
    modes = ["values", "updates", "tasks"]
    async with graph.stream(boxes(), stream_mode=modes, subgraphs=True) as chunks:
        pairs = [(data, deepcopy(data)) async for _, _, data in chunks]
    assert all(data == copy for data, copy in pairs)


async def test_the_callers_input_is_not_edited():
    given = boxes()
    await chain(Boxes, edit=edit).compile().ainvoke(given)
    assert given == boxes()


async def test_a_router_does_not_make_an_in_place_reducer_write_twice():
    builder = parallel(Boxes, a=lambda _: {"log": ["a"]}, b=lambda _: {"log": ["b"]})
    graph = builder.add_conditional_edges("a", lambda _: END).compile()
    assert await graph.ainvoke({}) == {"log": ["a", "b"]}


async def test_a_filter_is_the_one_way_to_rewrite_the_output():
    class Censor(StreamTransformer):
        before_builtins = True

        def init(self):
            return {}

        def process(self, event):
            if event["method"] == "values":
                event["params"]["data"]["items"][:] = ["hidden"]
            return True

    graph = chain(Boxes, a=fresh, b=lambda state: {"log": state["items"]}).compile()
    async with graph.stream_events(boxes(), transformers=[Censor]) as run:
        assert await run.output == {**boxes(), "log": [0, 0, 0], "items": ["hidden"]}


async def test_deeper_objects_are_shared():
    deep = []
    graph = StateGraph(Boxes).add_edge(START, END).compile()
    async with graph.stream_events({"items": [deep]}) as run:
        assert (await run.output)["items"][0] is deep
