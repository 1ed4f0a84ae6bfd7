"""Every reader is fed by an anyio memory object stream, and behaves like one."""

from contextlib import suppress

import anyio
import pytest
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from support import chain, collect

from anabranch import SyncChatModelStream, get_stream_writer, stream_message


def counting(count, error=None):
    async def node(state):
        async with stream_message() as reply:
            for n in range(count):
                await get_stream_writer().send(n)
                await reply.text(str(n))
        if error is not None:
            raise error

    return chain(node=node).compile().stream_events({})


@pytest.mark.parametrize("count", [1, 700])
@pytest.mark.parametrize("late", [False, True])
async def test_a_reader_gets_what_its_stream_delivers_and_nothing_else(count, late, monkeypatch):
    real = MemoryObjectReceiveStream.receive_nowait
    monkeypatch.setattr(
        MemoryObjectReceiveStream, "receive_nowait", lambda self: [f"<{n}>" for n in real(self)]
    )
    async with counting(count) as run:
        early = () if late else run.custom.tee(2)
        await run.output
        for reader in early or run.custom.tee(2):
            assert await collect(reader) == [f"<{n}>" for n in range(count)]


async def test_a_reader_has_its_stream_from_the_moment_it_opens(monkeypatch):
    streams, real = set(), MemoryObjectSendStream.send_nowait
    monkeypatch.setattr(
        MemoryObjectSendStream,
        "send_nowait",
        lambda self, batch: streams.add(self) or real(self, batch),
    )
    async with counting(0) as run:
        readers = run.custom.tee(3)
        assert [stream.statistics().open_receive_streams for stream in streams] == [1] * 3
        assert await collect(readers[0]) == []
    ends = [stream.statistics() for stream in streams]
    assert [(end.open_send_streams, end.open_receive_streams) for end in ends] == [(0, 0)] * 3


@pytest.mark.parametrize("kept", ["custom", "text"])
@pytest.mark.parametrize("before", [0, 10])
async def test_a_reader_of_ready_items_notices_cancellation_within_a_batch(kept, before):
    async with counting(2000) as run:
        await run.output
        reader = aiter(run.custom if kept == "custom" else (await run.messages.receive()).text)
        got = [await anext(reader) for _ in range(before)]
        with anyio.CancelScope() as scope:
            scope.cancel()
            async for item in reader:
                got.append(item)
        assert len(got) == (256 if before else 0)
        assert list(map(int, got + await collect(reader))) == list(range(2000))


@pytest.mark.parametrize("error", [None, ValueError("boom")])
async def test_polling_alone_drives_a_run(error):
    got = []
    async with counting(3000, error) as run:
        with pytest.raises(anyio.EndOfStream if error is None else ValueError):
            while True:
                try:
                    got.append(run.custom.receive_nowait())
                except anyio.WouldBlock:
                    await anyio.lowlevel.checkpoint()
    assert got == list(range(3000))


async def test_statistics_count_items():
    async with counting(600) as run:
        ahead, behind = run.custom.tee(2)
        assert ahead.statistics() == (0, 100_000, 1, 1, 0, 0)
        await run.output
        assert [ahead.receive_nowait() for _ in range(300)] == list(range(300))
        assert ahead.statistics() == (300, 100_000, 0, 1, 0, 0)
        assert ahead.batches().receive_nowait() == list(range(300, 600))
        assert behind.statistics().current_buffer_used == 600
        behind.close()
        assert behind.statistics() == (0, 100_000, 0, 0, 0, 0)
        with pytest.raises(anyio.ClosedResourceError):
            behind.receive_nowait()


def test_a_sync_reader_can_be_polled():
    with counting(1) as run:
        message = None
        while message is None:
            with suppress(anyio.WouldBlock):
                message = run.messages.receive_nowait()
        assert isinstance(message, SyncChatModelStream)
        assert [payload["event"] for payload in message][-1] == "message-finish"
