"""Opens a model SDK's stream, feeds it to a decoder, and closes it whatever happens."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from inspect import isawaitable, iscoroutine
from time import time
from typing import Any

from anyio import CancelScope

from anabranch import Message, Reply, SourceError, stream_message
from anabranch.integrations._events import aread, read

type SyncSource = AbstractContextManager[Any]
type AsyncSource = AbstractAsyncContextManager[Any] | Awaitable[AbstractAsyncContextManager[Any]]

_ENDINGS = {
    "stop": ("stop", "end_turn", "stop_sequence", "eos"),
    "tool_call": ("tool_calls", "tool_use", "function_call"),
    "length": ("length", "max_tokens", "max_output_tokens"),
    "context_exceeded": ("model_context_window_exceeded", "model_length"),
    "content_filter": (
        *("content_filter", "content_filtered", "guardrail_intervened"),
        *("safety", "recitation", "blocklist", "prohibited_content", "spii"),
        *("image_safety", "image_prohibited_content", "image_recitation", "model_armor"),
        "sensitive",
    ),
    "refusal": ("refusal",),
    "paused": ("pause_turn", "compaction"),
    "incomplete": (
        *("error", "abort", "server_timeout", "insufficient_system_resource", "network_error"),
        *("malformed_function_call", "function_call_filter"),
    ),
}
"""The providers' words for why a reply ended, under ours. Servers borrow each other's."""

_NORMALIZED = {word: ours for ours, words in _ENDINGS.items() for word in words}
_MISREADINGS = AttributeError, LookupError, TypeError


class Decoder:
    """Writes the events of one wire format to a reply. It does no I/O."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.finished = False
        self.refused = False

    def feed(self, event: Any) -> None:
        """Take the next event. An SDK's comes as the JSON object that the server sent."""
        raise NotImplementedError

    def take(self, event: Any) -> None:
        """`feed`, with a clear error for an event whose fields are missing or of the wrong type."""
        try:
            self.feed(event)
        except _MISREADINGS as error:
            raise SourceError(f"The model sent a malformed event: {event!r:.300}") from error

    def end(self) -> None:
        """`check_finished`, likewise: some fields are read only once all have come."""
        try:
            self.check_finished()
        except _MISREADINGS as error:
            raise SourceError(f"The model's stream has a malformed field: {error}") from error

    def ended_by(self, reason: str, otherwise: str = "other") -> None:
        """Record the provider's finish reason. `otherwise` stands for a word that is not known."""
        word = reason.lower().partition(":")[0]  # Gemini adds its own, after a colon
        normalized = "refusal" if self.refused else _NORMALIZED.get(word, otherwise)
        self.reply.finish_reason(reason, normalized)

    def check_finished(self) -> None:
        """Called once, when the stream has ended."""
        if not self.finished:
            raise ConnectionError("The model's stream ended before its reply did.")


def counts(**details: int | None) -> dict[str, int]:
    """The usage details that the server reported."""
    return {name: count for name, count in details.items() if count is not None}


async def drive(source: AsyncSource, decode: Callable[[Reply], Decoder], hidden: bool) -> Message:
    now = time()
    stream = await source if isawaitable(source) else source
    if not isinstance(stream, AbstractAsyncContextManager):
        raise _not_a_stream(stream)
    opened = await stream.__aenter__()
    try:
        async with stream_message(hidden=hidden, requested_at=now) as reply:
            decoder = decode(reply)
            await aread(_beneath(stream, opened), decoder.take, reply.ready)
            decoder.end()
    finally:
        with CancelScope(shield=True):
            await stream.__aexit__(*sys.exc_info())
    return reply.message


def drive_sync(source: SyncSource, decode: Callable[[Reply], Decoder], hidden: bool) -> Message:
    if not isinstance(source, AbstractContextManager):
        raise _not_a_stream(source)
    now = time()
    with source as opened, stream_message(hidden=hidden, requested_at=now) as reply:
        decoder = decode(reply)
        read(_beneath(source, opened), decoder.take)
        decoder.end()
    return reply.message


def _beneath(source: object, opened: Any) -> Any:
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
