"""Writes the events of the Messages API as blocks.

| The API's block | Ours | In `extras` |
|---|---|---|
| `text`, with `citations` | `text`, with `annotations` | |
| `thinking` | `reasoning` | `signature` |
| `redacted_thinking` | `reasoning`, with no text | `redacted_data` |
| `tool_use` | `tool_call` | |
| `server_tool_use`, `mcp_tool_use` and the like | `server_tool_call` | `block_type` |
| `web_search_tool_result` and the like | `server_tool_result` | `block_type` |
| Any other | The same, whole | |

Every field that ours has no place for goes in `extras` too.
"""

from typing import Any

from anabranch import Reply
from anabranch.integrations._paragraphs import Paragraphs
from anabranch.integrations._relay import Decoder, counts
from anabranch.integrations._requests import Json, as_object, without, without_empty

_DECLINED = "This call never ran, because another model took over the reply that made it."
_UNFINISHED = "This call never ran, because the reply that made it broke off before its end."

_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)
_COUNTED_APART = ("compaction", "advisor_message")
"""The kinds of iteration whose tokens the API leaves out of its totals."""


class _ApiBlock:
    """One of the API's blocks, from its start to its stop."""

    def __init__(self, fields: Json) -> None:
        self.kind: str = fields.get("type") or ""
        self.fields = {key: value for key, value in fields.items() if value is not None}
        self.pieces: dict[str, list[str]] = {}
        self.grew = False
        self.streamed_args = False

    def add(self, delta: Json) -> None:
        """A delta of any kind: text and lists grow, and other values are replaced."""
        self.grew = True
        if "citation" in delta:
            delta = {"citations": [delta["citation"]]}
        for key, value in without(delta, "type").items():
            known = self.fields.get(key)
            if isinstance(value, str) and key != "signature" and self.kind != "compaction":
                self.pieces.setdefault(key, [known] if isinstance(known, str) else []).append(value)
            elif isinstance(value, list) and isinstance(known, list):
                self.fields[key] = [*known, *value]
            else:
                self.fields[key] = value

    def whole(self) -> Json:
        fields = self.fields | {key: "".join(pieces) for key, pieces in self.pieces.items()}
        if text := fields.pop("partial_json", None):
            fields["input"] = as_object(text)
        return fields


