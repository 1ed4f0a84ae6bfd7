"""The format of `anabranch.client`: each frame is an entry, like those of the event log."""

from collections.abc import Collection, Iterable

from anabranch import ProtocolEvent
from anabranch._wire.entries import Ending, EntryWriter
from anabranch.server._formats.encoder import Encoder

_ALWAYS = ("lifecycle", "values", "custom:")
"""Every client needs the endings and the output. Those of named channels belong to no mode."""


class NativeEncoder(Encoder):
    """A client that comes back gives the same `modes` and `offered`, and gets the same frames."""

    def __init__(
        self, thread_id: str | None, modes: Collection[str], offered: Collection[str]
    ) -> None:
        self._modes = frozenset(modes)
        self._entries = EntryWriter(offered, thread_id)

    def encode(self, event: ProtocolEvent) -> Iterable[str]:
        method = event["method"]
        if method not in self._modes and not method.startswith(_ALWAYS):
            return ()
        return _frames(self._entries.encode(event))

    def end(self, ending: Ending) -> Iterable[str]:
        return _frames(self._entries.end(ending))

    def broken(self, error: str, message: str) -> Iterable[str]:
        return _frames(self._entries.broken(error, message))


def _frames(entries: Iterable[str]) -> list[str]:
    return [f"data: {entry}" for entry in entries]
