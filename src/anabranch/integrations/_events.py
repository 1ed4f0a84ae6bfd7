"""Reads a model SDK's stream as plain dicts, one for each event.

An SDK spends most of a turn on making an object of each event, so this reads the bytes of its
response instead. When the server reports an error, or the connection breaks, the SDK is handed
just that to read, and so raises what it always would.
"""

import json
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import aclosing, closing, suppress
from typing import Any

from anyio import move_on_after
from jiter import from_json

type Event = dict[str, Any]

DONE: Event = {"type": "[DONE]"}
"""Stands for the line with which Chat Completions ends a stream."""

_SDK_STREAMS = ("openai", "anthropic")
_SECONDS_TO_DRAIN = 0.1


class _Framing:
    """Cuts the bytes of server-sent events into events, wherever the chunks happen to end."""

    def __init__(self) -> None:
        self.done = False
        self.fault: bytes | Exception | None = None
        """The event that reports an error, or what broke the connection."""
        self._unended: list[bytes] = []
        self._after_cr = False
        self._at_start = True
        self._name = b""
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterator[Event]:
        for line in self._lines(chunk):
            if line:
                field, _, value = line.partition(b":")
                if field == b"data":
                    if value.startswith((b" [DONE]", b"[DONE]")):
                        self.done = True
                        yield DONE
                        return
                    self._data.append(value.removeprefix(b" "))
                elif field == b"event":
                    self._name = value.removeprefix(b" ")
                elif field == b"error":  # llama.cpp's own field, which a `[DONE]` may follow
                    error = _parse(value)
                    error = error if "error" in error else {"error": error}
                    self.fault = b"event: error\ndata: %b\n\n" % json.dumps(error).encode()
                    return
                continue
            name, lines, self._name, self._data = self._name, self._data, b"", []
            data = b"\n".join(lines)
            event = _parse(data) if data and name != b"error" else {}
            if name == b"error" or event.get("error"):
                self.fault = b"event: %b\ndata: %b\n\n" % (name, b"\ndata: ".join(lines))
                return
            if event:
                yield event

    def _lines(self, chunk: bytes) -> list[bytes]:
        """The lines that `chunk` ends, with CR, LF or both."""
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = None if not chunk or chunk.endswith((b"\n", b"\r")) else lines.pop()
        if lines and self._unended:
            lines[0], self._unended = b"".join([*self._unended, lines[0]]), []
        if lines and self._at_start:
            lines[0], self._at_start = lines[0].removeprefix(BOM_UTF8), False
        if rest:
            self._unended.append(rest)
        return lines

    def replay(self) -> Iterator[bytes]:
        if isinstance(self.fault, Exception):
            raise self.fault
        yield self.fault or b""

    async def areplay(self) -> AsyncIterator[bytes]:
        for chunk in self.replay():
            yield chunk


def _parse(data: bytes) -> Event:
    try:
        event = from_json(data)
    except ValueError:  # jiter refuses half a surrogate pair, and deep nesting
        event = json.loads(data.decode())
    return event if isinstance(event, dict) else {}


def read(stream: Any) -> Generator[Event]:
    """The events of a sync client's stream."""
    if _has_unread_bytes(stream):
        framing = _Framing()
        with closing(stream.response.iter_bytes()) as chunks:
            while not (framing.done or framing.fault):
                try:
                    chunk = next(chunks)
                except StopIteration:
                    return
                except Exception as error:
                    framing.fault = error
                else:
                    yield from framing.feed(chunk)
        if framing.done:
            return
        stream.response.iter_bytes = framing.replay
    yield from map(_as_dict, stream)


async def aread(stream: Any) -> AsyncGenerator[Event]:
    """The events of an async client's stream."""
    if _has_unread_bytes(stream):
        framing = _Framing()
        async with aclosing(stream.response.aiter_bytes()) as chunks:
            while not (framing.done or framing.fault):
                try:
                    chunk = await anext(chunks)
                except StopAsyncIteration:
                    return
                except Exception as error:
                    framing.fault = error
                else:
                    for event in framing.feed(chunk):
                        yield event
            if framing.done:
                # A connection is used again only if its response was read to the end.
                with move_on_after(_SECONDS_TO_DRAIN), suppress(Exception):
                    async for _ in chunks:
                        pass
                return
        stream.response.aiter_bytes = framing.areplay
    # `async for` would start one more generator, which closing the stream leaves open.
    while (made := await anext(stream, None)) is not None:
        yield _as_dict(made)


def _has_unread_bytes(stream: Any) -> bool:
    """Whether the stream is the SDK's own, of server-sent events, with no other reader.

    A wrapper or a tracer must see each object, and Bedrock has a framing of its own.
    """
    if type(stream).__module__ not in _SDK_STREAMS or getattr(stream, "_observer", None):
        return False
    response = stream.response
    half_read = response.is_stream_consumed and not response.is_closed
    return not half_read and "text/event-stream" in response.headers.get("content-type", "")


def _as_dict(event: Any) -> Any:
    if not hasattr(event, "to_dict"):  # not an SDK's, such as a chunk of LangChain's
        return event
    # A `.stream()` helper's events also hold all of the reply so far.
    left_out = {"snapshot", "parsed", "parsed_arguments"}
    return event.model_dump(by_alias=True, exclude_unset=True, exclude=left_out, warnings=False)
