import json
from dataclasses import dataclass, field
from datetime import date
from enum import Enum
from functools import reduce

import pytest
from pydantic import BaseModel, Field, SecretStr

from anabranch import Interrupt, Message
from anabranch.recording import to_json


@dataclass
class Point:
    x: float
    _private: str = "secret"
    hidden: str = field(default="secret", repr=False)


class Model(BaseModel):
    key: SecretStr = SecretStr("secret")
    left_out: str = Field("secret", exclude=True)
    _private: str = "secret"


class Opaque:
    def __repr__(self):
        return "secret"


class BrokenError(Exception):
    def __str__(self):
        raise RuntimeError


CYCLE = [1]
CYCLE.append(CYCLE)
TEXT = "é\x1b[2J\n\x7f\x9b\u2028\u202e\ud800"
CASES = [
    (TEXT, TEXT),
    ("\x7f", "\x7f"),
    ([float("nan"), Point(float("inf"))], [None, {"x": None}]),
    (
        {1: 1, (1, 2): 2, None: 3, date(2020, 1, 2): 4},
        {"1": 1, "[1,2]": 2, "null": 3, "2020-01-02": 4},
    ),
    ([{2, 1}, b"\xff", Enum("Color", "RED").RED], [[1, 2], "/w==", 1]),
    ([1 << 20_000], [hex(1 << 20_000)]),
    ([Model(), Opaque(), BrokenError()], [{"key": "<SecretStr>"}, "<Opaque>", "<BrokenError>"]),
    (ValueError("no"), {"error": "ValueError", "message": "no"}),
    ([CYCLE, CYCLE], [[1, "<cycle>"]] * 2),
    (['\\"[' * 500], ['\\"[' * 500]),
    (Interrupt("ok?", "i"), {"id": "i", "value": "ok?"}),
    (Message("ai", "Hi", id="m"), {"type": "ai", "id": "m", "content": "Hi", "tool_calls": []}),
]


@pytest.mark.parametrize(("value", "expected"), CASES, ids=range(len(CASES)))
def test_any_value_becomes_safe_json(value, expected):
    text = to_json(value)
    assert text.isprintable()
    assert json.loads(text.encode()) == expected


@pytest.mark.parametrize("depth", [201, 5000])
def test_nesting_is_cut_at_the_limit(depth):
    nested = reduce(lambda inner, _: [inner], range(depth), 0)
    assert to_json(nested) == "[" * 200 + '"<too deep>"' + "]" * 200


def test_langchain_messages_have_the_form_of_ours():
    lc = pytest.importorskip("langchain_core.messages")
    calls = [{"name": "f", "args": {}, "id": "c", "type": "tool_call"}]
    theirs = [
        lc.HumanMessage("Hi", id="1"),
        lc.AIMessage("", id="2", tool_calls=calls),
        lc.ToolMessage("ok", id="3", tool_call_id="c"),
        lc.AIMessageChunk(["a"], id="4"),
    ]
    ours = [
        Message("human", "Hi", id="1"),
        Message("ai", id="2", tool_calls=calls),
        Message("tool", "ok", id="3", tool_call_id="c", status="success"),
        Message("ai", [{"type": "text", "text": "a"}], id="4"),
    ]
    assert to_json(theirs) == to_json(ours)
