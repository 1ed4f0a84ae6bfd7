"""A graph that is a node hands back only the effect of what its nodes wrote."""

import shutil
from dataclasses import dataclass
from operator import add
from pathlib import Path
from random import Random
from typing import Annotated, TypedDict

import pytest

from anabranch import (
    START,
    Command,
    Message,
    MessagesState,
    Overwrite,
    RemoveMessage,
    StateGraph,
    add_messages,
    interrupt,
)
from anabranch.checkpoint import InMemorySaver, SqliteSaver

THREAD = {"configurable": {"thread_id": "t"}}


def fold(left, right):
    return (left * 31 + right) % 1_000_003


class Mixed(TypedDict, total=False):
    log: Annotated[list, add]
    count: Annotated[int, add]
    digest: Annotated[int, fold]
    last: str
    messages: Annotated[list, add_messages]


def line(state, *nodes, **options):
    builder, previous = StateGraph(state, **options), START
    for at, node in enumerate(nodes):
        builder.add_node(f"n{at}", node).add_edge(previous, previous := f"n{at}")
    return builder


def random_node(seed):
    async def node(state):
        rng, chat = Random(seed), state["messages"]
        if rng.random() < 0.3:
            interrupt(seed)
        new = Message("ai", str(seed), id=str(seed))
        edits = [RemoveMessage(chat[0].id), Message("ai", "edited", id=chat[0].id)] if chat else []
        writes = {
            "log": rng.choice([[seed], [seed], Overwrite([])]),
            "count": 1,
            "digest": seed + len(state["log"]),
            "last": str(seed),
            "messages": rng.choice([[new], Overwrite([new, *chat]), *edits]),
        }
        return {key: writes[key] for key in rng.sample(sorted(writes), rng.randint(0, 5))}

    return node


def nest(nodes, rng):
    if len(nodes) == 1:
        return nodes[0]
    cut = rng.randrange(1, len(nodes))
    return line(Mixed, nest(nodes[:cut], rng), nest(nodes[cut:], rng)).compile()


async def to_the_end(builder):
    graph = builder.compile(InMemorySaver())
    given = {"log": ["old"], "count": 5, "digest": 7, "messages": [Message("human", "hi", id="0")]}
    output = await graph.ainvoke(given, THREAD)
    while "__interrupt__" in output:
        output = await graph.ainvoke(Command(resume=True), THREAD)
    return output


@pytest.mark.parametrize("seed", range(30))
async def test_nesting_nodes_in_subgraphs_changes_no_result(seed):
    nodes = [random_node(seed * 10 + at + 1) for at in range(7)]
    nested = line(Mixed, nest(nodes, Random(seed)))
    assert await to_the_end(nested) == await to_the_end(line(Mixed, *nodes))


async def test_parallel_subgraphs_do_not_collide_on_what_they_only_read():
    builder = StateGraph(Mixed)
    for name in "ab":
        inner = line(Mixed, lambda state, name=name: {"log": [name + state["last"]]})
        builder.add_node(name, inner.compile()).add_edge(START, name)
    output = await builder.compile().ainvoke({"last": "!", "log": ["old"]})
    assert output["log"] == ["old", "a!", "b!"]


def append(items, item):
    return [*items, item]


@pytest.mark.parametrize(
    ("own", "parents", "writes", "expected"),
    [
        (list, Annotated[list, add], [[1], [2]], [0, 2]),
        (Annotated[list, add], list, [[1], [2]], [0, 1, 2]),
        (Annotated[list, append], Annotated[list, add], [1, 2], [0, 1, 2]),
    ],
)
async def test_the_two_graphs_may_have_different_reducers(own, parents, writes, expected):
    nodes = [lambda _, write=write: {"log": write} for write in writes]
    inner = line(TypedDict("Own", {"log": own}), *nodes).compile()
    graph = line(TypedDict("Parents", {"log": parents}), inner).compile()
    assert await graph.ainvoke({"log": [0]}) == {"log": expected}


async def test_what_a_subgraph_had_done_stays_when_its_question_is_passed_over():
    def ask(state):
        return {"last": interrupt("?")} if len(state["log"]) < 2 else None

    inner = line(Mixed, lambda _: {"log": ["paid"]}, ask).compile()
    graph = line(Mixed, inner).compile(InMemorySaver())
    await graph.ainvoke({"count": 1}, THREAD)
    assert (await graph.aget_state(THREAD)).values["log"] == ["paid"]
    assert (await graph.ainvoke({"count": 1}, THREAD))["log"] == ["paid", "paid"]


def paused_inside():
    first = {"log": ["a"], "count": 1, "digest": 3, "last": "a", "messages": [("ai", "a")]}
    inner = line(Mixed, lambda _: first, lambda _: {"log": [interrupt("?")], "count": 1})
    return line(Mixed, inner.compile())


async def test_a_subgraph_paused_by_format_1_hands_back_its_effect(tmp_path):
    """The fixture is `paused_inside()` as 0.1.0 stored it."""
    fixtures = Path(__file__).parents[1] / "checkpoint" / "fixtures"
    async with SqliteSaver(shutil.copy(fixtures / "v1_paused_subgraph.sqlite", tmp_path)) as saver:
        output = await paused_inside().compile(saver).ainvoke(Command(resume="b"), THREAD)
    chat = [Message("human", "hi"), Message("ai", "a")]
    assert output == {
        "log": ["old", "a", "b"],
        "count": 7,
        "digest": 220,
        "last": "a",
        "messages": chat,
    }


async def test_get_state_can_show_subgraphs():
    inner = line(Mixed, lambda _: {"last": "inner"}, lambda _: interrupt("?")).compile()

    async def call(state):
        return await inner.ainvoke(state)

    graph = line(Mixed, line(Mixed, call).compile()).compile(InMemorySaver())
    await graph.ainvoke({"last": "outer"}, THREAD)
    assert (await graph.aget_state(THREAD)).tasks[0].state is None
    middle = (await graph.aget_state(THREAD, subgraphs=True)).tasks[0].state
    deepest = middle.tasks[0].state
    assert (middle.values["last"], middle.next) == ("outer", ("n0",))
    assert (deepest.values["last"], deepest.next) == ("inner", ("n1",))
    assert [asked.value for asked in deepest.interrupts] == ["?"]


async def test_a_breakpoint_in_a_subgraph_is_reported_once():
    inner = line(MessagesState, lambda _: None).compile(interrupt_before=["n0"])
    graph = line(MessagesState, inner).compile(InMemorySaver())
    async with graph.stream({"messages": ["hi"]}, THREAD, subgraphs=True) as chunks:
        assert [chunk async for chunk in chunks] == [((), {"__interrupt__": ()})]


async def test_a_reducer_takes_neither_a_given_number_nor_a_subgraphs_input_from_zero():
    @dataclass
    class Search:
        best: Annotated[int, min] = 100

    graph = line(Search, line(Search, lambda search: {"best": search.best - 1}).compile()).compile()
    assert await graph.ainvoke({}) == {"best": 99}
    assert await graph.ainvoke({"best": 9}) == {"best": 8}


async def test_a_subgraph_sees_its_parents_value_as_it_is():
    class Items(TypedDict):
        items: Annotated[list, lambda items, item: [*items, item]]

    inner = line(Items, lambda state: {"items": state["items"][0] + 1}).compile()
    assert await line(Items, inner).compile().ainvoke({"items": 1}) == {"items": [1, 2]}
