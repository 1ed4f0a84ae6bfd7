"""Gives a run's spans rows, which outlast them. No I/O, and no clock but the events' own."""

from collections import Counter, deque
from typing import Any, get_args

from anabranch import ProtocolEvent, Span, StreamMode, Tracker
from anabranch.view._rows import Listener, Row, Speech
from anabranch.view._text import brief

_ENDED_ROWS_KEPT = 300
_TAIL = 2000
_BUILT_IN = frozenset({*get_args(StreamMode), "lifecycle"}) - {"custom"}
_DELTAS = {
    "text-delta": ("text", "text"),
    "reasoning-delta": ("reasoning", "reasoning"),
    "tool-call-delta": ("call", "args"),
}


class Tree:
    """Each span is attached to its `Row`, or to its `Speech` if it is a message."""

    def __init__(self, name: str, path: tuple[str, ...], listener: Listener) -> None:
        self._tracker = Tracker(path, infer_tasks=True)
        self.root = self._tracker.root.attached = Row(name, None, 0)
        self.now = 0
        self.usage: Counter[str] = Counter()
        self.answer: Speech | None = None
        """The last reply that had text."""
        self.state: Any = None
        self._listener = listener
        self._ended: deque[Row] = deque()

    def apply(self, event: ProtocolEvent) -> None:
        method, params = event["method"], event["params"]
        if not self.now:
            self.root.started = params["timestamp"]
        self.now = params["timestamp"]
        for phase, span, payload in self._tracker.feed(event):
            if phase == "progress":
                self._on_progress(span, payload)
            else:
                (self._on_start if phase == "start" else self._on_end)(span, payload or {})
        if method == "values" and tuple(params["namespace"]) == self._tracker.root.namespace:
            self.state = params["data"]
        elif method not in _BUILT_IN:
            channel = "" if method == "custom" else method.removeprefix("custom:")
            self._note(self._tracker.owner(params["namespace"]).attached, channel, params["data"])

    def close(self, status: Any, error: str | None) -> None:
        """End what the log left open."""
        for _, span, _ in self._tracker.close(status, error):
            self._on_end(span, {})

    def _on_start(self, span: Span, payload: Any) -> None:
        if span.parent is None:
            self.root.name = payload.get("graph_name") or self.root.name
            return
        above: Row = span.parent.attached
        if span.kind == "message":
            span.attached = Speech(above)
        elif span.kind == "graph" and span.parent.kind != "graph" and span.name == above.name:
            span.attached = above  # a subgraph that is named as its node shares that row
        else:
            row = span.attached = above.add(span.name, self.now, is_tool=span.kind == "tool")
            arguments = payload.get("input") if row.is_tool else None
            row.arguments = brief(arguments or {})
            self._listener.started(row, arguments)

    def _on_progress(self, span: Span, payload: Any) -> None:
        if span.kind == "tool":
            self._note(span.attached, "", payload.get("delta"))
        elif payload["event"] == "content-block-delta":
            delta = payload["delta"]
            if known := _DELTAS.get(delta["type"]):
                self._speak(span.attached, known[0], delta[known[1]])

    def _on_end(self, span: Span, payload: Any) -> None:
        if span.kind == "message":
            self._end_speech(span, payload)
            return
        row: Row = span.attached
        if span.parent is not None and row is span.parent.attached:
            return  # a shared row ends with its node
        result = span.error if span.status == "failed" or span.parent is None else None
        if asked := payload.get("interrupts"):
            result = asked[0]["value"]
        elif "output" in payload:
            result = getattr(payload["output"], "text", payload["output"])
        elif payload.get("result") and not row.note and not row.children:
            row.note = brief(payload["result"])
        self._end_row(row, span.status, result)

    def _end_row(self, row: Row, status: str, result: Any = None) -> None:
        if row.ended is not None:
            return
        for child in list(row.running):  # nothing is drawn as running under a row that has ended
            self._end_row(child, "cancelled" if status == "failed" else status)
        row.status, row.ended = status, self.now
        if result is not None:
            row.note = brief(result)
        self._listener.ended(row, result)
        if row.parent is None:
            return
        del row.parent.running[row]
        self._ended.append(row)
        if len(self._ended) > _ENDED_ROWS_KEPT and (parent := self._ended[0].parent):
            oldest = self._ended.popleft()
            del parent.children[oldest]
            parent.forgotten[oldest.status] += 1

    def _note(self, row: Row, channel: str, payload: Any) -> None:
        row.note = f"{channel}: {brief(payload)}" if channel else brief(payload)
        self._listener.noted(row, channel, payload)

    def _speak(self, speech: Speech, kind: str, delta: str) -> None:
        if kind != speech.kind:
            self._listener.paused(speech)
            speech.kind, speech.tail = kind, ""
        if kind == "text":
            speech.pieces.append(delta)
        tail = speech.tail + delta
        speech.tail = tail if len(tail) < 2 * _TAIL else tail[-_TAIL:]
        speech.row.speaking = speech
        self._listener.spoke(speech, delta)

    def _end_speech(self, span: Span, payload: Any) -> None:
        speech: Speech = span.attached
        usage = payload.get("usage") or {}
        self.usage.update({k: v for k, v in usage.items() if isinstance(v, int)})
        self._listener.paused(speech)
        speech.row.speaking = None
        if text := "".join(speech.pieces).strip():
            speech.row.note = brief(text)
            self.answer = speech
        if span.status == "failed":
            self._note(speech.row, "reply failed", span.error)
        elif span.status == "cancelled" and text:  # its node may go on, and answer afresh
            self._note(speech.row, "reply cut short", brief(text))
