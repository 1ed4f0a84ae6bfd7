"""Marks the error results that came from no exception, so that a server may show them.

LangGraph gives a refusal and a caught exception the same form, and no callback tells of an
exception that a middleware raises or a tool catches. So Python is asked, by `sys.monitoring`:
a result is marked only if nothing was raised while the tool or the node that made it ran.

The mark is set before LangGraph stores the message, so any later reader finds it. Whatever is in
doubt stays unmarked, as does the result of an ordinary node, whose text may come from the state.
"""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from inspect import CO_COROUTINE
from types import CodeType
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.types import Command

from anabranch.history import pair_calls
from anabranch.integrations.langgraph._watcher import is_node

_MARK = "from_exception"
_MIDDLEWARE_NODES = (".before_agent", ".before_model", ".after_model", ".after_agent")
_PLUMBING = sys.stdlib_module_names | {
    *("anabranch", "langchain_core", "langgraph", "langsmith"),
    *("pydantic", "typing_extensions", "typing_inspection"),
}
"""They raise and catch as a matter of course, and make no result of it, but for these:"""
_MAKE_RESULTS = ("BaseTool.run", "BaseTool.arun", "ToolNode.")
_UNRESERVED_TOOL_IDS = (4, 3)


@dataclass(slots=True)
class _Work:
    """One run of a node or a tool."""

    input: Any = None
    raised: bool = False
    ended: bool = False


_running: ContextVar[tuple[_Work, ...]] = ContextVar("anabranch_running", default=())


def is_deliberate(message: ToolMessage) -> bool:
    return message.response_metadata.get(_MARK) is False


class Origins(BaseCallbackHandler):
    """One per run. `tool_nodes` has the names of the graph's `ToolNode`s, at any depth."""

    run_inline = True
    ignore_llm = ignore_chat_model = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, tool_nodes: Collection[str]) -> None:
        self._tool_nodes = tool_nodes
        self._works: dict[UUID, _Work] = {}
        self._returned: set[tuple[str, str]] = set()
        """What tools have returned on purpose. Another call of their node may yet raise."""

    def marked(self, output: Any) -> Any:
        """A tool's output for its event: a copy, if it is marked, as a middleware may edit it."""
        if self._returned and not self._returned.isdisjoint(map(_key, _errors(output))):
            for message in _errors(output := deepcopy(output)):
                if _key(message) in self._returned:
                    message.response_metadata.setdefault(_MARK, False)
        return output

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        name = kwargs.get("name") or ""
        answers_calls = name in self._tool_nodes or name.endswith(_MIDDLEWARE_NODES)
        if answers_calls and is_node(kwargs.get("tags")):
            self._start(run_id, inputs)

    def on_tool_start(
        self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        if call_id := kwargs.get("tool_call_id"):
            self._start(run_id, [{"type": "tool_call", "id": call_id}])

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if (work := self._end(run_id)) and not work.raised:
            self._returned.update(map(_key, _own_errors(work, output)))

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if work := self._end(run_id):
            for message in _own_errors(work, outputs):
                if not work.raised or _key(message) in self._returned:
                    message.response_metadata.setdefault(_MARK, False)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id)
        _note_exception()

    on_tool_error = on_chain_error

    def _start(self, run_id: UUID, input: Any) -> None:
        work = self._works[run_id] = _Work(input, raised=not _is_monitoring())
        # An inline handler runs in the context of what starts, so its tasks and threads see this.
        _running.set((*(outer for outer in _running.get() if not outer.ended), work))

    def _end(self, run_id: UUID) -> _Work | None:
        if work := self._works.pop(run_id, None):
            work.ended = True
        return work


@cache
def _is_monitoring() -> bool:
    """Once begun it stays on, as each switch makes Python revisit all code."""
    monitoring = sys.monitoring
    for tool_id in _UNRESERVED_TOOL_IDS:
        try:
            monitoring.use_tool_id(tool_id, "anabranch")
        except ValueError:  # another library has it
            continue
        monitoring.register_callback(tool_id, monitoring.events.RAISE, _on_raise)
        monitoring.set_events(tool_id, monitoring.events.RAISE)
        return True
    return False


def _on_raise(code: CodeType, offset: int, error: BaseException) -> Any:
    """Python calls this for each frame that an exception reaches."""
    if not _running.get() or isinstance(error, StopIteration | StopAsyncIteration | GeneratorExit):
        return None
    package = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
    # A coroutine's exception can become a value, as in `gather`, and so reach no other frame.
    may_tell = code.co_flags & CO_COROUTINE or code.co_qualname.startswith(_MAKE_RESULTS)
    if package in _PLUMBING and not may_tell:
        return sys.monitoring.DISABLE
    return _note_exception()


def _note_exception() -> None:
    for work in _running.get():
        work.raised = True


def _key(message: ToolMessage) -> tuple[str, str]:
    return message.tool_call_id, repr(message.content)


def _errors(output: Any) -> list[ToolMessage]:
    last = {m.tool_call_id: m for m in _found(output) if isinstance(m, ToolMessage)}
    return [message for message in last.values() if message.status == "error"]


def _own_errors(work: _Work, output: Any) -> list[ToolMessage]:
    """The error results of the calls that it had to answer. It may hand on older ones too."""
    if not (errors := _errors(output)):
        return []
    given = list(_found(work.input))
    calls = {call["id"] for call in given if isinstance(call, Mapping)} or {
        each.call["id"] for each in pair_calls(given) if each.result is None
    }
    return [message for message in errors if message.tool_call_id in calls]


def _found(value: Any, depth: int = 4) -> Iterator[Any]:
    """The messages and the calls near the top of a node's input or result."""
    if isinstance(value, BaseMessage) or (
        isinstance(value, dict) and value.get("type") == "tool_call" and "id" in value
    ):
        yield value
    elif isinstance(value, Command):
        yield from _found(value.update, depth)
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _found(item, depth - 1)
    elif depth and isinstance(chat := getattr(value, "messages", None), list):
        yield from _found(chat, 1)
