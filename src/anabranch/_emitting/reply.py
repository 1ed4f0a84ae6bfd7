"""`stream_message()`: a node's model reply, piece by piece."""

import json
from collections.abc import Awaitable, Generator, Hashable, Mapping
from copy import deepcopy
from types import TracebackType
from typing import Any, Self, cast

from anabranch._emitting.context import TaskContext, require_task
from anabranch._protocol.assembler import MessageAssembler
from anabranch._protocol.errors import ErrorText, RunAborted
from anabranch._protocol.ids import new_id
from anabranch._protocol.interrupts import interrupts_in
from anabranch._protocol.messages import Message
from anabranch._protocol.sink import Sink


class _Pace:
    """What a piece returns: async code awaits it for backpressure, plain code ignores it."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def __await__(self) -> Generator[Any, None, None]:
        return self._sink.ready().__await__()


class _GoOn:
    __await__ = ().__iter__  # awaiting this runs no Python code


_GO_ON = cast("Awaitable[None]", _GoOn())


class Reply:
    """A reply being written. Leaving its block finishes it, or fails it with the exception."""

    def __init__(self, task: TaskContext, message_id: str | None, hidden: bool) -> None:
        run_id = new_id()
        self._task = task
        self._assembler = MessageAssembler(message_id or run_id)
        self._metadata: dict[str, Any] = {
            "langgraph_node": task.node,
            "langgraph_step": task.step,
            "task_id": task.id,
            "run_id": run_id,
        }
        if hidden:
            self._metadata["hidden"] = True
        self._hidden = hidden
        self._indexes: dict[Hashable, int] = {}
        self._finish: dict[str, Any] = {"event": "message-finish"}
        self._assembler.finish = self._finish
        self._state = "new"
        self._pace = _GO_ON

    @property
    def message(self) -> Message:
        """All that has been written."""
        return self._assembler.message()

    def text(self, delta: str) -> Awaitable[None]:
        if not isinstance(delta, str):
            raise TypeError(f"reply.text() takes a str, not {type(delta).__name__}.")
        if not delta:
            return _GO_ON
        index = self._indexes.get("text")
        if index is None:
            index = self._indexes["text"] = self._start({"type": "text", "text": ""})
        return self._delta(index, {"type": "text-delta", "text": delta})

    def reasoning(self, delta: str = "", *, index: Hashable = 0, **fields: Any) -> Awaitable[None]:
        """`index` tells blocks apart. `fields`, such as `signature`, are kept with the block."""
        if not isinstance(delta, str):
            raise TypeError(f"reply.reasoning() takes a str, not {type(delta).__name__}.")
        return self._reason(index, delta, fields)

    def _reason(self, index: Hashable, delta: str, fields: dict[str, Any]) -> Awaitable[None]:
        if not delta and not fields:
            return _GO_ON
        key = ("reasoning", index)
        if key not in self._indexes:
            self._indexes[key] = self._start({"type": "reasoning", "reasoning": ""})
        pace: Awaitable[None] = _GO_ON
        if delta:
            pace = self._delta(self._indexes[key], {"type": "reasoning-delta", "reasoning": delta})
        if fields:
            pace = self._delta(self._indexes[key], {"type": "block-delta", "fields": fields})
        return pace

    def tool_call(
        self,
        args: str | Mapping[str, Any] = "",
        *,
        id: str | None = None,
        name: str | None = None,
        index: Hashable = None,
    ) -> Awaitable[None]:
        """The next piece of a call's JSON arguments. Later pieces need only `index` or `id`."""
        block = self._find_call(id, name, index)
        if block is None:
            block = self._start({"type": "tool_call_chunk", "id": id, "name": name, "args": ""})
        known = self._assembler.blocks[block].fields
        if late := {k: v for k, v in (("id", id), ("name", name)) if v and not known[k]}:
            self._delta(block, {"type": "block-delta", "fields": late})
        self._indexes["call", index] = self._indexes["call", None] = block
        if id:
            self._indexes["call id", id, index] = self._indexes["call id", id, None] = block
        text = args if isinstance(args, str) else json.dumps(args, default=str)
        return self._delta(block, {"type": "tool-call-delta", "args": text}) if text else _GO_ON

    def _find_call(self, id: str | None, name: str | None, index: Hashable) -> int | None:
        if id and ("call id", id, index) in self._indexes:
            return self._indexes["call id", id, index]
        block = self._indexes.get(("call", index))
        if block is None:
            return None
        # Some servers give every call the same index, or none: a new id or name is a new call.
        known = self._assembler.blocks[block].fields
        is_new = known["id"] if id else index is None and name and known["name"]
        return None if is_new else block

    def usage(
        self,
        input_tokens: int = 0,
        output_tokens: int = 0,
        total_tokens: int | None = None,
        **details: Mapping[str, int],
    ) -> Awaitable[None]:
        """The reply's totals so far: a later call replaces an earlier one."""
        self._finish["usage"] = {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens if total_tokens is None else total_tokens,
            **{kind: dict(counts) for kind, counts in details.items() if counts},
        }
        return _GO_ON

    def finish_reason(self, reason: str, normalized: str | None = None) -> Awaitable[None]:
        self._finish["finish_reason"] = reason
        if normalized is not None:
            self._finish["normalized_finish_reason"] = normalized
        return _GO_ON

    def ready(self) -> Awaitable[None]:
        """Backpressure for all the pieces since the last call, in place of awaiting each."""
        pace, self._pace = self._pace, _GO_ON
        return pace

    def _start(self, content: dict[str, Any]) -> int:
        index = len(self._assembler.blocks)
        payload = {"event": "content-block-start", "index": index, "content": content}
        self._assembler.mark(payload)
        self._send(payload)
        return index

    def _delta(self, index: int, delta: dict[str, Any]) -> Awaitable[None]:
        self._assembler.add(index, delta)
        return self._send({"event": "content-block-delta", "index": index, "delta": delta})

    def _send(self, payload: dict[str, Any]) -> Awaitable[None]:
        if self._state != "open":
            raise RuntimeError("A reply is written inside `async with stream_message() as reply`.")
        if self._hidden:
            if not self._task.on_loop():
                self._task.check_running()
        elif self._task.emit("messages", (payload, self._metadata)):
            self._pace = _Pace(self._task.graph.sink)
            return self._pace
        return _GO_ON

    def __enter__(self) -> Self:
        if self._state != "new":
            raise RuntimeError("A reply is entered once. Call stream_message() for the next.")
        message_id = self._assembler.message_id
        start = {"event": "message-start", "role": "ai", "id": message_id}
        self._task.emit("messages", (start, self._metadata))
        if "messages" in self._task.graph.sink.modes:
            self._task.graph.shown[message_id] = not self._hidden
        self._state = "open"
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._state = "closed"
        for payload in self._finishing() if error is None else [self._failing(error)]:
            # Usage is copied, so that no transformer can edit the node's own message.
            if "usage" in self._finish and payload["event"] != "content-block-finish":
                payload["usage"] = deepcopy(self._finish["usage"])
            self._task.emit_ending("messages", (payload, self._metadata))

    def _finishing(self) -> Generator[dict[str, Any], None, None]:
        if not self._hidden:
            for index, block in self._assembler.blocks.items():
                yield {"event": "content-block-finish", "index": index, "content": block.whole()}
        yield dict(self._finish)

    def _failing(self, error: BaseException) -> dict[str, Any]:
        if isinstance(error, Exception) and not isinstance(error, RunAborted):
            return {"event": "error", "message": ErrorText.of(error), "code": type(error).__name__}
        if interrupts_in(error) is not None:
            return {"event": "error", "message": "The node paused.", "code": "interrupted"}
        text = ErrorText.of(self._task.graph.cancellation(), "The message was cancelled.")
        return {"event": "error", "message": text, "code": "cancelled"}

    async def __aenter__(self) -> Self:
        if self._task.graph.sink.credit <= 0 and self._task.on_loop():
            await self._task.graph.sink.ready()
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(kind, error, traceback)


def stream_message(*, id: str | None = None, hidden: bool = False) -> Reply:
    """Stream a model reply from a node, with `async with`, or `with` in a plain node.

    A `hidden` reply emits no content, but its usage counts.
    """
    return Reply(require_task("stream_message()"), id, hidden)


def emit_whole(task: TaskContext, message: Message) -> None:
    """Stream a finished reply that a node returned, unless the run has shown it already."""
    shown = task.graph.shown.get(message.id)
    if shown or message.role != "ai":
        return
    with Reply(task, message.id, hidden=False) as reply:
        for index, block in enumerate(message.reasoning_blocks):
            fields = {k: v for k, v in block.items() if k not in ("type", "reasoning")}
            reply._reason(index, block.get("reasoning", ""), fields)
        reply.text(message.text)
        calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls]
        for index, call in enumerate(calls):
            reply.tool_call(call["args"], id=call.get("id"), name=call.get("name"), index=index)
        if message.usage is not None and shown is None:  # a hidden reply's has been counted
            reply._finish["usage"] = message.usage
        if message.finish_reason is not None:
            reply.finish_reason(message.finish_reason, message.normalized_finish_reason)
