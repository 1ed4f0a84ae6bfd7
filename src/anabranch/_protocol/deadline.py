"""A time limit whose clock stops while the code under it waits for a slow reader."""

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf

from anyio import CancelScope, current_time

from anabranch._protocol.sink import Sink


class _Clock:
    def __init__(self, seconds: float) -> None:
        self.scope = CancelScope(deadline=current_time() + seconds)
        self._left = seconds
        self._waiting = 0

    def count_waiting(self, change: int) -> None:
        if not self._waiting:
            self._left = self.scope.deadline - current_time()
        self._waiting += change
        if self._left > 0:
            self.scope.deadline = inf if self._waiting else current_time() + self._left


_clocks: ContextVar[tuple[_Clock, ...]] = ContextVar("anabranch_clocks", default=())


def check_timeout(seconds: object, of: str) -> None:
    if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise ValueError(f"The timeout of {of} is a number of seconds above 0, not {seconds!r}.")


@contextmanager
def time_limit(seconds: float) -> Iterator[CancelScope]:
    """Like `anyio.move_on_after`, but time spent in `demand` does not count."""
    clock = _Clock(seconds)
    token = _clocks.set((*_clocks.get(), clock))
    try:
        with clock.scope:
            yield clock.scope
    finally:
        _clocks.reset(token)


def demand(sink: Sink) -> Awaitable[None]:
    """`sink.ready()`, off the clock."""
    return _counted(sink, 1) if _clocks.get() else sink.ready()


def own_demand(sink: Sink) -> Awaitable[None]:
    """Within `demand`, a wait that counts after all, as the timed node is itself the reader."""
    return _counted(sink, -1) if _clocks.get() else sink.ready()


async def _counted(sink: Sink, change: int) -> None:
    clocks = _clocks.get()
    for clock in clocks:
        clock.count_waiting(change)
    try:
        await sink.ready()
    finally:
        for clock in clocks:
            clock.count_waiting(-change)
