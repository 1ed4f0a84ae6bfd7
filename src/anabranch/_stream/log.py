"""The raw log of a scope.

Most runs never open it, yet it keeps a thousand events, and most of those are text deltas.
As five nested containers, each would cost a kilobyte and slow every garbage collection,
so a delta is kept as one flat tuple until somebody opens the log.
"""

from typing import Any

from anabranch._protocol.events import ProtocolEvent
from anabranch._stream.buffer import Buffer
from anabranch._stream.channel import StreamChannel
from anabranch._stream.limits import Limits
from anabranch._stream.weight import weigh


class RawLog(StreamChannel[ProtocolEvent]):
    _label = "the raw log"

    def __init__(self, limits: Limits) -> None:
        super().__init__(size_of=_size)
        self._most_kept = limits.keep_events

    def _keep(self, item: Any) -> None:
        StreamChannel._keep(self, _pack(item) if item["method"] == "messages" else item)

    def _buffered(self) -> Buffer:
        self._kept = [_unpack(*kept) if type(kept) is tuple else kept for kept in self._kept]
        return super()._buffered()


def _size(kept: Any) -> int:
    if type(kept) is tuple:
        return len(kept[0])
    method, data = kept["method"], kept["params"]["data"]
    if method == "tasks" and type(data) is dict:
        return weigh(data.get("input") or data.get("result"))
    return 256 if method == "lifecycle" else weigh(data)


def _pack(event: Any) -> Any:
    try:
        params = event["params"]
        payload, metadata = params["data"]
        delta = payload["delta"]
        # By the sizes, no transformer has added a field that the tuple would lose.
        sizes = len(event) + len(params) + len(payload) + len(delta)
        if sizes == 4 + 3 + 3 + 2 and delta["type"] == "text-delta":
            when = params["timestamp"], event["seq"]
            return (delta["text"], payload["index"], metadata, tuple(params["namespace"]), *when)
    except (LookupError, TypeError, ValueError):
        pass  # some other message event, or whatever a transformer injected
    return event


def _unpack(
    text: str, index: int, metadata: Any, namespace: tuple[str, ...], timestamp: int, seq: int
) -> ProtocolEvent:
    delta = {"type": "text-delta", "text": text}
    data = {"event": "content-block-delta", "index": index, "delta": delta}, metadata
    return {
        "type": "event",
        "method": "messages",
        "params": {"namespace": [*namespace], "timestamp": timestamp, "data": data},
        "seq": seq,
    }
