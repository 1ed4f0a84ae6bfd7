"""Stored states, as a client may see them: through the same filters as a run's events."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from anabranch import Graph, StateSnapshot, TaskSnapshot, project
from anabranch._wire.shown import checkpoint_of
from anabranch.server._privacy.events import Privacy
from anabranch.server._privacy.tool_errors import FAILURE, without_tool_errors
from anabranch.server._runner.states import place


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
    below = {
        task.id: await shown(graph, transformers, task.state, thread_id)
        for task in state.tasks
        if hasattr(task.state, "tasks")  # unless it is asked for, LangGraph has a config there
    }
    tasks = tuple(
        TaskSnapshot(
            task.id,
            task.name,
            privacy.state(results.get(task.id)),
            FAILURE if task.error else None,
            tuple(by_id[item.id] for item in task.interrupts if item.id in by_id),
            state=below.get(task.id),
        )
        for task in state.tasks
    )
    # An engine may copy a run's config into the metadata.
    metadata = {k: v for k, v in (state.metadata or {}).items() if k in ("source", "step")}
    here: Any = {"configurable": checkpoint_of(state.config, thread_id)}
    parent: Any = state.parent_config and {
        "configurable": checkpoint_of(state.parent_config, thread_id)
    }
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
