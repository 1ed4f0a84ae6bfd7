"""Where a projection's items wait for its readers.

Items go into a batch: a list that all readers share. Each reader has an index into the batch
that it is on, and gets later ones by a memory object stream. The newest batch is sent while
still empty and then grows, so no item waits for a batch to fill, and a push costs the same
for one reader as for a hundred. Nobody blocks in the stream's `receive()`, which can lose
an item to a native cancellation: readers wait on a signal, then take without waiting.
"""

import math
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any

from anyio import (
    ClosedResourceError,
    Event,
    Semaphore,
    create_memory_object_stream,
    current_time,
    move_on_after,
)
from anyio.lowlevel import checkpoint_if_cancelled
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from anabranch._protocol.errors import ReaderLagged, RunAborted
from anabranch._stream.flow import Flow

type _Ends = tuple[MemoryObjectSendStream[list[Any]], MemoryObjectReceiveStream[list[Any]]]


class Buffer:
    __slots__ = (
        "batch",
        "batch_size",
        "cursors",
        "ended",
        "error",
        "flow",
        "parked",
        "readers",
        "sealed",
        "signal",
        "wakes",
    )

    def __init__(self, flow: Flow, *, replay: bool) -> None:
        self.flow = flow
        self.batch: list[Any] = []
        self.batch_size = math.inf if replay else flow.batch_size
        self.sealed = 0
        self.cursors: list[Cursor] = []
        self.readers = 0
        """Cursors not yet closed, those that read on after the end included."""
        self.parked = 0
        self.signal: Semaphore | None = None
        self.wakes = 0
        self.ended = False
        self.error: BaseException | None = None

    def seal(self) -> None:
        self.sealed += len(self.batch)
        self.batch = []
        for cursor in self.cursors.copy():
            cursor.offer(self.batch)

    def wake(self) -> None:
        if (signal := self.signal) is not None:
            parked, self.parked = self.parked, 0
            self.flow.waiting -= parked
            self.wakes += 1
            while parked:
                signal.release()
                parked -= 1

    async def park(self) -> None:
        """Wait for a push or the end, and sometimes less. Whoever waits here is demand."""
        flow, wakes = self.flow, self.wakes
        if flow.blocking is not None and get_ident() != flow.blocking.thread:
            raise TypeError(
                "This run was entered with `with`, so it is read with `for`. "
                "In async code, enter it with `async with`."
            )
        signal = self.signal
        if signal is None:
            signal = self.signal = Semaphore(0)  # unlike an event, it can be used again
        self.parked += 1
        flow.waiting += 1
        if self.parked == len(self.cursors) and self.batch_size != math.inf:
            self._forget_what_all_have_read()
        if flow.gate is not None:
            flow.open_gate()
        try:
            await signal.acquire()
        finally:
            if self.wakes == wakes:
                self.parked -= 1
                flow.waiting -= 1

    def _forget_what_all_have_read(self) -> None:
        batch = self.batch
        size = len(batch)
        for cursor in self.cursors:
            if cursor.index != size or cursor.batch is not batch:
                return
        batch.clear()
        for cursor in self.cursors:
            cursor.index = 0

    def end(self, error: BaseException | None) -> None:
        self.ended = True
        self.error = error
        for cursor in self.cursors.copy():
            cursor.detach()
        self.wake()

    async def raise_error(self) -> None:
        if self.error is not None:
            # A reader that is being cancelled along with the run should just be cancelled.
            await checkpoint_if_cancelled()
            self.flow.errors_seen.append(self.error)
            raise self.error


