"""The transformer: which part of each event is streamed text, data, or the protocol's own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anabranch._protocol.assembler import DELTA_FIELDS
from anabranch._protocol.events import Namespace, ProtocolEvent
from anabranch._transformers.rechunk import HeldBack, Pipe, Rechunker, delta_payload
from anabranch._transformers.redact import citations, shapes
from anabranch._transformers.redact.json_text import JsonPipe, redact_escaped
from anabranch._transformers.redact.prose import Piece, Prose
from anabranch._transformers.redact.text import BytesPipe, Rules, TextPipe
from anabranch._transformers.redact.values import Findings, Redaction

_PROSE = ("text-delta", "reasoning-delta")
_CALL_KEYS = ("tool_call_id", "run_id")
_Call = tuple[tuple[str, Any], ...]


@dataclass(slots=True)
class _OpenMessage(HeldBack):
    given: Any = None
    """The metadata that its last event came with. `metadata` is the same, redacted."""
    prose: dict[str, Prose] = field(default_factory=dict)
    """By the type of its deltas."""
    finishes: dict[int, Any] = field(default_factory=dict)
    """By index, the finish of each block of prose that has text held back."""
    encoded: set[int] = field(default_factory=set)
    """The indexes of the blocks whose `data` is base64."""


class Redact(Rechunker[_OpenMessage]):
    def __init__(self, scope: Namespace, rules: Rules) -> None:
        super().__init__(scope)
        self._rules = rules
        self._tools: dict[_Call, dict[type, Any]] = {}
        """The pipes of each running call, by the type of its deltas."""
        self._in_state = Findings()
        self._failed = False

    def hold(self, metadata: Any) -> _OpenMessage:
        return _OpenMessage()

    def pipe_for(self, delta_type: str) -> Pipe:
        return JsonPipe(self._rules) if delta_type == "tool-call-delta" else TextPipe(self._rules)

    def process(self, event: ProtocolEvent) -> bool:
        try:
            return self._message(event) if event["method"] == "messages" else self._other(event)
        except BaseException:
            self._failed = True
            raise

    def _walk(self) -> Redaction:
        return Redaction(self._rules, self._in_state)

    def _message(self, event: ProtocolEvent) -> bool:
        params = event["params"]
        payload, metadata = params["data"]
        message, kind = self.follow(event), payload["event"]
        if message.given is not metadata:
            message.given = metadata
            message.metadata = self._walk().redact(metadata, shapes.MESSAGE_METADATA)
        if kind == "content-block-delta" and payload["delta"]["type"] in DELTA_FIELDS:
            return self._delta(event, payload, message)
        self._end_prose_before(payload, message)
        payload = _with_settled_citations(payload, message)
        params["data"] = payload, metadata
        if kind == "content-block-start":
            if shapes.is_sealed({**payload["content"], "data": ""}, "data"):
                message.encoded.add(payload["index"])
            if self._start_with_text(event, message):
                return False
        if kind == "content-block-finish":
            self.flush_block(message, payload["index"])
            for delta_type, prose in message.prose.items():
                if payload["index"] in prose.blocks:
                    message.finishes[payload["index"]] = payload
                    self._send_prose(message, delta_type, prose.finish(payload["index"]))
                    return False
        params["data"] = self._payload(payload), message.metadata
        return True

    def _payload(self, payload: Mapping[str, Any]) -> Any:
        return self._walk().redact(payload, shapes.MESSAGE_EVENT)

    def _delta(self, event: ProtocolEvent, payload: Any, message: _OpenMessage) -> bool:
        """Take a delta that appends. True if the event goes on, with the last piece in it."""
        index, kind = payload["index"], payload["delta"]["type"]
        name = DELTA_FIELDS[kind]
        if len(payload) > 3 or len(payload["delta"]) > 2:
            shape = {**shapes.MESSAGE_EVENT, "delta": shapes.shape("type", name)}
            payload = self._walk().redact(payload, shape)
        event["params"]["data"] = payload, message.metadata
        if kind not in _PROSE:
            return (name == "data" and index in message.encoded) or self.rechunk(event, message)
        if kind not in message.prose:
            message.prose[kind] = Prose(self._rules)
        text = payload["delta"][name]
        pieces = message.prose[kind].feed(index, text)
        last = pieces.pop()[1] if pieces and pieces[-1][0] == index else ""
        if pieces or message.finishes:
            self._send_prose(message, kind, pieces)
        if last and last != text:
            delta = {**payload["delta"], name: last}
            event["params"]["data"] = {**payload, "delta": delta}, message.metadata
        return bool(last)

    def _start_with_text(self, event: ProtocolEvent, message: _OpenMessage) -> bool:
        """Text that a block starts with may begin a match, so it goes as the first delta."""
        payload = event["params"]["data"][0]
        content = payload["content"]
        for kind, name in DELTA_FIELDS.items():
            text = content.get(name)
            if text and isinstance(text, str) and not shapes.is_sealed(content, name):
                empty = self._payload({**payload, "content": {**content, name: ""}})
                self.emitter.emit("messages", (empty, message.metadata))
                if self._delta(event, delta_payload(payload["index"], kind, text), message):
                    self.emitter.push(event)
                return True
        return False

    def _end_prose_before(self, payload: Mapping[str, Any], message: _OpenMessage) -> None:
        """Prose ends when a block of another kind follows its finishes."""
        for kind, prose in list(message.prose.items()):
            is_more = payload.get("content", {}).get("type") == DELTA_FIELDS[kind]
            if prose.latest in message.finishes and not is_more and prose.finished:
                self._end_prose(message, kind)

    def flush(self, held: _OpenMessage) -> None:
        for kind in list(held.prose):
            self._end_prose(held, kind)
        super().flush(held)

    def _end_prose(self, message: _OpenMessage, kind: str) -> None:
        self._send_prose(message, kind, message.prose[kind].flush(), final=True)
        del message.prose[kind]

    def _send_prose(
        self, message: _OpenMessage, kind: str, pieces: list[Piece], final: bool = False
    ) -> None:
        """Send these pieces, and then each finish that no longer waits for one."""
        prose, name = message.prose[kind], DELTA_FIELDS[kind]
        for index, text in pieces:
            self.emitter.emit("messages", (delta_payload(index, kind, text), message.metadata))
        for index in list(message.finishes):
            if index in prose.blocks and (final or not prose.holds(index)):
                finish = self._payload(message.finishes.pop(index))
                if len(prose.blocks) > 1:  # its own text may have only a part of a match
                    shown = "".join(prose.blocks[index].shown)
                    text = redact_escaped(self._rules, shown)
                    finish["content"] = citations.with_text(finish["content"], name, text)
                self.emitter.emit("messages", (finish, message.metadata))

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
        params["data"] = walk.redact(data, shape)
        if params.get("interrupts"):
            params["interrupts"] = walk.redact(params["interrupts"])
        if method == "values":
            self._in_state = walk.found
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


def _with_settled_citations(payload: Any, message: _OpenMessage) -> Any:
    prose = message.prose.get("text-delta")
    block = prose.blocks.get(payload.get("index")) if prose else None
    intact = block.intact if block else 0
    match payload:
        case {"event": "content-block-start", "content": {"type": "text"} as content}:
            return {**payload, "content": citations.settled(content, intact)}
        case {"delta": {"type": "block-delta", "fields": fields} as delta}:
            return {**payload, "delta": {**delta, "fields": citations.settled(fields, intact)}}
    return payload
