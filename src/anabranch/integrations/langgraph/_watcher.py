"""Learns from LangChain's public callbacks what `astream` leaves out.

No part has a subgraph's name, cause or own outcome, nor a tool call's task or exception. News of
a subgraph is written as a note to the run's `custom` stream, so that it arrives in its true
place among the parts, from any thread.

Nor does any part tell of a graph that a node calls with a `thread_id` of its own. That is a run
apart, but its replies and tool calls come as if they were the root's.
"""

import asyncio  # noqa: TID251
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from time import time
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import ensure_config
from langgraph.config import get_stream_writer
from langgraph.errors import GraphBubbleUp
from langgraph.pregel import Pregel

from anabranch import Place
from anabranch.integrations.langgraph._strays import join_tasks, note_task, this_task

Namespace = tuple[str, ...]
CallKey = tuple[Namespace, str]
"""Parallel subgraphs may use the same id for their tool calls."""


@dataclass(slots=True)
class Note:
    """A subgraph has started, or ended."""

    namespace: Namespace
    name: str | None = None
    tool_call_id: str | None = None
    agent_name: str | None = None
    transformers: tuple[Any, ...] = ()
    ended: bool = False
    error: BaseException | None = None


@dataclass(slots=True)
class _Call:
    """A graph, node, tool or other runnable that is running."""

    name: str | None
    tool_call_id: str | None
    """The tool call that it runs in, within its own node."""
    key: CallKey | None = None
    """Set for a tool."""
    place: Place | None = None
    is_root: bool = False
    is_apart: bool = False
    """Whether it is, or runs in, a graph on a thread of its own."""
    namespace: Namespace | None = None
    """Set once it proves to be a graph."""
    transformers: tuple[Any, ...] = ()
    task: asyncio.Task[Any] | None = None
    tool_tasks: list[asyncio.Task[Any]] = field(default_factory=list)
    """The other tasks in which it has called tools."""


def given_name(name: str | None) -> str | None:
    return None if name == "LangGraph" else name


def is_node(tags: list[str] | None) -> bool:
    return any(tag.startswith("graph:step:") for tag in tags or ())


def task_of(metadata: Mapping[str, Any]) -> str:
    task_id: str = metadata.get("langgraph_checkpoint_ns", "").rpartition(":")[2]
    return task_id


def namespace_of(metadata: Mapping[str, Any]) -> Namespace:
    return tuple(metadata.get("langgraph_checkpoint_ns", "").split("|")[:-1])


