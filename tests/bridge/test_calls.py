"""What a call or a copy of a graph can be given: breakpoints, savers and a Store."""

from operator import add
from typing import Annotated, TypedDict

import langgraph.graph as theirs
import pytest
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.store.memory import InMemoryStore

import anabranch as ours
from anabranch import checkpoint
from anabranch.integrations.langgraph import from_langgraph

THREAD = {"configurable": {"thread_id": "1"}}


class State(TypedDict):
    log: Annotated[list, add]


def abc(engine, saver=None, **options):
    builder = engine.StateGraph(State).add_edge(ours.START, "a")
    for name in "abc":
        builder.add_node(name, lambda state, name=name: {"log": [name]})
    builder.add_edge("a", "b").add_edge("b", "c")
    if engine is ours:
        return builder.compile(checkpoint.InMemorySaver(), **options)
    return from_langgraph(builder.compile(saver or InMemorySaver(), **options))


def by_events(graph, *args, **options):
    with graph.stream_events(*args, **options) as run:
        assert run.interrupted


def by_chunks(graph, *args, **options):
    with graph.stream(*args, **options) as chunks:
        assert "__interrupt__" in list(chunks)[-1]


def by_invoke(graph, *args, **options):
    graph.invoke(*args, **options)


engines = pytest.mark.parametrize("engine", [ours, theirs], ids=["native", "bridged"])


@engines
@pytest.mark.parametrize("run", [by_events, by_chunks, by_invoke])
@pytest.mark.parametrize("where", [{"interrupt_before": ["b"]}, {"interrupt_after": "*"}])
def test_a_breakpoint_holds_for_its_call_alone(engine, run, where):
    graph = abc(engine)
    run(graph, {"log": []}, THREAD, **where)
    assert graph.get_state(THREAD).next == ("b",)
    assert graph.invoke(None, THREAD) == {"log": ["a", "b", "c"]}


@engines
async def test_a_calls_breakpoints_stand_in_for_the_compiled_ones(engine):
    graph = abc(engine, interrupt_before=["b"])
    assert await graph.ainvoke({"log": []}, THREAD, interrupt_before=["c"]) == {"log": ["a", "b"]}


@engines
def test_breakpoints_outlast_a_change_of_saver(engine):
    graph = abc(engine).with_breakpoints(after=["a"]).with_checkpointer(checkpoint.InMemorySaver())
    assert graph.invoke({"log": []}, THREAD) == {"log": ["a"]}


@engines
def test_a_breakpoint_must_name_a_node(engine):
    with pytest.raises(ours.InvalidGraphError, match=r"interrupt_after names 'd'.*: a, b, c\."):
        abc(engine).stream_events({"log": []}, THREAD, interrupt_after=["d"])


def test_a_breakpoint_that_could_not_hold_is_refused():
    with pytest.raises(ours.CheckpointError, match="breakpoint at 'b'"):
        abc(ours).with_checkpointer(None).invoke({"log": []}, interrupt_before=["b"])
    with pytest.raises(TypeError, match="takes no breakpoints"):
        ours.ExternalGraph().invoke({}, interrupt_before=["b"])


def only(*methods):
    """A saver that has just these of its methods."""
    inner = InMemorySaver()
    body = {name: staticmethod(getattr(inner, name)) for name in (*methods, "get_next_version")}
    return type("Saver", (BaseCheckpointSaver,), body)()


@pytest.fixture(params=["sqlite", "sync", "async"])
def saver(request):
    methods = ["get_tuple", "list", "put", "put_writes", "delete_thread"]
    if request.param == "sqlite":
        with SqliteSaver.from_conn_string(":memory:") as made:
            yield made
    else:
        yield only(*(name if request.param == "sync" else f"a{name}" for name in methods))


async def test_a_saver_needs_only_its_sync_or_its_async_methods(saver):
    graph = abc(theirs, saver)
    async with graph.stream_events({"log": []}, THREAD, interrupt_before=["c"]) as run:
        assert await run.output == {"log": ["a", "b"]}
    await graph.aupdate_state(THREAD, {"log": ["edit"]})
    assert await graph.ainvoke(None, THREAD) == {"log": ["a", "b", "edit", "c"]}
    history = [state.next async for state in graph.aget_state_history(THREAD, limit=2)]
    assert history == [(), ("c",)]
    await graph.adelete_thread("1")
    assert (await graph.aget_state(THREAD)).values == {}
    assert graph.graph.checkpointer is saver


def test_a_copy_has_its_own_store():
    def note(state, runtime):
        if runtime.store is not None:
            runtime.store.put(("notes",), "seen", {"log": state["log"]})

    builder = theirs.StateGraph(State).add_node(note).add_edge(ours.START, "note")
    graph, store = from_langgraph(builder.compile()), InMemoryStore()
    graph.with_store(store).with_checkpointer(InMemorySaver()).invoke({"log": [1]}, THREAD)
    graph.invoke({"log": [2]})
    assert store.get(("notes",), "seen").value == {"log": [1]}
    with pytest.raises(TypeError, match="LangGraph's stores"):
        graph.with_store({})


@pytest.mark.parametrize("engine", [ours, theirs])
async def test_a_copy_replaces_no_thread_and_takes_the_ids_that_a_run_takes(engine):
    graph, (first, second) = abc(engine), ({"configurable": {"thread_id": n}} for n in (1, 2))
    await graph.ainvoke({"log": ["first"]}, first)
    await graph.ainvoke({"log": ["second"]}, second)
    with pytest.raises(ours.CheckpointError, match="has checkpoints already"):
        await graph.acopy_thread(1, 2)
    assert (await graph.aget_state(second)).values["log"][0] == "second"
    await graph.adelete_thread(2)
    await graph.acopy_thread(1, 2)
    named_by_text = {"configurable": {"thread_id": "2"}}
    assert (await graph.aget_state(named_by_text)).values["log"] == ["first", *"abc"]
