"""What a scope has to show at its end: the output, the interrupts and the usage."""

from functools import cached_property
from typing import Any

from anabranch._protocol.events import ProtocolEvent
from anabranch._protocol.interrupts import as_output
from anabranch._protocol.messages import Usage, add_usage, no_usage
from anabranch._protocol.sink import ScopeInfo
from anabranch._protocol.snapshot import snapshot
from anabranch._stream.channel import StreamChannel
from anabranch._stream.transformer import Emitter, StreamTransformer


class Results(StreamTransformer):
    routed_methods = ("values", "messages")

    def __init__(self, info: ScopeInfo) -> None:
        super().__init__(info.namespace)
        self.ended: StreamChannel[None] = StreamChannel()
        self.filtered = False
        """Whether the output is the last snapshot that `before_builtins` let through."""
        self.snapshotted = False
        """Whether the source gave any snapshot. A graph that writes nothing gives none."""
        self.state: Any = None
        self._output_keys = info.output_keys

    # Most subgraphs have neither, so these are made on first use.
    @cached_property
    def interrupts(self) -> dict[object, Any]:
        return {}

    @cached_property
    def usage(self) -> Usage:
        return no_usage()

    def init(self) -> dict[str, Any]:
        return {}

    def on_register(self, emitter: Emitter) -> None:
        emitter.adopt(self.ended)

    def process(self, event: ProtocolEvent) -> bool:
        params = event["params"]
        if event["method"] == "messages":
            payload = params["data"][0]
            if payload.get("usage"):
                add_usage(self.usage, payload["usage"])
        elif len(params["namespace"]) == len(self.scope):
            if self.filtered:
                self.state = snapshot(params["data"])
            for interrupt in params.get("interrupts", ()):
                self.interrupts[getattr(interrupt, "id", len(self.interrupts))] = interrupt
        return True

    def output(self) -> Any:
        return snapshot(as_output(self.state, self._output_keys, self.interrupts.values()))
