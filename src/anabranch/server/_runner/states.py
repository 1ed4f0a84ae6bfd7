"""Reads what a graph has stored of a thread, unfiltered."""

from typing import Any

from anabranch import CheckpointError, Graph, RunConfig, StateSnapshot
from anabranch.server._errors import NotFound

_NO_CHECKPOINT = "This thread has no such checkpoint."


def place(thread_id: str, checkpoint_id: str | None = None) -> RunConfig:
    chosen = {"checkpoint_ns": "", "checkpoint_id": checkpoint_id} if checkpoint_id else {}
    return {"configurable": {"thread_id": thread_id, **chosen}}


async def load_state(graph: Graph[Any], key: str, checkpoint_id: str | None = None) -> Any:
    config = place(key, checkpoint_id)
    try:
        stores = graph.storage != "none"
        state = await graph.aget_state(config) if stores else StateSnapshot({}, (), config)
    except CheckpointError as error:
        if checkpoint_id and repr(checkpoint_id) in str(error):
            raise NotFound(_NO_CHECKPOINT) from None
        raise
    if checkpoint_id and state.created_at is None:
        raise NotFound(_NO_CHECKPOINT)
    return state


async def load_history(graph: Graph[Any], key: str, limit: int, before: str | None) -> list[Any]:
    if before:
        await load_state(graph, key, before)
    if graph.storage == "none":
        return []
    bound = place(key, before) if before else None
    return [s async for s in graph.aget_state_history(place(key), before=bound, limit=limit)]
