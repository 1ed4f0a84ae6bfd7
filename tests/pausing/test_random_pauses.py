"""Random graphs, stopped at every step, end as they do unbroken."""

import runpy
from contextlib import suppress
from inspect import isawaitable
from pathlib import Path
from types import SimpleNamespace

import pytest

from anabranch import Command, InvalidUpdateError, Send, StateGraph, interrupt
from anabranch.checkpoint import InMemorySaver

GENERATOR = runpy.run_path(str(Path(__file__).parents[1] / "engine" / "test_differential.py"))
THREAD = {"configurable": {"thread_id": "t"}}


def build(seed, how, ran):
    class Builder(StateGraph):
        def add_node(self, name, action, **options):
            async def node(state):
                if how == "interrupt":
                    assert interrupt(name) == name
                ran.append(name)
                result = action(state)
                return await result if isawaitable(result) else result

            return super().add_node(name, node if callable(action) else action, **options)

        def compile(self):
            stops = {how: "*"} if how in ("interrupt_before", "interrupt_after") else {}
            return super().compile(how and InMemorySaver(), **stops)

    api = SimpleNamespace(StateGraph=Builder, Command=Command, Send=Send, graphs_as_nodes=True)
    return GENERATOR["build"](api, seed)


@pytest.mark.parametrize("how", ["interrupt", "interrupt_before", "interrupt_after", "abort"])
@pytest.mark.parametrize("start", range(30))
async def test_stopping_changes_nothing(start, how):
    given, ran = GENERATOR["INPUT"], []
    for seed in range(start, 10_000, 1000):  # past graphs in which two writes collide
        unbroken = []
        with suppress(InvalidUpdateError, ExceptionGroup):
            expected = await build(seed, None, unbroken).ainvoke(given)
            break
    graph = build(seed, how, ran)
    for _ in range(2000):
        async with graph.stream_events(given, THREAD) as run:
            async for event in run:
                if how == "abort" and event["method"] == "updates":
                    break
        state = await graph.aget_state(THREAD)
        if not state.next:
            break
        some = state.interrupts[::2]
        given = Command(resume={item.id: item.value for item in some}) if some else None
    assert await graph.ainvoke(None, THREAD) == expected
    assert sorted(ran) == sorted(unbroken)
