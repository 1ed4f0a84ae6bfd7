"""Turns the bytes of a run's stream into parts. It does no I/O, and outlasts a connection."""

import re
from collections.abc import Iterator
from typing import Any

from anabranch import ErrorText, RunAborted
from anabranch._wire.entries import Ending, EntryReader
from anabranch._wire.states import Held
from anabranch.client._errors import MALFORMED, BadReply, malformed, run_failed
from anabranch.client._http import too_large
from anabranch.recording._decoding import restore_data, restore_interrupts

_FRAME = re.compile(r"^data: (.*)\n(?:id: (.*)\n)?", re.MULTILINE)


class PartReader:
    """`timed` parts have the server's times. Otherwise they happen as they arrive."""

    def __init__(self, held: Held, max_bytes: int, *, timed: bool) -> None:
        self.cursor = 0
        """The number of the last frame that it has read."""
        self.ending: Ending | None = None
        self.entries = EntryReader(held, max_bytes)
        self._max_bytes = max_bytes
        self._timed = timed
        self._rest = bytearray()
        self._broken_off = False

    @property
    def has_seen_the_end(self) -> bool:
        """Of the run itself, as against that of a stream which the server broke off."""
        return self.ending is not None and not self._broken_off

    @property
    def is_between_frames(self) -> bool:
        return not self._rest

    def reconnect(self) -> None:
        """Forget half a frame, which the next connection has whole."""
        self._rest.clear()

    def read(self, chunk: bytes) -> Iterator[dict[str, Any]]:
        """The parts of the frames that this completes, but for the run's own start and end."""
        try:
            for event in self.entries.read(self._entries_in(chunk)):
                if type(event) is not dict:
                    if isinstance(event, Ending):
                        self.ending = event
                        return
                    continue
                method, params = event["method"], event["params"]
                part = {"type": method, "ns": tuple(params["namespace"]), "data": params["data"]}
                if self._timed:
                    part["timestamp"] = params["timestamp"]
                if method == "messages":
                    if part["data"][0]["event"] == "error":
                        _restore_abort(part["data"][0])
                elif method == "tools":
                    _restore_abort(part["data"])
                else:
                    part["data"] = restore_data(method, part["data"])
                    if "interrupts" in params:
                        part["interrupts"] = restore_interrupts(params["interrupts"])
                    if method == "lifecycle" and not part["ns"]:
                        continue
                yield part
        except MALFORMED as error:
            raise malformed(error) from error

    def last_parts(self) -> Iterator[dict[str, Any]]:
        """The run's end. Raises if that is a failure."""
        assert self.ending is not None
        status, output, _, _, kind, message = self.ending
        if status == "failed":
            raise run_failed(kind, message)
        if status not in ("completed", "interrupted", "cancelled"):
            raise BadReply(f"The server ended the run with the status {status!r:.80}.")
        if self.entries.output is None and output is not None:  # no step wrote anything
            yield {"type": "values", "ns": (), "data": output}
        yield {"type": "lifecycle", "ns": (), "data": {"event": status}}

    def _entries_in(self, chunk: bytes) -> list[str]:
        rest, searched = self._rest, max(len(self._rest) - 1, 0)
        rest += chunk
        if len(rest) - len(chunk) > self._max_bytes:
            raise too_large(self._max_bytes)
        if (end := rest.rfind(b"\n\n", searched)) < 0:
            return []
        frames = _FRAME.findall(rest[: end + 1].decode())
        del rest[: end + 2]
        # A last frame with no number says why the stream cannot go on.
        numbered = frames if frames and frames[-1][1] else frames[:-1]
        self._broken_off = len(numbered) < len(frames)
        if numbers := [int(number) for _, number in numbered]:
            first = self.cursor + 1 if self.cursor else numbers[0]
            if numbers != [*range(first, first + len(numbers))]:
                raise BadReply(f"The server skipped or repeated events after number {self.cursor}.")
            self.cursor = numbers[-1]
        return [entry for entry, _ in frames]


def _restore_abort(payload: dict[str, Any]) -> None:
    """So that the result of a cancelled reply or call raises what it would on the server."""
    if payload.get("code") == "cancelled":
        payload["message"] = ErrorText.of(RunAborted(str(payload["message"])))
