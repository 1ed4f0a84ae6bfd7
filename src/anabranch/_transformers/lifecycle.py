"""`run.lifecycle`: the start and the final status of this scope and of all below it."""

from typing import Any

from anabranch._protocol.errors import RunAborted
from anabranch._protocol.events import LifecyclePayload, ProtocolEvent
from anabranch._stream.channel import StreamChannel
from anabranch._transformers.modes import NativeTransformer


class LifecycleTransformer(NativeTransformer):
    """Builds `run.lifecycle`: the start and end of each graph. Every run has it."""

    routed_methods = ("lifecycle",)

    def init(self) -> dict[str, Any]:
        self._channel: StreamChannel[LifecyclePayload] = StreamChannel(size_of=lambda _: 300)
        return {"lifecycle": self._channel}

    def process(self, event: ProtocolEvent) -> bool:
        self._channel.push(event["params"]["data"])
        return True

    def fail(self, err: BaseException) -> None:
        # An abort cuts nothing from this projection: its last item says `cancelled`.
        if isinstance(err, RunAborted):
            self._channel.close()
