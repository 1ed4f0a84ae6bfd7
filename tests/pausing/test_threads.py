"""State, history, updates and forks of a thread, and what a broken run leaves in it."""

import anyio
import pytest
from langgraph.checkpoint.memory import InMemorySaver as LangGraphSaver
from langgraph.graph import StateGraph as LangGraph
from support import State, chain, collect, parallel

from anabranch import (
    END,
    START,
    CheckpointError,
    CheckpointsTransformer,
    Command,
    DebugTransformer,
    InvalidUpdateError,
    StateGraph,
    interrupt,
)
from anabranch.checkpoint import InMemorySaver

THREAD = {"configurable": {"thread_id": "t"}}


async def ask(state):
    return {"log": [interrupt("ok?")]}


async def done(state):
    return {"log": ["done"], "n": 1}


def edited(builder, saver, as_node, fork):
    for name in "abcd":
        builder.add_node(name, lambda state, name=name: {"log": [name]})
    builder.add_edge(START, "a").add_edge("b", "d").add_edge("c", END)
    builder.add_conditional_edges("a", lambda state: "c" if state["n"] else "b")
    graph = builder.compile(saver, interrupt_before=["b"])
    graph.invoke({"n": 0}, THREAD)
    config = graph.get_state(THREAD).config
    if fork:
        graph.invoke(None, THREAD)
    config = graph.update_state(config, {"n": 1, "log": ["edit"]}, as_node)
    output = graph.invoke(None, config)
    history = [state for state in graph.get_state_history(THREAD) if state.next != (START,)]
    return output, [(state.values, state.next, state.metadata["step"]) for state in history]


@pytest.mark.parametrize("as_node", [None, "a", "b", "c"])
@pytest.mark.parametrize("fork", [False, True])
def test_updates_and_forks_go_as_on_langgraph(as_node, fork):
    ours = edited(StateGraph(State), InMemorySaver(), as_node, fork)
    assert ours == edited(LangGraph(State), LangGraphSaver(), as_node, fork)


async def test_history_is_linked_and_can_be_cut_and_replayed():
    graph = chain(a=done, b=done).compile(InMemorySaver())
    assert (await graph.aget_state(THREAD))[:2] == ({}, ())
    output = await graph.ainvoke({}, THREAD)
    last, middle, first = await collect(graph.aget_state_history(THREAD))
    assert (last.parent_config, first.parent_config) == (middle.config, None)
    assert await collect(graph.aget_state_history(THREAD, before=last.config, limit=1)) == [middle]
    assert await graph.ainvoke(None, middle.config) == output
    assert await graph.aget_state(last.config) == last


@pytest.mark.parametrize("by_command", [False, True])
async def test_an_update_in_mid_step_keeps_the_question_and_outranks_finished_tasks(by_command):
    graph = parallel(a=ask, b=done).compile(InMemorySaver())
    await graph.ainvoke({}, THREAD)
    if not by_command:
        await graph.aupdate_state(THREAD, {"n": 2})
        state = await graph.aget_state(THREAD)
        assert (state.values["n"], state.next, len(state.interrupts)) == (2, ("a",), 1)
    command = Command(resume="yes", update={"n": 2} if by_command else None)
    assert await graph.ainvoke(command, THREAD) == {"log": ["yes", "done"], "n": 2}


@pytest.mark.parametrize("as_node", ["a", "c", None])
async def test_moving_on_from_a_pause_keeps_finished_tasks(as_node):
    graph = parallel(a=ask, b=done).add_node("c", lambda state: None).add_edge("a", "c")
    graph = graph.compile(InMemorySaver())
    await graph.ainvoke({}, THREAD)
    if as_node:
        await graph.aupdate_state(THREAD, {"log": ["x"]}, as_node)
    output = await graph.ainvoke(None if as_node else {"log": ["x"]}, THREAD)
    assert sorted(output["log"]) == (["done", "x"] if as_node else ["done", "done", "x"])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("abort", [False, True])
