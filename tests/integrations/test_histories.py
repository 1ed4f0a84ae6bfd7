"""Any history makes a request in which each call has one result, right after its reply."""

import pytest

from anabranch import Message
from anabranch.history import NO_RESULT
from anabranch.integrations.anthropic import messages_request
from anabranch.integrations.langchain import to_langchain
from anabranch.integrations.openai import chat_request, responses_request


def chat(messages):
    for turn in chat_request(messages)["messages"]:
        yield from (f"call {call['id']}" for call in turn.get("tool_calls", ()))
        if turn["content"]:
            yield f"{turn.get('tool_call_id', turn['role'])}: {turn['content']}"


def responses(messages):
    for item in responses_request(messages)["input"]:
        if "arguments" in item:
            yield f"call {item['call_id']}"
        else:
            yield f"{item.get('call_id') or item['role']}: {item.get('output') or item['content']}"


def anthropic(messages):
    for turn in messages_request(messages)["messages"]:
        for block in turn["content"]:
            if block["type"] == "tool_use":
                yield f"call {block['id']}"
            elif block["type"] == "tool_result":
                mark = "Error: " if block.get("is_error") else ""
                yield f"{block['tool_use_id']}: {mark}{block['content']}"
            else:
                yield f"{turn['role']}: {block['text']}"


def langchain(messages):
    for message in to_langchain(messages):
        if message.type == "ai":
            yield from (f"call {call['id']}" for call in message.tool_calls)
        elif message.type == "tool":
            yield f"{message.tool_call_id}: {'Error: ' * (message.status == 'error')}{message.text}"
        else:
            yield f"user: {message.text}"


def calls(*ids):
    return Message("ai", tool_calls=[{"id": id, "name": "pay", "args": {}} for id in ids])


def result(id, text):
    return Message("tool", text, tool_call_id=id)


HISTORIES = {
    "unanswered": (
        [calls("a", "b"), result("b", "paid"), "Well?"],
        ["call a", "call b", f"a: Error: {NO_RESULT}", "b: paid", "user: Well?"],
    ),
    "unanswered at the end": ([calls("a")], ["call a", f"a: Error: {NO_RESULT}"]),
    "orphan": ([result("a", "paid"), "Well?"], ["user: Well?"]),
    "late": ([calls("a"), "Well?", result("a", "paid")], ["call a", "a: paid", "user: Well?"]),
    "duplicate": ([calls("a"), result("a", "paid"), result("a", "again")], ["call a", "a: paid"]),
}


@pytest.mark.parametrize("outline", [chat, responses, anthropic, langchain])
@pytest.mark.parametrize("case", HISTORIES)
def test_each_call_has_one_result_in_its_place(outline, case):
    given, sent = HISTORIES[case]
    messages = ["Pay", *given]
    assert list(outline(messages)) == ["user: Pay", *sent]
    assert messages == ["Pay", *given]
