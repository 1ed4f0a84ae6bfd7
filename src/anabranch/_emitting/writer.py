"""The writer, for a node's own events."""

from typing import Any

from anabranch._emitting.context import TaskContext, require_task
from anabranch._protocol.deadline import demand


class StreamWriter:
    """Sends a node's own events, such as progress, to `run.custom`.

    Get one from `get_stream_writer()`, or take a parameter named `writer`.

    ```python
    await writer.send({"done": 3})  # in an async node
    writer({"done": 3})  # in a plain node
    ```
    """

    __slots__ = ("_task",)

    def __init__(self, task: TaskContext) -> None:
        self._task = task

    def __call__(self, payload: Any) -> None:
        """Send a payload from any thread.

        On the event loop it never waits. In another thread, it blocks while the node is too far
        ahead of its readers.
        """
        self._task.emit("custom", payload)

    async def send(self, payload: Any) -> None:
        """Send a payload, and wait while the node is too far ahead of its readers."""
        if self._task.emit("custom", payload):
            await demand(self._task.graph.sink)


def get_stream_writer() -> StreamWriter:
    """Return the `StreamWriter` of the node that is running.

    Raises:
        RuntimeError: It was called outside a node. For a thread of your own, get the writer in the
            node and pass it along.
    """
    return StreamWriter(require_task("get_stream_writer()"))
