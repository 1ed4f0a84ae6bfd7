"""Stored states, as a client may see them: through the same filters as a run's events."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from starlette.exceptions import HTTPException

from anabranch import CheckpointError, Graph, RunConfig, StateSnapshot, TaskSnapshot, project
from anabranch.server._privacy.events import Privacy
from anabranch.server._privacy.tool_errors import FAILURE, without_tool_errors

_NO_CHECKPOINT = "This thread has no such checkpoint."


def place(thread_id: str, checkpoint_id: str | None = None) -> RunConfig:
    chosen = {"checkpoint_ns": "", "checkpoint_id": checkpoint_id} if checkpoint_id else {}
    return {"configurable": {"thread_id": thread_id, **chosen}}


async def load_state(graph: Graph[Any], key: str, checkpoint_id: str | None) -> Any:
    """Unfiltered."""
    config = place(key, checkpoint_id)
    with _looking_for(checkpoint_id):
        stores = graph.storage != "none"
        state = await graph.aget_state(config) if stores else StateSnapshot({}, (), config)
    if checkpoint_id and state.created_at is None:
        raise HTTPException(404, _NO_CHECKPOINT)
    return state


async def load_history(graph: Graph[Any], key: str, limit: int, before: str | None) -> list[Any]:
    """Unfiltered."""
    if before:
        await load_state(graph, key, before)
    if graph.storage == "none":
        return []
    return list(await graph.load_history(place(key), place(key, before) if before else None, limit))


@contextmanager
def _looking_for(checkpoint_id: str | None) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        if checkpoint_id and repr(checkpoint_id) in str(error):
            raise HTTPException(404, _NO_CHECKPOINT) from None
        raise


async def shown(
    graph: Graph[Any], transformers: Sequence[Any], state: Any, thread_id: str
) -> StateSnapshot:
    """`transformers` are the app's."""
    if state.created_at is None:
        return StateSnapshot({}, (), place(thread_id))
    filters = [*graph.stream_transformers, *transformers]
    values, interrupts, results = map(without_tool_errors, await _filter(filters, state))
    privacy = Privacy(graph.output_keys)
    by_id = {item.id: item for item in interrupts}
    tasks = tuple(
        TaskSnapshot(
            task.id,
            task.name,
            privacy.state(results.get(task.id)),
            FAILURE if task.error else None,
            tuple(by_id[item.id] for item in task.interrupts if item.id in by_id),
        )
        for task in state.tasks
    )
    # An engine may copy a run's config into the metadata.
    metadata = {k: v for k, v in (state.metadata or {}).items() if k in ("source", "step")}
    here, parent = (
        config and place(thread_id, config["configurable"].get("checkpoint_id"))
        for config in (state.config, state.parent_config)
    )
    values = privacy.state(values)
    return StateSnapshot(
        values, state.next, here, metadata, state.created_at, parent, tasks, tuple(interrupts)
    )


async def _filter(filters: list[Any], state: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The values, the interrupts and each task's result. What a filter drops is left out."""
    part = {"type": "values", "ns": (), "data": state.values, "interrupts": state.interrupts}
    values, interrupts, results = {}, (), {}
    for params in await _passing(filters, part):
        values, interrupts = params["data"], params.get("interrupts", ())
    for task in state.tasks:
        if task.result is not None:
            part = {"type": "updates", "ns": (), "data": {task.name: task.result}}
            for params in await _passing(filters, part):
                results[task.id] = params["data"].get(task.name)
    return values, tuple(interrupts), results


async def _passing(filters: list[Any], part: dict[str, Any]) -> list[Any]:
    async def source() -> AsyncIterator[Any]:
        yield part

    async with project(source(), filters) as run:
        return [event["params"] async for event in run if event["method"] == part["type"]]