async def test_a_broken_run_keeps_finished_siblings(nested, abort):
    ran, runs = [], []

    async def quick(state):
        ran.append("quick")
        return {"log": ["quick"]}

    async def slow(state):
        if runs:
            await anyio.wait_all_tasks_blocked()
            if not abort:
                raise KeyError("broken")
            runs[0].abort()
            await anyio.sleep_forever()
        return {"log": ["slow"]}

    builder = parallel(quick=quick, slow=slow)
    graph = (chain(sub=builder.compile()) if nested else builder).compile(InMemorySaver())
    async with graph.stream_events({}, THREAD) as run:
        runs.append(run)
        with pytest.raises(Exception, match="stopped" if abort else "broken"):
            await run.output
    runs.clear()
    assert (await graph.aget_state(THREAD)).next == ("sub" if nested else "slow",)
    assert (await graph.ainvoke(None, THREAD), ran) == ({"log": ["quick", "slow"]}, ["quick"])


@pytest.mark.parametrize("build", [chain, parallel])
async def test_a_value_that_cannot_be_saved_names_its_key(build):
    graph = build(a=lambda state: {"n": object()}, b=lambda state: None).compile(InMemorySaver())
    with pytest.raises(CheckpointError, match="'n'"):
        await graph.ainvoke({}, THREAD)


@pytest.mark.parametrize(
    ("given", "config", "text"),
    [
        ({}, None, "thread_id"),
        (Command(resume=1), THREAD, "answer by id"),
        (Command(resume={"0" * 32: 1}, update={"n": 1}), THREAD, "No pending interrupt has the id"),
        (Command(resume=1), {"configurable": {"thread_id": "u"}}, "no pending interrupt"),
        (None, {"configurable": {"thread_id": "u"}}, "nothing to carry on"),
        (None, {"configurable": {"thread_id": "t", "checkpoint_id": "x"}}, "no checkpoint 'x'"),
        (Command(update={"nope": 1}), THREAD, "'nope'"),
        ({"n": object()}, THREAD, "'n'"),
    ],
)
async def test_bad_input_leaves_the_thread_unchanged(given, config, text):
    saver = InMemorySaver()
    graph = parallel(a=ask, b=ask).compile(saver)
    await graph.ainvoke({}, THREAD)
    before = await saver.read("t", history=True)
    with pytest.raises((CheckpointError, InvalidUpdateError), match=text):
        await graph.ainvoke(given, config)
    assert (await saver.read("t", history=True), await saver.read("u")) == (before, [])


@pytest.mark.parametrize("depth", [0, 1])
async def test_a_thread_whose_node_is_gone_is_refused_and_unchanged(depth):
    saver = InMemorySaver()

    def build(name):
        builder = chain(**{name: ask})
        return (chain(sub=builder.compile()) if depth else builder).compile(saver)

    await build("old").ainvoke({}, THREAD)
    before = await saver.read("t", history=True)
    with pytest.raises(CheckpointError, match="'old'"):
        await build("new").ainvoke(Command(resume=1), THREAD)
    assert await saver.read("t", history=True) == before


async def test_checkpoints_and_debug_come_only_when_asked_for():
    graph = chain(a=done).compile(InMemorySaver())
    asked = [CheckpointsTransformer, DebugTransformer]
    async with graph.stream_events({}, THREAD, transformers=asked) as run:
        checkpoints, debug = await collect(run.checkpoints), await collect(run.debug)
    history = await collect(graph.aget_state_history(THREAD))
    assert [(c["config"], c["values"]) for c in checkpoints[::-1]] == [
        (state.config, state.values) for state in history
    ]
    assert [item["type"] for item in debug] == ["checkpoint", "task", "task_result", "checkpoint"]
    async with graph.stream_events({}, THREAD) as run:
        assert not {event["method"] async for event in run} & {"checkpoints", "debug"}
