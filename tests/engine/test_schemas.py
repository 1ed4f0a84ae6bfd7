import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, NotRequired, TypedDict

import pydantic
import pytest
from support import State, chain, collect

from anabranch import (
    END,
    START,
    InvalidUpdateError,
    Message,
    MessagesState,
    StateGraph,
    add_messages,
)


class Typed(TypedDict):
    n: int
    log: NotRequired[Annotated[Sequence[str], operator.add]]


@dataclass
class Data:
    n: int
    log: Annotated[list[str], operator.add] = field(default_factory=list)


class Model(pydantic.BaseModel):
    n: int = pydantic.Field(ge=0)
    log: Annotated[list[str], operator.add] = []


class Question(TypedDict):
    question: str


class Answer(TypedDict):
    answer: str


class Draft(TypedDict):
    draft: str


@pytest.mark.parametrize("schema", [Typed, Data, Model])
@pytest.mark.parametrize("as_instance", [False, True])
async def test_nodes_get_instances_and_readers_get_dicts(schema, as_instance):
    seen = []
    make = schema if as_instance else dict

    def step(state):
        seen.append(state)
        return make(n=2, log=["step"])

    graph = chain(schema, step=step).compile()
    async with graph.stream_events(make(n=1, log=["input"])) as run:
        assert await run.output == {"n": 2, "log": ["input", "step"]}
        assert await collect(run.values) == [{"n": 1, "log": ["input"]}, await run.output]
    assert seen == [schema(n=1, log=["input"])]


async def test_a_model_validates_what_a_node_writes():
    graph = chain(Model, spoil=lambda _: {"n": -1}, read=lambda _: None).compile()
    with pytest.raises(InvalidUpdateError, match=r"'n' .* 'spoil'.* greater than or equal to 0"):
        await graph.ainvoke({"n": 1})


async def test_a_model_can_hold_messages():
    class Chat(pydantic.BaseModel):
        messages: Annotated[list[Message], add_messages]

    graph = chain(Chat, echo=lambda chat: {"messages": ("ai", chat.messages[0].text)}).compile()
    output = await graph.ainvoke({"messages": ["hi"]})
    assert output == {"messages": [Message("human", "hi"), Message("ai", "hi")]}


async def test_messages_state_can_be_extended():
    class Counted(MessagesState):
        n: int

    graph = chain(Counted, count=lambda state: {"n": len(state["messages"])}).compile()
    assert (await graph.ainvoke({"messages": ["a", "b"]}))["n"] == 2


async def test_input_output_and_private_schemas():
    seen = []

    def write(state: Question):
        seen.append(state)
        return {"draft": state["question"].upper()}

    def finish(state: Draft):
        seen.append(state)
        return {"answer": state["draft"]}

    builder = StateGraph(State, input_schema=Question, output_schema=Answer)
    builder.add_node(write).add_node(finish).set_entry_point("write").add_edge("write", "finish")
    graph = builder.set_finish_point("finish").compile()
    assert await graph.ainvoke({"question": "q", "draft": "ignored"}) == {"answer": "Q"}
    assert seen == [{"question": "q"}, {"draft": "Q"}]
    async with graph.stream({"question": "q"}, stream_mode="tasks") as tasks:
        assert [task["input"] async for task in tasks if "input" in task] == seen[:2]


async def test_a_router_reads_its_own_schema_or_else_what_its_node_read_and_wrote():
    seen = []

    def bare(state):
        seen.append(state)
        return END

    def annotated(state: State):
        return bare(state)

    builder = StateGraph(State).add_conditional_edges("write", bare)
    builder.add_node("write", lambda _: {"draft": "d", "n": 2}, input_schema=Draft)
    builder.add_conditional_edges("write", annotated).add_edge(START, "write")
    await builder.compile().ainvoke({"n": 1})
    assert seen == [{"draft": "d", "n": 2}, {"n": 2, "log": []}]


async def test_a_subgraph_gets_the_defaults_of_its_parents_schema():
    @dataclass
    class Parent:
        n: int = 5

    child = chain(double=lambda state: {"n": state["n"] * 2, "log": ["private"]}).compile()
    assert await chain(Parent, child=child).compile().ainvoke({}) == {"n": 10}


async def test_a_subgraph_shows_only_its_output_keys():
    builder = StateGraph(State, output_schema=Answer).add_edge(START, "a").add_edge("a", "b")
    builder.add_node("a", lambda _: {"n": 2}).add_node("b", lambda _: {"n": 3, "answer": "A"})
    async with chain(child=builder.compile()).compile().stream_events({"n": 1}) as run:
        [child] = await collect(run.subgraphs)
        assert await collect(child.values) == [await child.output] == [{"answer": "A"}]
        assert await collect(child.updates) == [{"a": None}, {"b": {"answer": "A"}}]
