"""Marks the error results that came from no exception, so that a server may show them.

LangGraph gives a refusal and a caught exception the same form, so a result is judged by its maker:

    a tool returned it                    marked, unless LangChain turns its exceptions into results
    a middleware's own node returned it   marked, as an exception there would have failed the node
    it names a tool that does not exist   marked
    anything else                         in doubt: no callback tells what `wrap_tool_call` caught

The mark is set before LangGraph stores the message, so any later reader finds it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from anabranch.history import pair_calls
from anabranch.integrations.langgraph._watcher import is_node

_MARK = "from_exception"
_MIDDLEWARE_NODES = (".before_agent", ".before_model", ".after_model", ".after_agent")
_NO_SUCH_TOOL = re.compile(r"Error: \S+ is not a valid tool, try one of \[[\w ,.-]*\]\.")


def is_deliberate(message: ToolMessage) -> bool:
    return message.response_metadata.get(_MARK) is False


class Origins(BaseCallbackHandler):
    """One per run. `tool_nodes` has the graph's `ToolNode`s at any depth, with their names."""

    run_inline = True
    ignore_llm = ignore_chat_model = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, tool_nodes: Sequence[tuple[str, ToolNode]]) -> None:
        self._node_names = {name for name, _ in tool_nodes}
        tools = [tool for _, node in tool_nodes for tool in node.tools_by_name.values()]
        catching = {t.name for t in tools if t.handle_tool_error or t.handle_validation_error}
        self._plain_tools = {tool.name for tool in tools} - catching
        self._running: dict[UUID, tuple[str, Any]] = {}
        """The name and the input of each node and tool whose results can be judged."""
        self._returned: set[tuple[str, str]] = set()
        """What tools have returned on purpose. A middleware may yet add to it."""

    def marked(self, output: Any) -> Any:
        """A tool's output for its event: a copy, if it is marked, as a middleware may edit it."""
        if self._returned and not self._returned.isdisjoint(map(_key, _errors(output))):
            for message in _errors(output := deepcopy(output)):
                if _key(message) in self._returned:
                    message.response_metadata.setdefault(_MARK, False)
        return output

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        name = kwargs.get("name") or ""
        answers_calls = name in self._node_names or name.endswith(_MIDDLEWARE_NODES)
        if answers_calls and is_node(kwargs.get("tags")):
            self._running[run_id] = name, inputs

    def on_tool_start(
        self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        name, call_id = serialized.get("name"), kwargs.get("tool_call_id")
        if call_id and name in self._plain_tools:
            self._running[run_id] = name, [{"type": "tool_call", "id": call_id}]

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if running := self._running.pop(run_id, None):
            self._returned.update(map(_key, _own_errors(running[1], output)))

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if running := self._running.pop(run_id, None):
            name, given = running
            for message in _own_errors(given, outputs):
                is_known = _key(message) in self._returned or _NO_SUCH_TOOL.fullmatch(message.text)
                if is_known or name.endswith(_MIDDLEWARE_NODES):
                    message.response_metadata.setdefault(_MARK, False)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._running.pop(run_id, None)

    on_tool_error = on_chain_error


def _key(message: ToolMessage) -> tuple[str, str]:
    return message.tool_call_id, repr(message.content)


def _errors(output: Any) -> list[ToolMessage]:
    last = {m.tool_call_id: m for m in _found(output) if isinstance(m, ToolMessage)}
    return [message for message in last.values() if message.status == "error"]


def _own_errors(input: Any, output: Any) -> list[ToolMessage]:
    """The error results of the calls that it had to answer. It may hand on older ones too."""
    if not (errors := _errors(output)):
        return []
    given = list(_found(input))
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
