"""Reads a Responses stream. Each item becomes one block or a few, in the order of the items."""

from dataclasses import dataclass, field

from openai import OpenAIError

from anabranch import Reply
from anabranch.integrations._paragraphs import GAP, Paragraphs
from anabranch.integrations._relay import Decoder
from anabranch.integrations._requests import Json, without, without_empty
from anabranch.integrations.openai._common import citation_of, write_usage
from anabranch.integrations.openai._responses_items import (
    blocks_of,
    call_args,
    call_fields,
    is_for_program,
    is_server_call,
)


class ResponseFailed(OpenAIError):
    """A stream of Responses reported an error, for which the SDK itself raises nothing."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        """The server's code for the error, if it gave one."""


@dataclass(slots=True)
class _Item:
    """An item, as far as it has come."""

    index: int | None
    fields: Json
    parts: dict[tuple[str, int], list[str]] = field(default_factory=dict)
    """The pieces of each text in it, by the field that holds the text and its place there."""
    done: bool = False


class ResponsesDecoder(Decoder):
    """Deltas stream. The item that comes when they are done supplies all that they left out."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._outcome = "stop"
        self._tools: list[Json] = []
        self._items: dict[int | None, _Item] = {}
        self._written: dict[int | None, _Item] = {}
        """The items that have a block, in the order of their blocks."""
        self._paragraphs = Paragraphs(reply)
        self._call_ids: dict[str | None, str] = {}
        self._logprobs: list[Json] = []

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_text.delta":
                self._text(self._item(event), event.get("content_index", 0), event["delta"])
                self._logprobs += event.get("logprobs") or ()
            case "response.function_call_arguments.delta":
                self._arguments(self._item(event), event["delta"])
            case "response.reasoning_summary_text.delta":
                part = "summary", event.get("summary_index", 0)
                self._reasoning(self._item(event), part, event["delta"])
            case "response.reasoning_text.delta":
                part = "content", event.get("content_index", 0)
                self._reasoning(self._item(event), part, event["delta"])
            case "response.refusal.delta":
                self.refused = True
                self._text(self._item(event), event.get("content_index", 0), event["delta"])
            case "response.output_item.added":
                self._begin(event.get("output_index"), event["item"])
            case "response.output_item.done":
                self._end(event.get("output_index"), event["item"])
            case "response.created":
                self._describe(event["response"])
            case "response.completed" | "response.incomplete":
                self._finish(event["response"])
            case "response.failed":
                self._describe(event["response"])
                error = event["response"].get("error") or {}
                message = error.get("message") or "The response failed."
                raise ResponseFailed(message, error.get("code"))
            case "error":
                message = event.get("message") or "The response failed."
                raise ResponseFailed(message, event.get("code"))

    def _item(self, event: Json) -> _Item:
        index = event.get("output_index")
        if (item := self._items.get(index)) is None:  # some servers announce none
            item = self._items[index] = _Item(index, without_empty(id=event.get("item_id")))
        return item

    def _text(self, item: _Item, at: int, text: str) -> None:
        if (pieces := item.parts.get(("content", at))) is None:
            if not text:
                return
            pieces = self._begin_text(item, at)
        pieces.append(text)
        self._paragraphs.write(text, (item.index, at))

    def _begin_text(self, item: _Item, at: int) -> list[str]:
        phase = without_empty(phase=item.fields.get("phase"))
        fields = without_empty(id=item.fields.get("id"), extras=phase)
        self.reply.text(index=(item.index, at), **fields)
        self._written[item.index] = item
        return item.parts.setdefault(("content", at), [])

    def _reasoning(self, item: _Item, part: tuple[str, int], text: str) -> None:
        if text:
            gap = GAP if item.parts and part not in item.parts else ""
            item.parts.setdefault(part, []).append(text)
            self._written[item.index] = item
            self.reply.reasoning(gap + text, index=item.index)

    def _arguments(self, item: _Item, text: str) -> None:
        if text:
            item.parts.setdefault(("arguments", 0), []).append(text)
            self.reply.tool_call(text, index=item.index)

    def _begin(self, index: int | None, fields: Json) -> _Item:
        """Give the item its place among the blocks, as items may end in another order."""
        item = self._items[index] = _Item(index, fields)
        if fields["type"] == "reasoning":
            self.reply.reasoning(index=index, extras={}, **without_empty(id=fields.get("id")))
        elif fields["type"] == "function_call":
            self._call(item)
        elif fields["type"] == "message" or is_for_program(fields, self._tools):
            return item
        elif is_server_call(fields) or not fields["type"].endswith("_output"):
            self.reply.block(blocks_of(fields, self._call_ids)[0], index=index)
        self._written[index] = item
        return item

    def _call(self, item: _Item, args: str | Json = "") -> None:
        self._outcome = "tool_call"
        self.reply.tool_call(args, index=item.index, **without_empty(**call_fields(item.fields)))

    def _end(self, index: int | None, fields: Json) -> None:
        item = self._items.get(index) or self._begin(index, fields)
        item.fields = fields = item.fields | fields
        item.done = True
        if fields["type"] == "message":
            return self._end_message(item)
        self._written[index] = item
        if fields["type"] == "reasoning":
            self._end_reasoning(item)
        elif fields["type"] == "function_call":
            self._arguments(item, _rest(item, ("arguments", 0), fields.get("arguments")))
            self._call(item)
        elif is_for_program(fields, self._tools):
            self._call(item, call_args(fields))
        else:
            first, *others = blocks_of(fields, self._call_ids)
            self.reply.block(first, index=index)
            for block in others:
                self.reply.block(block)

    def _end_message(self, item: _Item) -> None:
        about = without_empty(phase=item.fields.get("phase"))
        named = without_empty(id=item.fields.get("id"))
        for at, part in enumerate(item.fields.get("content") or ()):
            if part["type"] not in ("output_text", "refusal"):
                self._written[item.index] = item
                self.reply.block({**named, "extras": about | {"part": part}, "type": part["type"]})
                continue
            is_refusal = part["type"] == "refusal"
            self.refused |= is_refusal
            text = part.get("refusal" if is_refusal else "text")
            self._text(item, at, _rest(item, ("content", at), text))
            if ("content", at) in item.parts:
                added = self._paragraphs.extras((item.index, at))
                lead = len(added.get("lead", ""))
                cited = [citation_of(each, lead) for each in part.get("annotations") or ()]
                extras = about | added | without_empty(refusal=is_refusal)
                fields = without_empty(extras=extras, annotations=cited)
                self.reply.text(index=(item.index, at), **fields)
        last = next(reversed(self._written.values()), item)
        if named and last is not item and last.fields.get("type") == "reasoning" and not item.parts:
            self._begin_text(item, 0)  # reasoning goes back only with its next item, empty or not

    def _end_reasoning(self, item: _Item) -> None:
        for name in ("summary", "content"):
            for at, part in enumerate(item.fields.get(name) or ()):
                self._reasoning(item, (name, at), _rest(item, (name, at), part.get("text")))
        parts = [[name, sum(map(len, pieces))] for (name, _), pieces in item.parts.items()]
        rest = without(item.fields, "type", "id", "summary", "content", "status", "created_by")
        self.reply.reasoning(index=item.index, extras=without_empty(**rest, parts=parts))

    def _describe(self, response: Json) -> None:
        self._tools = response.get("tools") or self._tools
        named = without_empty(model=response.get("model"), response_id=response.get("id"))
        self.reply.metadata(**named)
        if usage := response.get("usage"):
            write_usage(self.reply, usage, "input_tokens", "output_tokens")

    def _finish(self, response: Json) -> None:
        self._describe(response)
        by_id = {item.fields.get("id"): item for item in self._items.values()}
        for index, fields in enumerate(response.get("output") or ()):
            item = by_id.get(fields.get("id") or index) or self._items.get(index)
            if item is None or not item.done:
                self._end(item.index if item else index, fields)
        if response.get("status") == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason") or "incomplete"
            self.ended_by(reason, "incomplete")
        else:
            self.ended_by("completed", self._outcome)
        written = self._written.values()
        if all(item.done for item in written):
            self.reply.metadata(item_ids=[item.fields.get("id") for item in written])
        self.reply.metadata(**without_empty(logprobs=self._logprobs))
        self.finished = True


def _rest(item: _Item, part: tuple[str, int], whole: str | None) -> str:
    """The end of a text that its deltas did not bring."""
    streamed = "".join(item.parts.get(part, ()))
    return whole[len(streamed) :] if whole and whole.startswith(streamed) else ""
