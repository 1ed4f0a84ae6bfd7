"""Renders a `Tracker`'s starts and ends as OpenTelemetry spans."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from time import time_ns
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import SpanKind, StatusCode, Tracer, TracerProvider

from anabranch import MessageAssembler, ProtocolEvent, Span, StreamTransformer, Tracker
from anabranch.integrations.otel import _conventions
from anabranch.integrations.otel._current import CurrentSpan
from anabranch.integrations.otel._spans import OpenSpans, call_key, graph_key, task_key

_TRACING = context.create_key("anabranch")
_NS_PER_MS = 1_000_000


@dataclass(slots=True)
class _Started:
    key: Hashable
    span: trace.Span
    tokens: Counter[str] = field(default_factory=Counter)
    """Of a graph: those of the replies in it, at any depth."""


@dataclass(slots=True)
class _Chat:
    """A reply's span is made at its end, when its model is known. Nothing runs below it."""

    started_at: int
    content: MessageAssembler | None
    first_piece_at: int | None = None


class Tracing(StreamTransformer):
    """The outermost instance follows every depth, and those of its subgraphs stand by."""

    supports_sync = True
    routed_methods: tuple[str, ...] = ("lifecycle", "tasks", "messages", "tools")

    def __init__(
        self, scope: tuple[str, ...], tracer: Tracer, provider: TracerProvider | None, content: bool
    ) -> None:
        super().__init__(scope)
        self._tracer, self._provider, self._content = tracer, provider, content
        self._tracker = Tracker(scope)
        above: Any = context.get_value(_TRACING)
        if scope and above and above._provider is provider and not above._spans.closed:
            self._spans: OpenSpans = above._spans
            self.routed_methods = ()
        else:
            outer = trace.get_current_span()
            self._spans = OpenSpans(tracer, outer.find() if type(outer) is CurrentSpan else outer)

    def init(self) -> dict[str, Any]:
        return {}

    def prepare_context(self) -> None:
        # Never detached: the task is the run's own, and once closed this gives the outer span.
        current = trace.set_span_in_context(CurrentSpan(self._spans.current))
        context.attach(context.set_value(_TRACING, self, current))

    def process(self, event: ProtocolEvent) -> bool:
        self._render(self._tracker.feed(event), event["params"]["timestamp"])
        return True

    def finalize(self) -> None:
        self._close("completed", None)

    def fail(self, err: BaseException) -> None:
        self._close("failed", err)

    def _close(self, status: Any, error: BaseException | None) -> None:
        if self.routed_methods:
            self._render(self._tracker.close(status, error), time_ns() // _NS_PER_MS)
            self._spans.close()

    def _render(self, changes: Iterable[tuple[str, Span, Any]], timestamp: int) -> None:
        for phase, span, payload in changes:
            if phase == "start":
                span.attached = self._start(span, payload, _exact(timestamp))
            elif span.kind != "message":
                if phase == "end" and span.attached is not None:
                    self._end(span, payload or {}, _exact(timestamp))
            elif phase == "end":
                self._end_chat(span, payload or {}, _exact(timestamp))
            elif (chat := span.attached).first_piece_at is None or chat.content is not None:
                _note_piece(chat, payload, timestamp)

    def _start(self, span: Span, payload: Any, when: int) -> _Started | _Chat:
        if span.kind == "message":
            asked_at = span.metadata.get("requested_at")
            content = MessageAssembler(span.id or "") if self._content else None
            return _Chat(when if asked_at is None else int(asked_at * 1e9), content)
        if span.kind == "graph":
            key, about = graph_key(span.namespace[len(self.scope) :]), _conventions.graph(span.name)
        elif span.kind == "task":
            key, about = task_key(span.id), _conventions.node(span.name)
        else:
            key = call_key(span.parent.id if span.parent else None, span.id)
            about = _conventions.tool(span.name, span.id)
            if self._content:
                about[1].update(_conventions.tool_input(payload))
        return _Started(key, self._spans.start(key, self._parent_of(span), about, when))

    def _end(self, span: Span, payload: Mapping[str, Any], when: int) -> None:
        started: _Started = span.attached
        if started.tokens:
            started.span.set_attributes(_conventions.usage(started.tokens))
        if self._content and "output" in payload:
            started.span.set_attributes(_conventions.tool_output(payload))
        self._set_status(span, started.span)
        self._spans.end(started.key, started.span, when)

    def _end_chat(self, span: Span, payload: Mapping[str, Any], when: int) -> None:
        chat: _Chat = span.attached
        usage, returned = payload.get("usage"), span.metadata.get("returned")
        if returned and not usage:  # a node wrote it, or its model call has a span already
            return
        name, attributes = _conventions.chat(span, payload)
        if usage:
            attributes |= _conventions.usage(usage)
            _count(usage, span.graph)
        if chat.first_piece_at is not None and not returned:
            waited = (chat.first_piece_at - chat.started_at) / 1e9
            attributes["gen_ai.response.time_to_first_chunk"] = waited
        if chat.content is not None and chat.content.blocks:
            attributes |= _conventions.reply_output(chat.content.message())
        parent = trace.set_span_in_context(self._parent_of(span))
        made = self._tracer.start_span(
            name, parent, SpanKind.CLIENT, attributes, start_time=chat.started_at
        )
        self._set_status(span, made)
        made.end(when)

    def _parent_of(self, span: Span) -> trace.Span:
        started: _Started | None = span.parent.attached if span.parent else None
        return started.span if started else self._spans.outer

    def _set_status(self, span: Span, made: trace.Span) -> None:
        """A pause or a stop is no error."""
        made.set_attribute("anabranch.status", span.status)
        if span.status == "failed":
            made.set_attribute("error.type", _conventions.error_type(span.error))
            made.set_status(StatusCode.ERROR, str(span.error) if self._content else None)


def _exact(timestamp: int) -> int:
    """Events are timed in whole milliseconds, but one that is seen at once has happened now."""
    return min(time_ns(), (timestamp + 1) * _NS_PER_MS)


def _note_piece(chat: _Chat, payload: Mapping[str, Any], timestamp: int) -> None:
    delta = payload.get("delta")
    if chat.first_piece_at is None and delta and delta["type"] != "block-delta":
        chat.first_piece_at = _exact(timestamp)
    if chat.content is not None:
        chat.content.add(payload["index"], delta) if delta else chat.content.mark(payload)


def _count(usage: Mapping[str, Any], graph: Span | None) -> None:
    while graph is not None and graph.attached is not None:
        graph.attached.tokens.update(
            {k: usage.get(k, 0) for k in ("input_tokens", "output_tokens")}
        )
        graph = graph.graph
