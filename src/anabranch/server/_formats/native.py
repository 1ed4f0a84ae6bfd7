"""The format of `anabranch.client`: each frame is an entry, like those of the event log."""

from collections.abc import Collection, Iterable
from typing import Any

from anabranch import ProtocolEvent
from anabranch._wire.entries import Ending, EntryWriter
from anabranch._wire.shown import checkpoint_of
from anabranch.server._formats.encoder import Encoder

_ALWAYS = ("lifecycle", "values", "custom:")
"""Every client needs the endings and the output. Those of named channels belong to no mode."""


class NativeEncoder(Encoder):
    """A client that comes back gives the same `modes` and `offered`, and gets the same frames."""

    def __init__(
        self, thread_id: str | None, modes: Collection[str], offered: Collection[str]
    ) -> None:
        self._thread_id = thread_id
        self._modes = frozenset(modes)
        self._entries = EntryWriter(offered)

    def encode(self, event: ProtocolEvent) -> Iterable[str]:
        method, params = event["method"], event["params"]
        if method not in self._modes and not method.startswith(_ALWAYS):
            return ()
        if method == "checkpoints":
            event = {**event, "params": {**params, "data": self._renamed(params["data"])}}
        elif method == "debug" and params["data"]["type"] == "checkpoint":
            data = {**params["data"], "payload": self._renamed(params["data"]["payload"])}
            event = {**event, "params": {**params, "data": data}}
        return _frames(self._entries.encode(event))

    def end(self, ending: Ending) -> Iterable[str]:
        return _frames(self._entries.end(ending))

    def broken(self, error: str, message: str) -> Iterable[str]:
        return _frames(self._entries.broken(error, message))

    def _renamed(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """With the client's id of the thread, in place of the key that it is stored under."""
        keys = (key for key in ("config", "parent_config") if checkpoint.get(key))
        return checkpoint | {
            key: {"configurable": checkpoint_of(checkpoint[key], self._thread_id)} for key in keys
        }


def _frames(entries: Iterable[str]) -> list[str]:
    return [f"data: {entry}" for entry in entries]
