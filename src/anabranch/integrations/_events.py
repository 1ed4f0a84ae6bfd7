"""Reads a model SDK's stream as plain dicts, one for each event.

An SDK spends most of a turn on making an object of each event, so this reads the bytes of its
response instead. When the server reports an error, or the connection breaks, the SDK is handed
just that to read, and so raises what it always would.

An HTTP client hands over a burst one event at a time. Taking each through every layer in turn
costs a third more than taking many through one layer after another, so an async stream's chunks
are held while more are at hand. None is held across a wait, which is when readers run.
"""

import json
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import closing
from types import coroutine
from typing import Any

from anyio import CancelScope, current_time
from jiter import from_json

from anabranch import SourceError

type Event = dict[str, Any]
type Take = Callable[[Any], None]
type Ready = Callable[[], Awaitable[None]]

DONE: Event = {"type": "[DONE]"}
"""Stands for the line with which Chat Completions ends a stream."""

_SDK_STREAMS = ("openai", "anthropic")
_SECONDS_TO_DRAIN = 0.1
_BATCH_BYTES = 16 * 1024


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
        try:
            event = json.loads(data.decode())
        except RecursionError:
            raise SourceError("The model sent an event that is nested too deeply.") from None
    return event if isinstance(event, dict) else {}


def read(stream: Any, take: Take) -> None:
    """Give `take` each event of a sync client's stream."""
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
                    for event in framing.feed(chunk):
                        take(event)
        if framing.done:
            return
        stream.response.iter_bytes = framing.replay
    for made in stream:
        take(_as_dict(made))


async def aread(stream: Any, take: Take, ready: Ready) -> None:
    """Give `take` each event of an async client's stream. `ready` waits for its readers."""
    if _has_unread_bytes(stream):
        framing = _Framing()
        await _Batches(framing, take, ready).read(stream.response)
        if not framing.fault:
            return
        stream.response.aiter_bytes = framing.areplay
    # `async for` would start one more generator, which closing the stream leaves open.
    while (made := await anext(stream, None)) is not None:
        take(_as_dict(made))
        await ready()


class _Batches:
    """Holds a response's bytes until they fill a batch, or the task is about to wait."""

    def __init__(self, framing: _Framing, take: Take, ready: Ready) -> None:
        self._framing, self._take, self._ready = framing, take, ready
        self._held = bytearray()
        self._reading = CancelScope()
        self._raised: BaseException | None = None
        self._over = False

    async def read(self, response: Any) -> None:
        chunks = response.aiter_bytes()
        try:
            with self._reading:
                await _before_each_wait(self._gather(chunks), self._flush)
        finally:
            with CancelScope(shield=True):
                await chunks.aclose()
        if self._raised is not None:
            raise self._raised

    async def _gather(self, chunks: AsyncIterator[bytes]) -> None:
        held, ready, broken = self._held, self._ready, None
        try:
            async for chunk in chunks:
                if not held:  # it was flushed while this chunk was awaited
                    await ready()
                held += chunk
                while len(held) >= _BATCH_BYTES:
                    self._flush()
                    if self._reading.cancel_called:
                        return
                    await ready()
        except Exception as error:
            broken = error
        self._flush()
        if not self._over:
            self._framing.fault = broken

    def _flush(self) -> None:
        """This can run in the middle of the client's read, so it cancels that, and never raises."""
        if not self._held:
            return
        batch = bytes(self._held[:_BATCH_BYTES])
        del self._held[:_BATCH_BYTES]
        if self._over:
            return
        framing, take = self._framing, self._take
        try:
            for event in framing.feed(batch):
                take(event)
        except BaseException as error:
            self._raised = error
        if self._raised is not None or framing.fault:
            self._over = True
            self._reading.cancel()
        elif framing.done:  # a connection is used again only if its response was read to the end
            self._over = True
            self._reading.deadline = current_time() + _SECONDS_TO_DRAIN


@coroutine
def _before_each_wait(work: Coroutine[Any, Any, None], call: Callable[[], None]) -> Generator[Any]:
    """Await `work`, and `call` whenever it is about to let other tasks run."""
    resume: Callable[[Any], Any] = work.send
    answer: Any = None
    while True:
        try:
            wait = resume(answer)
        except StopIteration:
            return
        call()
        try:
            resume, answer = work.send, (yield wait)
        except BaseException as error:
            resume, answer = work.throw, error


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
