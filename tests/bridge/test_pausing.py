"""Interrupts, breakpoints and threads through the bridge."""

import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph import types
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

import anabranch
from anabranch.integrations.langgraph import from_langgraph

THREAD = {"configurable": {"thread_id": "1"}}


class State(TypedDict):
    log: Annotated[list, operator.add]


def ask(state):
    return {"log": [types.interrupt("sure?")]}


def note(state):
    return {"log": ["note"]}


def chain(*nodes, schema=State, **options):
    named = [(f"n{index}", node) for index, node in enumerate(nodes)]
    return StateGraph(schema).add_sequence(named).add_edge(START, "n0").compile(**options)


async def read(bridge, input):
    async with bridge.stream_events(input, THREAD) as run:
        ends = [event["event"] async for event in run.lifecycle if event["event"] != "started"]
        return await run.output, await run.interrupts, ends


@pytest.mark.parametrize("command", [anabranch.Command, types.Command])
@pytest.mark.parametrize("own_memory", [None, True])
async def test_a_nested_interrupt_appears_once_and_resumes(command, own_memory):
    inner = chain(chain(ask), checkpointer=own_memory)
    bridge = from_langgraph(chain(inner, checkpointer=InMemorySaver()))
    output, (question,), ends = await read(bridge, {"log": []})
    assert (question.value, ends) == ("sure?", ["interrupted"] * 3)
    assert output == {"log": [], "__interrupt__": [question]}
    assert await read(bridge, command(resume=False)) == ({"log": [False]}, [], ["completed"] * 3)


async def test_parallel_interrupts_are_collected():
    builder = StateGraph(State)
    for name in "ab":
        builder.add_node(name, ask).add_edge(START, name)
    bridge = from_langgraph(builder.compile(InMemorySaver()))
    _, questions, _ = await read(bridge, {"log": []})
    answers = anabranch.Command(resume={question.id: "yes" for question in questions})
    assert await bridge.ainvoke(answers, THREAD) == {"log": ["yes", "yes"]}


@pytest.mark.parametrize("before", ["n0", "n1"])
@pytest.mark.parametrize("depth", [0, 1, 2])
async def test_a_static_breakpoint_interrupts_every_graph_above_it(before, depth):
    graph = chain(note, note, interrupt_before=[before])
    for _ in range(depth):
        graph = chain(graph)
    graph.checkpointer = InMemorySaver()
    bridge = from_langgraph(graph)
    assert (await read(bridge, {"log": []}))[1:] == ([], ["interrupted"] * (depth + 1))
    assert await read(bridge, None) == ({"log": ["note"] * 2}, [], ["completed"] * (depth + 1))


async def test_a_tool_that_interrupts_starts_again_on_resume():
    @tool
    def confirm() -> str:
        """Ask."""
        return types.interrupt("sure?")

    graph = chain(ToolNode([confirm]), schema=MessagesState, checkpointer=InMemorySaver())
    request = AIMessage("", tool_calls=[{"id": "c", "name": "confirm", "args": {}}])
    steps = [({"messages": [request]}, "interrupted"), (anabranch.Command(resume="y"), "completed")]
    for input, status in steps:
        async with from_langgraph(graph).stream_events(input, THREAD) as run:
            await run.output
            assert [(c.tool_call_id, c.status) async for c in run.tool_calls] == [("c", status)]


async def test_a_thread_can_be_read_and_edited():
    bridge = from_langgraph(chain(note, ask, checkpointer=InMemorySaver()))
    await bridge.ainvoke({"log": []}, THREAD)
    assert (await bridge.aget_state(THREAD)).next == ("n1",)
    await bridge.aupdate_state(THREAD, {"log": ["edit"]})
    history = [state.values["log"] async for state in bridge.aget_state_history(THREAD, limit=2)]
    assert history == [["note", "edit"], ["note"]]
    with pytest.raises(anabranch.InvalidUpdateError, match="resume=None"):
        await bridge.ainvoke(anabranch.Command(resume=None), THREAD)
