"""What a wire format is: a small object that turns a run's events into SSE frames."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from anabranch import ProtocolEvent
from anabranch._wire.entries import Ending as Ending
from anabranch.recording import to_json

EVENTS_LOST = "custom:events-lost"
"""The method of the first event in a log that follows one which a crash has lost."""


def frame(data: Any, event: str | None = None) -> str:
    """Build one server-sent event, for an `Encoder` to return.

    The data is written as JSON, so a newline in a model's text cannot start another event. The
    server adds the id and the closing blank line.

    Args:
        data: Any value that `anabranch.recording.to_json` takes.
        event: The event's name, if it has one.

    Raises:
        ValueError: The name has a character that is not printable.
    """
    if event is None:
        return f"data: {to_json(data)}"
    return named_frame(event, to_json(data))


def named_frame(event: str, json: str) -> str:
    if not event.isprintable():
        event = "".join(c if c.isprintable() else "\ufffd" for c in event)
    return f"event: {event}\ndata: {json}"


class Encoder:
    """The base of a wire format: it turns one run's events into server-sent events, or *frames*.

    Define `encode`, `end` and `broken`, and build each frame with `frame`. Make a new encoder for
    each run. It sees only what the client may see.
    """

    headers: ClassVar[Mapping[str, str]] = {}
    """The HTTP headers that the format adds to a response."""
    restates = False
    """Whether its frames repeat the whole state, which puts right a client that has missed some."""

    def start(self) -> Iterable[str]:
        """The frames that open the stream. By default, none."""
        return ()

    def encode(self, event: ProtocolEvent) -> Iterable[str]:
        """The frames for one event of the raw log.

        It is called as the event is emitted, so it must not block. If it raises, the run stops and
        ends as `failed`.
        """
        raise NotImplementedError

    def end(self, ending: Ending) -> Iterable[str]:
        """The last frames, which close whatever is open and say how the run ended."""
        raise NotImplementedError

    def broken(self, error: str, message: str) -> Iterable[str]:
        """The frames that end a stream which cannot go on, with an error's name and a message.

        They may follow any frame, so do not rely on the encoder's state.
        """
        raise NotImplementedError
