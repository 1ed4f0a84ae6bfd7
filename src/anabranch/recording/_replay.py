"""Recorded runs as sources."""

from collections.abc import Collection, Iterator
from typing import Any, Self, get_args

from anabranch import ExternalGraph, StreamMode, StreamPart
from anabranch.recording._decoding import bad_line, read_part
from anabranch.recording._lines import File, Lines, RecordingError

_FROM_THE_SOURCE = frozenset({*get_args(StreamMode), "lifecycle"})


class Recording(ExternalGraph[Any]):
    """One recorded run, which can be read once. `read_recording` and `read_runs` make these.

    Give it to `project()`. It is also a graph that ignores its input, so
    `recording.stream_events(None)` and `recording.stream(None)` replay it too.
    """

    def __init__(self, lines: Lines, *, alone: bool, named_channels: bool) -> None:
        self._lines = lines
        self._alone = alone
        self._named_channels = named_channels
        self._opened = self._begun = self._ended = False
        self._last_seq = -1
        first = read_part(lines.ready[0])
        if _root_status(first) != "started":
            raise bad_line(lines.ready[0], "should start a run, with a lifecycle event.")
        if not isinstance(name := first["data"].get("graph_name"), str | None):
            raise bad_line(lines.ready[0], "has a 'graph_name' that is no text.")
        super().__init__(name=name, output_keys=first["output_keys"], started_at=first["timestamp"])

    def parts(self, input: Any, config: Any, modes: Collection[str]) -> Self:
        return self

    def __aiter__(self) -> Self:
        if self._ended or (self._opened and self._begun):
            raise RecordingError("A recorded run is read once, and before the next. Open it again.")
        self._opened = True
        return self

    async def __anext__(self) -> StreamPart:
        lines = self._lines
        while not self._ended:
            if not lines.ready and not await lines.afill():
                raise RecordingError("The recording is cut short: it stops before the run's end.")
            part: StreamPart | None = self._take()
            if part is None:
                raise RecordingError(
                    "The recording is cut short: a new run starts before this ends."
                )
            if self._named_channels or part["type"] in _FROM_THE_SOURCE:
                return part
        if self._alone and await lines.afill():
            read_part(lines.ready[0])
            raise bad_line(lines.ready[0], "follows the run's end. For several, use read_runs().")
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Close the file, if `read_recording` opened it. Leaving the run's block does this."""
        if self._alone:
            self._lines.close()

    def _take(self) -> Any:
        """The next part. None if it starts another run, whose line is then left in place."""
        part = read_part(self._lines.ready[0])
        status = _root_status(part)
        if status == "started" and self._begun:
            self._ended = True
            return None
        if (seq := part["seq"]) is not None:  # a gap is no fault: transformers can hide events
            if seq <= self._last_seq:
                raise bad_line(self._lines.ready[0], "is repeated or out of order, by its 'seq'.")
            self._last_seq = seq
        self._lines.ready.popleft()
        self._begun, self._ended = True, status not in (None, "started")
        return part

    def _skip_rest(self) -> None:
        while not self._ended and self._lines.fill():
            self._take()
        self._ended = True


def read_recording(file: File, *, named_channels: bool = False) -> Recording:
    """Open a file that holds one recorded run.

    Args:
        file: A path, or a file that is open for reading bytes.
        named_channels: Replay the events of transformers' named channels too. They are left out by
            default, as those transformers make them anew.

    Raises:
        RecordingError: The file is empty, or does not start with a run. A later fault is raised by
            the replay, when it gets there.
    """
    return Recording(_open(file), alone=True, named_channels=named_channels)


def read_runs(file: File, *, named_channels: bool = False) -> Iterator[Recording]:
    """Give each run of a file that holds several, such as a pause and then its resume.

    Replay one before you take the next, which skips what is left of it. The arguments and errors
    are those of `read_recording`.
    """
    lines = _open(file)
    try:
        while lines.fill():
            recording = Recording(lines, alone=False, named_channels=named_channels)
            yield recording
            recording._skip_rest()
    finally:
        lines.close()


def _open(file: File) -> Lines:
    lines = Lines(file)
    if not lines.fill():
        raise RecordingError("The recording is empty.")
    return lines


def _root_status(part: Any) -> Any:
    if part["type"] == "lifecycle" and not part["ns"] and isinstance(part["data"], dict):
        return part["data"].get("event")
    return None
