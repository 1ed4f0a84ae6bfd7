from typing import TypedDict

import pytest
from support import State, chain

from anabranch import START, CheckpointError, StateGraph, TasksTransformer
from anabranch.checkpoint import InMemorySaver

THREAD = {"configurable": {"thread_id": "1"}}


class Number(TypedDict):
    n: int


async def test_a_copy_has_its_own_checkpointer_and_all_else():
    graph = chain(a=lambda state: {"n": 2}).compile(
        name="g", interrupt_before=["a"], stream_transformers=[TasksTransformer]
    )
    copy = graph.with_checkpointer(InMemorySaver())
    assert (copy.name, copy.stream_transformers) == ("g", (TasksTransformer,))
    await copy.ainvoke({"n": 1}, THREAD)
    assert (await copy.aget_state(THREAD)).next == ("a",)
    for unstored in (graph, copy.with_checkpointer(None)):
        with pytest.raises(CheckpointError, match="no threads"):
            await unstored.aget_state(THREAD)


def test_the_keys_can_be_read_and_not_set():
    builder = StateGraph(State, output_schema=Number).add_node("a", lambda state: None)
    graph = builder.add_edge(START, "a").compile()
    assert (graph.input_keys, graph.output_keys) == (("n", "log"), ("n",))
    with graph.stream_events({"n": 1}) as run:
        assert run.output_keys == ("n",)
    with pytest.raises(AttributeError):
        graph.output_keys = ()
