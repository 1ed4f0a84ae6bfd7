"""`run.tokens`: the text deltas of every depth, in arrival order."""

from typing import Any, NamedTuple

from anabranch._protocol.events import ProtocolEvent
from anabranch._stream.channel import StreamChannel
from anabranch._transformers.modes import NativeTransformer


class Token(NamedTuple):
    text: str
    message_id: str
    node: str | None
    namespace: list[str]


_new_token = tuple.__new__  # half the cost of Token(...)


class TokensTransformer(NativeTransformer):
    required_stream_modes = routed_methods = ("messages",)

    def init(self) -> dict[str, Any]:
        self._channel: StreamChannel[Token] = StreamChannel(size_of=lambda token: len(token[0]))
        self._open: dict[object, tuple[str, str | None, list[str]]] = {}
        return {"tokens": self._channel}

    def process(self, event: ProtocolEvent) -> bool:
        if not self._channel.wanted:
            return True
        params = event["params"]
        payload, metadata = params["data"]
        kind = payload["event"]
        key = metadata.get("run_id") or tuple(params["namespace"])
        if kind == "content-block-delta":
            delta = payload["delta"]
            if delta["type"] == "text-delta" and (origin := self._open.get(key)):
                message_id, node, namespace = origin
                self._channel.push(_new_token(Token, (delta["text"], message_id, node, namespace)))
        elif kind == "message-start" and not metadata.get("hidden"):
            message_id = payload.get("id") or metadata.get("run_id")
            self._open[key] = message_id, metadata.get("langgraph_node"), [*params["namespace"]]
        elif kind in ("message-finish", "error"):
            self._open.pop(key, None)
        return True
