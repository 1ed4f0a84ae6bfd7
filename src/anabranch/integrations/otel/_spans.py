"""The open spans of one run, which its events and its code can each be first to ask for.

A node usually starts after its event has been seen. But events lag behind the code under LangGraph,
or behind a transformer that awaits. Then the code's first use of the current span starts it, with
any that are missing above it, and the events take those over when they come.
"""

from collections.abc import Hashable
from threading import Lock

from opentelemetry.trace import Span, Tracer, set_span_in_context

from anabranch import Place, current_place
from anabranch.integrations.otel import _conventions
from anabranch.integrations.otel._conventions import Attributes


def graph_key(path: tuple[str, ...]) -> Hashable:
    """`path` leads to it from the graph that is being traced."""
    return "graph", path


def task_key(task_id: str | None) -> Hashable:
    return "task", task_id


def call_key(task_id: str | None, call_id: str | None) -> Hashable:
    return "tool", task_id, call_id


class OpenSpans:
    def __init__(self, tracer: Tracer, outer: Span) -> None:
        self.outer = outer
        self.closed = False
        self._tracer = tracer
        self._called_from = current_place()
        self._open: dict[Hashable, Span] = {}
        self._early: set[Hashable] = set()
        self._lock = Lock()  # plain nodes ask from their threads

    def start(self, key: Hashable, parent: Span, about: tuple[str, Attributes], when: int) -> Span:
        """For an event."""
        with self._lock:
            if key not in self._early:
                return self._start(key, parent, about, when)
            self._early.remove(key)
            span = self._open[key]
        span.update_name(about[0])
        span.set_attributes(about[1])
        return span

    def end(self, key: Hashable, span: Span, when: int) -> None:
        with self._lock:
            if self._open.get(key) is span:  # two calls may have one id
                del self._open[key]
        span.end(when)

    def close(self) -> None:
        """End those whose events never came, as a filter dropped them or the run was stopped."""
        with self._lock:
            self.closed, left, self._open = True, self._open, {}
        for span in reversed(left.values()):
            span.end()

    def current(self) -> Span:
        """That of the node or the tool call that is asking."""
        places = self._places()
        with self._lock:
            if self.closed:
                return self.outer
            span = self._need(graph_key(()), self.outer, _conventions.graph("graph"))
            for place in places:
                path = place.namespace[len(places[0].namespace) :]
                span = self._need(graph_key(path), span, _conventions.graph("graph"))
                span = self._need(task_key(place.task_id), span, _conventions.node(place.node))
                if (call_id := place.tool_call_id) is not None:
                    key = call_key(place.task_id, call_id)
                    span = self._need(key, span, _conventions.tool("", call_id))
            return span

    def _places(self) -> list[Place]:
        """From a task of the traced graph down to the code that is asking."""
        places: list[Place] = []
        place = current_place()
        while place is not None and place != self._called_from:
            if places and len(places[0].namespace) <= len(place.namespace):
                places.clear()  # that is a run of its own, whose events do not come here
            places.insert(0, place)
            place = place.caller
        return places

    def _need(self, key: Hashable, parent: Span, about: tuple[str, Attributes]) -> Span:
        if key not in self._open:
            self._early.add(key)
            self._start(key, parent, about, None)
        return self._open[key]

    def _start(
        self, key: Hashable, parent: Span, about: tuple[str, Attributes], when: int | None
    ) -> Span:
        span = self._open[key] = self._tracer.start_span(
            about[0], set_span_in_context(parent), attributes=about[1], start_time=when
        )
        return span
