"""Follows a run's events, and knows what is open, under what parent, and how each thing ended.

Theory
------
Four kinds of thing start and end in a run. Each is a `Span`, and spans form a tree:

    kind     told by     known by, in its namespace    parent
    graph    lifecycle   the namespace itself          the call that caused it, else its task
    task     tasks       id                            its graph
    message  messages    run_id                        its task
    tool     tools       tool_call_id and run_id       its task

A task is found by its id, or else by its node if that has only one task open. Where neither
settles it, the parent is the nearest open graph. So a tracker can be fed any choice of methods:
given only `messages`, it follows messages, all directly under the root.

Sources do not always say that something has ended, but whatever renders a run needs exactly one
end for each start. The tracker supplies the missing ones, just before the event that implies them:
its docstring lists the cases. A task that is open when its graph completes has completed too, as a
cached one gives no result.

Only a task's pause ends any of its children, as a node can leave a model call running.

The tracker forgets a span at its end and keeps no content, so its memory follows what is open.
It trusts its events: a run has checked them on their way in.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from anabranch._protocol.events import Namespace, ProtocolEvent, Status, caller_of
from anabranch._protocol.interrupts import INTERRUPT

type Kind = Literal["graph", "task", "message", "tool"]

type Change = tuple[Literal["start", "progress", "end"], Span, Any]
"""What happened, to which span, and the payload that said so (None if it was only implied)."""

_INNERMOST_FIRST: tuple[Kind, ...] = ("graph", "message", "tool", "task")
_MESSAGE_EDGES = frozenset({"message-start", "message-finish", "error"})
_ID_REUSED = {
    "task": "Another task started with the same id.",
    "message": "The source never finished this message.",
    "tool": "Another call started with the same id.",
}
_ERROR_CODES: dict[str | None, Status] = {"cancelled": "cancelled", "interrupted": "interrupted"}


@dataclass(eq=False, slots=True)
class Span:
    """A graph, task, message or tool call, as a `Tracker` knows it. Only trackers make these."""

    kind: Kind
    """`graph`, `task`, `message` or `tool`."""
    id: str | None
    """The id of the task, message or call. A graph has none: see `namespace`."""
    name: str
    """The name of the graph, node or tool. A message has its node's."""
    namespace: Namespace
    """The path of the graph that it runs in, or a graph's own path."""
    parent: Span | None = field(default=None, repr=False)
    """The task or call that it belongs to, or its graph if that is not known."""
    graph: Span | None = field(default=None, repr=False)
    """The graph that it runs in. Only the root has no graph and no parent."""
    started_at: int = 0
    """The timestamp of its first event, in milliseconds since the epoch."""
    ended_at: int | None = None
    """The timestamp of its end, or None while it is open."""
    status: Status = "started"
    """`started`, and at the end `completed`, `failed`, `interrupted` or `cancelled`."""
    error: Any = None
    """Why it did not complete, as its source gave it. `str()` makes it text."""
    metadata: Mapping[str, Any] = field(default=frozendict(), repr=False)
    """The metadata that a message started with."""
    children: dict[Span, None] = field(default_factory=dict, repr=False)
    """The open spans directly below it, oldest first."""
    attached: Any = field(default=None, repr=False)
    """Yours to set, such as to the row that shows it. Its parent's is `span.parent.attached`."""

    _key: Hashable = field(default=None, repr=False)
    _paused_below: bool = field(default=False, repr=False)


