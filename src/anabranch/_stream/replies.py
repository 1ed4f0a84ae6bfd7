"""Checks a source's message events: the form of each, and that it fits those before it."""

from collections.abc import Mapping
from typing import Any, get_args

from anabranch._protocol.assembler import BLOCK_TYPES, DELTA_FIELDS
from anabranch._protocol.events import Namespace, envelope
from anabranch._protocol.messages import Role, no_usage
from anabranch._protocol.tracker import Tracker
from anabranch._stream.payloads import TEXT, Fields, check_error, check_fields, refusal

_METADATA: Fields = dict.fromkeys(("run_id", "task_id", "langgraph_node"), TEXT)
_EVENTS: dict[str, Fields] = {
    "message-start": {"id": TEXT},
    "content-block-start": {"index": int, "content": Mapping},
    "content-block-delta": {"index": int, "delta": Mapping},
    "content-block-finish": {"index": int, "content": Mapping},
    "message-finish": {
        **dict.fromkeys(("finish_reason", "normalized_finish_reason", "name"), TEXT),
        **dict.fromkeys(("metadata", "counted_usage"), Mapping | None),
    },
    "error": {"code": TEXT},
}
_CALL: Fields = {"id": TEXT, "name": TEXT}
_BLOCKS: dict[str, tuple[str, Fields]] = {
    "text": ("text-delta", {"text": TEXT}),
    "reasoning": ("reasoning-delta", {"reasoning": TEXT}),
    "tool_call_chunk": ("tool-call-delta", {**_CALL, "args": TEXT}),
    "tool_call": ("tool-call-delta", {**_CALL, "args": Mapping}),
    "invalid_tool_call": ("tool-call-delta", {**_CALL, "args": TEXT}),
}
"""By a block's type: the delta that appends to it, and its fields. Any other type holds data."""

_MAX_USAGE_DEPTH = 5


class _Blocks:
    """The blocks of an open message, by index."""

    __slots__ = ("contents", "finished", "grows_by")

    def __init__(self) -> None:
        self.contents: dict[int, dict[str, Any]] = {}
        self.grows_by: dict[int, str] = {}
        self.finished: set[int] = set()

    def follow(self, payload: Mapping[str, Any]) -> None:
        kind, index = payload["event"], payload["index"]
        if index in self.finished:
            raise refusal(f"A {kind} came after its block had finished", payload)
        if kind == "content-block-delta":
            self._add(index, payload["delta"])
            return
        if kind == "content-block-start" and index in self.contents:
            raise refusal(f"A {kind} came after its block had begun", payload)
        self._update(index, payload["content"])
        if kind == "content-block-finish":
            self.finished.add(index)
            self.grows_by.pop(index, None)

    def _add(self, index: int, delta: Mapping[str, Any]) -> None:
        check_fields("A 'delta'", delta, {"type": str})
        kind = delta["type"]
        if kind == "block-delta":
            check_fields("A block-delta", delta, {"fields": Mapping})
            self._update(index, delta["fields"])
            return
        if (field := DELTA_FIELDS.get(kind)) is None:
            raise refusal("A message has a delta of unknown type", kind)
        check_fields(f"A {kind}", delta, {field: str})
        if index not in self.grows_by:
            self._update(index, {"type": BLOCK_TYPES[field]})
        elif self.grows_by[index] != kind:
            raise refusal(f"A {kind} came for a block of another type", self.contents[index])

    def _update(self, index: int, fields: Mapping[str, Any]) -> None:
        content = self.contents.setdefault(index, {})
        content.update(fields)
        if "type" in content:
            check_fields("A content block", content, {"type": str})
            delta_type, expected = _BLOCKS.get(content["type"], ("data-delta", {}))
            if self.grows_by.setdefault(index, delta_type) != delta_type:
                raise refusal("A content block changed its type", content)
            check_fields(f"A {content['type']:.40} block", content, expected)


class Replies:
    """The check for one source. Its tracker knows what is open, and each span has its `_Blocks`."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._usage_seen = no_usage()

    def check(self, namespace: Namespace, data: Any) -> None:
        try:  # a token, which is nearly every part
            payload, metadata = data
            delta = payload["delta"]
            kind = delta["type"]
            if (
                (span := self._tracker.message(namespace, metadata["run_id"]))
                and span.attached.grows_by[payload["index"]] == kind
                and type(delta[DELTA_FIELDS[kind]]) is str
                and payload["event"] == "content-block-delta"
                and "usage" not in payload
            ):
                return
        except TypeError, LookupError, ValueError:
            pass
        if not isinstance(data, list | tuple) or len(data) != 2:
            raise refusal("The data of a messages part must be (payload, metadata)", data)
        self._check_event(namespace, *data)

    def _check_event(self, namespace: Namespace, payload: Any, metadata: Any) -> None:
        check_fields("The metadata of a messages part", metadata, _METADATA)
        check_fields("The payload of a messages part", payload, {"event": str})
        kind, run_id = payload["event"], metadata.get("run_id")
        if kind not in _EVENTS:
            raise refusal(f"A message event is one of {', '.join(_EVENTS)}", kind)
        check_fields(f"A {kind} event", payload, _EVENTS[kind])
        if payload.get("usage") is not None:
            _check_usage(payload["usage"], self._usage_seen, _MAX_USAGE_DEPTH)
        if kind == "message-start":
            if payload.get("role", "ai") not in get_args(Role):
                raise refusal(f"A role is one of {', '.join(get_args(Role))}", payload["role"])
        elif self._tracker.message(namespace, run_id) is None:
            raise refusal(f"A {kind} event came with no open message of its 'run_id'", run_id)
        for phase, span, said in self._tracker.feed(
            envelope("messages", namespace, (payload, metadata), None)
        ):
            if phase == "start":
                span.attached = _Blocks()
            elif phase == "progress":
                span.attached.follow(payload)
            elif said is not None:
                check_error(f"A {kind} event", payload, "message")


def _check_usage(usage: Any, seen: Any, depth: int) -> None:
    """Usage is summed by key, so a key that has held a count cannot hold details, or vice versa."""
    if not isinstance(usage, Mapping) or not isinstance(seen, dict) or not depth:
        raise refusal("A message's 'usage' must hold counts, and dicts of counts", usage)
    for key, count in usage.items():
        if isinstance(count, Mapping):
            _check_usage(count, seen.setdefault(key, {}), depth - 1)
        elif count is not None and not (
            type(count) in (int, float) and abs(count) < 2**53 and seen.setdefault(key, 0) == 0
        ):
            raise refusal("A message's 'usage' has a bad count", {key: count})
