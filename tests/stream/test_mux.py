"""The core's own parts, as users meet them."""

import anyio
import pytest
from support import chain, collect

from anabranch import (
    LifecycleTransformer,
    MessagesTransformer,
    RunAborted,
    StreamMux,
    StreamTransformer,
    SubgraphTransformer,
    ValuesTransformer,
    convert_to_protocol_event,
    get_stream_writer,
    stream_message,
    transformer_requires_async,
)


class Idle(StreamTransformer):
    def init(self):
        return {}

    def process(self, event):
        return True


class Awaiting(Idle):
    async def aprocess(self, event):
        await anyio.lowlevel.checkpoint()
        return self.process(event)


def values(data, ns=(), **more):
    return convert_to_protocol_event({"type": "values", "ns": ns, "data": data, **more})


async def test_a_mux_takes_events_by_hand():
    async with StreamMux([ValuesTransformer, SubgraphTransformer, LifecycleTransformer]) as mux:
        mux.push(values(1, timestamp=7))
        await mux.apush(values(2, ns=("child:1",)))
        await mux.aclose()
        assert await collect(mux.extensions["values"]) == [1]
        [child] = await collect(mux.extensions["subgraphs"])
        assert (await collect(child.values), await child.output) == ([2], 2)
        assert len(await collect(mux.extensions["lifecycle"])) == 4
        assert (await collect(mux))[1] == {**values(1, timestamp=7, interrupts=()), "seq": 2}
        with pytest.raises(RuntimeError, match="closed"):
            mux.push(values(3))


@pytest.mark.parametrize("error", [None, ValueError("boom")])
async def test_a_mux_that_was_not_closed_says_why(error):
    async with StreamMux([ValuesTransformer]) as mux:
        if error is not None:
            await mux.afail(error)
            with pytest.raises(ValueError, match="boom"):
                await collect(mux)
    with pytest.raises(RunAborted if error is None else ValueError):
        await collect(mux.extensions["values"])


def test_which_transformers_require_async():
    needy = type("Needy", (Idle,), {"requires_async": True})
    marked = type("Marked", (Awaiting,), {"supports_sync": True})
    kinds = [Idle, MessagesTransformer, marked, Awaiting, needy]
    assert [transformer_requires_async(kind()) for kind in kinds] == [False] * 3 + [True] * 2


async def speak(state):
    get_stream_writer()("note")
    async with stream_message() as reply:
        await reply.text("Hello")


async def test_a_message_can_be_iterated_for_its_events():
    graph = chain(speak=speak).compile()
    async with graph.stream_events({}, transformers=[MessagesTransformer]) as run:
        message = await run.messages.receive()
        events = await collect(message)
        assert events == [e["params"]["data"][0] async for e in run if e["method"] == "messages"]
        assert (events[0]["event"], await collect(message)) == ("message-start", events)


def guarded(base, nested):
    class Guard(base):
        def process(self, event):
            if event["method"] == "custom":
                raise PermissionError("over budget")
            return True

    graph = chain(speak=speak).compile(stream_transformers=[Guard])
    return chain(child=graph).compile() if nested else graph


@pytest.mark.parametrize("nested", [False, True])
async def test_a_compiled_in_guard_holds_under_stream(nested):
    with pytest.raises(PermissionError):
        async with guarded(Idle, nested).stream({}, stream_mode="updates") as chunks:
            await collect(chunks)


@pytest.mark.parametrize("base", [Idle, Awaiting])
def test_a_compiled_in_guard_holds_under_a_sync_stream(base):
    with pytest.raises(PermissionError), guarded(base, True).stream({}) as chunks:
        list(chunks)


async def test_a_cut_reply_counts_its_usage_behind_an_awaiting_filter():
    async def stall(state):
        async with stream_message() as reply:
            reply.usage(3, 4)
            await reply.text("Hel")
            await anyio.sleep_forever()

    graph = chain(child=chain(stall=stall).compile()).compile()
    awaiting_filter = type("Filter", (Awaiting,), {"before_builtins": True})
    async with graph.stream_events({}, transformers=[awaiting_filter]) as run:
        await run.tokens.receive()
    assert run.usage.so_far["total_tokens"] == 7
