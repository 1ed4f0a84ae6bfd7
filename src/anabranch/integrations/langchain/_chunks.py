"""Writes the chunks of one LangChain reply, or a whole one, as our pieces."""

from collections.abc import Hashable, Mapping
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, UsageMetadata
from langchain_core.messages.ai import add_usage

from anabranch import MessageWriter, Reply

_NOT_EXTRAS = ("type", "index", "id", "reasoning", "extras")


class ChunkReader:
    def __init__(self, writer: Reply | MessageWriter) -> None:
        self._writer = writer
        self._usage: UsageMetadata | None = None
        self._kept: dict[Hashable, dict[str, Any]] = {}

    def read(self, message: AIMessage) -> bool:
        """True if the reply ends here. A finish reason does not end it: usage comes after."""
        fields = message.__dict__  # a pydantic model's attributes are slow to read
        text = None if fields["additional_kwargs"] else fields["content"]
        # Plain text spares the slow `content_blocks`.
        if type(text) is str or (text := _only_text(text)) is not None:
            self._writer.text(text)
        else:
            self._blocks(message)
        if usage := fields["usage_metadata"]:
            self._count(usage)
        if reason := fields["response_metadata"].get("finish_reason"):
            normalized = message.response_metadata.get("normalized_finish_reason")
            # A provider may give an enum or a number.
            text = str(getattr(reason, "name", reason))
            self._writer.finish_reason(text, normalized if isinstance(normalized, str) else None)
        # The exact type first: isinstance() is slow on a pydantic model.
        if type(message) is AIMessageChunk or isinstance(message, AIMessageChunk):
            # A chunk's `tool_calls` are guesses from one fragment.
            for piece in fields["tool_call_chunks"]:
                self._call(piece, piece.get("index"))
            is_last: bool = fields["chunk_position"] == "last"
            return is_last
        calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls]
        for index, call in enumerate(calls):
            self._call(call, index)
        return True

    def _call(self, call: Mapping[str, Any], index: Hashable) -> None:
        args = call.get("args") or ""
        self._writer.tool_call(args, id=call.get("id"), name=call.get("name"), index=index)

    def _count(self, more: UsageMetadata) -> None:
        self._usage = usage = add_usage(self._usage, more)
        details: dict[str, Any] = {k: v for k, v in usage.items() if isinstance(v, Mapping)}
        self._writer.usage(
            usage["input_tokens"], usage["output_tokens"], usage["total_tokens"], **details
        )

    def _blocks(self, message: AIMessage) -> None:
        blocks: list[Any] = message.content_blocks
        whole = not isinstance(message, AIMessageChunk)
        provider = message.response_metadata.get("model_provider")
        for position, block in enumerate(blocks):
            index = position if whole else block.get("index")
            match block:
                case {"type": "text", "text": str(text)}:
                    self._writer.text(text)
                case {"type": "refusal", "refusal": str(text)}:
                    self._writer.text(text)
                case {"type": "reasoning"}:
                    self._reasoning(index, block, provider)
                case {"type": "non_standard", "value": {"type": "redacted_thinking"} as value}:
                    value = {k: v for k, v in value.items() if k != "index"}
                    self._writer.reasoning(index=index, model_provider=provider, non_standard=value)

    def _reasoning(self, index: Hashable, block: dict[str, Any], provider: str | None) -> None:
        """Keeps with the text what its provider needs back, such as a signature."""
        kept = self._kept.setdefault(index, {})
        extras = {k: v for k, v in block.items() if k not in _NOT_EXTRAS} | block.get("extras", {})
        extras = kept.get("extras", {}) | {k: v for k, v in extras.items() if v}
        fields = {"model_provider": provider, "id": block.get("id"), "extras": extras}
        news = {k: v for k, v in fields.items() if v and v != kept.get(k)}
        kept.update(news)
        self._writer.reasoning(block.get("reasoning") or "", index=index, **news)


def _only_text(content: object) -> str | None:
    """The text of content that holds no other block."""
    match content:
        case str(text) | [{"type": "text", "text": str(text)}]:
            return text
        case []:
            return ""
    return None
