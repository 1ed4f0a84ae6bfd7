"""LangChain's messages are accepted wherever ours are, and come back whole."""

import pytest
from langchain_core import messages as lc
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from provider_rules import check_anthropic, check_chat
from support import chain

from anabranch import Message, MessagesState, ToolNode, add_messages
from anabranch.checkpoint import InMemorySaver
from anabranch.integrations.anthropic import messages_request
from anabranch.integrations.langchain import to_langchain
from anabranch.integrations.openai import chat_request

CALL = {"id": "c1", "name": "draw", "args": {"n": 1}}
CHAT = [
    lc.SystemMessage(
        [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}], id="s"
    ),
    lc.HumanMessage("Draw.", id="h", name="ada", additional_kwargs={"mood": "calm"}),
    lc.AIMessage(
        "On it.",
        id="a",
        tool_calls=[CALL],
        additional_kwargs={"mine": [1]},
        response_metadata={"model_provider": "anthropic", "stop_reason": "tool_use"},
        usage_metadata={"input_tokens": 1, "output_tokens": 2, "total_tokens": 3},
    ),
    lc.ToolMessage("No ink.", id="t", tool_call_id="c1", status="error", artifact={"ink": 0}),
]


async def test_a_stored_chat_comes_back_as_it_went_in():
    graph = chain(MessagesState, a=lambda _: {"messages": CHAT[2:]}).compile(InMemorySaver())
    thread = {"configurable": {"thread_id": "t"}}
    await graph.ainvoke({"messages": CHAT[:2]}, thread)
    stored = (await graph.aget_state(thread)).values["messages"]
    assert {type(message) for message in stored} == {Message}
    assert to_langchain(stored) == CHAT


def test_the_request_builders_take_them():
    check_anthropic(messages_request(CHAT))
    check_chat(request := chat_request(CHAT))
    assert [turn["role"] for turn in request["messages"]] == ["system", "user", "assistant", "tool"]


def test_text_in_bare_strings_is_kept():
    reply = lc.AIMessage(["a", {"type": "text", "text": "b"}, "c"])
    reply.response_metadata["model_provider"] = "openai"
    assert add_messages([], reply)[0].text == "abc"


@pytest.mark.parametrize(("id", "left"), [("h", "satn"), (REMOVE_ALL_MESSAGES, "n")])
def test_removal(id, left):
    update = [lc.RemoveMessage(id), lc.HumanMessage("New", id="n")]
    assert "".join(message.id for message in add_messages(CHAT, update)) == left


async def test_a_tool_may_return_one():
    def draw(n: int):
        return lc.ToolMessage("Drawn.", tool_call_id="c1", artifact={"n": n})

    graph = chain(MessagesState, tools=ToolNode([draw])).compile()
    result = (await graph.ainvoke({"messages": CHAT[:3]}))["messages"][-1]
    assert (result.text, result.metadata) == ("Drawn.", {"artifact": {"n": 1}})
