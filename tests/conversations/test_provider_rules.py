"""Each checker takes a sound history, and refuses each way of spoiling it."""

import pytest
from provider_rules import Refused, check_anthropic, check_chat, check_responses

USER = {"role": "user", "content": "Hi"}
FUNCTION = {"name": "pay", "arguments": "{}"}
ASKS = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": FUNCTION}]}
ANSWERS = {"role": "tool", "tool_call_id": "a", "content": "Paid."}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": []}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "a", **FUNCTION}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "Paid."}
TEXT = {"type": "text", "text": "Hi"}
USE = {"type": "tool_use", "id": "a", "name": "pay", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "Paid."}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def refuses_each(check, key, spoiled):
    for complaint, history in spoiled.items():
        with pytest.raises(Refused, match=complaint):
            check({key: history})


def test_chat_completions():
    check_chat({"messages": [USER, ASKS, ANSWERS, USER, USER]})
    spoiled = {
        "no messages": [],
        "No result follows": [USER, ASKS, USER, ANSWERS],
        "No result": [USER, ASKS],
        "follows no open call": [USER, ANSWERS],
        "no open call": [USER, ASKS, ANSWERS, ANSWERS],
        "no content": [USER, {"role": "assistant", "content": None}],
        "empty list": [USER, {"role": "assistant", "content": "Hi", "tool_calls": []}],
    }
    refuses_each(check_chat, "messages", spoiled)


def test_responses():
    check_responses({"input": [USER, REASONING, CALL, OUTPUT, USER]})
    spoiled = {
        "No output follows": [USER, CALL, USER],
        "follows no open call": [USER, OUTPUT],
        "lacks its next item": [USER, REASONING, USER],
        "share an id": [USER, CALL, OUTPUT, CALL, OUTPUT],
        "not JSON": [USER, CALL | {"arguments": '{"a'}, OUTPUT],
        "cannot hold 'text'": [user(TEXT)],
    }
    refuses_each(check_responses, "input", spoiled)


def test_anthropic():
    check_anthropic({"messages": [USER, assistant(TEXT, USE), user(RESULT), USER]})
    spoiled = {
        r"\['a'\] are answered by \[\]": [USER, assistant(USE), USER],
        r"\[\] are answered by \['a'\]": [user(RESULT)],
        "No result follows": [USER, assistant(USE)],
        "must open their turn": [USER, assistant(USE), user(TEXT, RESULT)],
        "share an id": [USER, *[assistant(USE), user(RESULT)] * 2],
        "is empty": [USER, assistant(), USER],
        "is blank": [user(TEXT | {"text": " "})],
        "not signed": [USER, assistant({"type": "thinking", "thinking": "Hm."}), USER],
        "white space": [USER, assistant(TEXT | {"text": "Well "})],
    }
    refuses_each(check_anthropic, "messages", spoiled)
