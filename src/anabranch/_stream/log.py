"""The raw log of a scope."""

from anabranch._protocol.events import ProtocolEvent
from anabranch._stream.channel import StreamChannel
from anabranch._stream.limits import Limits
from anabranch._stream.weight import weigh


class RawLog(StreamChannel[ProtocolEvent]):
    _label = "the raw log"

    def _weigh(self, item: ProtocolEvent) -> int:
        return weigh(item["params"]["data"])

    def _most_kept(self, limits: Limits) -> int:
        return limits.keep_events
