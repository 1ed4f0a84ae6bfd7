"""The writer, for a node's own events."""

from typing import Any

from anabranch._emitting.context import TaskContext, require_task
from anabranch._protocol.deadline import demand


class StreamWriter:
    """Puts payloads on `run.custom`."""

    __slots__ = ("_task",)

    def __init__(self, task: TaskContext) -> None:
        self._task = task

    def __call__(self, payload: Any) -> None:
        """Never suspends the event loop. In another thread, blocks while too far ahead."""
        self._task.emit("custom", payload)

    async def send(self, payload: Any) -> None:
        """Waits while the node is too far ahead of its readers."""
        if self._task.emit("custom", payload):
            await demand(self._task.graph.sink)


def get_stream_writer() -> StreamWriter:
    return StreamWriter(require_task("get_stream_writer()"))
