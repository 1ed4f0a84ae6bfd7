"""What a reader of flat events gets."""

from dataclasses import dataclass, field
from typing import Any, TypedDict


class FlatEvent(TypedDict):
    """One event of `stream_events(version="v2")` or `"v1"`."""

    event: str
    """`on_<kind>_<phase>`, such as `on_chat_model_stream` or `on_tool_end`."""
    name: str
    """The name of the graph, node, model or tool."""
    run_id: str
    """The same for all the events of one graph, node, reply or call. It is not a UUID."""
    parent_ids: list[str]
    """The `run_id`s of what it runs inside, from the root down. Empty in v1."""
    tags: list[str]
    """Always empty."""
    metadata: dict[str, Any]
    """`langgraph_node`, a reply's `langgraph_step`, and a tool's `tool_call_id`."""
    data: dict[str, Any]
    """`input`, `chunk`, `output` or `error`, by the phase."""


@dataclass(slots=True)
class MessageChunk:
    """One piece of a reply, as the `chunk` of `on_chat_model_stream`."""

    id: str
    """The id of the reply."""
    content: str = ""
    """The next piece of its text, if this is one."""
    reasoning: str = ""
    """The next piece of its reasoning, if this is one."""
    tool_call_chunks: list[dict[str, Any]] = field(default_factory=list)
    """The next piece of a call, as `{"index", "id", "name", "args"}`, if this is one."""

    @property
    def text(self) -> str:
        """The same as `content`."""
        return self.content
