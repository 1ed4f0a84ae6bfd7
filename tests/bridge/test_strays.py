"""The parallel calls of a `ToolNode`, which LangGraph leaves running, and the loop's executor."""

import asyncio
from contextlib import suppress

import anyio
import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt
from support import collect

from anabranch.integrations.langgraph import from_langgraph

THREAD = {"configurable": {"thread_id": "1"}}


def calling(*tools):
    calls = [{"id": tool.__name__, "name": tool.__name__, "args": {}} for tool in tools]
    builder = StateGraph(MessagesState).add_node(ToolNode(tools)).add_edge(START, "tools")
    graph = from_langgraph(builder.compile(InMemorySaver()))
    return graph, {"messages": [AIMessage("", tool_calls=calls)]}


@pytest.mark.parametrize("watched", [True, False])
async def test_a_pause_waits_for_the_other_calls_and_keeps_their_results(watched):
    asked = asyncio.Event()

    async def pay():
        """Pays."""
        await asked.wait()
        await asyncio.sleep(0.05)  # longer than LangGraph takes to pause
        return "paid"

    async def refund():
        """Asks first."""
        asked.set()
        return interrupt("Refund?")

    graph, input = calling(pay, refund)
    if watched:
        async with graph.stream_events(input, THREAD) as run:
            calls = {call.tool_name: call.status for call in await collect(run.tool_calls)}
        assert calls == {"pay": "completed", "refund": "interrupted"}
    else:
        await graph.ainvoke(input, THREAD)
    state = await graph.aget_state(THREAD)
    assert (state.values["messages"][-1].text, len(state.interrupts)) == ("paid", 1)


@pytest.mark.parametrize("ending", ["stop", "failure", "stop at a pause"])
async def test_the_other_calls_are_cancelled_once_and_joined(ending):
    started, cleaned = asyncio.Event(), []

    async def slow():
        """Takes long to clean up."""
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            cleaned.append(True)

    async def quick():
        """Ends first."""
        await started.wait()
        if ending == "failure":
            raise KeyError("boom")
        get_stream_writer()("both run")
        await asyncio.Event().wait() if ending == "stop" else interrupt("Go on?")

    graph, input = calling(slow, quick)
    with suppress(KeyError):
        async with graph.stream_events(input, THREAD) as run:
            await anext(aiter(run.custom))
    assert cleaned == [True]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_loop_is_left_as_it_was_after_the_last_run(anyio_backend):
    async def stuck():
        """Never ends."""
        get_stream_writer()("started")
        await anyio.sleep_forever()

    def plain():
        """Ends at once."""

    loop = asyncio.get_running_loop()
    original = loop.run_in_executor
    (outer, first), (inner, second) = calling(stuck), calling(plain)
    async with outer.stream_events(first, THREAD) as run:
        await anext(aiter(run.custom))
        await inner.ainvoke(second, THREAD)
        assert loop.run_in_executor != original
    assert loop.run_in_executor == original
    assert "run_in_executor" not in vars(loop)
