"""The raw chunks of `graph.stream()`, in each of their shapes."""

from collections.abc import Callable, Sequence
from typing import Any

from anabranch._protocol.events import Namespace, ProtocolEvent, as_part, check_modes
from anabranch._protocol.interrupts import INTERRUPT
from anabranch._stream.channel import StreamChannel
from anabranch._transformers.modes import NativeTransformer

Shape = Callable[[ProtocolEvent], Any]

CHUNKS = "__chunks__"
"""The key of the projection, which no compiled-in transformer is likely to have."""


def _v1_data(event: ProtocolEvent) -> Any:
    params = event["params"]
    if "interrupts" in params and params["interrupts"] and isinstance(params["data"], dict):
        return {**params["data"], INTERRUPT: params["interrupts"]}
    return params["data"]


# By whether a chunk has the namespace, and whether it has the mode.
_V1_SHAPES: dict[tuple[bool, bool], Shape] = {
    (False, False): _v1_data,
    (False, True): lambda e: (e["method"], _v1_data(e)),
    (True, False): lambda e: (tuple(e["params"]["namespace"]), _v1_data(e)),
    (True, True): lambda e: (tuple(e["params"]["namespace"]), e["method"], _v1_data(e)),
}


class ChunkFormat:
    """The checked arguments of `stream()`. It is the factory of its transformer."""

    def __init__(self, stream_mode: str | Sequence[str], subgraphs: bool, version: str) -> None:
        several = isinstance(stream_mode, list | tuple)
        self.modes: list[Any] = list(stream_mode) if several else [stream_mode]
        check_modes(self.modes or [""], "stream_mode")
        if version not in ("v1", "v2"):
            raise ValueError(f"stream() takes version='v1' or 'v2', not {version!r}.")
        self.shape = as_part if version == "v2" else _V1_SHAPES[bool(subgraphs), several]
        self.subgraphs = subgraphs

    def __call__(self, scope: Namespace) -> ChunksTransformer:
        return ChunksTransformer(scope, self)


class ChunksTransformer(NativeTransformer):
    def __init__(self, scope: Namespace, chunks: ChunkFormat) -> None:
        super().__init__(scope)
        self.routed_methods = () if scope else chunks.modes
        self.routed_depth = None if chunks.subgraphs else 0
        self._shape = chunks.shape
        self._channel: StreamChannel[Any] = StreamChannel()

    def init(self) -> dict[str, Any]:
        return {CHUNKS: self._channel}

    def process(self, event: ProtocolEvent) -> bool:
        self._channel.push(self._shape(event))
        return True
