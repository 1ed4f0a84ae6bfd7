"""What a wire format is: a small object that turns a run's events into SSE frames."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from anabranch import ProtocolEvent
from anabranch._wire.entries import Ending as Ending
from anabranch.recording import to_json

EVENTS_LOST = "custom:events-lost"
"""The method of the first event in a log that follows one which a crash has lost."""


def frame(data: Any, event: str | None = None) -> str:
    """One frame, without its id or its blank line. JSON has no raw newlines to forge another."""
    if event is None:
        return f"data: {to_json(data)}"
    return named_frame(event, to_json(data))


def named_frame(event: str, json: str) -> str:
    if not event.isprintable():
        event = "".join(c if c.isprintable() else "\ufffd" for c in event)
    return f"event: {event}\ndata: {json}"


class Encoder:
    """Made once per run. It does no I/O, and sees only what the client may."""

    headers: ClassVar[Mapping[str, str]] = {}
    restates = False
    """Whether its frames repeat the whole state, which puts right a client that has missed some."""

    def start(self) -> Iterable[str]:
        return ()

    def encode(self, event: ProtocolEvent) -> Iterable[str]:
        """The frames for one event of the raw log."""
        raise NotImplementedError

    def end(self, ending: Ending) -> Iterable[str]:
        """Close whatever is open, and say how the run ended."""
        raise NotImplementedError

    def broken(self, error: str, message: str) -> Iterable[str]:
        """End a stream that cannot go on. This may follow any frame, so it uses no state."""
        raise NotImplementedError
