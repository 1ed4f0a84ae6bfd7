"""The raw log of a scope.

Most runs never open it, yet it keeps a thousand events, and most of those are text deltas.
As five nested containers, each would cost a kilobyte and slow every garbage collection.
So until somebody opens the log, an event is kept as six fields in a row:

    text, block index, metadata, namespace, timestamp, seq      for a text delta
    None, method,      data,     namespace, timestamp, seq      for any other

Of the events that come in an envelope, only text deltas and lifecycle events give it up.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from anabranch._protocol.events import Namespace, ProtocolEvent
from anabranch._stream.channel import StreamChannel
from anabranch._stream.limits import Limits
from anabranch._stream.weight import weigh


class RawLog(StreamChannel[ProtocolEvent]):
    _label = "the raw log"

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._kept = []
        self._count = 0
        self._most_kept, self._most_bytes = limits.keep_events, limits.keep_bytes

    def add(self, method: str, data: Any, where: Namespace, when: int, seq: int) -> bool:
        """Take an event that has no envelope. False if no reader can get it."""
        if not self._keeping:
            if wanted := self.wanted:
                self.push(_event(method, data, where, when, seq))
            return wanted
        if method == "messages" and (text := _text_delta(data)) is not None:
            self._kept += text, data[0]["index"], data[1], where, when, seq
            self._count_in(len(text))
        else:
            self._kept += None, method, data, where, when, seq
            self._count_in(_size(method, data))
        return True

    def _keep(self, item: Any, build: object = None) -> None:
        method, params = item["method"], item["params"]
        data = params["data"]
        common = method == "lifecycle" or (method == "messages" and _text_delta(data) is not None)
        if common and _is_plain(item):
            self.add(method, data, tuple(params["namespace"]), params["timestamp"], item["seq"])
        else:
            self._kept.append(item)
            self._count_in(_size(method, data))

    def _count_in(self, size: int) -> None:
        self._count += 1
        self._kept_bytes += size
        if self._count > self._most_kept or self._kept_bytes > self._most_bytes:
            self._lapse(self._count, self._most_kept, self._most_bytes)

    def _kept_items(self) -> list[Any]:
        return list(_unpack(iter(self._kept)))


def _is_plain(event: Any) -> bool:
    """Whether its row gives it back exactly, whatever transformers have done to it."""
    params = event["params"]
    return (
        len(event) + len(params) == 4 + 3
        and event.get("type") == "event"
        and "timestamp" in params
        and type(params.get("namespace")) is list
    )


def _size(method: str, data: Any) -> int:
    if method == "tasks" and type(data) is dict:
        return weigh(data.get("input") or data.get("result"))
    if method == "messages" and type(data) is tuple:
        return weigh(data[:1])  # all events of a message share its metadata
    return 256 if method == "lifecycle" else weigh(data)


def _text_delta(data: Any) -> str | None:
    """The text of a delta that its row gives back exactly."""
    try:
        payload, _ = data
        delta = payload["delta"]
        plain = len(payload) == 3 and len(delta) == 2 and "index" in payload
        if plain and delta["type"] == "text-delta" and type(text := delta["text"]) is str:
            return text
    except LookupError, TypeError, ValueError:
        pass  # some other message event, or whatever a transformer injected
    return None


def _unpack(kept: Iterator[Any]) -> Iterator[ProtocolEvent]:
    for first in kept:
        if first is None:
            yield _event(*islice(kept, 5))
        elif type(first) is str:
            index, metadata, *rest = islice(kept, 5)
            delta = {"type": "text-delta", "text": first}
            payload = {"event": "content-block-delta", "index": index, "delta": delta}
            yield _event("messages", (payload, metadata), *rest)
        else:
            yield first


def _event(method: str, data: Any, where: Namespace, when: int, seq: int) -> ProtocolEvent:
    return {
        "type": "event",
        "method": method,
        "params": {"namespace": [*where], "timestamp": when, "data": data},
        "seq": seq,
    }
