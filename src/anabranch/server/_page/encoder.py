"""What the page is told of a run. It only draws: the `Tracker` here knows what is open, and where.

A frame is an array of a name and its arguments. Spans are numbered, and the run's own is 0.

    ["start", span, {parent, kind, name, id, at, hidden, input}]
    ["piece", span, index, type, text]    more of a reply's text, reasoning or call arguments
    ["block", span, index, block]         the start or the finish of one of a reply's blocks
    ["note", span, channel, data]         custom data, or a tool's partial output
    ["end", span, {status, at, error, output, usage}]
    ["state", {key: change}]              see `StateChanges`
    ["usage", total]
    ["ended", {status, error}]            last of all
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any, get_args

from anabranch import ProtocolEvent, Span, StreamMode, Tracker, add_usage
from anabranch.recording import to_json
from anabranch.server._formats.encoder import Encoder, Ending, frame
from anabranch.server._formats.stored_messages import answered_call, field_of

_BUILT_IN = frozenset({*get_args(StreamMode), "lifecycle"}) - {"custom"}
_PIECES = {
    "text-delta": ("text", "text"),
    "reasoning-delta": ("reasoning", "reasoning"),
    "tool-call-delta": ("tool_call", "args"),
}
_LONGEST_DETAIL = 20_000


class StateChanges:
    """Tells one page of each state by how it differs from the last, so a step sends what it adds.

    Every key is listed. Its change is `[]` for none, `[value]`, or `[kept, items]` for a list.
    """

    def __init__(self) -> None:
        self._known: Mapping[str, Any] = {}

    def frames(self, state: Any) -> list[str]:
        state = state if isinstance(state, Mapping) else {"value": state}
        changes = {key: self._change(key, value) for key, value in state.items()}
        same = changes.keys() == self._known.keys() and not any(changes.values())
        self._known = state
        return [] if same else [frame(["state", changes])]

    def _change(self, key: str, value: Any) -> list[Any]:
        old = self._known.get(key)
        if not (isinstance(old, list) and isinstance(value, list)):
            return [] if key in self._known and _looks_same(old, value) else [value]
        pairs = enumerate(zip(old, value, strict=False))
        differing = (at for at, (a, b) in pairs if not _looks_same(a, b))
        kept = next(differing, min(len(old), len(value)))
        return [] if kept == len(old) == len(value) else [kept, value[kept:]]


def _looks_same(old: Any, new: Any) -> bool:
    """By their JSON, as a stored state and a logged one hold a message in different forms."""
    return old is new or to_json(old) == to_json(new)


class PageEncoder(Encoder):
    """Without `states` it leaves them out, as for an ended run, whose states are out of date."""

    def __init__(self, states: StateChanges | None) -> None:
        self._states = states
        self._tracker = Tracker(infer_tasks=True)
        self._tracker.root.attached = 0
        self._numbers = count(1)
        self._usage: dict[str, Any] = {}

    def encode(self, event: ProtocolEvent) -> Iterator[str]:
        method, params = event["method"], event["params"]
        for phase, span, payload in self._tracker.feed(event):
            if phase == "progress":
                yield from _progress(span, payload)
            elif phase == "start":
                yield self._start(span, payload or {})
            else:
                yield from self._end(span, payload or {})
        if method == "values" and self._states and not params["namespace"]:
            yield from self._states.frames(params["data"])
        elif method not in _BUILT_IN:
            owner, channel = self._tracker.owner(params["namespace"]), method.partition(":")[2]
            yield frame(["note", owner.attached, channel, _detail(params["data"])])

    def end(self, ending: Ending) -> Iterator[str]:
        for _, span, _ in self._tracker.close(ending.status):
            yield from self._end(span, {})
        if ending.usage:
            yield frame(["usage", ending.usage])
        error = f"{ending.error}: {ending.message}" if ending.error else None
        yield frame(["ended", {"status": ending.status, "error": error}])

    def broken(self, error: str, message: str) -> Iterable[str]:
        return [frame(["ended", {"status": "unknown", "error": message}])]

    def _start(self, span: Span, payload: Mapping[str, Any]) -> str:
        if span.parent is not None:
            span.attached = next(self._numbers)
        fields = {
            "parent": span.parent and span.parent.attached,
            "kind": span.kind,
            "name": span.name,
            "id": span.id,
            "at": span.started_at,
        }
        if span.kind == "message":
            is_reply = payload.get("role", "ai") in ("ai", "assistant")
            fields["hidden"] = bool(span.metadata.get("hidden")) or not is_reply
        elif span.kind == "tool":
            fields["input"] = _detail(payload.get("input"))
        return frame(["start", span.attached, fields])

    def _end(self, span: Span, payload: Mapping[str, Any]) -> Iterator[str]:
        output = payload.get("output", payload.get("result"))
        if answered_call(output):
            output = field_of(output, "content")
        fields = {
            "status": span.status,
            "at": span.ended_at,
            "error": str(span.error) if span.status == "failed" and span.error else None,
            "output": _detail(output),
            "usage": payload.get("usage"),
        }
        yield frame(["end", span.attached, fields])
        if usage := payload.get("usage"):
            add_usage(self._usage, usage)
            yield frame(["usage", self._usage])


def _progress(span: Span, payload: Mapping[str, Any]) -> Iterator[str]:
    if span.kind == "tool":
        yield frame(["note", span.attached, "", _detail(payload.get("delta"))])
    elif "content" in payload:
        yield frame(["block", span.attached, payload["index"], payload["content"]])
    elif known := _PIECES.get(payload.get("delta", {}).get("type")):
        text = payload["delta"].get(known[1]) or ""
        yield frame(["piece", span.attached, payload["index"], known[0], text])


def _detail(value: Any) -> Any:
    """A node can return the whole state at every step, and the page keeps every span."""
    text = value if isinstance(value, str) else to_json(value)
    if len(text) <= _LONGEST_DETAIL:
        return value
    return f"{text[:_LONGEST_DETAIL]}… ({len(text) - _LONGEST_DETAIL:,} more characters)"
