"""The base of filters that hold back streamed text and let it go in pieces of their own."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any, Protocol

from anabranch._protocol.assembler import DELTA_FIELDS
from anabranch._protocol.events import ProtocolEvent
from anabranch._stream.transformer import Emitter, StreamTransformer


class Pipe(Protocol):
    def feed(self, text: str, final: bool = False) -> list[str]:
        """Take more text, and give the pieces that are ready. After `final`, none is held."""


class Rechunker(StreamTransformer):
    """Passes the deltas of each open content block through a pipe of its own."""

    before_builtins = True
    supports_sync = True

    @abstractmethod
    def pipe_for(self, delta_type: str) -> Pipe | None:
        """A new pipe, or None to leave such deltas alone."""

    def init(self) -> dict[str, Any]:
        self._messages: dict[Hashable, dict[tuple[int, str], tuple[Pipe, Any]]] = {}
        return {}

    def on_register(self, emitter: Emitter) -> None:
        self.emitter = emitter

    def rechunk(self, event: ProtocolEvent) -> bool:
        """Take an appending delta. True if the event goes on, with the last piece in it."""
        params = event["params"]
        payload, metadata = params["data"]
        delta = payload["delta"]
        kind = delta["type"]
        key = payload["index"], kind
        try:
            pipe = self._messages[metadata.get("run_id")][key][0]
        except KeyError:
            if (new := self.pipe_for(kind)) is None:
                return True
            pipe = new
            self._messages.setdefault(metadata.get("run_id"), {})[key] = pipe, metadata
        field = DELTA_FIELDS[kind]
        pieces = pipe.feed(delta[field])
        if not pieces:
            return False
        last = pieces.pop()
        for piece in pieces:
            self.emitter.emit("messages", (delta_payload(*key, piece), metadata))
        if last != delta[field]:
            params["data"] = {**payload, "delta": {**delta, field: last}}, metadata
        return True

    def flush_before(self, payload: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
        """Let go of what is held for the block or message that this event ends."""
        if payload["event"] == "content-block-finish":
            blocks = self._messages.get(metadata.get("run_id"), {})
            for kind in DELTA_FIELDS:
                if (key := (payload["index"], kind)) in blocks:
                    self._flush_block(key, *blocks.pop(key))
        elif payload["event"] in ("message-start", "message-finish", "error"):
            self.flush_message(metadata.get("run_id"))

    def flush_message(self, run_id: Hashable) -> None:
        for key, block in self._messages.pop(run_id, {}).items():
            self._flush_block(key, *block)

    def _flush_block(self, key: tuple[int, str], pipe: Pipe, metadata: Any) -> None:
        for piece in pipe.feed("", final=True):
            self.emitter.emit("messages", (delta_payload(*key, piece), metadata))

    def finalize(self) -> None:
        for run_id in list(self._messages):
            self.flush_message(run_id)

    def fail(self, err: BaseException) -> None:
        self.finalize()


def delta_payload(index: int, kind: str, text: str) -> dict[str, Any]:
    delta = {"type": kind, DELTA_FIELDS[kind]: text}
    return {"event": "content-block-delta", "index": index, "delta": delta}
