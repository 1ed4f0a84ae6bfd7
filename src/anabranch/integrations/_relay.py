"""Opens a model SDK's stream, feeds it to a decoder, and closes it whatever happens."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from inspect import isawaitable, iscoroutine
from typing import Any

from anyio import CancelScope

from anabranch import Message, Reply, stream_message

type SyncSource = AbstractContextManager[Any]
type AsyncSource = AbstractAsyncContextManager[Any] | Awaitable[AbstractAsyncContextManager[Any]]


class Decoder:
    """Writes the events of one wire format to a reply. It does no I/O."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.finished = False

    def feed(self, event: Any) -> None:
        raise NotImplementedError

    def check_finished(self) -> None:
        if not self.finished:
            raise ConnectionError("The model's stream ended before its reply did.")


def counts(**details: int | None) -> dict[str, int]:
    """The usage details that the server reported."""
    return {name: count for name, count in details.items() if count is not None}


async def drive(source: AsyncSource, decode: Callable[[Reply], Decoder], hidden: bool) -> Message:
    stream = await source if isawaitable(source) else source
    if not isinstance(stream, AbstractAsyncContextManager):
        raise _not_a_stream(stream)
    events = _events(stream, await stream.__aenter__())
    try:
        async with stream_message(hidden=hidden) as reply:
            decoder = decode(reply)
            # `async for` would start one more generator, which closing the stream leaves open.
            while (event := await anext(events, None)) is not None:
                decoder.feed(event)
                await reply.ready()
            decoder.check_finished()
    finally:
        with CancelScope(shield=True):
            await stream.__aexit__(*sys.exc_info())
    return reply.message


def drive_sync(source: SyncSource, decode: Callable[[Reply], Decoder], hidden: bool) -> Message:
    if not isinstance(source, AbstractContextManager):
        raise _not_a_stream(source)
    with source as opened, stream_message(hidden=hidden) as reply:
        decoder = decode(reply)
        for event in _events(source, opened):
            decoder.feed(event)
        decoder.check_finished()
    return reply.message


def _events(source: object, opened: Any) -> Any:
    # A `.stream()` helper assembles the reply a second time, and raises on bad argument JSON.
    # Unless the caller opened it, and so may ask it for its result, read what lies beneath.
    return opened if opened is source else getattr(opened, "_raw_stream", opened)


def _not_a_stream(value: object) -> TypeError:
    if iscoroutine(value):
        value.close()
    return TypeError(
        f"Cannot relay a {type(value).__name__}. Give `create(..., stream=True)` or `stream(...)`: "
        "an async client's to `await relay()`, a sync client's to `relay_sync()`."
    )