class Cursor:
    """One reader's place in a buffer."""

    __slots__ = (
        "__weakref__",
        "_caught_up",
        "_ends",
        "_leftover",
        "_passed",
        "batch",
        "buffer",
        "index",
        "reader",
        "refusal",
    )

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.batch = buffer.batch
        self.index = 0
        self.reader: Callable[[], object] = lambda: True
        """A weak reference, once there is a reader: `break` drops one without closing it."""
        self.refusal: Exception | None = None
        self._passed = buffer.sealed
        self._ends: _Ends | None = None
        """Its stream, made with the second batch: a reader that keeps up never has one."""
        self._leftover: deque[list[Any]] | None = None
        self._caught_up: Event | None = None
        buffer.readers += 1
        if not buffer.ended:
            buffer.cursors.append(self)
        buffer.flow.cursors.add(self)
        if buffer.flow.discarding:
            self.discard()

    async def fill(self) -> bool:
        """Wait until there is an item at `index`. False at the end."""
        buffer = self.buffer
        while self.index >= len(self.batch):
            if self.refusal is not None:
                raise self.refusal
            if self.batch is not buffer.batch and self.next_batch():
                await buffer.flow.checkpoint()
            elif buffer.ended:
                try:
                    await buffer.raise_error()
                except StopAsyncIteration as error:
                    raise not_the_end(error) from error
                return False
            else:
                await buffer.park()
        return True

    def next_batch(self) -> bool:
        if self.batch is self.buffer.batch or self.refusal is not None:
            return False
        self._passed += len(self.batch)
        if self._leftover:
            self.batch = self._leftover.popleft()
        elif self._ends is not None:
            self.batch = self._ends[1].receive_nowait()
        self.index = 0
        if self._caught_up is not None and not self._too_far_behind():
            self._caught_up.set()
        return True

    def offer(self, batch: list[Any]) -> None:
        if self.reader() is None:
            self.close()
            return
        if self._ends is None:
            self._ends = create_memory_object_stream[list[Any]](math.inf)
        self._ends[0].send_nowait(batch)
        if self._caught_up is None and self._too_far_behind():
            flow = self.buffer.flow
            self._caught_up = flow.new_signal()
            flow.hold()
            flow.credit = 0
            flow.group.start_soon(self._hold_source)

    def _too_far_behind(self) -> bool:
        buffer = self.buffer
        backlog = buffer.sealed + len(buffer.batch) - self._passed - self.index
        return backlog > buffer.flow.limits.max_backlog

    async def _hold_source(self) -> None:
        """Keep the gate shut while this reader catches up, unless it has stopped reading."""
        buffer, flow = self.buffer, self.buffer.flow
        timeout = flow.limits.stall_timeout
        taken, sealed, since = self._passed + self.index, buffer.sealed, current_time()
        try:
            while self in buffer.cursors and self._too_far_behind():
                self._caught_up = flow.new_signal()
                with move_on_after(min(max(timeout / 8, 0.001), 0.25)):
                    await self._caught_up.wait()
                # A pause harms nobody unless another reader waits or the backlog grows.
                harmless = not flow.waiting and buffer.sealed == sealed
                if self.reader() is None:
                    self.close()
                elif harmless or self._passed + self.index != taken:
                    taken, sealed, since = self._passed + self.index, buffer.sealed, current_time()
                elif current_time() - since >= timeout and self in buffer.cursors:
                    self.close(_lagged(flow))
        finally:
            self._caught_up = None
            flow.release()

    def detach(self) -> None:
        """Close both ends of the stream. What was in it stays readable."""
        self.buffer.cursors.remove(self)
        if self._ends is not None:
            with self._ends[0], self._ends[1] as receive:
                count = receive.statistics().current_buffer_used
                self._leftover = deque(receive.receive_nowait() for _ in range(count))
        if self._caught_up is not None:
            self._caught_up.set()

    def discard(self) -> None:
        self.close(RunAborted("The run was stopped, and what had not been read was discarded."))

    def close(self, refusal: Exception | None = None) -> None:
        if self.refusal is not None:
            return
        buffer = self.buffer
        if self in buffer.cursors:
            self.detach()
        self.refusal = refusal or ClosedResourceError("This reader is closed.")
        self.batch = []
        self._leftover = None
        buffer.readers -= 1
        if not buffer.readers and buffer.batch_size != math.inf:
            buffer.batch = []
        buffer.wake()


def not_the_end(error: Exception) -> RuntimeError:
    """Stands in for a failure that a reader would take for a clean end."""
    return RuntimeError(f"The run failed with {type(error).__name__}.")


def _lagged(flow: Flow) -> ReaderLagged:
    limits = flow.limits
    return ReaderLagged(
        f"This reader fell more than {limits.max_backlog} items behind and took none for "
        f"{limits.stall_timeout} s, so it was cut off to let the run go on. Read it in a task "
        "of its own, close it when you are done with it, or raise Limits(max_backlog=...)."
    )
