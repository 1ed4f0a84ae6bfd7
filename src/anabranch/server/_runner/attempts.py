"""Makes a run's attempts, on one worker after another, read as one run.

Each attempt is a run of the graph with a start and an end of its own. The log gets only the first
start and the last end. What a drain pauses stays open in the log, and is not started again there.
What a crash has cut, a reply or a tool call, is ended by the next worker, which says so.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from time import time_ns
from typing import Any

from anabranch import ProtocolEvent, RunControl, Span, Tracker, add_usage
from anabranch._wire.entries import RESET, EntryReader, EntryWriter, Opening, new_event
from anabranch.recording import to_json
from anabranch.server._errors import WORKER_LOST
from anabranch.server._formats.encoder import Encoder, Ending
from anabranch.server._log.interface import EventLog, FramesGone


class AttemptWriter(EntryWriter, Encoder):
    """To the pump, the log is one more format."""

    def __init__(self, control: RunControl) -> None:
        super().__init__()
        self._control = control
        self._last: ProtocolEvent | None = None
        """The end of the graph, held back until it is known to be the end of the run."""
        self._open: set[Any] = set()
        """The graphs and tasks that earlier attempts have started in the log."""
        self._state: str | None = None
        self._usage: dict[str, Any] = {}
        self.is_cut = False
        """The attempt is being stopped in mid-step, for another worker to go on."""

    async def pick_up(self, log: EventLog, run_id: str) -> list[str]:
        """Read what earlier attempts have logged. Gives the entries that join this one to them."""
        reader, tracker, read = EntryReader(), Tracker(), 0
        with suppress(FramesGone):  # too long a run: only clients that have kept up can follow it
            while entries := (await log.read(run_id, read, wait=False)).frames:
                read += len(entries)
                for event in reader.read(entries):
                    if not isinstance(event, Opening | Ending):
                        self._recall(tracker, event)
        self._state = to_json(reader.output)
        joint = [RESET]
        for span, started in _cut(tracker.root):
            joint += super().encode(_end_of(span, started))
        return joint

    def _recall(self, tracker: Tracker, event: ProtocolEvent) -> None:
        for phase, span, payload in tracker.feed(event):
            if phase == "start":
                span.attached = payload
                self._open.add(_identity(event))
            elif phase == "end" and payload is not None:
                self._open.discard(_identity(event))
                if span.kind == "message":
                    add_usage(self._usage, payload.get("usage") or {})

    def encode(self, event: ProtocolEvent) -> Sequence[str]:
        method, params = event["method"], event["params"]
        if method in ("lifecycle", "tasks", "values", "updates", "tools"):
            data = params["data"]
            if self._control.drained and _only_pauses(method, data):
                return ()
            if self.is_cut and "cancelled" in _how_it_ends(method, data):
                return ()
            if method == "lifecycle" and not data["namespace"] and data["event"] != "started":
                self._last = event
                return ()
            if self._repeats(event):
                return ()
        return super().encode(event)

    def _repeats(self, event: ProtocolEvent) -> bool:
        method, params = event["method"], event["params"]
        if method == "values" and self._state is not None and not params["namespace"]:
            logged, self._state = self._state, None
            return not params.get("interrupts") and logged == to_json(params["data"])
        if self._open and (identity := _identity(event)) and identity in self._open:
            self._open.remove(identity)
            return params["data"].get("event") == "started" or "input" in params["data"]
        return False

    def end(self, ending: Ending) -> Sequence[str]:
        if self._usage:
            usage: Any = deepcopy(self._usage)
            add_usage(usage, ending.usage or {})
            ending = ending._replace(usage=usage)
        return [*(super().encode(self._last) if self._last else ()), *super().end(ending)]


def _identity(event: ProtocolEvent) -> Any:
    """Of the graph or the task that an event starts or ends. They keep it in the next attempt."""
    method, params = event["method"], event["params"]
    if method == "lifecycle":
        return method, *params["data"]["namespace"]
    return (method, params["data"]["id"], *params["namespace"]) if method == "tasks" else None


def _only_pauses(method: str, data: Any) -> bool:
    if method == "lifecycle":
        return bool(data["event"] == "interrupted")
    if method == "tasks":
        return "result" in data and not (data["result"] or data.get("error"))
    if method == "tools":
        return bool(data.get("code") == "interrupted")
    return method == "updates" and "__interrupt__" in data


def _how_it_ends(method: str, data: Any) -> tuple[Any, ...]:
    if method in ("values", "updates"):
        return ()
    return data.get("event"), data.get("code"), data.get("error")


def _cut(span: Span) -> Iterator[tuple[Span, Any]]:
    for child in span.children:
        yield from _cut(child)
        if child.kind in ("message", "tool"):
            yield child, child.attached


def _end_of(span: Span, started: Any) -> ProtocolEvent:
    code, message = WORKER_LOST
    namespace, now = list(span.namespace), time_ns() // 1_000_000
    if span.kind == "message":
        error = {"event": "error", "code": code, "message": message}
        return new_event("messages", namespace, now, (error, span.metadata))
    call = {key: started[key] for key in ("tool_call_id", "tool_name", "run_id") if key in started}
    return new_event(
        "tools", namespace, now, {"event": "tool-error", **call, "code": code, "message": message}
    )