class Watcher(BaseCallbackHandler):
    """One per run."""

    run_inline = True
    ignore_llm = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self) -> None:
        self.tool_tasks: dict[CallKey, str] = {}
        self.tool_errors: dict[CallKey, BaseException] = {}
        self.apart: set[str | CallKey] = set()
        """The root tasks and the tool calls of the graphs that run on threads of their own."""
        self.transformers: dict[Namespace, tuple[Any, ...]] = {}
        """Those of a graph that has started, by its caller's task, in case it gets no note."""
        self.model_calls: dict[int, tuple[object, UUID, float]] = {}
        """Each call's metadata, run id and time, by the `id` of that metadata."""
        self._calls: dict[UUID | None, _Call] = {}
        self._write: Callable[[Any], None] | None = None

    def forget(self) -> None:
        """A step of the root has finished, and all its parts have been read."""
        self.tool_tasks.clear()
        self.tool_errors.clear()
        self.apart.clear()
        self.transformers.clear()
        self.model_calls.clear()

    def is_apart(self, metadata: Mapping[str, Any]) -> bool:
        return _root_task(metadata) in self.apart

    def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, **kwargs: Any
    ) -> None:
        metadata = kwargs.get("metadata")
        self.model_calls[id(metadata)] = metadata, run_id, time()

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
        call = self._calls[run_id] = _Call(kwargs.get("name"), None, task=this_task())
        if parent is None:
            call.is_root = True
            return
        if not (metadata and is_node(tags)):
            call.tool_call_id, call.place = parent.tool_call_id, parent.place
            if metadata and (factories := _transformers_of_caller()):
                call.transformers = factories
                task = metadata.get("langgraph_checkpoint_ns", "")
                self.transformers[tuple(task.split("|"))] = factories
        else:
            is_task_call = _is_task_call(metadata)
            caller = parent.place.caller if parent.place and is_task_call else parent.place
            node = metadata.get("langgraph_node", "")
            call.place = Place(namespace_of(metadata), node, task_of(metadata), None, caller)
            if parent.namespace is None and not is_task_call:
                self._found_graph(parent, metadata)  # only a graph is the parent of a node
            if parent.is_apart:
                self.apart.add(_root_task(metadata))
        call.is_apart = parent.is_apart

    def _found_graph(self, graph: _Call, metadata: dict[str, Any]) -> None:
        graph.namespace = namespace = namespace_of(metadata)
        graph.is_apart |= not namespace and not graph.is_root
        if namespace and not graph.is_apart:
            name, agent_name = given_name(graph.name), metadata.get("lc_agent_name")
            self._note(Note(namespace, name, graph.tool_call_id, agent_name, graph.transformers))

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id, None)

    async def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        """A node ends only once its calls have. At a pause they finish, and else are cancelled."""
        call = self._calls.get(run_id)
        if call and (tasks := [task for task in call.tool_tasks if not task.done()]):
            await join_tasks(tasks, cancel=not isinstance(error, GraphBubbleUp))
        self._end(run_id, error)

    def on_tool_start(
        self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        call_id, metadata = str(kwargs.get("tool_call_id") or run_id), kwargs.get("metadata") or {}
        parent = self._calls.get(kwargs.get("parent_run_id")) or _Call(None, None)
        key = namespace_of(metadata), call_id
        place = parent.place and parent.place._replace(tool_call_id=call_id)
        call = _Call(None, call_id, key, place, is_apart=parent.is_apart, task=this_task())
        self._calls[run_id] = call
        if parent.is_apart:
            self.apart.add(key)
        else:
            self.tool_tasks[key] = task_of(metadata)
        if (
            kwargs.get("tool_call_id")
            and parent.task
            and (task := this_task())
            and task is not parent.task
        ):
            parent.tool_tasks.append(task)
            note_task(task)

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._calls.pop(run_id, None)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if (call := self._calls.pop(run_id, None)) and call.key:
            self.tool_errors[call.key] = error

    def _end(self, run_id: UUID, error: BaseException | None) -> None:
        if (call := self._calls.pop(run_id, None)) and call.namespace and not call.is_apart:
            self._note(Note(call.namespace, ended=True, error=error))

    def _note(self, note: Note) -> None:
        with suppress(RuntimeError):  # outside a node there is no writer: the end is inferred
            # The first note is written in a node of the root, so this is the root's writer.
            self._write = self._write or get_stream_writer()
            self._write(note)


def current_place() -> Place | None:
    """LangGraph's config names the runnable that the calling code is in, and has its watcher."""
    callbacks = ensure_config().get("callbacks")
    for handler in getattr(callbacks, "handlers", ()):
        if type(handler) is Watcher:
            call = handler._calls.get(getattr(callbacks, "parent_run_id", None))
            return call.place if call else None
    return None


def _root_task(metadata: Mapping[str, Any]) -> str:
    segment: str = metadata.get("langgraph_checkpoint_ns", "").partition("|")[0]
    return segment


def _transformers_of_caller() -> tuple[Any, ...]:
    """What the runnable that is starting was compiled with, if it is a graph.

    No callback is given the graph, and `get_subgraphs` misses one that a tool calls or that is
    built on the way. But it is the `self` of the nearest frame outside the callback machinery.
    """
    frame: Any = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith("langchain_core.callbacks"):
        frame = frame.f_back
    caller = frame and frame.f_locals.get("self")
    return tuple(caller.stream_transformers) if isinstance(caller, Pregel) else ()


def _is_task_call(metadata: dict[str, Any]) -> bool:
    """A `@task` looks like a node, but its parent is whatever called it."""
    return metadata.get("langgraph_path", (None,))[-1] is True
