"""The parts of a config or of metadata that a client sees. The rest is the server's own."""

from collections.abc import Mapping
from typing import Any

# LangGraph copies the run's config into a message's metadata.
SHOWN_METADATA = ("langgraph_", "ls_", "tags", "task_id", "checkpoint_ns")


def checkpoint_of(config: Mapping[str, Any] | None, thread_id: str | None) -> dict[str, Any] | None:
    """Only what names the checkpoint: the rest of a config is the server's own."""
    if not config:
        return None
    configurable = config.get("configurable", {})
    return {
        "thread_id": thread_id or configurable.get("thread_id"),
        "checkpoint_ns": configurable.get("checkpoint_ns", ""),
        "checkpoint_id": configurable.get("checkpoint_id"),
    }


def checkpoint_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Without the copy of the config that LangGraph keeps there."""
    return {k: v for k, v in (metadata or {}).items() if k in ("source", "step", "parents")}
