"""The raw log of a scope.

Most runs never open it, yet it keeps a thousand events, and most of those are text deltas.
As five nested containers, each would cost a kilobyte and slow every garbage collection.
So until somebody opens the log, a delta is kept as six fields in a row, its text first.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from anabranch._protocol.events import ProtocolEvent
from anabranch._stream.channel import StreamChannel
from anabranch._stream.limits import Limits
from anabranch._stream.weight import weigh


class RawLog(StreamChannel[ProtocolEvent]):
    _label = "the raw log"

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._count = 0
        self._most_kept, self._most_bytes = limits.keep_events, limits.keep_bytes

    def _keep(self, item: Any) -> None:
        if item["method"] == "messages" and (fields := _pack(item)):
            self._kept += fields
            self._kept_bytes += len(fields[0])
        else:
            self._kept.append(item)
            self._kept_bytes += _size(item)
        self._count += 1
        if self._count > self._most_kept or self._kept_bytes > self._most_bytes:
            self._lapse(self._count, self._most_kept, self._most_bytes)

    def _kept_items(self) -> list[Any]:
        return list(_unpack(iter(self._kept)))


def _size(event: Any) -> int:
    method, data = event["method"], event["params"]["data"]
    if method == "tasks" and type(data) is dict:
        return weigh(data.get("input") or data.get("result"))
    return 256 if method == "lifecycle" else weigh(data)


def _pack(event: Any) -> tuple[Any, ...] | None:
    try:
        params = event["params"]
        payload, metadata = params["data"]
        delta = payload["delta"]
        # By the sizes, no transformer has added a field that would be lost.
        sizes = len(event) + len(params) + len(payload) + len(delta)
        if sizes == 4 + 3 + 3 + 2 and delta["type"] == "text-delta" and type(delta["text"]) is str:
            where, when = tuple(params["namespace"]), params["timestamp"]
            return delta["text"], payload["index"], metadata, where, when, event["seq"]
    except (LookupError, TypeError, ValueError):
        pass  # some other message event, or whatever a transformer injected
    return None


def _unpack(kept: Iterator[Any]) -> Iterator[ProtocolEvent]:
    for first in kept:
        if type(first) is not str:
            yield first
            continue
        index, metadata, where, timestamp, seq = islice(kept, 5)
        delta = {"type": "text-delta", "text": first}
        data = {"event": "content-block-delta", "index": index, "delta": delta}, metadata
        yield {
            "type": "event",
            "method": "messages",
            "params": {"namespace": [*where], "timestamp": timestamp, "data": data},
            "seq": seq,
        }
