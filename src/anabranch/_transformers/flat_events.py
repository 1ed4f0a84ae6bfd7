"""What a reader of flat events gets."""

from dataclasses import dataclass, field
from typing import Any, TypedDict


class FlatEvent(TypedDict):
    event: str
    name: str
    run_id: str
    parent_ids: list[str]
    """From the root down. Empty in v1."""
    tags: list[str]
    metadata: dict[str, Any]
    data: dict[str, Any]


@dataclass(slots=True)
class MessageChunk:
    """One piece of a reply, as the `chunk` of `on_chat_model_stream`."""

    id: str
    content: str = ""
    reasoning: str = ""
    tool_call_chunks: list[dict[str, Any]] = field(default_factory=list)

    @property
    def text(self) -> str:
        return self.content
