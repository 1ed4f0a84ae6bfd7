"""A chat goes on after a step of a LangGraph graph did not finish."""

import operator
from typing import Annotated, TypedDict

import anyio
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import interrupt

from anabranch import Command
from anabranch.history import CUT_SHORT, IN_DOUBT, NEVER_RAN, NO_RESULT
from anabranch.integrations.langgraph import from_langgraph

THREAD = {"configurable": {"thread_id": "1"}}


def pay():
    """Pay."""
    return "receipt"


async def hang():
    """Never end."""
    await anyio.sleep_forever()


def ask():
    """Need approval."""
    return interrupt("Sure?")


async def ask_and_hang():
    """Need approval, and never end."""
    interrupt("Sure?")
    await anyio.sleep_forever()


TOOLS = [pay, hang, ask, ask_and_hang]


class Model(BaseChatModel):
    """Calls the tools that the user names. Like a provider, it refuses an unanswered call."""

    _llm_type = "test"
    stalls: list = [True]  # noqa: RUF012

    def bind_tools(self, tools, **kwargs):
        return self

    def _reply(self, messages):
        due = set()
        for message in messages:
            if message.type == "tool":
                due.remove(message.tool_call_id)
            else:
                assert not due
                due = {call["id"] for call in getattr(message, "tool_calls", ())}
        names = [name for name in messages[-1].text.split() if name in {t.__name__ for t in TOOLS}]
        calls = [{"id": name, "name": name, "args": {}} for name in names]
        return {"content": "" if calls else "Fine.", "tool_calls": calls}

    def _generate(self, messages, *args, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=AIMessage(**self._reply(messages)))])

    async def _astream(self, messages, *args, **kwargs):
        if messages[-1].text == "talk" and self.stalls and self.stalls.pop():
            half = [{"id": "half", "name": "pay", "args": "{", "index": 0}]
            yield ChatGenerationChunk(message=AIMessageChunk("One", tool_call_chunks=half))
            await anyio.sleep_forever()
        yield ChatGenerationChunk(message=AIMessageChunk(**self._reply(messages)))


