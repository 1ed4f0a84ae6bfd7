"""Reads what a graph has stored of a thread, unfiltered."""

from datetime import datetime
from typing import Any

from anabranch import CheckpointError, Graph, RunConfig, StateSnapshot
from anabranch.server._errors import NotFound

_NO_CHECKPOINT = "This thread has no such checkpoint."


def place(thread_id: str, checkpoint_id: str | None = None) -> RunConfig:
    chosen = {"checkpoint_ns": "", "checkpoint_id": checkpoint_id} if checkpoint_id else {}
    return {"configurable": {"thread_id": thread_id, **chosen}}


async def load_state(
    graph: Graph[Any], key: str, checkpoint_id: str | None = None, *, subgraphs: bool = False
) -> Any:
    config = place(key, checkpoint_id)
    try:
        stores = graph.storage != "none"
        empty = StateSnapshot({}, (), config)
        state = await graph.aget_state(config, subgraphs=subgraphs) if stores else empty
    except CheckpointError as error:
        if checkpoint_id and repr(checkpoint_id) in str(error):
            raise NotFound(_NO_CHECKPOINT) from None
        raise
    if checkpoint_id and state.created_at is None:
        raise NotFound(_NO_CHECKPOINT)
    return state


def thread_status(state: Any, run_status: str | None) -> str:
    """From a thread's state, and the status of its latest run if that is known."""
    if run_status == "running":
        return "busy"
    if run_status == "error" or any(task.error for task in state.tasks):
        return "error"
    return "interrupted" if state.next else "idle"


def time_of(state: Any) -> float:
    """When a checkpoint was stored, or 0 for a thread that has none."""
    return datetime.fromisoformat(state.created_at).timestamp() if state.created_at else 0
