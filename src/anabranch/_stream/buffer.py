"""Where a projection's items wait for its readers.

Every reader has an anyio memory object stream from the moment it opens. The streams carry
batches: lists of items that all the readers of a projection share.

    push ──> [a b c]  [d e f]  [g …        the newest batch is open
                │        │      │
    reader 1    ·        ·      ^          it has received all three, and has an index in the last
    reader 2    ^      queued  queued      two batches still wait in its stream

A batch is sent while still empty and then grows. So no item waits for a batch to fill, and a push
costs the same for one reader as for a hundred. What was kept for a late reader is cut into
batches and sent the same way.

Nobody blocks in the stream's `receive()`, which can lose an item to a native cancellation: a
reader waits on a signal, then takes without waiting. It passes a checkpoint with each batch.

A reader may go on after the run's block, or be dropped unclosed, yet both ends of its stream must
be closed. So when the projection ends, each reader receives all that is left, and keeps it.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

from anyio import (
    ClosedResourceError,
    EndOfStream,
    Event,
    Semaphore,
    WouldBlock,
    create_memory_object_stream,
    current_time,
    move_on_after,
)
from anyio.lowlevel import checkpoint_if_cancelled
from anyio.streams.memory import (
    MemoryObjectReceiveStream,
    MemoryObjectSendStream,
    MemoryObjectStreamStatistics,
)

from anabranch._protocol.errors import ReaderLagged, RunAborted
from anabranch._stream.flow import Flow


class Buffer:
    """The writing side: the open batch, and the cursors that it has been sent to."""

    def __init__(self, flow: Flow, *, replay: bool) -> None:
        self.flow = flow
        self.batch: list[Any] = []
        self.replay = replay
        """Whether its channel keeps every item anyway, so that no reader is a burden."""
        self.max_backlog = math.inf if replay else flow.limits.max_backlog
        self.sealed = 0
        """How many items were in the batches before the open one."""
        self.cursors: list[Cursor] = []
        self.readers = 0
        """Cursors not yet closed, those that read on after the end included."""
        self.parked = 0
        self.signal: Semaphore | None = None
        self.wakes = 0
        self.ended = False
        self.error: BaseException | None = None

    def open(self, count: int, items: Sequence[Any]) -> list[Cursor]:
        """Cursors that start with `items`, of which those in the open batch are the last."""
        size, earlier = self.flow.batch_size, len(items) - len(self.batch)
        batches = [list(items[at : min(at + size, earlier)]) for at in range(0, earlier, size)]
        return [Cursor(self, [*batches, self.batch], earlier) for _ in range(count)]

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
        if not self.replay and self.parked == len(self.cursors):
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

    async def raise_error(self, error: BaseException | None) -> None:
        if error is not None:
            # A reader that is being cancelled along with the run should just be cancelled.
            await checkpoint_if_cancelled()
            self.flow.errors_seen.append(error)
            raise error


class Cursor:
    """One reader's stream, and its place in the batch that it received last."""

    def __init__(self, buffer: Buffer, batches: list[list[Any]], earlier: int) -> None:
        self.buffer = buffer
        self.batch: list[Any] = []
        self.index = 0
        self.reader: Callable[[], object] = lambda: True
        """A weak reference, once there is a reader: `break` drops one without closing it."""
        self.refusal: Exception | None = None
        self._passed = buffer.sealed - earlier
        self._send: MemoryObjectSendStream[list[Any]]
        self._receive: MemoryObjectReceiveStream[list[Any]]
        self._send, self._receive = create_memory_object_stream(math.inf)
        self._queued = len(batches)
        self._leftover: deque[list[Any]] | None = None
        self._caught_up: Event | None = None
        for batch in batches:
            self._send.send_nowait(batch)
        buffer.readers += 1
        buffer.cursors.append(self)
        buffer.flow.cursors.add(self)
        if buffer.flow.discarding:
            self.discard()
        elif buffer.ended:
            self.detach()

    async def fill(self) -> bool:
        """Wait until there is an item at `index`. False at the end."""
        buffer = self.buffer
        while self.index >= len(self.batch):
            if self.refusal is not None:
                raise self.refusal
            if self._queued:
                if self.next_batch():
                    await buffer.flow.checkpoint()
            elif buffer.ended:
                try:
                    await buffer.raise_error(buffer.error)
                except StopAsyncIteration as error:
                    raise not_the_end(error) from error
                return False
            else:
                await buffer.park()
        return True

    def fill_nowait(self) -> None:
        """See that there is an item at `index`, or raise why not."""
        buffer = self.buffer
        if self.index < len(self.batch) or self.next_batch():
            return
        if self.refusal is not None:
            raise self.refusal
        if not buffer.ended:
            buffer.flow.open_gate(polled=True)
            raise WouldBlock
        if (error := buffer.error) is None:
            raise EndOfStream
        buffer.flow.errors_seen.append(error)
        if isinstance(error, EndOfStream | WouldBlock):
            raise not_the_end(error) from error
        raise error

    def next_batch(self) -> bool:
        """Receive the next batch, if there is one. True if it has items."""
        if not self._queued:
            return False
        self._queued -= 1
        self._passed += len(self.batch)
        self.batch = self._leftover.popleft() if self._leftover else self._receive.receive_nowait()
        self.index = 0
        if self._caught_up is not None and not self._too_far_behind():
            self._caught_up.set()
        return bool(self.batch)

    def offer(self, batch: list[Any]) -> None:
        if self.reader() is None:
            self.close()
            return
        self._send.send_nowait(batch)
        self._queued += 1
        if self._caught_up is None and self._too_far_behind():
            flow = self.buffer.flow
            self._caught_up = flow.new_signal()
            flow.hold()
            flow.credit = 0
            flow.group.start_soon(self._hold_source)

    def statistics(self) -> MemoryObjectStreamStatistics:
        """Those of the stream, counted in items and not in batches."""
        is_open = self.refusal is None
        return self._receive.statistics()._replace(
            current_buffer_used=self._backlog() if is_open else 0,
            max_buffer_size=self.buffer.max_backlog,
            open_receive_streams=int(is_open),
            tasks_waiting_receive=self.buffer.parked,
        )

    def _backlog(self) -> int:
        return self.buffer.sealed + len(self.buffer.batch) - self._passed - self.index

    def _too_far_behind(self) -> bool:
        return self._backlog() > self.buffer.max_backlog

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
        with self._send, self._receive:
            if self._queued:
                self._leftover = deque(self._receive.receive_nowait() for _ in range(self._queued))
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
        self._leftover, self._queued = None, 0
        buffer.readers -= 1
        if not buffer.readers:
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
