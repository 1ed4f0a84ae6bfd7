"""`run.tokens`: the text deltas of every depth, in arrival order."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anabranch._protocol.events import ProtocolEvent
from anabranch._stream.channel import StreamChannel
from anabranch._transformers.modes import NativeTransformer


class Token(NamedTuple):
    text: str
    message_id: str
    node: str | None
    namespace: list[str]


def _token_maker(message_id: str, node: str | None, namespace: list[str]) -> Callable[[str], Token]:
    new = tuple.__new__  # half the cost of Token(...)
    return lambda text: new(Token, (text, message_id, node, namespace))


class TokensTransformer(NativeTransformer):
    required_stream_modes = routed_methods = ("messages",)

    def init(self) -> dict[str, Any]:
        self._channel: StreamChannel[Token] = StreamChannel()
        self._open: dict[object, Callable[[str], Token]] = {}
        return {"tokens": self._channel}

    def process(self, event: ProtocolEvent) -> bool:
        params = event["params"]
        payload, metadata = params["data"]
        kind = payload["event"]
        key = metadata.get("run_id") or tuple(params["namespace"])
        if kind == "content-block-delta":
            delta = payload["delta"]
            if delta["type"] == "text-delta" and (make_token := self._open.get(key)):
                self._channel.push_text(delta["text"], make_token)
        elif kind == "message-start" and self._channel.wanted and not metadata.get("hidden"):
            message_id = payload.get("id") or metadata.get("run_id")
            node = metadata.get("langgraph_node")
            self._open[key] = _token_maker(message_id, node, [*params["namespace"]])
        elif kind in ("message-finish", "error"):
            self._open.pop(key, None)
        return True
