"""A value of every stored type, and the graphs behind fixtures/v1.sqlite.

The fixture names these classes and holds these values, so add to them only beside what is here.
"""

import enum
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, PrivateAttr, RootModel

from anabranch import (
    START,
    Command,
    Interrupt,
    Message,
    MessagesState,
    RemoveMessage,
    Send,
    StateGraph,
    interrupt,
)

T = TypeVar("T")


class Color(enum.StrEnum):
    RED = "red"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: Any = 0


@dataclass(frozen=True, slots=True)
class Box[T]:
    item: T


@dataclass
class Cell[T]:
    item: T


@dataclass
class Bill:
    cents: int
    notes: list[str] = field(default_factory=list)

    def __post_init__(self):
        self.cents += 1
        self.doubled = self.cents * 2


class Order(BaseModel):
    model_config = ConfigDict(extra="allow")
    at: datetime
    count: int = 1
    _seen: int = PrivateAttr(0)


class Page[T](BaseModel):
    items: list[T]


class Tags(RootModel[list[str]]):
    _source: str = "none"


def _edited(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


V1_VALUES = {
    "scalars": [None, True, 1, 1.0, -0.0, 1e300, "", "é\x00😀"],
    "big ints": [2**63 - 1, 2**63, -(2**200)],
    "odd floats": [float("nan"), float("inf"), float("-inf")],
    "surrogates": ["\ud83d", "\ud83d" + "\ude00", {"\ud83d" + "\ude00": 1, "😀": 2}],
    "bytes": [b"\x00\xff", bytearray(b"a")],
    "numbers": [Decimal("1.10"), Decimal("-Infinity"), 1 + 2j, range(1, 9, 2)],
    "collections": [(), (1, [2]), {1, "a"}, frozenset({(1, 2)}), deque([1], 3), deque()],
    "mappings": [OrderedDict(b=1, a=2), Counter({"a": 2, 1: -1}), defaultdict(list, a=[1])],
    "keys": {1: "int", "1": "str", None: 0, (1, 2): 0, Color.RED: 0, Box(1): 0},
    "keys like tags": [{"$tuple": [1]}, {"a": 1, "$set": []}, {"$dict": {"$": 1}}, {"": 1}],
    "datetimes": [
        datetime(2024, 1, 2, 3, 4, 5, 6),
        datetime(2024, 1, 2, tzinfo=UTC),
        datetime(2024, 1, 2, tzinfo=timezone(timedelta(hours=-3, microseconds=1), "odd")),
        datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    ],
    "times": [date(2024, 2, 29), time(1, 2, fold=1), time(1, tzinfo=UTC), timedelta(-1, 2, 3)],
    "uuid": UUID(int=7),
    "paths": [Path("a/b"), PurePosixPath("/a"), PureWindowsPath("C:/a")],
    "enums": [Color.RED, Access.READ, Access.READ | Access.WRITE, Access(0)],
    "named tuple": Point(1, Point(2)),
    "dataclasses": [Box((1,)), Cell[int](1), Bill(1, ["a"])],
    "models": [
        _edited(Order(at="2024-01-02T03:04:05+02:00", gift=(1,)), _seen=3),
        Page[Point](items=[Point(1)]),
        _edited(Tags(["a"]), _source="user"),
    ],
    "messages": [
        Message("human", id="m1"),
        Message("ai", [{"type": "text", "text": "a"}], id="m2", name="", finish_reason="stop"),
        Message("ai", id="m3", tool_calls=[{"id": "c", "name": "f", "args": {"a": (1,)}}]),
        RemoveMessage("m1"),
    ],
    "steering": [Interrupt({1}, "i"), Command(goto=[Send("a", 1)]), Command(resume=None)],
}


def exactly(value):
    """Equal for two values only if their types, order and hidden parts are the same too."""
    match value:
        case enum.Enum():
            parts = value.value
        case BaseModel():
            parts = exactly([dict(value), value.model_fields_set, value.__pydantic_private__])
        case Bill():
            parts = exactly(vars(value))
        case dict():
            pairs = [(exactly(key), exactly(item)) for key, item in value.items()]
            parts = pairs, getattr(value, "default_factory", None)
        case set() | frozenset():
            parts = sorted(repr(exactly(item)) for item in value)
        case list() | tuple() | deque():
            parts = [exactly(item) for item in value], getattr(value, "maxlen", None)
        case str() | int():
            parts = value
        case _:
            parts = repr(value)
    return type(value), parts


def thread(name="t"):
    return {"configurable": {"thread_id": name}}


def holder(saver, kind=Any):
    """A graph that keeps what it is given as `value`."""
    builder = StateGraph(TypedDict("Held", {"value": kind}))
    builder.add_node("keep", lambda state: None)
    builder.add_edge(START, "keep")
    return builder.compile(checkpointer=saver)


def chat(saver):
    def reply(state):
        turn = len(state["messages"])
        return {"messages": [Message("ai", f"re: {state['messages'][-1].text}", id=f"a{turn}")]}

    builder = StateGraph(MessagesState)
    builder.add_node("reply", reply)
    builder.add_edge(START, "reply")
    return builder.compile(checkpointer=saver)


class Log(TypedDict):
    log: Annotated[list[str], operator.add]


def approval(saver, ran):
    def logs(name):
        def node(state):
            ran.append(name)
            return {"log": [name]}

        return node

    inner = StateGraph(Log)
    inner.add_node("draft", logs("draft"))
    inner.add_node("ask", lambda state: {"log": [interrupt(Box("send?"))]})
    inner.add_edge(START, "draft")
    inner.add_edge("draft", "ask")
    outer = StateGraph(Log)
    outer.add_node("review", inner.compile())
    outer.add_node("sibling", logs("sibling"))
    outer.add_edge(START, "review")
    outer.add_edge(START, "sibling")
    return outer.compile(checkpointer=saver)
