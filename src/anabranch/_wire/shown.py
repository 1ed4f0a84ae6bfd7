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


def _shown_checkpoint(data: Mapping[str, Any], thread_id: str | None) -> dict[str, Any]:
    shown = {**data, "metadata": checkpoint_metadata(data.get("metadata"))}
    for key in ("config", "parent_config"):
        named = checkpoint_of(data.get(key), thread_id)
        shown[key] = named and {"configurable": named}
    # A subgraph's task holds a config too.
    shown["tasks"] = [{**task, "state": None} for task in data["tasks"]]
    return shown


def shown_data(method: str, data: Any, thread_id: str | None) -> Any:
    """An event's data, with no more of any config in it than clients see.

    `thread_id` is the client's id of the thread, in place of the key that it is stored under.
    """
    if method == "debug" and data["type"] == "checkpoint":
        return {**data, "payload": _shown_checkpoint(data["payload"], thread_id)}
    return _shown_checkpoint(data, thread_id) if method == "checkpoints" else data
