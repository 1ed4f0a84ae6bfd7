"""A source made of stream parts, for `project()`.

Parts of type `lifecycle` announce subgraphs and their outcomes. Without them, a subgraph
starts with its first part and ends with the task that its namespace names.
"""

from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from typing import Any

from anyio import CancelScope, get_cancelled_exc_class

from anabranch._protocol.errors import RunAborted, SourceError, exception_behind
from anabranch._protocol.events import Namespace, caller_of, envelope
from anabranch._protocol.interrupts import INTERRUPT
from anabranch._protocol.sink import Outcome, ScopeInfo, Sink
from anabranch._protocol.snapshot import snapshot
from anabranch._protocol.tracker import Tracker
from anabranch._stream.payloads import (
    check_interrupts,
    check_lifecycle,
    check_task,
    check_tool_event,
    refusal,
)
from anabranch._stream.replies import Replies
from anabranch._stream.scope import Scope
from anabranch._stream.transformer import check_factories

_MAX_DEPTH = 100


class _Graph:
    """A graph that has started and not yet ended."""

    def __init__(self, sink: Sink, namespace: Namespace, parent: _Graph | None) -> None:
        self.sink = sink
        self.namespace = namespace
        self.parent = parent
        self.announced = False
        self.task_id = ""
        self.children: dict[str, dict[_Graph, None]] = {}
        """By the id of the task that they end with, or "" if the source will announce the end."""
        self.state: Any = None
        self.interrupted = False

    def success(self) -> Outcome:
        return Outcome("interrupted" if self.interrupted else "completed", self.state)


