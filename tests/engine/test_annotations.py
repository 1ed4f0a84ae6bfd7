"""Deferred annotations, `type` aliases and `frozendict`, wherever users write them."""

import operator
import typing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal, NotRequired, TypedDict
lazy from fractions import Fraction

import pytest
import typing_extensions
from pydantic import BaseModel, Field
from support import chain

from anabranch import (
    START,
    Command,
    InvalidGraphError,
    Message,
    MessagesState,
    RunConfig,
    StateGraph,
    StreamTransformer,
    Tool,
    ToolNode,
    add_messages,
    redact,
)
from anabranch.checkpoint import InMemorySaver
from anabranch.recording import to_json

if TYPE_CHECKING:
    from nowhere import Unseen, unseen_reducer

THREAD = {"configurable": {"thread_id": "t"}}

type Chat = Annotated[list[Unseen], add_messages]
type Summed[T] = Annotated[T, operator.add]
type Log[T] = Summed[list[T]]
type Side = Literal["left", "right"]
type Go[T] = Command[T] | None
type Choice = Side | list[Choice]
type Days = Annotated[int, Field(gt=0)]
type Config = RunConfig


def longest(old: Unseen, new: Unseen) -> Unseen:
    return max(old, new, key=len)


def typed_dict(base):
    class State(base):
        messages: Chat
        log: NotRequired[Log[str]]
        word: Annotated[str, longest]
        documents: list[Unseen]

    return State


@dataclass
class Record:
    messages: Chat
    log: Log[str]
    word: Annotated[str, longest]
    documents: list[Unseen] = field(default_factory=list)


type Messages = Annotated[list, add_messages]


class Model(BaseModel):
    messages: Messages
    log: Log[str]
    word: Annotated[str, longest]


@pytest.mark.parametrize(
    "schema", [typed_dict(typing.TypedDict), typed_dict(typing_extensions.TypedDict), Record, Model]
)
async def test_reducers_are_found_through_aliases(schema):
    graph = chain(schema, a=lambda state: {"messages": "b", "log": ["b"], "word": "b"})
    given = {"messages": "a", "log": ["a"], "word": "aa"}
    assert await graph.compile(InMemorySaver()).ainvoke(given, THREAD) == {
        "messages": [Message("human", "a"), Message("human", "b")],
        "log": ["a", "b"],
        "word": "aa",
    }


def test_a_missing_name_that_could_hide_a_reducer_is_refused():
    class Whole(TypedDict):
        log: Unseen

    class Reducer(TypedDict):
        log: Annotated[list, unseen_reducer]

    class Start(TypedDict):
        log: Annotated[Unseen[str], add_messages]

    for schema in (Whole, Reducer, Start):
        with pytest.raises(InvalidGraphError, match=rf"{schema.__name__}: name '[Uu]nseen"):
            StateGraph(schema)


async def test_nodes_routers_and_transformers_may_name_what_only_a_checker_sees():
    class Count(TypedDict):
        n: int

    type Counted = Count

    def first(state: Unseen, config: Unseen) -> Unseen:
        return {"n": 1, "log": ["first"]}

    class Second:
        async def __call__(self, state: Counted, writer: Unseen) -> Unseen:
            return {"log": [*state]}

    def route(state: Unseen) -> Unseen:
        return "second"

    class Watcher(StreamTransformer):
        kept: Unseen

        def __init__(self, scope: Unseen):
            super().__init__(scope)

        def init(self) -> Unseen:
            return {}

        def process(self, event: Unseen) -> Unseen:
            return True

    graph = chain(first=first).add_node("second", Second()).add_conditional_edges("first", route)
    async with graph.compile().stream_events({}, transformers=[Watcher]) as run:
        assert await run.output == {"n": 1, "log": ["first", "n"]}


def command(state: Unseen) -> Go[Side]: ...
def quoted(state: Unseen) -> Command[Literal[Side]] | None: ...
def choose(state: Unseen) -> Choice: ...


@pytest.mark.parametrize("function", [command, quoted, partial(command), choose])
def test_destinations_are_found_through_aliases(function):
    def drawn(declared):
        builder = StateGraph(MessagesState).add_edge(START, "a")
        for name in ("left", "right", "other"):
            builder.add_node(name, lambda state: None)
        if function is choose:
            builder.add_node("a", lambda state: None).add_conditional_edges("a", declared)
        else:
            builder.add_node("a", declared)
        return builder.compile().draw_mermaid()

    def plain_command(state) -> Command[Literal["left", "right"]]: ...
    def plain_choice(state) -> Literal["left", "right"]: ...

    assert drawn(function) == drawn(plain_choice if function is choose else plain_command)
    assert drawn(function) != drawn(lambda state: None)


def test_a_tool_needs_only_the_annotations_that_a_model_sees():
    def purge(days: Days, sides: Summed[list[Side]], share: Fraction, db: Unseen) -> Unseen: ...

    properties = Tool(partial(purge, db=None)).parameters["properties"]
    assert list(properties) == ["days", "sides", "share"]
    assert properties["days"] == {"type": "integer", "exclusiveMinimum": 0}
    assert properties["sides"]["type"] == "array"
    with pytest.raises(TypeError, match="'purge': name 'Unseen' is not defined"):
        Tool(purge)


def test_an_alias_does_not_hand_the_config_to_the_model():
    def peek(config: Annotated[Config, "the run's"]): ...

    with pytest.raises(TypeError, match="A model would set"):
        Tool(peek)


def test_stored_classes_are_found_through_aliases_and_beside_missing_names():
    def build(saver):
        @dataclass
        class Point:
            x: int

        type Points[T] = dict[Unseen, tuple[Point, T]]

        @dataclass
        class Shape:
            owner: Unseen
            points: Points[int]

        class State(TypedDict):
            shapes: list[Shape]

        return chain(State, a=lambda state: None).compile(saver), Shape, Point

    saver = InMemorySaver()
    graph, shape, point = build(saver)
    graph.invoke({"shapes": [shape(None, {"a": (point(1), 2)})]}, THREAD)
    graph, shape, point = build(saver)  # other classes by the same names, as after a restart
    assert graph.get_state(THREAD).values == {"shapes": [shape(None, {"a": (point(1), 2)})]}


async def test_frozendict_in_state_filters_and_checkpoints():
    class State(TypedDict):
        seen: Annotated[frozendict, operator.or_]

    more = frozendict({"$b": "secret", 3: {frozendict(c=4)}})
    graph = chain(State, a=lambda state: frozendict(seen=more)).compile(InMemorySaver())
    given = frozendict(seen=frozendict(a=1))
    async with graph.stream_events(given, THREAD, transformers=[redact("secret")]) as run:
        shown = (await run.output)["seen"]
    stored = (await graph.aget_state(THREAD)).values["seen"]
    assert stored == frozendict(a=1) | more
    assert type(stored) is type(shown) is frozendict
    assert "secret" not in to_json(shown)
    assert to_json(stored) == '{"a":1,"$b":"secret","3":[{"c":4}]}'


async def test_frozendict_from_a_tool_is_json():
    def rates():
        return frozendict(eur=frozendict(usd=1))

    asked = Message("ai", tool_calls=[{"id": "c1", "name": "rates", "args": {}}])
    graph = chain(MessagesState, tools=ToolNode([rates])).compile()
    assert (await graph.ainvoke({"messages": [asked]}))["messages"][1].text == '{"eur":{"usd":1}}'
