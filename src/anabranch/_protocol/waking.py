"""How a thread tells an event loop that it has finished, and how the loop waits for that."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from anyio.lowlevel import current_token


class Signal:
    """Lets a thread wake a task, on asyncio or trio.

    The task makes one, hands it to the thread, and awaits `signal.event.wait()`. The thread gives
    it to `send`.

    Args:
        event: The event to set. By default, a new one.
    """

    __slots__ = ("event", "loop")

    def __init__(self, event: anyio.Event | None = None) -> None:
        self.event = event or anyio.Event()
        """What the task waits for."""
        self.loop: Any = current_token().native_token
        """The event loop on which the signal was made."""


def send(signals: Iterable[Signal]) -> None:
    """Set these signals' events, from any thread. It never waits, and skips a closed loop."""
    by_loop: dict[Any, list[anyio.Event]] = defaultdict(list)
    for signal in signals:
        by_loop[signal.loop].append(signal.event)
    for loop, events in by_loop.items():
        with suppress(RuntimeError):  # a cancelled wait can outlast its loop
            (getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon)(_set, events)


def _set(events: list[anyio.Event]) -> None:
    for event in events:
        event.set()


def waker(done: anyio.Event) -> Callable[[], None]:
    """What sets `done` from any thread."""
    return partial(send, [Signal(done)])


async def wait_through_cancellation(done: anyio.Event) -> None:
    """A shield keeps out anyio's cancellation. A native one is held back until the end."""
    cancelled = None
    with anyio.CancelScope(shield=True):
        while not done.is_set():
            try:
                await done.wait()
            except anyio.get_cancelled_exc_class() as error:
                cancelled = error
    if cancelled is not None:
        raise cancelled
