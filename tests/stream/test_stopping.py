"""What is left of a run that was stopped: its usage, and on request none of its items."""

import anyio
import pytest
from support import chain, collect

from anabranch import RunAborted, StreamTransformer, get_stream_writer, smooth, stream_message


async def talk(state):
    async with stream_message() as reply:
        reply.usage(5, 2)
        for n in range(600):  # several batches
            await reply.text(f"{n} ")
    get_stream_writer()("said")


async def stall(state):
    async with stream_message() as reply:
        reply.usage(100, 1)
        await reply.text("Well ")
        get_stream_writer()("stalled")
        await anyio.sleep_forever()


async def break_off(state):
    async with stream_message(hidden=True) as reply:
        reply.usage(100, 1)
        raise ConnectionError


class Slow(StreamTransformer):
    def init(self):
        return {}

    async def aprocess(self, event):
        await anyio.lowlevel.checkpoint()
        return True


@pytest.mark.parametrize("transformers", [[], [smooth()], [Slow]])
async def test_usage_of_a_stopped_run_includes_the_cut_reply_of_a_subgraph(transformers):
    graph = chain(talk=talk, inner=chain(stall=stall).compile()).compile()
    async with graph.stream_events({}, transformers=transformers) as run:
        assert run.usage.so_far["total_tokens"] == 0
        inner = await anext(aiter(run.subgraphs))
        assert await anext(aiter(inner.custom)) == "stalled"
        earlier = run.usage.so_far
        await run.abort()
    assert earlier["total_tokens"] == 7
    assert run.usage.so_far == {"input_tokens": 105, "output_tokens": 3, "total_tokens": 108}
    assert inner.usage.so_far["total_tokens"] == 101
    with pytest.raises(RunAborted):
        await run.usage


def test_usage_of_a_failed_sync_run():
    graph = chain(talk=talk, break_off=break_off).compile()
    with graph.stream_events({}) as run, pytest.raises(ConnectionError):
        list(run.values)
    assert run.usage_so_far["total_tokens"] == 108


@pytest.mark.parametrize("transformers", [[], [smooth()]])
@pytest.mark.parametrize("completed", [False, True])
async def test_discard_ends_every_kind_of_reader(completed, transformers):
    nodes = {"talk": talk, "inner": chain(talk=talk).compile()}
    graph = chain(**nodes, **({} if completed else {"stall": stall})).compile()
    async with graph.stream_events({}, transformers=transformers) as run:
        first, second = run.tokens.tee(2)
        mixed, raw = run.interleave("values", "updates"), run.map(str)
        message = await anext(aiter(run.messages))
        text = aiter(message.text)
        inner = await anext(aiter(run.subgraphs))
        below = aiter(inner.tokens)
        await inner.output
        if completed:
            await run.output
        readers = [first, second.batches(), mixed, raw, text, below]
        await anext(first), await anext(text)
        inner.abort(discard=True)
        opened_late = [aiter(message.text), aiter(run.custom), inner.interleave("values")]
        for reader in (*readers, *opened_late):
            with pytest.raises(RunAborted, match="discarded"):
                await anext(reader)
        assert (await message.text).endswith("599 ")
    assert run.status == ("completed" if completed else "cancelled")


async def test_discard_wakes_a_reader_before_the_graph_has_stopped():
    released = anyio.Event()

    async def linger(state):
        with anyio.CancelScope(shield=True):
            get_stream_writer()("started")
            await released.wait()

    async def listen():
        with pytest.raises(RunAborted, match="discarded"):
            await collect(run.tokens)
        released.set()

    graph = chain(linger=linger).compile()
    async with graph.stream_events({}) as run, anyio.create_task_group() as group:
        group.start_soon(listen)
        await anext(aiter(run.custom))
        await anyio.wait_all_tasks_blocked()
        run.abort(discard=True)


@pytest.mark.parametrize("discard", [False, True])
def test_a_sync_reader_gets_what_was_waiting_unless_it_is_discarded(discard):
    heard = []
    with chain(talk=talk, stall=stall).compile().stream_events({}) as run:
        tokens = iter(run.tokens)
        assert "stalled" in run.custom
        with pytest.raises(RunAborted):
            for token in tokens:
                heard.append(token)
                run.abort(discard=discard)
    assert len(heard) == (1 if discard else 601)
