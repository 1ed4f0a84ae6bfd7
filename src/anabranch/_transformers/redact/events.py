"""The transformer: which part of each event is streamed text, data, or the protocol's own."""

from collections.abc import Mapping
from typing import Any

from anabranch._protocol.assembler import DELTA_FIELDS
from anabranch._protocol.events import Namespace, ProtocolEvent
from anabranch._transformers.rechunk import Pipe, Rechunker, delta_payload
from anabranch._transformers.redact import shapes
from anabranch._transformers.redact.json_text import JsonPipe
from anabranch._transformers.redact.text import BytesPipe, Rules, TextPipe
from anabranch._transformers.redact.values import Walk

_CALL_KEYS = ("tool_call_id", "run_id")
_Call = tuple[tuple[str, Any], ...]


class Redact(Rechunker):
    def __init__(self, scope: Namespace, rules: Rules) -> None:
        super().__init__(scope)
        self._rules = rules
        self._tools: dict[_Call, dict[type, Any]] = {}
        """The pipes of each running call, by the type of its deltas."""
        self._state_texts: dict[str, str] = {}
        self._metadata: dict[str | None, tuple[Any, Any]] = {}
        """Of each open message: the last that it came with, and that one redacted."""
        self._failed = False

    def pipe_for(self, delta_type: str) -> Pipe:
        return JsonPipe(self._rules) if delta_type == "tool-call-delta" else TextPipe(self._rules)

    def process(self, event: ProtocolEvent) -> bool:
        try:
            return self._message(event) if event["method"] == "messages" else self._other(event)
        except BaseException:
            self._failed = True
            raise

    def _walk(self) -> Walk:
        return Walk(self._rules, self._state_texts)

    def _message(self, event: ProtocolEvent) -> bool:
        params = event["params"]
        payload, metadata = params["data"]
        run_id, kind = metadata.get("run_id"), payload["event"]
        known = self._metadata.get(run_id)
        if known is None or known[0] is not metadata:
            redacted = self._walk().record(metadata, shapes.MESSAGE_METADATA)
            known = self._metadata[run_id] = metadata, redacted
        metadata = known[1]
        if kind == "content-block-delta" and payload["delta"]["type"] in DELTA_FIELDS:
            if len(payload) > 3 or len(payload["delta"]) > 2:
                delta = shapes.shape("type", DELTA_FIELDS[payload["delta"]["type"]])  # the pipe's
                payload = self._walk().record(payload, {**shapes.MESSAGE_EVENT, "delta": delta})
            params["data"] = payload, metadata
            return self.rechunk(event)
        if kind == "content-block-start" and self._start_with_text(event, metadata):
            return False
        self.flush_before(payload, metadata)
        if kind in ("message-finish", "error"):
            del self._metadata[run_id]
        params["data"] = self._payload(payload), metadata
        return True

    def _payload(self, payload: Mapping[str, Any]) -> Any:
        return self._walk().record(payload, shapes.MESSAGE_EVENT)

    def _start_with_text(self, event: ProtocolEvent, metadata: Any) -> bool:
        """Text that a block starts with may begin a match, so it goes as the first delta."""
        payload = event["params"]["data"][0]
        content = payload["content"]
        for kind, field in DELTA_FIELDS.items():
            if (text := content.get(field)) and isinstance(text, str):
                empty = self._payload({**payload, "content": {**content, field: ""}})
                self.emitter.emit("messages", (empty, metadata))
                event["params"]["data"] = delta_payload(payload["index"], kind, text), metadata
                if self.rechunk(event):
                    self.emitter.push(event)
                return True
        return False

    def _other(self, event: ProtocolEvent) -> bool:
        method, params, walk = event["method"], event["params"], self._walk()
        data = params["data"]
        shape = shapes.BY_METHOD.get(method) if isinstance(data, Mapping) else None
        if shape and method == "tools":
            call = tuple((key, data[key]) for key in _CALL_KEYS if key in data)
            if data.get("event") != "tool-output-delta":
                self._flush_tool(call)
            elif isinstance(delta := data.get("delta"), str | bytes):
                pipes = self._tools.setdefault(call, {})
                kind = str if isinstance(delta, str) else bytes
                if kind not in pipes:
                    pipes[kind] = (TextPipe if kind is str else BytesPipe)(self._rules)
                if not (pieces := pipes[kind].feed(delta)):
                    return False
                data, shape = {**data, "delta": pieces[0]}, {**shape, "delta": None}
        params["data"] = walk.record(data, shape) if shape else walk.redact(data)
        if params.get("interrupts"):
            params["interrupts"] = walk.redact(params["interrupts"])
        if method == "values":
            self._state_texts = walk.texts
        return True

    def _flush_tool(self, call: _Call) -> None:
        for kind, pipe in self._tools.pop(call, {}).items():
            for piece in pipe.feed(kind(), final=True):
                data = {"event": "tool-output-delta", **dict(call), "delta": piece}
                self.emitter.emit("tools", data)

    def finalize(self) -> None:
        if not self._failed:  # or else a held tail may be half of a match that was never seen
            super().finalize()
            for call in list(self._tools):
                self._flush_tool(call)
