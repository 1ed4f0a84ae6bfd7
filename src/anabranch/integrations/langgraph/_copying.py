"""Copies threads from one of LangGraph's checkpointers into a graph's, under other ids."""

from collections import defaultdict
from typing import Any

from anyio.lowlevel import checkpoint
from langgraph.checkpoint.base import BaseCheckpointSaver

from anabranch.integrations.langgraph._loop import call
from anabranch.integrations.langgraph._savers import with_async_saver


class ThreadCopier:
    """Those in `source`, which is by default the checkpointer of LangGraph's `graph`."""

    def __init__(self, graph: Any, source: Any) -> None:
        if not isinstance(source, BaseCheckpointSaver | None):
            raise TypeError(
                f"Threads come from a LangGraph checkpointer, not {type(source).__name__}."
            )
        reading = graph if source is None else graph.copy({"checkpointer": source})
        self._source = with_async_saver(reading).checkpointer
        self._target = with_async_saver(graph).checkpointer

    async def metadata(self) -> dict[str, dict[str, Any]]:
        """By each thread's id, that of all its checkpoints. The later ones win."""

        async def read() -> dict[str, dict[str, Any]]:
            found: dict[str, dict[str, Any]] = {}
            async for saved in self._source.alist(None):  # newest first
                thread_id = str(saved.config["configurable"]["thread_id"])
                found[thread_id] = {**saved.metadata, **found.get(thread_id, {})}
            return found

        return await call(read)

    async def copy(self, thread_id: str, new_id: str) -> None:
        """Every checkpoint and pending write, with those of subgraphs."""

        async def copy_all() -> None:
            thread = {"configurable": {"thread_id": thread_id}}
            # Each has the whole state, so only their names are gathered.
            for config in reversed([saved.config async for saved in self._source.alist(thread)]):
                await self._put(await self._source.aget_tuple(config), new_id)
                await checkpoint()

        await call(copy_all)

    async def _put(self, saved: Any, thread_id: str) -> None:
        namespace = saved.config["configurable"]["checkpoint_ns"]
        parent = saved.parent_config and saved.parent_config["configurable"]["checkpoint_id"]
        after = {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": parent}
        versions = saved.checkpoint["channel_versions"]
        config = await self._target.aput(
            {"configurable": after}, saved.checkpoint, saved.metadata, versions
        )
        writes = defaultdict(list)
        for task_id, channel, value in saved.pending_writes or ():
            writes[task_id].append((channel, value))
        for task_id, written in writes.items():
            await self._target.aput_writes(config, written, task_id)
