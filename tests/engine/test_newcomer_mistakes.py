"""Mistakes that would otherwise hang, or pass for something else."""

import operator
from functools import wraps
from typing import Annotated, TypedDict

import pytest
from langgraph import channels, types
from support import chain

from anabranch import (
    START,
    InvalidGraphError,
    InvalidUpdateError,
    Message,
    MessagesState,
    StateGraph,
    add_messages,
)
from anabranch.testing import ScriptedModel

QUESTION = {"messages": ["Hello?"]}


def chat():
    return chain(MessagesState, model=ScriptedModel("Hello")).compile()


async def test_a_result_is_awaited_before_it_is_tested():
    async with chat().stream_events(QUESTION) as run:
        message = await run.messages.receive()
        for unawaited in (run.interrupted, message.tool_calls, message.text):
            with pytest.raises(TypeError, match="Await this"):
                bool(unawaited)


def test_in_sync_code_a_stream_of_deltas_is_as_true_as_its_whole():
    with chat().stream_events(QUESTION) as run:
        assert [(bool(m.text), bool(m.tool_calls)) for m in run.messages] == [(True, False)]


async def test_a_sync_run_is_not_read_with_async_for():
    with chat().stream_events(QUESTION) as run, pytest.raises(TypeError, match="async with"):
        await run.messages.receive()


async def test_an_input_of_which_nothing_would_be_used():
    with pytest.raises(InvalidUpdateError, match=r"'message'.*keys: messages"):
        await chat().ainvoke({"message": ["Hello?"]})


def test_a_message_whose_text_is_not_under_content():
    with pytest.raises(TypeError, match="'role' and 'content'"):
        add_messages([], {"role": "user", "text": "Hello?"})


@pytest.mark.parametrize(
    "fields",
    [{"content": [{"type": "text"}]}, {"id": [7]}, {"tool_calls": [{"id": "1", "name": "f"}]}],
)
def test_a_message_with_a_part_that_later_steps_could_not_read(fields):
    with pytest.raises(TypeError, match="missing or of the wrong type"):
        add_messages([], {"role": "ai", "content": "Hello", **fields})


def test_ids_that_langchain_lets_be_numbers_or_none_become_text():
    calls = {"tool_calls": [{"id": None, "name": "f", "args": {}}]}
    invalid = {"invalid_tool_calls": [{"id": None, "name": None, "args": "{", "error": None}]}
    [message] = add_messages([], {"type": "ai", "content": "", "id": 7, **calls, **invalid})
    assert (message.id, message.invalid_tool_calls[0]["name"]) == ("7", "")
    assert message.tool_calls[0]["id"].startswith("call_")


async def test_a_node_that_returns_a_bare_message():
    graph = chain(MessagesState, model=lambda state: Message("ai", "Hello")).compile()
    with pytest.raises(InvalidUpdateError, match="'model' returned a Message"):
        await graph.ainvoke(QUESTION)


async def test_a_node_that_needs_an_argument_which_nothing_gives():
    def needy(state, store):
        return {"n": store}

    with pytest.raises(InvalidGraphError, match="'node' needs 'store'"):
        chain(node=needy)
    decorated = wraps(needy)(lambda state: needy(state, 1))

    class Callable:
        __call__ = staticmethod(decorated)

    for node in (decorated, Callable()):
        assert (await chain(node=node).compile().ainvoke({}))["n"] == 1


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: chat().astream, r"async with graph\.stream\("),
        (lambda: chat().astream_events, r"async with graph\.stream_events\("),
        (lambda: chat().steam, "no attribute 'steam'"),
        (lambda: chain(node=operator.not_).invoke, r"\.compile\(\)"),
        (lambda: chat().stream_events(QUESTION).messages, "before the run is entered"),
    ],
)
def test_a_missing_name_says_what_to_write(mistake, advice):
    with pytest.raises(AttributeError, match=advice):
        mistake()


def test_a_langgraph_channel_is_refused_and_not_taken_for_a_plain_key():
    class State(TypedDict):
        seen: Annotated[list, channels.Topic(int)]

    with pytest.raises(InvalidGraphError, match="LangGraph's Topic"):
        chain(State, node=lambda state: {}).compile()


@pytest.mark.parametrize(
    ("result", "route", "name"),
    [
        (types.Command(update={}), [], "Command"),
        ([types.Command(update={})], [], "Command"),
        ({"messages": types.Overwrite([])}, [], "Overwrite"),
        ({}, [types.Send("node", {})], "Send"),
    ],
)
async def test_langgraphs_namesakes_of_our_classes_are_refused(result, route, name):
    builder = StateGraph(MessagesState).add_node("node", lambda state: result)
    builder.add_edge(START, "node").add_conditional_edges("node", lambda state: route)
    with pytest.raises(InvalidUpdateError, match=f"LangGraph's {name}. Import it from anabranch"):
        await builder.compile().ainvoke(QUESTION)
