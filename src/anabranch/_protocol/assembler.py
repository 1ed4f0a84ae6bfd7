"""Builds a message from its events in linear time, for the node and for the reader."""

from collections.abc import Mapping
from typing import Any

from anabranch._protocol.blocks import new_call_id, parse_call
from anabranch._protocol.errors import SourceError
from anabranch._protocol.messages import Message, Role

DELTA_FIELDS = {
    "text-delta": "text",
    "reasoning-delta": "reasoning",
    "tool-call-delta": "args",
    "data-delta": "data",
}
"""The kinds of delta that append, and the field of the block that each appends to."""

BLOCK_TYPES = {
    "text": "text",
    "reasoning": "reasoning",
    "args": "tool_call_chunk",
    "data": "data",
}
"""By that field: the type of a block that begins with such a delta."""


class GrowingBlock:
    """One content block, as far as it has come."""

    __slots__ = ("fields", "growing", "pieces", "spare_id")

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = dict(fields)
        self.growing: str | None = None
        self.pieces: list[str] = []
        self.spare_id: str | None = None

    def whole(self, objection: str | None = None) -> dict[str, Any]:
        """The finished block. With an `objection`, a call is invalid, and has that as its error."""
        content = dict(self.fields)
        # Deltas outrank the finish event, so the whole is what readers were shown.
        # A call that its source has already parsed keeps those arguments.
        if self.growing and content["type"] not in ("tool_call", "invalid_tool_call"):
            content[self.growing] = "".join(self.pieces)
        kind = content.get("type")
        if kind == "text" or (kind == "reasoning" and kind in content):
            content[kind] = content.get(kind) or ""
        if kind == "tool_call" and objection:
            kind, content["args"] = "tool_call_chunk", "".join(self.pieces)
        if kind != "tool_call_chunk":
            return content
        if not content.get("id"):
            content["id"] = self.spare_id = self.spare_id or new_call_id()
        content["name"] = content.get("name") or ""
        if objection := objection or content.get("error"):
            return {**content, "type": "invalid_tool_call", "error": objection}
        return parse_call(content)


class MessageAssembler:
    """Builds a `Message` from a reply's events, in time linear in its length.

    ```python
    if payload["event"] == "content-block-delta":
        assembler.add(payload["index"], payload["delta"])
    else:
        assembler.mark(payload)
    ```

    Args:
        message_id: The `id` of the reply's `message-start`.
        role: Its `role`.
    """

    def __init__(self, message_id: str, role: Role = "ai") -> None:
        self.message_id = message_id
        """The id that the message gets."""
        self.role = role
        """The role that the message gets."""
        self.blocks: dict[int, GrowingBlock] = {}
        """The blocks so far, by index. The `fields` of each has its `type`, and a call's `id`."""
        self.finish: Mapping[str, Any] = {}
        """The `message-finish` payload. Empty until it has come."""

    def add(self, index: int, delta: Mapping[str, Any]) -> str | None:
        """Take a delta of the block at `index`.

        Returns:
            The field that it appended to, such as `"text"`, or None for a `block-delta`.

        Raises:
            SourceError: The delta's type is unknown.
        """
        block = self.blocks.get(index) or self._block(index)
        field = DELTA_FIELDS.get(delta["type"])
        if field is not None:
            if block.growing is None:
                block.growing = field
                block.fields.setdefault("type", BLOCK_TYPES[field])
                if (opening := block.fields.get(field)) and isinstance(opening, str):
                    block.pieces.append(opening)
            block.pieces.append(delta[field])
        elif delta["type"] == "block-delta":
            block.fields.update(delta["fields"])
        else:
            raise SourceError(f"A message has a delta of unknown type {delta['type']!r}.")
        return field

    def mark(self, payload: Mapping[str, Any]) -> None:
        """Take an event that is no delta: the start or finish of a block, or the finish."""
        kind = payload["event"]
        if kind in ("content-block-start", "content-block-finish"):
            self._block(payload["index"]).fields.update(payload["content"])
        elif kind == "message-finish":
            self.finish = payload

    def _block(self, index: int) -> GrowingBlock:
        return self.blocks.setdefault(index, GrowingBlock({}))

    def message(self, objection: str | None = None) -> Message:
        """The message so far, with its blocks in the order of their indexes.

        Args:
            objection: Why its tool calls must not run. They are then invalid, with this error.
        """
        finish = self.finish
        return Message(
            self.role,
            blocks=[self.blocks[index].whole(objection) for index in sorted(self.blocks)],
            id=self.message_id,
            name=finish.get("name"),
            usage=finish.get("usage") or finish.get("counted_usage"),
            finish_reason=finish.get("finish_reason"),
            normalized_finish_reason=finish.get("normalized_finish_reason"),
            metadata=finish.get("metadata"),
        )
