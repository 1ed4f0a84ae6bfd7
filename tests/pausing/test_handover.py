"""Draining a run, and recovering a thread after a crash, on both engines."""

from operator import add
from typing import Annotated, TypedDict

import anyio
import langgraph.graph
import pytest
from langgraph.checkpoint.memory import InMemorySaver as TheirSaver
from langgraph.types import RetryPolicy as TheirRetryPolicy

import anabranch
from anabranch import (
    START,
    Message,
    MessagesState,
    RetryPolicy,
    RunControl,
    StateGraph,
    ToolNode,
    get_tool_writer,
)
from anabranch.checkpoint import InMemorySaver
from anabranch.history import IN_DOUBT
from anabranch.integrations.langgraph import from_langgraph

THREAD = {"configurable": {"thread_id": "t"}}


class Log(TypedDict):
    log: Annotated[list, add]


def line(library, *nodes, state=Log, **options):
    builder, previous = library.StateGraph(state), START
    for at, node in enumerate(nodes):
        builder.add_node(f"n{at}", node, **options).add_edge(previous, previous := f"n{at}")
    return builder


def stored(library, builder, **options):
    if library is anabranch:
        return builder.compile(InMemorySaver(), **options)
    return from_langgraph(builder.compile(TheirSaver(), **options))


both = pytest.mark.parametrize("library", [anabranch, langgraph.graph], ids=["native", "bridged"])


@both
@pytest.mark.parametrize("nested", [False, True])
async def test_a_drained_run_carries_on_with_nothing_repeated(library, nested):
    control, ran = RunControl(), []

    def first(state):
        control.request_drain()
        ran.append("first")
        return {"log": ["first"]}

    builder = line(library, first, lambda _: ran.append("second") or {"log": ["second"]})
    graph = stored(library, line(library, builder.compile()) if nested else builder)
    async with graph.with_control(control).stream_events({"log": []}, THREAD) as run:
        assert not any(["__interrupt__" in update async for update in run.updates])
        assert (await run.interrupts, run.status) == ([], "interrupted")
    assert control.drained and ran == ["first"]
    assert await graph.ainvoke(None, THREAD) == {"log": ["first", "second"]}
    assert ran == ["first", "second"]


@both
@pytest.mark.parametrize("options", [{}, {"interrupt_before": ["n1"]}], ids=["end", "breakpoint"])
async def test_a_run_that_stops_by_itself_is_not_drained(library, options):
    control = RunControl()
    nodes = [lambda _: control.request_drain(), *[lambda _: None] * len(options)]
    graph = stored(library, line(library, *nodes), **options)
    await graph.with_control(control).ainvoke({"log": []}, THREAD)
    assert not control.drained


@both
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("retries", [False, True])
async def test_only_a_node_that_may_be_retried_is_recovered(library, nested, retries):
    policy = (RetryPolicy if library is anabranch else TheirRetryPolicy)()
    builder = line(library, lambda _: 1 / 0, retry_policy=policy if retries else None)
    graph = stored(library, line(library, builder.compile()) if nested else builder)
    with pytest.raises(ZeroDivisionError):
        await graph.ainvoke({"log": []}, THREAD)
    assert await graph.arecover(THREAD) == retries
    assert await graph.arecover(THREAD, repeat_all=True)


@pytest.mark.parametrize("recovered", [False, True])
async def test_a_call_that_had_started_is_reported_and_not_repeated(recovered):
    started = []

    async def pay():
        """Is cut off."""
        started.append("pay")
        await get_tool_writer().send("paying")
        await anyio.sleep_forever()

    def mail():
        """Is still to come."""
        return "sent"

    inner = StateGraph(MessagesState).add_node(ToolNode([pay, mail])).add_edge(START, "tools")
    graph = line(anabranch, inner.compile(), state=MessagesState).compile(InMemorySaver())
    asked = Message("ai", tool_calls=[{"id": n, "name": n, "args": {}} for n in ("pay", "mail")])
    async with graph.stream_events({"messages": [asked]}, {**THREAD, "max_concurrency": 1}) as run:
        async for event in run:
            if event["method"] == "tools" and event["params"]["data"].get("delta"):
                break
    if recovered:
        assert await graph.arecover(THREAD)
        await graph.ainvoke(None, THREAD)
    else:
        await graph.asettle(THREAD)
    state = await graph.aget_state(THREAD)
    _, paid, mailed = state.values["messages"]
    assert (started, paid.text, mailed.text == "sent", state.next) == (
        ["pay"],
        IN_DOUBT,
        recovered,
        (),
    )
