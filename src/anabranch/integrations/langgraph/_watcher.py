"""Learns from LangChain's public callbacks what `astream` leaves out.

No part has a subgraph's name, cause or own outcome, nor a tool call's task or exception. News of
a subgraph is written as a note to the run's `custom` stream, so that it arrives in its true
place among the parts, from any thread.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.config import get_stream_writer

Namespace = tuple[str, ...]
CallKey = tuple[Namespace, str]
"""Parallel subgraphs may use the same id for their tool calls."""


@dataclass(slots=True)
class Note:
    """A subgraph has started, or ended."""

    namespace: Namespace
    name: str | None = None
    tool_call_id: str | None = None
    ended: bool = False
    error: BaseException | None = None


@dataclass(slots=True)
class _Call:
    """A graph, node, tool or other runnable that is running."""

    name: str | None
    tool_call_id: str | None
    """The tool call that it runs in, within its own node."""
    namespace: Namespace | None = None
    """Set once it proves to be a graph."""


def given_name(name: str | None) -> str | None:
    return None if name == "LangGraph" else name


def task_of(metadata: Mapping[str, Any]) -> str:
    task_id: str = metadata.get("langgraph_checkpoint_ns", "").rpartition(":")[2]
    return task_id


def namespace_of(metadata: Mapping[str, Any]) -> Namespace:
    return tuple(metadata.get("langgraph_checkpoint_ns", "").split("|")[:-1])


class Watcher(BaseCallbackHandler):
    run_inline = True
    ignore_llm = ignore_chat_model = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self) -> None:
        self.tool_tasks: dict[CallKey, str] = {}
        self.tool_errors: dict[CallKey, BaseException] = {}
        self._tools: dict[UUID, CallKey] = {}
        self._calls: dict[UUID | None, _Call] = {}
        self._write: Callable[[Any], None] | None = None

    def on_chain_start(
        self,
        serialized: Any,
        inputs: Any,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        tags: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        parent = self._calls.get(parent_run_id)
        call = self._calls[run_id] = _Call(kwargs.get("name"), None)
        if parent is None:
            return
        if not (tags and metadata and any(tag.startswith("graph:step:") for tag in tags)):
            call.tool_call_id = parent.tool_call_id
        elif parent.namespace is None and not _is_task_call(metadata):
            # Only a graph is the parent of a node.
            parent.namespace = namespace_of(metadata)
            if parent.namespace:
                self._note(Note(parent.namespace, given_name(parent.name), parent.tool_call_id))

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id, error)

    def on_tool_start(
        self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        call_id, metadata = str(kwargs.get("tool_call_id") or run_id), kwargs.get("metadata") or {}
        self._calls[run_id] = _Call(None, call_id)
        key = self._tools[run_id] = namespace_of(metadata), call_id
        self.tool_tasks[key] = task_of(metadata)

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._calls.pop(run_id, None)
        self._tools.pop(run_id, None)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._calls.pop(run_id, None)
        if key := self._tools.pop(run_id, None):
            self.tool_errors[key] = error

    def _end(self, run_id: UUID, error: BaseException | None) -> None:
        if (call := self._calls.pop(run_id, None)) and call.namespace:
            self._note(Note(call.namespace, ended=True, error=error))

    def _note(self, note: Note) -> None:
        with suppress(RuntimeError):  # outside a node there is no writer: the end is inferred
            # The first note is written in a node of the root, so this is the root's writer.
            self._write = self._write or get_stream_writer()
            self._write(note)


def _is_task_call(metadata: dict[str, Any]) -> bool:
    """A `@task` looks like a node, but its parent is whatever called it."""
    return metadata.get("langgraph_path", (None,))[-1] is True