class PartFeeder:
    """Takes the parts of one run from `ExternalGraph.produce`, and checks them."""

    def __init__(self, sink: Sink) -> None:
        self.modes = sink.modes
        """The types of part that the run needs. Others may be fed too."""
        self.watched = True
        """False if only the root's output and pauses are used, as under `ainvoke`."""
        self.ready = sink.ready
        """Await `ready()` to wait for readers: before each step, and when `feed` returns True."""
        self._root = _Graph(sink, (), None)
        self._open: dict[Namespace, _Graph] = {(): self._root}
        self._tracker = Tracker()
        """Of messages and calls alone, as one that a node left running outlasts its subgraph."""
        self._replies = Replies(self._tracker)
        self._reported: Outcome | None = None

    @property
    def stopping(self) -> bool:
        """Whether the run has been stopped, so that `ready` waits no more. Cancellation follows."""
        return self._root.sink.stop_reason is not None

    def feed(self, part: Any) -> bool:
        """Pass on one `StreamPart`. Call it on the run's event loop.

        Returns:
            True if you should await `ready()` before the next.

        Raises:
            SourceError: The part is malformed, or comes after the run's end.
        """
        try:
            method, namespace, data = part["type"], part["ns"], part["data"]
            if type(namespace) is not tuple:
                namespace = _as_namespace(namespace)
            graph = self._open.get(namespace)
        except TypeError, LookupError:
            method = None
        if type(method) is not str:
            raise refusal(
                "A stream part is a dict with 'type', 'ns' and 'data'. Ask the source for "
                "version='v2'. It gave",
                part,
            )
        if self._reported is not None:
            raise refusal("A part came after the end of the run", part)
        if "timestamp" in part:
            self._set_time(part["timestamp"])
        if method == "custom" and graph is not None:
            return graph.sink.emit(method, data)
        if method == "lifecycle":
            self._lifecycle(namespace, graph, data, part.get("transformers"))
            return True  # these take no credit, so a run of them would never wait
        graph = graph or self._start(namespace, {}, part.get("transformers"))
        if method == "messages":
            self._replies.check(namespace, data)
        elif method == "values":
            interrupts = check_interrupts(part.get("interrupts"))
            graph.state = snapshot(data)
            graph.interrupted |= bool(interrupts)
            return graph.sink.emit(method, snapshot(data), interrupts)
        elif method == "updates" and isinstance(data, (dict, Mapping)):
            graph.interrupted |= INTERRUPT in data
        elif method == "tools":
            check_tool_event(data)
            data = self._named(namespace, data)
        elif method == "tasks":
            check_task(data)
            if "result" in data:
                self._task_ended(graph, data)
        return graph.sink.emit(method, data)

    def _named(self, namespace: Namespace, data: Mapping[str, Any]) -> Mapping[str, Any]:
        """A tools event with its `tool_name`, which a source need give only at the start."""
        changes = self._tracker.feed(envelope("tools", namespace, data, None))
        name = data.get("tool_name") or (changes[-1][1].name if changes else "")
        return data if data.get("tool_name") == name else {**data, "tool_name": name}

    def _set_time(self, timestamp: Any) -> None:
        if type(timestamp) is not int or not 0 <= timestamp < 2**53:
            raise refusal("A timestamp must be whole milliseconds", timestamp)
        if isinstance(sink := self._root.sink, Scope):
            sink.tree.source_time = timestamp

    def _finish(self) -> Outcome:
        """The parts have run out."""
        if self._root.announced and self._reported is None:
            raise SourceError("The source ended before the run that it announced did.")
        outcome = self._reported or self._root.success()
        self._stop(outcome.error)
        return outcome

    def _stop(self, reason: BaseException | None) -> None:
        """End the subgraphs that are still open."""
        self._end_children(self._root, reason)

    def _start(
        self, namespace: Namespace, data: Mapping[str, Any], transformers: Any = None
    ) -> _Graph:
        if len(namespace) > _MAX_DEPTH or not all(type(segment) is str for segment in namespace):
            raise refusal(f"A namespace is up to {_MAX_DEPTH} strings", namespace)
        above, node, task_id = caller_of(namespace)
        parent = self._open.get(above) or self._start(above, {})
        info = ScopeInfo(
            namespace,
            data.get("graph_name") or node,
            data.get("cause"),
            transformers=check_factories(transformers, "transformers"),
            agent_name=data.get("agent_name"),
        )
        graph = self._open[namespace] = _Graph(parent.sink.open(info), namespace, parent)
        graph.task_id = "" if data else task_id or ""
        parent.children.setdefault(graph.task_id, {})[graph] = None
        return graph

    def _lifecycle(
        self, namespace: Namespace, graph: _Graph | None, data: Any, transformers: Any
    ) -> None:
        check_lifecycle(data)
        if (status := data["event"]) == "started":
            (graph or self._start(namespace, data, transformers)).announced = True
            return
        graph = graph or self._start(namespace, {})
        if status in ("completed", "interrupted"):
            graph.interrupted = status == "interrupted"
            outcome = graph.success()
        elif status == "failed":
            outcome = Outcome(status, error=exception_behind(data.get("error") or "It failed."))
        else:
            outcome = Outcome(status, error=RunAborted("The graph was cancelled before its end."))
        if graph is self._root:
            self._reported = outcome
        else:
            self._end(graph, outcome)

    def _task_ended(self, graph: _Graph, task: Mapping[str, Any]) -> None:
        for child in list(graph.children.get(task["id"], ())):
            if child.announced:
                continue  # the source announces its end too
            if task.get("error") is not None:
                self._end(child, Outcome("failed", error=exception_behind(task["error"])))
            else:
                child.interrupted |= bool(task.get("interrupts"))
                self._end(child, child.success())

    def _end(self, graph: _Graph, outcome: Outcome) -> None:
        self._end_children(graph, outcome.error)
        del self._open[graph.namespace]
        if (parent := graph.parent) is not None:
            siblings = parent.children[graph.task_id]
            del siblings[graph]
            if not siblings:
                del parent.children[graph.task_id]
        graph.sink.close(outcome)

    def _end_children(self, graph: _Graph, reason: BaseException | None) -> None:
        for child in [child for task in graph.children.values() for child in task]:
            if reason is not None:
                self._end(child, Outcome("cancelled", error=reason))
            elif child.announced:
                error = SourceError("The source ended before this subgraph did.")
                self._end(child, Outcome("failed", error=error))
            else:
                if graph.announced or graph is self._root:
                    child.interrupted |= graph.interrupted  # a breakpoint ends no task
                self._end(child, child.success())


def _as_namespace(segments: Any) -> Namespace:
    if not isinstance(segments, list | tuple):
        raise TypeError
    return tuple(segments)


async def feed_all(parts: AsyncIterable[Any], feeder: PartFeeder) -> None:
    iterator = aiter(parts)
    try:
        async for part in iterator:
            if feeder.feed(part):
                await feeder.ready()
    finally:
        await close_source(iterator)


async def run_producer(produce: Callable[[PartFeeder], Awaitable[None]], sink: Sink) -> Outcome:
    feeder = PartFeeder(sink)
    try:
        await produce(feeder)
        return feeder._finish()
    except get_cancelled_exc_class():
        feeder._stop(sink.stop_reason or RunAborted("The run was cancelled."))
        raise
    except BaseException as error:
        feeder._stop(error)
        raise


async def close_source(source: object) -> None:
    if (aclose := getattr(source, "aclose", None)) is not None:
        with CancelScope(shield=True):
            await aclose()
