"""A schema's defaults and checks, reducers, and nodes that wait for the rest."""

from dataclasses import dataclass, field
from itertools import count
from operator import add
from typing import Annotated, TypedDict

import pytest
from pydantic import BaseModel, Field, model_validator

from anabranch import START, Command, InvalidGraphError, InvalidUpdateError, StateGraph, interrupt
from anabranch.checkpoint import InMemorySaver

THREAD = {"configurable": {"thread_id": "t"}}
tickets = count()


class BudgetModel(BaseModel):
    left: Annotated[int, add] = 10
    ticket: int = Field(default_factory=lambda: next(tickets))


@dataclass
class BudgetClass:
    left: Annotated[int, add] = 10
    ticket: int = field(default_factory=lambda: next(tickets))


def starting(state, **nodes):
    builder = StateGraph(state)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder


@pytest.mark.parametrize("schema", [BudgetModel, BudgetClass])
async def test_a_default_is_made_once_and_a_reducer_builds_on_it(schema):
    seen = set()

    def spend(state):
        seen.add(state.ticket)
        return {"left": -1}

    graph = starting(schema, a=spend, b=spend).compile(InMemorySaver())
    assert (await graph.ainvoke({}, THREAD))["left"] == 8
    assert await graph.ainvoke({}, THREAD) == {"left": 6, "ticket": min(seen)}
    assert len(seen) == 1
    assert (await graph.with_checkpointer(None).ainvoke({"left": 5}))["left"] == 3


class RangeModel(BaseModel):
    low: int = 0
    high: int = 9

    @model_validator(mode="after")
    def check(self):
        if self.low > self.high:
            raise ValueError("low is above high")
        return self


@dataclass
class RangeClass:
    low: int = 0
    high: int = 9

    def __post_init__(self):
        if self.low > self.high:
            raise ValueError("low is above high")


@pytest.mark.parametrize("schema", [RangeModel, RangeClass])
@pytest.mark.parametrize("writes", [[{"low": "x"}], [{"low": 10}], [{"low": 6}, {"high": 4}]])
async def test_a_write_that_the_schema_rejects_is_not_stored(schema, writes):
    nodes = {
        f"n{at}": lambda state, write=write: write if state.high == 9 else None
        for at, write in enumerate(writes)
    }
    graph = starting(schema, **nodes).compile(InMemorySaver())
    with pytest.raises(
        InvalidUpdateError, match=r"does not fit the state after the writes? of 'n0'"
    ):
        await graph.ainvoke({"low": 1}, THREAD)
    with pytest.raises(InvalidUpdateError, match="after the update"):
        await graph.aupdate_state(THREAD, {"low": 10})
    assert await graph.ainvoke({"high": 3}, THREAD) == {"low": 1, "high": 3}


async def test_a_rule_over_two_keys_waits_for_the_whole_step():
    graph = starting(RangeModel, a=lambda _: {"low": 20}, b=lambda _: {"high": 30}).compile()
    assert await graph.ainvoke({}) == {"low": 20, "high": 30}


async def later(left, right):
    return right


@pytest.mark.parametrize("mark", [dict, list[int], len, later, lambda: None])
def test_what_is_no_reducer_is_refused(mark):
    class State(TypedDict):
        key: Annotated[str, mark]

    with pytest.raises(InvalidGraphError, match=r"'key' is annotated with .* no reducer"):
        StateGraph(State)


class Log(TypedDict):
    log: Annotated[list, add]


def research(defer):
    builder = StateGraph(Log).add_node("report", lambda _: {"log": ["report"]}, defer=defer)
    for name in ("web", "files"):
        builder.add_node(name, lambda _, name=name: {"log": [name]})
    return builder.add_edge(START, "web").add_edge(["web", "files"], "report").compile()


async def test_a_join_that_never_fills_is_logged(caplog):
    assert await research(defer=False).ainvoke({}) == {"log": ["web"]}
    assert "without running 'report', which still waits for 'files'" in caplog.text


async def test_a_deferred_node_runs_with_what_has_arrived(caplog):
    assert await research(defer=True).ainvoke({}) == {"log": ["web", "report"]}
    assert not caplog.records


async def test_a_deferred_node_runs_once_after_all_else_and_across_a_pause():
    builder = starting(Log, short=lambda _: {"log": ["short"]}, long=lambda _: None)
    builder.add_node("ask", lambda _: {"log": [interrupt("?")]}).add_edge("long", "ask")
    builder.add_node("report", lambda _: {"log": ["report"]}, defer=True)
    graph = builder.add_edge("short", "report").add_edge("ask", "report").compile(InMemorySaver())
    await graph.ainvoke({}, THREAD)
    await graph.aupdate_state(THREAD, {"log": ["note"]})
    assert (await graph.ainvoke(Command(resume="yes"), THREAD))["log"] == [
        "short",
        "note",
        "yes",
        "report",
    ]


async def test_a_stored_error_keeps_its_class():
    graph = starting(Log, a=lambda state: state["missing"]).compile(InMemorySaver())
    with pytest.raises(KeyError):
        await graph.ainvoke({}, THREAD)
    (task,) = (await graph.aget_state(THREAD)).tasks
    assert (task.error_type, task.error) == ("KeyError", "'missing'")


async def test_a_callable_object_is_named_by_its_class():
    class Greet:
        async def __call__(self, state):
            return {"log": ["hello"]}

    graph = StateGraph(Log).add_node(Greet()).add_edge(START, "Greet").compile()
    assert await graph.ainvoke({}) == {"log": ["hello"]}


async def test_a_reduced_key_is_checked_with_all_of_its_steps_writes():
    class Purse(BaseModel):
        left: Annotated[int, Field(ge=0), add] = 10

    spend, earn = (lambda _, by=by: {"left": by} for by in (-15, 20))
    assert await starting(Purse, a=spend, b=earn).compile().ainvoke({}) == {"left": 15}
    with pytest.raises(InvalidUpdateError, match="'left' does not fit the state"):
        await starting(Purse, a=spend, b=spend).compile().ainvoke({})
