"""Iteration raises what ends the run. A result raises whatever ended it."""

from contextlib import suppress

import anyio
import pytest
from support import State, chain, collect, parallel

from anabranch import (
    START,
    RetryPolicy,
    RunAborted,
    SourceError,
    StateGraph,
    StreamTransformer,
    project,
    stream_message,
)


class Awaiting(StreamTransformer):
    def init(self):
        return {}

    async def aprocess(self, event):
        await anyio.lowlevel.checkpoint()
        return True


@pytest.fixture(params=[[], [Awaiting]], ids=["process", "aprocess"])
def transformers(request):
    return request.param


def speaker(text, error=None, depth=0):
    """A node that says `text`, `depth` subgraphs down."""

    async def speak(state):
        async with stream_message() as reply:
            await reply.text(text)
            if error is not None:
                raise error

    return speak if not depth else chain(inner=speaker(text, error, depth - 1)).compile().ainvoke


async def read(run, depth, heard):
    """The plain nested loop, with no error handling."""
    if depth:
        async for child in run.subgraphs:
            await read(child, depth - 1, heard)
        return
    async for message in run.messages:
        heard.append(message)
        async for _ in message.text:
            pass
        async for _ in message:
            pass


@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("rescue", ["retry", "fallback", "catch"])
async def test_a_failure_that_the_graph_survives_ends_its_iterators(
    rescue, depth, transformers, raises_its
):
    error, heard = ConnectionError("dropped"), []
    attempts = [speaker("good", None, depth), speaker("bad", error, depth)]

    async def node(state):
        if rescue != "retry":
            with suppress(ConnectionError):
                await attempts.pop()({})
        if rescue != "catch":
            await attempts.pop()({})
            # The second attempt is read while its task still runs.
            while len(heard) < 2:
                await anyio.lowlevel.checkpoint()

    policy = RetryPolicy(initial_interval=0, jitter=False)
    graph = StateGraph(State).add_node(node, retry_policy=policy).add_edge(START, "node").compile()
    async with graph.stream_events({}, transformers=transformers) as run:
        await read(run, depth, heard)
        assert [m.status for m in heard] == ["failed", "completed"][: 1 + (rescue != "catch")]
        for result in (heard[0].text, heard[0].output):
            with raises_its(ConnectionError):
                await result
    assert run.status == "completed"


async def test_a_survived_subgraph_has_no_output(transformers, raises_its):
    async def node(state):
        with suppress(ValueError):
            await speaker("bad", ValueError("boom"), 1)({})

    async with chain(node=node).compile().stream_events({}, transformers=transformers) as run:
        child = await run.subgraphs.receive()
        assert [token.text for token in await collect(child.tokens)] == ["bad"]
        assert (await collect(child))[-1]["params"]["data"]["event"] == child.status == "failed"
        with raises_its(ValueError, match="boom"):
            await child.output


async def test_a_reply_that_timed_out_ends_its_iterators(transformers):
    async def node(state):
        with anyio.CancelScope() as deadline:
            async with stream_message() as reply:
                await reply.text("slow")
                deadline.cancel()
                await anyio.sleep_forever()

    async with chain(node=node).compile().stream_events({}, transformers=transformers) as run:
        await read(run, 0, heard := [])
        with pytest.raises(RunAborted):
            await heard[0].text
    assert (heard[0].status, run.status) == ("cancelled", "completed")


@pytest.mark.parametrize("depth", [0, 2])
async def test_a_failure_that_ends_the_run_is_raised_by_its_iterators(
    depth, transformers, raises_its
):
    error, wrapper, failed, spoken = ValueError("boom"), KeyError(), anyio.Event(), anyio.Event()

    async def node(state):
        try:
            await speaker("bad", error, depth)({})
        except ValueError:
            failed.set()
            await spoken.wait()
            raise wrapper from error

    async def sibling(state):
        await failed.wait()
        await speaker("this is no sign that the other goes on")({})
        spoken.set()

    graph = parallel(node=node, sibling=sibling).compile()
    async with graph.stream_events({}, transformers=transformers) as run:
        handle = run
        for _ in range(depth):
            handle = await handle.subgraphs.receive()
        message = await handle.messages.receive()
        with pytest.raises(KeyError):
            await collect(message.text)
        with raises_its(ValueError, match="boom"):
            await message.text


@pytest.mark.parametrize("fatal", [False, True])
async def test_the_deltas_of_a_failed_call(fatal):
    async def parts():
        for fields in (
            {"event": "tool-started", "tool_name": "look"},
            {"event": "tool-output-delta", "delta": 1},
            {"event": "tool-error", "message": "no luck"},
        ):
            yield {"type": "tools", "ns": (), "data": {"tool_call_id": "c", **fields}}
        if fatal:
            raise KeyError

    async with project(parts()) as run:
        call = await run.tool_calls.receive()
        if fatal:
            with pytest.raises(KeyError):
                await collect(call)
        else:
            assert await collect(call) == [1]
            events = [e["params"]["data"] async for e in run if e["method"] == "tools"]
            assert [event["tool_name"] for event in events] == ["look"] * 3
        with pytest.raises(SourceError, match="no luck"):
            await call
