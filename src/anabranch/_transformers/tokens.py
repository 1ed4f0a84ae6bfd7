"""`run.tokens`: the text deltas of every depth, in arrival order."""

from typing import Any, NamedTuple

from anabranch._protocol.events import MessageMetadata, MessagePayload, ProtocolEvent
from anabranch._stream.channel import StreamChannel
from anabranch._transformers.modes import NativeTransformer


class Token(NamedTuple):
    """One piece of a reply's text, and where it comes from."""

    text: str
    message_id: str
    node: str | None
    namespace: list[str]


def _size(token: Token) -> int:
    return 160 + len(token.text)


class TokensTransformer(NativeTransformer):
    required_stream_modes = routed_methods = ("messages",)

    def init(self) -> dict[str, Any]:
        self._channel: StreamChannel[Token] = StreamChannel(size_of=_size)
        self._origins: dict[object, tuple[Any, ...]] = {}
        """The fields of a `Token` but its text, for each open reply."""
        return {"tokens": self._channel}

    def process(self, event: ProtocolEvent) -> bool:
        params = event["params"]
        payload: MessagePayload
        metadata: MessageMetadata
        payload, metadata = params["data"]
        key = metadata.get("run_id") or tuple(params["namespace"])
        if payload["event"] == "content-block-delta":
            delta = payload["delta"]
            if delta["type"] == "text-delta" and (origin := self._origins.get(key)):
                # Half the cost of Token(...).
                self._channel.push(tuple.__new__(Token, (delta["text"],) + origin))  # noqa: RUF005
        elif payload["event"] == "message-start":
            if self._channel.wanted and not metadata.get("hidden"):
                message_id = payload.get("id") or metadata.get("run_id")
                node = metadata.get("langgraph_node")
                self._origins[key] = message_id, node, [*params["namespace"]]
        elif payload["event"] in ("message-finish", "error"):
            self._origins.pop(key, None)
        return True