class MessagesDecoder(Decoder):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._paragraphs = Paragraphs(reply)
        self._open: dict[int, _ApiBlock] = {}
        """A block is its own index in the reply, as the API can use a number twice."""
        self._calls: list[_ApiBlock] = []
        self._before: _ApiBlock | None = None
        self._latest: _ApiBlock | None = None
        self._usage: Json = {}

    def feed(self, event: Any) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._delta(event["delta"], event["index"])
            case "content_block_start":
                self._start(event["content_block"], event["index"])
            case "content_block_stop":
                self._stop(event["index"], event.get("incomplete"))
            case "message_start":
                message = event["message"]
                self.reply.metadata(api="anthropic", **without_empty(response_id=message.get("id")))
                self._update(without(message, "id", "role", "content"))
                for index, block in enumerate(message.get("content") or ()):
                    self._start(block, index)
                    self._stop(index)
            case "message_delta":
                self._update(without(event, "delta") | event["delta"])
            case "message_stop":
                for index in [*self._open]:
                    self._stop(index)
                self.finished = True

    def _start(self, fields: Json, index: int) -> None:
        self._stop(index)
        block = self._open[index] = _ApiBlock(fields)
        self._before, self._latest = self._latest, block
        match block.kind:
            case "text":
                self._text(fields.get("text") or "", block)
            case "thinking":
                self.reply.reasoning(fields.get("thinking") or "", index=block)
            case "tool_use":
                self._calls.append(block)
                self.reply.tool_call(id=fields.get("id"), name=fields.get("name"), index=block)
            case kind:
                if kind == "fallback":
                    self._fall_back(fields)
                self.reply.block(_ours(block.fields), index=block)

    def _fall_back(self, fields: Json) -> None:
        for call in self._calls:
            self.reply.tool_call(index=call, error=_DECLINED)
        self._calls = []
        self.reply.metadata(**without_empty(model=(fields.get("to") or {}).get("model")))

    def _delta(self, delta: Json, index: int) -> None:
        kind = delta.get("type")
        if index not in self._open:  # some compatible servers send no start
            self._start({"type": "thinking" if kind == "thinking_delta" else "text"}, index)
        block = self._open[index]
        if kind == "text_delta" and block.kind == "text":
            self._text(delta["text"], block)
        elif kind == "thinking_delta" and block.kind == "thinking":
            self.reply.reasoning(delta["thinking"], index=block)
        elif kind == "input_json_delta" and block.kind == "tool_use":
            block.streamed_args |= bool(delta["partial_json"])
            self.reply.tool_call(delta["partial_json"], index=block)
        else:
            block.add(delta)

    def _text(self, text: str, block: _ApiBlock) -> None:
        # The API splits a sentence where a citation begins or ends, or another model takes over.
        before = self._before
        carries_on = before is not None and (
            before.kind == "fallback"
            or "citations" in before.fields
            or (before.kind == "text" and "citations" in block.fields)
        )
        self._paragraphs.write(text, block, carries_on)

    def _stop(self, index: int, incomplete: bool | None = None) -> None:
        if (block := self._open.pop(index, None)) is None:
            return
        fields = block.whole()
        match block.kind:
            case "text":
                cited = [_citation(citation) for citation in fields.get("citations", ())]
                extras = without(fields, "type", "text", "citations")
                extras |= self._paragraphs.extras(block)
                self.reply.text(index=block, **without_empty(annotations=cited, extras=extras))
            case "thinking":
                extras = without_empty(**without(fields, "type", "thinking"))
                self.reply.reasoning(index=block, **without_empty(extras=extras))
            case "tool_use":
                args = "" if block.streamed_args else fields.get("input") or ""
                extras = without(fields, "type", "id", "name", "input")
                more = without_empty(extras=extras, error=incomplete and _UNFINISHED)
                self.reply.tool_call(args, index=block, **more)
            case _ if block.grew:
                self.reply.block(without(_ours(fields), "reasoning"), index=block)

    def _update(self, fields: Json) -> None:
        if reason := fields.get("stop_reason"):
            self.ended_by(reason)
        if usage := fields.get("usage"):
            self._count(usage)
        self.reply.metadata(**without(fields, "type", "stop_reason", "usage"))

    def _count(self, usage: Json) -> None:
        """Each count is a running total, and one that is left out stands."""
        self._usage = usage = self._usage | without(usage)
        apart = [step for step in usage.get("iterations", ()) if step["type"] in _COUNTED_APART]
        fresh, output, read, written = (
            sum(part.get(key) or 0 for part in (usage, *apart)) if key in usage else None
            for key in _COUNTS
        )
        cache = counts(cache_read=read, cache_creation=written)
        thinking = usage.get("output_tokens_details", {}).get("thinking_tokens")
        self.reply.usage(
            (fresh or 0) + sum(cache.values()),  # the API counts cached input apart
            output or 0,
            input_token_details=cache,
            output_token_details=counts(reasoning=thinking),
        )
        self.reply.metadata(usage=usage)


def _ours(block: Json) -> Json:
    """A block that has no text or arguments for readers to get piece by piece."""
    match block:
        case {"type": "redacted_thinking", "data": data}:
            extras = {"redacted_data": data, **without(block, "type", "data")}
            return {"type": "reasoning", "reasoning": "", "extras": extras}
        case {"type": str(kind), "id": id, "name": name} if kind.endswith("_tool_use"):
            call = {"type": "server_tool_call", "id": id, "name": name}
            extras = {"block_type": kind, **without(block, "type", "id", "name", "input")}
            return {**call, "args": block.get("input", {}), "extras": extras}
        case {"type": str(kind), "tool_use_id": call_id}:
            output = block.get("content")
            failed = block.get("is_error") or (isinstance(output, dict) and "error_code" in output)
            return {
                "type": "server_tool_result",
                "tool_call_id": call_id,
                "status": "error" if failed else "success",
                **without({"output": output}),
                "extras": {"block_type": kind, **without(block, "type", "tool_use_id", "content")},
            }
    return dict(block)


def _citation(citation: Json) -> Json:
    """What a reader can use under our names, and the rest, with its `type`, in `extras`."""
    title = "document_title" if "document_title" in citation else "title"
    shown = {"cited_text": "cited_text", "url": "url", "title": title}
    ours = without({key: citation.get(theirs) for key, theirs in shown.items()})
    extras = {key: value for key, value in citation.items() if key not in map(shown.get, ours)}
    return {"type": "citation", **ours, "extras": extras}
