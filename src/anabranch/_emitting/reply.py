"""`stream_message()`: a node's model reply, piece by piece."""

from collections.abc import Awaitable, Generator
from types import TracebackType
from typing import Any, Self

from anabranch._emitting.context import TaskContext, require_task
from anabranch._emitting.message_writer import GO_ON, BlockWriter, cancelled, failed
from anabranch._protocol.deadline import demand
from anabranch._protocol.errors import RunAborted
from anabranch._protocol.events import Status
from anabranch._protocol.history import objection
from anabranch._protocol.interrupts import interrupts_in
from anabranch._protocol.messages import Message
from anabranch._protocol.sink import Sink


class _Pace:
    """What a piece returns: async code awaits it for backpressure, plain code ignores it."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def __await__(self) -> Generator[Any]:
        return demand(self._sink).__await__()


class Reply(BlockWriter):
    """A model's reply that a node is streaming, as `stream_message()` gives it.

    Write each piece inside the `with` block. In async code, await each call: it waits while the
    node is too far ahead of its readers. In a plain node, just call it. Leaving the block finishes
    the reply, or fails it with the exception that left the block.

    Blocks stand in the order in which they began. Pieces with the same `index`, which is any key of
    yours, go to the same block.
    """

    def __init__(self, task: TaskContext, message_id: str | None, hidden: bool) -> None:
        metadata = {"langgraph_node": task.node, "langgraph_step": task.step, "task_id": task.id}
        super().__init__(message_id, metadata)
        self._task = task
        if hidden:
            self._metadata["hidden"] = True
        self._hidden = hidden
        self.status: Status | None = None
        """None until its block is entered, then `started`, then how it ended."""
        self._pace = GO_ON

    def ready(self) -> Awaitable[None]:
        """Wait for readers once for all the pieces since the last call, and not for each."""
        pace, self._pace = self._pace, GO_ON
        return pace

    def _objection(self) -> str | None:
        finish = self._finish
        return objection(finish.get("finish_reason"), finish.get("normalized_finish_reason"))

    def _send(self, payload: dict[str, Any]) -> Awaitable[None]:
        if self.status != "started":
            raise RuntimeError("A reply is written inside `async with stream_message() as reply`.")
        if self._hidden:
            if not self._task.on_loop():
                self._task.check_running()
        elif self._task.emit("messages", (payload, self._metadata)):
            self._pace = _Pace(self._task.graph.sink)
            return self._pace
        return GO_ON

    def __enter__(self) -> Self:
        if self.status is not None:
            raise RuntimeError("A reply is entered once. Call stream_message() for the next.")
        self._task.emit("messages", (self._opening(), self._metadata))
        if "messages" in self._task.graph.sink.modes:
            self._task.graph.shown[self._assembler.message_id] = not self._hidden
        self.status = "started"
        if self._task.on_reply is not None and not self._hidden:
            self._task.on_reply(self)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.status = "completed" if error is None else _status_after(error)
        if error is None and not self._hidden:
            for payload in self._block_endings():
                self._task.emit_ending("messages", (payload, self._metadata))
        ending = self._ending(None if error is None else self._failing(error))
        if self._hidden:
            ending.pop("name", None)
            ending.pop("metadata", None)
        self._task.emit_ending("messages", (ending, self._metadata))

    def _failing(self, error: BaseException) -> dict[str, Any]:
        if self.status == "failed":
            return failed(error)
        if self.status == "interrupted":
            return {"event": "error", "message": "The node paused.", "code": "interrupted"}
        return cancelled(self._task.graph.cancellation())

    async def __aenter__(self) -> Self:
        if self._task.graph.sink.credit <= 0 and self._task.on_loop():
            await demand(self._task.graph.sink)
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(kind, error, traceback)


def _status_after(error: BaseException) -> Status:
    if isinstance(error, Exception) and not isinstance(error, RunAborted):
        return "failed"
    return "cancelled" if interrupts_in(error) is None else "interrupted"


def stream_message(
    *, id: str | None = None, hidden: bool = False, requested_at: float | None = None
) -> Reply:
    """Stream a model's reply from a node, piece by piece.

    Enter the result with `async with`, or with `with` in a plain node. The reply joins the state
    only if the node returns it.

    ```python
    async with stream_message() as reply:
        async for token in tokens:
            await reply.text(token)
    return {"messages": [reply.message]}
    ```

    Args:
        id: The message's id. By default it gets a new one.
        hidden: Show readers none of its content. Its usage still counts.
        requested_at: The `time.time()` at which the model was asked, if that was earlier. Traces
            then include the wait.

    Raises:
        RuntimeError: It was called outside a node.
    """
    reply = Reply(require_task("stream_message()"), id, hidden)
    if requested_at is not None:
        reply._metadata["requested_at"] = requested_at
    return reply


def emit_whole(task: TaskContext, message: Message, *, hidden: bool = False) -> None:
    """Stream a finished reply that a node returned, unless the run has shown it already."""
    shown = task.graph.shown.get(message.id)
    if shown or message.role != "ai":
        return
    with _Returned(task, message.id, hidden) as reply:
        for block in () if hidden else message.blocks:
            reply.block(block)
        details = {
            # The usage of a reply that streamed hidden is in the run's total already.
            "usage" if shown is None else "counted_usage": message.usage,
            "finish_reason": message.finish_reason,
            "normalized_finish_reason": message.normalized_finish_reason,
            "name": message.name,
            "metadata": message.metadata or None,
        }
        reply._finish.update({key: value for key, value in details.items() if value is not None})


class _Returned(Reply):
    """A message that is in the state already, so readers get its calls as they stand there."""

    def _opening(self) -> dict[str, Any]:
        self._metadata["returned"] = True
        return super()._opening()

    def _objection(self) -> None:
        return None
