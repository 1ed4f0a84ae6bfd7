"""Flat events, and the spans that they tell of: graphs, nodes, model replies and tool calls."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from anabranch._protocol.ids import new_id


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


class Span:
    """Something that starts, streams and ends under one `run_id`."""

    def __init__(
        self,
        kind: Literal["chain", "chat_model", "tool"],
        name: str,
        parent: Span | None,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        self.kind = kind
        self.name = name
        self.id = new_id()
        self.parent_ids: list[str] = [*parent.parent_ids, parent.id] if parent else []
        self.metadata: dict[str, Any] = (parent.metadata if parent else {}) | (metadata or {})
        self.given: dict[str, Any] | None = None
        """The data of its start, which its end repeats. None until it has started."""

    def event(self, phase: str, data: dict[str, Any]) -> FlatEvent:
        return {
            "event": f"on_{self.kind}_{phase}",
            "name": self.name,
            "run_id": self.id,
            "parent_ids": self.parent_ids.copy(),
            "tags": [],
            "metadata": self.metadata.copy(),
            "data": data,
        }