def by_hand(tools=None, **options):
    model = Model()

    async def talk(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node(talk).add_node("tools", tools or ToolNode(TOOLS))
    builder.add_edge(START, "talk").add_conditional_edges("talk", tools_condition)
    return builder.add_edge("tools", "talk").compile(**options)


def stock(**options):
    return create_agent(Model(), TOOLS, **options)


def nested(**options):
    builder = StateGraph(MessagesState).add_node("agent", stock())
    return builder.add_edge(START, "agent").compile(**options)


@pytest.fixture(params=[by_hand, stock, nested])
def graph(request):
    return from_langgraph(request.param(checkpointer=InMemorySaver()))


async def say(graph, text, config=THREAD):
    return texts(await graph.ainvoke({"messages": [text]}, config))


def texts(values):
    return [message.text for message in values["messages"]]


async def stop_in_tools(graph, input, events):
    async with graph.stream_events(input, THREAD) as run:
        async for event in run:
            events -= event["method"] == "tools"
            if not events:
                break


async def test_a_stop_keeps_the_finished_call_and_closes_the_other(graph):
    await stop_in_tools(graph, {"messages": ["pay hang"]}, events=3)
    assert texts((await graph.aget_state(THREAD)).values) == ["pay hang", "", "receipt"]
    assert await say(graph, "Well?") == ["pay hang", "", "receipt", IN_DOUBT, "Well?", "Fine."]


async def test_a_question_that_is_passed_over_never_ran(graph):
    await say(graph, "pay ask")
    assert await say(graph, "No") == ["pay ask", "", "receipt", NEVER_RAN, "No", "Fine."]


async def test_a_result_is_not_taken_for_a_later_call_with_the_same_id(graph):
    await say(graph, "pay")
    await say(graph, "ask")
    await graph.ainvoke(Command(resume="yes"), THREAD)
    await say(graph, "ask")
    assert (await say(graph, "No"))[-4:] == ["", NEVER_RAN, "No", "Fine."]


@pytest.mark.parametrize("killed", [False, True])
async def test_an_approved_call_that_is_stopped_is_in_doubt(graph, killed, monkeypatch):
    async def dead(*args):
        raise OSError

    await say(graph, "ask_and_hang")
    async with graph.stream_events(Command(resume=True), THREAD) as run:
        async for event in run:
            if event["method"] == "tools":
                break
        if killed:
            monkeypatch.setattr(graph.graph.checkpointer, "aput_writes", dead)
    monkeypatch.undo()
    assert await say(graph, "Well?") == ["ask_and_hang", "", IN_DOUBT, "Well?", "Fine."]


@pytest.mark.parametrize("carry_on", [False, True])
async def test_text_stays_unless_the_step_is_run_again(graph, carry_on):
    async with graph.stream_events({"messages": ["talk"]}, THREAD) as run:
        async for event in run:
            if event["method"] == "messages" and "One" in str(event["params"]["data"][0]):
                break
    (latest,) = [state async for state in graph.aget_state_history(THREAD, limit=1)]
    _, cut = latest.values["messages"]
    assert (cut.text, cut.tool_calls, cut.response_metadata["finish_reason"]) == (
        "One",
        [],
        CUT_SHORT,
    )
    if carry_on:
        assert texts(await graph.ainvoke(None, THREAD)) == ["talk", "Fine."]
    else:
        assert await say(graph, "More") == ["talk", "One", "More", "Fine."]


async def test_a_fork_from_before_the_new_message_has_the_settled_step(graph):
    await say(graph, "pay ask")
    await say(graph, "No")
    states = [state async for state in graph.aget_state_history(THREAD)]
    before = next(state for state in states if "No" not in texts(state.values))
    chat = await say(graph, "Later", before.config)
    assert chat == ["pay ask", "", "receipt", NEVER_RAN, "Later", "Fine."]


async def test_an_input_that_names_the_latest_checkpoint(graph):
    await say(graph, "pay ask")
    chat = await say(graph, "No", (await graph.aget_state(THREAD)).config)
    assert chat == ["pay ask", "", "receipt", NEVER_RAN, "No", "Fine."]


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: by_hand(interrupt_before=["tools"], **options),
        lambda **options: stock(middleware=[HumanInTheLoopMiddleware({"pay": True})], **options),
    ],
    ids=["breakpoint", "middleware"],
)
async def test_a_pause_before_the_tools(make):
    graph = from_langgraph(make(checkpointer=InMemorySaver()))
    await say(graph, "pay hang")
    own = {"role": "tool", "tool_call_id": "pay", "content": "By hand"}
    chat = texts(await graph.ainvoke({"messages": [own]}, THREAD))
    assert chat == ["pay hang", "", NEVER_RAN, "By hand", "Fine."]


async def test_a_call_that_a_plain_node_may_have_run_is_in_doubt():
    graph = from_langgraph(by_hand(lambda state: 1 / 0, checkpointer=InMemorySaver()))
    with pytest.raises(ZeroDivisionError):
        await say(graph, "pay")
    assert await say(graph, "Well?") == ["pay", "", IN_DOUBT, "Well?", "Fine."]


async def test_a_thread_that_was_already_dead_goes_on():
    theirs = by_hand(checkpointer=InMemorySaver())
    calls = [{"id": id, "name": "pay", "args": {}} for id in "ab"]
    chat = ["Hi", AIMessage("", tool_calls=calls), ToolMessage("A", tool_call_id="a"), "Hello?"]
    theirs.update_state(THREAD, {"messages": chat}, START)
    expected = ["Hi", "", "A", NO_RESULT, "Hello?", "Well?", "Fine."]
    assert await say(from_langgraph(theirs), "Well?") == expected


async def test_a_finished_task_keeps_its_writes_to_any_key():
    builder = StateGraph(TypedDict("Log", {"log": Annotated[list, operator.add]}))
    builder.add_node("note", lambda state: {"log": ["note"]}).add_edge(START, "note")
    builder.add_node("ask", lambda state: interrupt("Sure?")).add_edge(START, "ask")
    graph = from_langgraph(builder.compile(InMemorySaver()))
    await graph.ainvoke({"log": ["a"]}, THREAD)
    assert (await graph.ainvoke({"log": ["b"]}, THREAD))["log"] == ["a", "note", "b", "note"]


async def test_a_call_whose_subagent_paid_before_it_asked_is_in_doubt():
    async def pay():
        """Have a subagent pay."""
        return await stock().ainvoke({"messages": ["pay ask"]})

    graph = from_langgraph(by_hand(ToolNode([pay]), checkpointer=InMemorySaver()))
    await say(graph, "pay")
    assert await say(graph, "No") == ["pay", "", IN_DOUBT, "No", "Fine."]
