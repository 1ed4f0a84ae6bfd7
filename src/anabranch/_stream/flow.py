"""Demand: the one gate between a run's producers and its readers.

The gate opens when some reader is waiting and nothing holds it shut. A reader that is
far behind holds it, and so does an `aprocess` queue that is not yet empty. With
`Limits.run_ahead`, the first read stands for a reader that waits from then on.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Protocol
from weakref import WeakSet

from anyio import Event
from anyio.abc import TaskGroup
from anyio.lowlevel import current_token

from anabranch._stream.budget import Budget
from anabranch._stream.limits import Limits


class Blocking(Protocol):
    """How the readers of a sync run reach the event loop from their own threads."""

    @property
    def thread(self) -> int:
        """The loop's thread."""

    def call[T](self, function: Callable[..., T], *args: Any) -> T: ...

    def wait[T](self, function: Callable[[], Awaitable[T]]) -> T: ...

    def wrap(self, item: Any) -> Any:
        """The item as sync code should see it."""


class Discardable(Protocol):
    def discard(self) -> None: ...


class Flow:
    """What all the channels of one run share."""

    def __init__(self, limits: Limits, group: TaskGroup, blocking: Blocking | None) -> None:
        self.limits = limits
        self.group = group
        self.blocking = blocking
        self.keep_events = limits.keep_events
        self.budget = Budget(limits.keep_bytes)
        # Asking anyio which backend runs costs as much as an event does, so ask once.
        backend = current_token().backend_class
        self.new_signal = backend.create_event
        self.checkpoint = backend.checkpoint
        # A sync reader crosses to the loop once per batch, so its batches are larger.
        self.batch_size = max(1, min(256 if blocking is None else 1024, limits.max_backlog // 4))
        self.credit = limits.read_ahead
        self.waiting = 0
        self.running_ahead = False
        self.gate: Event | None = None
        self.stop_reason: BaseException | None = None
        self.errors_seen: deque[BaseException] = deque(maxlen=64)
        self.cursors: WeakSet[Discardable] = WeakSet()
        """Those of every reader of the run, including the ones that read on after its end."""
        self.discarding = False
        self._holds = 0

    async def ready(self) -> None:
        # A reader that was just woken usually runs in this turn and is waiting again by
        # the end of it, which saves a round trip through the gate.
        await self.checkpoint()
        if self.stop_reason is not None:
            return
        if self._holds or not (self.waiting or self.running_ahead):
            if self.gate is None:
                self.gate = self.new_signal()
            await self.gate.wait()
        else:
            self.credit = self.limits.read_ahead
        if self.budget.dropped:
            self.budget.close_dropped()

    def open_gate(self, polled: bool = False) -> None:
        """Let producers through, if a reader is waiting or has just `polled` and found nothing."""
        demanded = (self.waiting or polled or self.running_ahead) and not self._holds
        if self.gate is not None and (demanded or self.stop_reason is not None):
            if self.stop_reason is None:
                self.credit = self.limits.read_ahead  # once, however many producers wait
            self.gate.set()
            self.gate = None

    def hold(self) -> None:
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        self.open_gate()

    def stop(self, reason: BaseException) -> None:
        """Send every producer to a checkpoint, and free the threads that wait here."""
        self.stop_reason = reason
        self.credit = 0
        self.open_gate()

    def discard(self) -> None:
        """End every reader, and any that is opened later, without the items that wait for it."""
        self.discarding = True
        for cursor in list(self.cursors):
            cursor.discard()

    def on_loop[T](self, function: Callable[..., T], *args: Any) -> T:
        return function(*args) if self.blocking is None else self.blocking.call(function, *args)