class Tracker:
    """Tells from a run's events when each graph, task, message and tool call starts and ends.

    Make one for each reader, and `feed` it the events in order. You can feed it only some methods:
    without `tasks` events, a message's parent is its graph. It does no I/O, holds no content, and
    forgets a `Span` when it ends.

    Every span ends once. The tracker ends those that the source leaves open:

    - When an id starts again, its earlier holder has `failed`.
    - When a task pauses, its tool calls are `interrupted`.
    - When a graph pauses, all that is open in it is `interrupted`.
    - When a graph fails or is cancelled, all that is open in it is `cancelled`.
    - When a graph completes, its tasks have `completed`, and all else has `failed`.

    Args:
        namespace: The path of the graph whose log it follows.
        infer_tasks: Make up for a log that has no `tasks` events. A task then lasts from the first
            reply or subgraph of a node until that node's update.
    """

    def __init__(self, namespace: Sequence[str] = (), *, infer_tasks: bool = False) -> None:
        self.root = Span("graph", None, "graph", tuple(namespace))
        """The span of the graph that it follows."""
        self._inferring = infer_tasks
        self._now = 0
        self._graphs: dict[Namespace, Span] = {}
        """The open subgraphs."""
        self._open: dict[Hashable, Span] = {}
        """The open tasks, messages and calls, by kind, id and namespace."""
        self._groups: dict[Hashable, dict[Span, None]] = {}
        """Open spans, by each of their `_groups_of`, so that no lookup scans."""
        self._changes: list[Change] = []

    def feed(self, event: ProtocolEvent) -> Sequence[Change]:
        """Take the next event, and give a `(phase, span, payload)` for each change that it makes.

        `phase` is `start`, `progress` (a message's blocks and deltas, a tool's output deltas) or
        `end`. `payload` is the event's data, without a message's metadata, or None for a change
        that the event only implies. An event about something that is not open changes nothing.
        """
        method, params = event["method"], event["params"]
        data, self._now = params["data"], params["timestamp"]
        if method == "messages":
            data, metadata = data
            key = ("message", metadata.get("run_id"), *params["namespace"])
            if data["event"] not in _MESSAGE_EDGES:
                span = self._open.get(key)
                return () if span is None else (("progress", span, data),)
        namespace = tuple(params["namespace"])
        if method == "messages":
            self._on_message(namespace, key, data, metadata)
        elif method == "tools":
            self._on_tool(namespace, data)
        elif method == "tasks":
            self._on_task(namespace, data)
        elif method == "lifecycle":
            self._on_lifecycle(namespace, data)
        elif method == "updates" and self._inferring and isinstance(data, dict):
            self._on_updates(namespace, data)
        return self._take_changes()

    def close(self, status: Status, error: Any = None) -> Sequence[Change]:
        """End all that is still open, the root last, when the events stop before the run's end."""
        self._end_graph(self.root, status, None, error)
        return self._take_changes()

    def message(self, namespace: Sequence[str], run_id: str | None) -> Span | None:
        """The open message whose metadata has that `run_id`, if there is one."""
        return self._open.get(("message", run_id, *namespace))

    def graph_at(self, namespace: Sequence[str]) -> Span:
        """The open graph of that namespace, or else the nearest one around it."""
        for depth in range(len(namespace), len(self.root.namespace), -1):
            if graph := self._graphs.get(tuple(namespace[:depth])):
                return graph
        return self.root

    def owner(
        self, namespace: Sequence[str], task_id: str | None = None, node: str | None = None
    ) -> Span:
        """The task that something comes from, or its graph if that could be any of several."""
        if task := self._open.get(("task", task_id, *namespace)):
            return task
        graph = self.graph_at(namespace)
        tasks = self._groups.get((graph, "task", node) if node else (graph, "task"), ())
        certain = len(tasks) == 1 and (node or not self._inferring)
        return next(iter(tasks)) if certain else graph

    # What each method's events mean

    def _on_message(self, namespace: Namespace, key: Hashable, data: Any, metadata: Any) -> None:
        if data["event"] == "message-start":
            node = metadata.get("langgraph_node")
            parent = self._task_of(namespace, metadata.get("task_id"), node)
            message_id = data.get("id") or metadata.get("run_id")
            span = Span("message", message_id, node or "", namespace, parent, metadata=metadata)
            self._start(span, key, data)
        elif open_span := self._open.get(key):
            self._finish(open_span, data, failed=data["event"] == "error")

    def _on_tool(self, namespace: Namespace, data: Any) -> None:
        kind, call_id = data["event"], data["tool_call_id"]
        # Only a call whose id is already in use has a run_id.
        key = ("tool", call_id, data.get("run_id"), *namespace)
        if kind == "tool-started":
            parent = self.owner(namespace, data.get("task_id"))
            span = Span("tool", call_id, data.get("tool_name") or "", namespace, parent)
            self._start(span, key, data)
        elif call := self._open.get(key):
            if kind == "tool-output-delta":
                self._changes.append(("progress", call, data))
            elif kind in ("tool-finished", "tool-error"):
                self._finish(call, data, failed=kind == "tool-error")

    def _on_task(self, namespace: Namespace, data: Any) -> None:
        self._inferring = False
        if "result" not in data:
            self._start_task(namespace, data["id"], data["name"], data)
        elif task := self._open.get(("task", data["id"], *namespace)):
            if (error := data.get("error")) is not None:
                self._end(task, "cancelled" if error == "cancelled" else "failed", data, error)
            # A breakpoint in a subgraph pauses the task around it, with no question to show for it.
            elif data.get("interrupts") or (task._paused_below and not data["result"]):
                for call in [child for child in task.children if child.kind == "tool"]:
                    self._end(call, "interrupted")
                self._end(task, "interrupted", data)
            else:
                self._end(task, "completed", data)

    def _on_lifecycle(self, namespace: Namespace, data: Any) -> None:
        is_root = namespace == self.root.namespace
        graph = self.root if is_root else self._graphs.get(namespace)
        if data["event"] != "started":
            if graph:
                self._end_graph(graph, data["event"], data, data.get("error"))
        elif is_root:
            self.root.name, self.root.started_at = data.get("graph_name") or "graph", self._now
            self._changes.append(("start", self.root, data))
        elif graph is None and namespace:
            self._start_subgraph(namespace, data)

    def _on_updates(self, namespace: Namespace, updates: Mapping[str, Any]) -> None:
        for node in updates:
            if node != INTERRUPT:
                # Of several tasks of one node, an update does not say which it is from.
                tasks = self._groups.get((self.graph_at(namespace), "task", node), ())
                idle = next((task for task in tasks if not task.children), None)
                self._end(idle or self._start_task(namespace, None, str(node)), "completed")

    # Starts

    def _start_subgraph(self, namespace: Namespace, data: Any) -> None:
        above, node, task_id = caller_of(namespace)
        parent = self._task_of(above, task_id, node)
        if cause := data.get("cause"):
            calls = self._groups.get((self.graph_at(above), "tool", cause.get("tool_call_id")), ())
            parent = min(calls, key=lambda call: call.parent is not parent, default=parent)
        span = Span("graph", None, data.get("graph_name") or node, namespace, parent)
        self._graphs[namespace] = self._start(span, ("graph", *namespace), data)

    def _task_of(self, namespace: Namespace, task_id: str | None, node: str | None) -> Span:
        owner = self.owner(namespace, task_id, node)
        if self._inferring and node and (owner.kind == "graph" or task_id not in (None, owner.id)):
            return self._start_task(namespace, task_id, node)
        return owner

    def _start_task(
        self, namespace: Namespace, task_id: str | None, node: str, data: Any = None
    ) -> Span:
        span = Span("task", task_id, node, namespace, self.graph_at(namespace))
        return self._start(span, span if task_id is None else ("task", task_id, *namespace), data)

    def _start(self, span: Span, key: Hashable, data: Any) -> Span:
        if earlier := self._open.get(key):
            self._end(earlier, "failed", error=_ID_REUSED[span.kind])
        parent = span.parent
        assert parent is not None  # the root is open from the first
        span.graph = parent if parent.kind == "graph" else parent.graph
        span.started_at, span._key = self._now, key
        self._open[key] = span
        parent.children[span] = None
        for group in _groups_of(span):
            self._groups.setdefault(group, {})[span] = None
        self._changes.append(("start", span, data))
        return span

    # Ends

    def _finish(self, span: Span, data: Any, *, failed: bool) -> None:
        if failed:
            self._end(span, _ERROR_CODES.get(data.get("code"), "failed"), data, data.get("message"))
        else:
            self._end(span, "completed", data)

    def _end_graph(self, graph: Span, status: Status, data: Any, error: Any) -> None:
        if graph.status != "started":
            return
        for kind in _INNERMOST_FIRST:
            left = _left_by(status, kind)
            reason = "Its graph ended first." if left in ("failed", "cancelled") else None
            for span in list(self._groups.get((graph, kind), ())):
                (self._end_graph if kind == "graph" else self._end)(span, left, None, reason)
        above = graph.parent
        while status == "interrupted" and above and above.kind != "graph":
            above._paused_below, above = True, above.parent
        self._graphs.pop(graph.namespace, None)
        self._end(graph, status, data, error)

    def _end(self, span: Span, status: Status, data: Any = None, error: Any = None) -> None:
        span.status, span.error, span.ended_at = status, error, self._now
        if span.parent is not None:
            del self._open[span._key], span.parent.children[span]
            span._key = None
            for group in _groups_of(span):
                del self._groups[group][span]
                if not self._groups[group]:
                    del self._groups[group]
        self._changes.append(("end", span, data))

    def _take_changes(self) -> list[Change]:
        changes, self._changes = self._changes, []
        return changes


def _groups_of(span: Span) -> tuple[Hashable, ...]:
    """A graph's spans of one kind, and among those a node's tasks or the calls with one id."""
    of_kind = span.graph, span.kind
    if span.kind in ("task", "tool"):
        return of_kind, (*of_kind, span.name if span.kind == "task" else span.id)
    return (of_kind,)


def _left_by(status: Status, kind: Kind) -> Status:
    """How something ends that is still open when its graph ends with `status`."""
    if status == "completed":
        return "completed" if kind == "task" else "failed"
    return "interrupted" if status == "interrupted" else "cancelled"
