"""Writes the chunks of one LangChain reply, or a whole one, as our pieces."""

from collections.abc import Hashable, Mapping
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, UsageMetadata, merge_content
from langchain_core.messages.ai import add_ai_message_chunks, add_usage

from anabranch import MessageWriter, Reply, add_messages
from anabranch.integrations._paragraphs import Paragraphs
from anabranch.integrations._requests import Json, as_object, without, without_empty

_CALLS = ("tool_call", "tool_call_chunk", "invalid_tool_call")
_GROWING = ("server_tool_call_chunk", "non_standard")


class ChunkReader:
    """With `apart`, text blocks are kept from running together, as a relay keeps them."""

    def __init__(self, writer: Reply | MessageWriter, *, apart: bool = False) -> None:
        self._writer = writer
        self._apart = apart
        self._paragraphs = Paragraphs(writer)
        self._text_index: Hashable = None
        self._after_text = False
        self._usage: UsageMetadata | None = None
        self._about: Json = {}
        self._kwargs: list[AIMessageChunk] = []
        self._fields: dict[Hashable, Json] = {}
        """What has been set on each block, by its kind and index."""
        self._growing: dict[Hashable, list[Json]] = {}
        """The pieces of blocks that readers get at their start and at their end, by index."""
        self._unwritten: dict[Hashable, None] = {}

    def read(self, message: AIMessage) -> bool:
        """True if the reply ends here. A finish reason does not end it: usage comes after."""
        fields = message.__dict__  # a pydantic model's attributes are slow to read
        if (about := fields["response_metadata"]) and not about.items() <= self._about.items():
            self._describe(about)
        if usage := fields["usage_metadata"]:
            self._count(usage)
        if name := fields["name"]:
            self._writer.name(name)
        if kwargs := fields["additional_kwargs"]:
            self._kwargs.append(AIMessageChunk(content="", additional_kwargs=kwargs))
        # The exact type first: isinstance() is slow on a pydantic model.
        if type(message) is not AIMessageChunk and not isinstance(message, AIMessageChunk):
            self._whole(message)
            self.close()
            return True
        # A chunk's `tool_calls` are guesses from one fragment.
        pieces = fields["tool_call_chunks"]
        match None if kwargs else fields["content"]:  # plain text spares the slow `content_blocks`
            case str(text):
                self._text(text, None)
            case [{"type": "text", "text": str(text), "index": index} as only] if len(only) == 3:
                self._text(text, index)
            case []:
                pass
            case _:
                self._blocks(message)
        for piece in pieces:
            self._call(piece)
        if is_last := fields["chunk_position"] == "last":
            self.close()
        return bool(is_last)

    def close(self) -> None:
        """Write what is known only once the last chunk has come."""
        self._end_growing()
        kwargs = add_ai_message_chunks(*self._kwargs).additional_kwargs if self._kwargs else {}
        self._writer.metadata(
            api="langchain",
            **without_empty(
                model=self._about.get("model_name"),
                response_metadata=self._about,
                additional_kwargs={key: _plain(value) for key, value in kwargs.items()},
            ),
        )

    def _describe(self, about: Json) -> None:
        _merge(self._about, about)
        if reason := about.get("finish_reason"):
            normalized = about.get("normalized_finish_reason")
            text = str(getattr(reason, "name", reason))  # a provider may give an enum or a number
            self._about["finish_reason"] = text
            self._writer.finish_reason(text, normalized if isinstance(normalized, str) else None)

    def _count(self, more: UsageMetadata) -> None:
        """Chunks are to add up, but some servers give each the totals so far, input and all."""
        known = self._usage
        is_total = (
            known is not None
            and 0 < known["input_tokens"] <= more["input_tokens"]
            and known["output_tokens"] <= more["output_tokens"]
        )
        self._usage = usage = more if is_total else add_usage(known, more)
        details: Json = {key: part for key, part in usage.items() if isinstance(part, Mapping)}
        self._writer.usage(
            usage["input_tokens"], usage["output_tokens"], usage["total_tokens"], **details
        )

    def _whole(self, message: AIMessage) -> None:
        (ours,) = add_messages([], [message])
        for position, block in enumerate(ours.blocks):
            if block.get("type") in ("text", "refusal"):
                self._block(block, position)
            else:
                self._after_text = False
                self._writer.block(block)

    def _blocks(self, message: AIMessage) -> None:
        # LangChain renumbers some providers' text, so that is known by the index it came with.
        parts = message.content
        own = parts[0].get("index") if len(parts) == 1 and isinstance(parts[0], dict) else None
        blocks: list[Any] = message.content_blocks
        for block in blocks:
            is_text = block["type"] in ("text", "refusal")
            self._block(block, own if is_text and own is not None else block.get("index"))

    def _block(self, block: Json, index: Hashable) -> None:
        kind = block["type"]
        if kind in ("text", "refusal"):
            news = self._news(("text", index), without(block, "type", "index", kind))
            self._text(block.get(kind) or "", index)
            if news:
                self._writer.text(index=index, **news)
            return
        self._after_text = False
        if kind == "reasoning":
            news = self._news((kind, index), without(block, "type", "index", kind))
            self._writer.reasoning(block.get(kind) or "", index=index, **news)
        elif kind in _CALLS:
            self._news(("call", block.get("id")), without_empty(extras=block.get("extras")))
        elif kind in _GROWING and index is not None:
            if index not in self._growing:
                self._end_growing()
                self._other(_joined([block]), index)
            else:
                self._unwritten[index] = None
            self._growing.setdefault(index, []).append(block)
        else:
            self._end_growing()
            self._other(block, index)

    def _text(self, text: str, index: Hashable) -> None:
        if not self._apart:
            self._writer.text(text, index=index)
        elif index == self._text_index and self._after_text:
            self._paragraphs.write(text, index)
        elif text:
            # A provider splits a sentence where a citation begins or ends.
            around = (self._fields.get(("text", at), ()) for at in (index, self._text_index))
            cites = any("annotations" in fields for fields in around)
            self._paragraphs.write(text, index, self._after_text and cites)
            self._text_index, self._after_text = index, True
            if extras := self._paragraphs.extras(index):
                self._writer.text(index=index, **self._news(("text", index), {"extras": extras}))

    def _call(self, piece: Mapping[str, Any]) -> None:
        call_id, self._after_text = piece.get("id"), False
        fields = self._fields.get(("call", call_id), {}) if call_id else {}
        self._writer.tool_call(
            piece.get("args") or "",
            id=call_id,
            name=piece.get("name"),
            index=piece.get("index"),
            **fields,
        )

    def _other(self, block: Json, index: Hashable) -> None:
        key = (block["type"], index)  # a provider may give a call and its result one index
        self._writer.block(without(block, "index"), index=None if index is None else key)

    def _end_growing(self) -> None:
        for index in self._unwritten:
            self._other(_joined(self._growing[index]), index)
        self._unwritten.clear()

    def _news(self, key: Hashable, fields: Json) -> Json:
        """Add a piece's fields to its block's. Gives each of those that this changes, whole."""
        known = self._fields.setdefault(key, {})
        changed = [name for name, value in fields.items() if known.get(name) != value]
        _merge(known, fields)
        return {name: known[name] for name in changed if name in known}


def _joined(pieces: list[Json]) -> Json:
    contents: list[Any] = [[piece] for piece in pieces]
    merged: Any = merge_content(*contents)
    block: Json = merged[0]
    if block["type"] == "server_tool_call_chunk":
        return {**block, "type": "server_tool_call", "args": as_object(block.get("args") or "")}
    return block


def _merge(known: Json, more: Mapping[str, Any]) -> None:
    """Lists grow, dicts are merged, and any other value is replaced, unless by an empty one."""
    for key, value in more.items():
        old = known.get(key)
        if isinstance(value, dict):
            known[key] = old if isinstance(old, dict) else {}
            _merge(known[key], value)
        elif isinstance(value, list) and isinstance(old, list):
            old += value
        elif key not in known or value not in (None, ""):
            known[key] = value.copy() if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    """`parsed` holds an object of the caller's class, which a store may not know."""
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else value
