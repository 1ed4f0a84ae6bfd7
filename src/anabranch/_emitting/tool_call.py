"""One tool call in progress: its `tools` events, and the writer for its output deltas."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from anabranch._emitting.context import TaskContext
from anabranch._protocol.commands import Command
from anabranch._protocol.deadline import demand
from anabranch._protocol.errors import ErrorText, RunAborted
from anabranch._protocol.events import Cause
from anabranch._protocol.ids import new_id
from anabranch._protocol.interrupts import Ledger


class ToolCallContext:
    def __init__(self, task: TaskContext, call_id: str, ledger: Ledger | None) -> None:
        self.ledger = ledger
        self.task = task
        self.id = call_id
        self.commands: list[Command[Any]] = []
        self.ended = False
        self._keys = {"tool_call_id": call_id}

    def start(self, name: str, input: Any) -> None:
        self._keys["tool_name"] = name
        if self.task.graph.tool_calls.setdefault(self.id, self) is not self:
            self._keys["run_id"] = new_id()  # some servers reuse ids, and calls must stay apart
        self._emit("tool-started", input=input, task_id=self.task.id)

    def delta(self, delta: Any) -> bool:
        if self.ended:
            raise RunAborted(f"Tool call {self.id!r} has ended, so it can emit nothing more.")
        return self._emit("tool-output-delta", delta=delta)

    def finish(self, output: Any) -> None:
        self._end("tool-finished", output=output)

    def fail(self, error: Exception, *, raised: bool) -> None:
        origin = {} if raised else {"from_exception": False}
        self._end("tool-error", message=ErrorText.of(error), code="handled", **origin)

    def cancel(self) -> None:
        text = ErrorText.of(self.task.graph.cancellation(), "The tool call was cancelled.")
        self._end("tool-error", message=text, code="cancelled")

    def _end(self, event: str, **fields: Any) -> None:
        self.ended = True
        if "run_id" not in self._keys:
            del self.task.graph.tool_calls[self.id]
        self._emit(event, **fields)

    def _emit(self, event: str, **fields: Any) -> bool:
        return self.task.emit("tools", {"event": event, **self._keys, **fields})


current_call: ContextVar[ToolCallContext | None] = ContextVar("anabranch_tool_call", default=None)


def ledger_in(task: TaskContext) -> Ledger | None:
    """Each tool call has its own, as the calls of one task run in no fixed order."""
    call = current_call.get()
    return call.ledger if call is not None and call.task is task else task.ledger


def hand_up(task: TaskContext, commands: Iterable[Command[Any]]) -> None:
    """Give a subgraph's commands for its parent to the tool call or the task that called it."""
    call = current_call.get()
    kept = call.commands if call is not None and call.task is task else task.handed_up
    kept += (replace(command, graph=None) for command in commands)


def cause_in(task: TaskContext) -> Cause | None:
    """The cause of a graph that `task` calls now. Deeper tasks inherit the call, but are not it."""
    call = current_call.get()
    if call is None or call.task is not task:
        return None
    return {"type": "toolCall", "tool_call_id": call.id}


class ToolWriter:
    """Sends a tool's progress to its call's `output_deltas`. It is no part of the result.

    Get one from `get_tool_writer()`. Once the call has ended, sending raises `RunAborted`.
    """

    __slots__ = ("_call",)

    def __init__(self, call: ToolCallContext) -> None:
        self._call = call

    def __call__(self, delta: Any) -> None:
        """Send a delta from any thread.

        On the event loop it never waits. In another thread, it blocks while the tool is too far
        ahead of its readers.
        """
        self._call.delta(delta)

    async def send(self, delta: Any) -> None:
        """Send a delta, and wait while the tool is too far ahead of its readers."""
        if self._call.delta(delta):
            await demand(self._call.task.graph.sink)


def get_tool_writer() -> ToolWriter:
    """Return the `ToolWriter` of the tool call that is running.

    Raises:
        RuntimeError: It was called outside a tool that a `ToolNode` runs.
    """
    call = current_call.get()
    if call is None:
        raise RuntimeError("get_tool_writer() works only inside a tool that a ToolNode runs.")
    return ToolWriter(call)
