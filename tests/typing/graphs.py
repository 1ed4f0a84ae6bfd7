"""Checked by mypy, never run. An ignore comment that is not needed fails the check."""

from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, assert_type

from pydantic import BaseModel

from anabranch import (
    Command,
    CompiledGraph,
    Graph,
    MessagesState,
    Run,
    Runtime,
    StateGraph,
    ToolNode,
)


class Question(TypedDict):
    question: str


class State(Question, MessagesState):
    n: int


class Job(TypedDict):
    city: str


@dataclass
class User:
    name: str


class Order(BaseModel):
    total: int


def whole(state: State) -> None: ...
async def narrower(state: Question, runtime: Runtime[User]) -> None: ...
def job(state: Job) -> None: ...
def city(name: str) -> None: ...
def order(state: Order) -> None: ...


def by_default() -> None:
    builder = StateGraph(State, context_schema=User).add_node(whole).add_node(narrower)
    builder.add_node(job).add_node(city).add_node("sent", lambda arg: arg["city"])
    builder.add_node(ToolNode([])).add_node("child", StateGraph(Job).compile())
    builder.add_node(job, input_schema=Job)
    builder.add_node(whole, input_schema=Job)  # type: ignore[misc]
    builder.add_node(narrower, input_schema=State)

    graph = builder.compile()
    assert_type(graph.invoke({"messages": ["Hi", ("ai", "Hello")]}), State)
    graph.invoke(None, context=User("Ada"))
    graph.invoke(Command(resume=1), context={"name": "Ada"})
    graph.invoke(graph.invoke({}))
    graph.invoke("Hi")  # type: ignore[arg-type]
    graph.stream(["Hi"])  # type: ignore[arg-type]
    graph.invoke({}, context="Ada")  # type: ignore[arg-type]
    graph.with_context(Order(total=1))  # type: ignore[arg-type]
    with graph.stream_events({}) as run:
        run.interleave("messages", "my_own", run.values, run.extensions["mine"])
        run.interleave(run.mesages)  # type: ignore[attr-defined]

    StateGraph(Order).compile().invoke(Order(total=1), context=object())
    assert_type(StateGraph(User).compile().invoke(User("Ada")), dict[str, Any])


async def strictly() -> None:
    builder = StateGraph(State, Question, context_schema=User, strict_types=True)
    builder.add_node(whole).add_node(narrower).add_node(job, input_schema=Job)
    builder.add_node(ToolNode([])).add_node("child", StateGraph(Job).compile())
    builder.add_node("good", lambda state: {"n": state["n"] + 1})
    builder.add_node("more", lambda state, config: None).add_node("bound", partial(whole))
    builder.add_node(job)  # type: ignore[arg-type]
    builder.add_node("order", order)  # type: ignore[arg-type]

    graph = builder.compile()
    assert_type(await graph.ainvoke({"question": "Why?"}, context=User("Ada")), State)
    graph.invoke(Command(resume=graph.invoke(None)))
    graph.invoke({"question": 1})  # type: ignore[arg-type]
    graph.invoke({"qestion": "Why?"})  # type: ignore[arg-type]
    async with graph.stream_events({"question": "Why?"}) as run:
        run.interleave("messages", "values", run.extensions["mine"])
        run.interleave("mesages")  # type: ignore[arg-type]
        with_fewer_parameters(graph, graph, run)
        async for message in run.messages:
            assert_type(await message.parse(Order), Order)
    with graph.stream_events(None) as sync_run:
        sync_run.interleave("valeus")  # type: ignore[arg-type]

    orders = StateGraph(Order, strict_types=True).add_node(order)
    orders.add_node(whole)  # type: ignore[arg-type]
    assert_type(orders.compile().invoke(Order(total=1)), dict[str, Any])
    StateGraph(Job, strict_types=True).compile().invoke({"city": 1})  # type: ignore[arg-type]


def with_fewer_parameters(a: Graph[State], b: CompiledGraph[State], run: Run[State]) -> None: ...
