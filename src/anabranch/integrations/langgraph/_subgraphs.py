"""Announces subgraphs and their outcomes, from the watcher's notes."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand

from anabranch import ErrorText, RunAborted, StreamPart
from anabranch.integrations.langgraph._transformers import adapted
from anabranch.integrations.langgraph._watcher import Namespace, Note


class Outlet(Protocol):
    """Where translated parts go."""

    put: Callable[[StreamPart], bool]
    """True asks for a pause. So will each later part until there is one."""

    def announce(self, part: StreamPart) -> None:
        """Put the start or the end of a subgraph."""

    async def pause(self) -> None: ...


class Subgraphs:
    """A subgraph's first parts come just before the note with its name, and wait for it."""

    def __init__(self, outlet: Outlet, transformers: Mapping[Namespace, tuple[Any, ...]]) -> None:
        self._transformers = transformers
        self._outlet = outlet
        self.open: set[Namespace] = {()}
        self._held: dict[Namespace, list[StreamPart]] = {}
        self._unnamed: set[Namespace] = set()

    def admit(self, part: StreamPart) -> None:
        """Take a part whose subgraph is not open yet."""
        namespace, mode = part["ns"], part["type"]
        self._held.setdefault(namespace, []).append(part)
        if mode in ("messages", "custom", "tools") or (
            mode == "tasks" and "result" in part["data"]
        ):
            self._release(namespace)  # a node has run, so no note is coming

    def follow(self, note: Note) -> None:
        self._end(note) if note.ended else self._start(note)

    def _start(self, note: Note) -> None:
        data: dict[str, Any] = {"event": "started", "graph_name": note.name}
        if note.tool_call_id is not None:
            data["cause"] = {"type": "toolCall", "tool_call_id": note.tool_call_id}
        if note.agent_name is not None:
            data["agent_name"] = note.agent_name
        part: StreamPart = {"type": "lifecycle", "ns": note.namespace, "data": data}
        self._outlet.announce({**part, "transformers": adapted(note.transformers)})
        self._open(note.namespace)

    def _end(self, note: Note) -> None:
        if note.namespace in self.open:
            if note.error is not None:  # a child may have stopped before its first node
                depth = len(note.namespace)
                for child in [held for held in self._held if held[:depth] == note.namespace]:
                    self._release(child)
            self.open.remove(note.namespace)
            data = _outcome(note.error)
            self._outlet.announce({"type": "lifecycle", "ns": note.namespace, "data": data})

    def end_task(self, namespace: Namespace, task: dict[str, Any]) -> None:
        if (child := (*namespace, f"{task['name']}:{task['id']}")) in self._held:
            self._release(child)

    def settle(self) -> None:
        """Between the root's steps, no subgraph runs."""
        for namespace in list(self._held):
            self._release(namespace)
        self.open -= self._unnamed
        self._unnamed.clear()

    def _release(self, namespace: Namespace) -> None:
        """Let it start unannounced. It then ends with its parent's task."""
        task = namespace[:-1] if namespace[-1].isdigit() else namespace
        self._held[namespace][0]["transformers"] = adapted(self._transformers.get(task, ()))
        self._open(namespace)
        self._unnamed.add(namespace)

    def _open(self, namespace: Namespace) -> None:
        self.open.add(namespace)
        for part in self._held.pop(namespace, ()):
            self._outlet.put(part)


def error_text(error: BaseException) -> ErrorText:
    """A cancellation must not be raised in a reader, whom nobody has cancelled."""
    if not isinstance(error, Exception):
        error = RunAborted("The task was cancelled.")
    return ErrorText.of(error)


def _outcome(error: BaseException | None) -> dict[str, Any]:
    if error is None or isinstance(error, ParentCommand):
        return {"event": "completed"}
    if isinstance(error, GraphInterrupt):
        return {"event": "interrupted"}
    if isinstance(error, GraphBubbleUp) or not isinstance(error, Exception):
        return {"event": "cancelled"}
    return {"event": "failed", "error": ErrorText.of(error)}
