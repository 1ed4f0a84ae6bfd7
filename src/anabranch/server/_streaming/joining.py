"""Streams a logged run from the log, in any format, on whichever worker the client has reached.

An encoder has state, so a follower reads the log from its start. It counts the frames that it
makes, and sends those after the client's cursor. Any worker so gives a frame the same number.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from anyio import CancelScope, get_cancelled_exc_class
from anyio.lowlevel import checkpoint
from starlette.types import Receive, Scope, Send

from anabranch._wire.entries import EntryReader, Opening
from anabranch.server._errors import WORKER_LOST, logger
from anabranch.server._formats.encoder import Encoder, Ending
from anabranch.server._http.sse import EventResponse, EventStream, despite_cancellation
from anabranch.server._log.interface import EventLog, FramesGone
from anabranch.server._privacy.tool_errors import FAILURE
from anabranch.server._runner.admission import Admission
from anabranch.server._runner.pump import broken

_BATCH = 2**16
"""Characters of frames to make at a time. A few entries can stand for many whole states."""


class FrameSink(Protocol):
    """Where a follower writes: an `EventStream`, or one run's part of a thread's stream."""

    last_id: int
    closed: bool

    async def write(self, frames: Sequence[str], *, last: bool = False) -> None: ...

    def break_off(self, frames: Iterable[str]) -> None: ...


class LogFollower:
    """Turns a run's log into one client's frames. It holds its place, so it can stop and go on."""

    def __init__(self, log: EventLog, run_id: str, encoder: Encoder) -> None:
        self.encoder = encoder
        self._log = log
        self._run_id = run_id
        self._reader = EntryReader()
        self._entries_read = 0
        self._batches: Iterator[list[str]] = iter(())
        self._ready: list[str] = []
        self._number = 0
        """Of the frame before those that are ready."""
        self._first = 0
        self._read_all = self._ended = False

    async def skip_to(self, cursor: int) -> None:
        """Pass over the frames that the client has. Raises `FramesGone` if it has others.

        A client of a log that a crash has lost starts on this one, if that will put it right.
        """
        while self._number + len(self._ready) < cursor and await self._make_more(wait=False):
            self._number, self._ready = self._skipping(cursor)
        starts_again = cursor < self._first and self.encoder.restates
        if cursor and self._number != cursor and not starts_again:
            raise FramesGone(f"The log of this run does not have the events after {cursor}.")

    def _skipping(self, cursor: int) -> tuple[int, list[str]]:
        count = max(0, min(cursor - self._number, len(self._ready)))
        return self._number + count, self._ready[count:]

    async def follow(self, stream: FrameSink) -> None:
        try:
            while not stream.closed:
                if self._ready or self._ended:
                    frames, self._ready = self._ready, []
                    stream.last_id, self._number = self._number, self._number + len(frames)
                    await stream.write(frames, last=self._ended)
                elif not await self._make_more(wait=True):
                    stream.break_off(broken(self.encoder, *WORKER_LOST))
        except FramesGone as error:
            stream.break_off(broken(self.encoder, "FramesGone", str(error)))
        except Exception as error:
            logger.exception("A run's log could not be streamed")
            stream.break_off(broken(self.encoder, type(error).__name__, FAILURE))

    async def follow_through_shutdown(self, stream: EventStream) -> None:
        """A run on this server ends in the grace period. For any other, the client reconnects."""
        try:
            await self.follow(stream)
        except get_cancelled_exc_class():
            await despite_cancellation(lambda: self.follow(stream))
            raise

    async def _make_more(self, *, wait: bool) -> bool:
        """False if the log has no more."""
        if (batch := next(self._batches, None)) is not None:
            self._ready += batch
            await checkpoint()
        elif not self._read_all:
            entries, self._read_all, _ = await self._log.read(
                self._run_id, self._entries_read, wait=wait
            )
            self._entries_read += len(entries)
            self._batches = self._encode(entries)
            self._ready += next(self._batches, ())
            return bool(entries)
        return batch is not None

    def _encode(self, entries: Sequence[str]) -> Iterator[list[str]]:
        encoder, batch, size = self.encoder, [], 0
        frames: Iterable[str]
        for item in self._reader.read(entries):
            if isinstance(item, dict):
                frames = encoder.encode(item)
            elif isinstance(item, Opening):
                self._number = self._first = item.first
                frames = encoder.start()
            elif isinstance(item, Ending):
                self._ended, frames = True, encoder.end(item)
            for frame in frames:
                batch.append(frame)
                size += len(frame)
            if size > _BATCH:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


class JoinResponse(EventResponse):
    """What a follower has left to give."""

    def __init__(self, follower: LogFollower, admission: Admission, heartbeat: float) -> None:
        super().__init__(follower.encoder.headers, heartbeat)
        self._admission = admission
        self._follower = follower

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream, following = EventStream(self, receive, send), CancelScope()
        stream.put(())  # the headers, even if the run is silent

        async def follow() -> None:
            with following:
                await self._follower.follow_through_shutdown(stream)

        with self._admission.join_slot():
            await stream.serve(follow, following.cancel)
