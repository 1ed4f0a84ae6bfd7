"""How the log's threads wake tasks, on either backend, without waiting for their loop."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from anyio import Event
from anyio.lowlevel import current_token


class Signal:
    __slots__ = ("event", "loop")

    def __init__(self) -> None:
        self.event = Event()
        self.loop: Any = current_token().native_token


def send(signals: Iterable[Signal]) -> None:
    """One hop to each loop, however many tasks wait there."""
    by_loop: dict[Any, list[Event]] = defaultdict(list)
    for signal in signals:
        by_loop[signal.loop].append(signal.event)
    for loop, events in by_loop.items():
        with suppress(RuntimeError):  # the loop has ended
            (getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon)(_set, events)


def _set(events: list[Event]) -> None:
    for event in events:
        event.set()
