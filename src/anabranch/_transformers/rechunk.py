"""The base of filters that hold back streamed text and let it go in pieces of their own."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, Protocol

from anabranch._protocol.assembler import DELTA_FIELDS
from anabranch._protocol.events import ProtocolEvent
from anabranch._protocol.tracker import Tracker
from anabranch._stream.transformer import Emitter, StreamTransformer


class Pipe(Protocol):
    def feed(self, text: str, final: bool = False) -> list[str]:
        """Take more text, and give the pieces that are ready. After `final`, none is held."""


@dataclass(slots=True)
class HeldBack:
    """What a filter holds back of one open message."""

    metadata: Any = None
    """What the events that it lets go are sent with."""
    pipes: dict[tuple[int, str], Pipe] = field(default_factory=dict)
    """By the index of a block and the type of its deltas."""


class Rechunker[HeldT: HeldBack](StreamTransformer):
    """Passes the deltas of each open content block through a pipe of its own."""

    before_builtins = True
    supports_sync = True

    @abstractmethod
    def hold(self, metadata: Any) -> HeldT:
        """The record for a message that starts."""

    @abstractmethod
    def pipe_for(self, delta_type: str) -> Pipe | None:
        """A new pipe, or None to leave such deltas alone."""

    def init(self) -> dict[str, Any]:
        self._tracker = Tracker(self.scope)
        return {}

    def on_register(self, emitter: Emitter) -> None:
        self.emitter = emitter

    def follow(self, event: ProtocolEvent) -> HeldT:
        """The record of a `messages` event's message. Any message that it ends is flushed."""
        if not (changes := self._tracker.feed(event)):
            # An earlier filter dropped its start. Its text must be filtered all the same.
            start = {"event": "message-start"}, event["params"]["data"][1]
            self.follow({**event, "params": {**event["params"], "data": start}})
            changes = self._tracker.feed(event)
        for phase, span, _ in changes:
            if phase == "start":
                span.attached = self.hold(span.metadata)
            elif phase == "end":
                self.flush(span.attached)
        held: HeldT = span.attached
        return held

    def rechunk(self, event: ProtocolEvent, held: HeldT) -> bool:
        """Take an appending delta. True if the event goes on, with the last piece in it."""
        payload, metadata = event["params"]["data"]
        delta = payload["delta"]
        key = payload["index"], delta["type"]
        if (pipe := held.pipes.get(key) or self.pipe_for(delta["type"])) is None:
            return True
        held.pipes[key], name = pipe, DELTA_FIELDS[delta["type"]]
        if not (pieces := pipe.feed(delta[name])):
            return False
        last = pieces.pop()
        for piece in pieces:
            self.emitter.emit("messages", (delta_payload(*key, piece), metadata))
        if last != delta[name]:
            event["params"]["data"] = {**payload, "delta": {**delta, name: last}}, metadata
        return True

    def flush(self, held: HeldT) -> None:
        """Let go of all that is held of a message."""
        for index, _ in list(held.pipes):
            self.flush_block(held, index)

    def flush_block(self, held: HeldT, index: int) -> None:
        for kind in DELTA_FIELDS:
            if (pipe := held.pipes.pop((index, kind), None)) is not None:
                for piece in pipe.feed("", final=True):
                    data = delta_payload(index, kind, piece), held.metadata
                    self.emitter.emit("messages", data)

    def finalize(self) -> None:
        for _, span, _ in self._tracker.close("completed"):
            if span.kind == "message":
                self.flush(span.attached)

    def fail(self, err: BaseException) -> None:
        self.finalize()


def delta_payload(index: int, kind: str, text: str) -> dict[str, Any]:
    delta = {"type": kind, DELTA_FIELDS[kind]: text}
    return {"event": "content-block-delta", "index": index, "delta": delta}
