"""LangGraph's run streams: what its SDKs, `RemoteGraph` and its React hook read."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any
from uuid import uuid4

from anabranch import ProtocolEvent, Tracker
from anabranch._wire.shown import shown_data
from anabranch.server._formats.encoder import EVENTS_LOST, Encoder, Ending, frame
from anabranch.server._formats.langgraph_json import wire_frame
from anabranch.server._formats.langgraph_messages import ChunkFrames, NewResults
from anabranch.server._formats.langgraph_modes import FlatFrames, WholeMessageFrames
from anabranch.server._log.interface import RUN_STATUSES

MODES = (
    "values",
    "updates",
    "messages-tuple",
    "custom",
    "tools",
    "lifecycle",
    "tasks",
    "checkpoints",
    "debug",
    "messages",
    "events",
)
_METHODS = frozenset(MODES) - {"events"}
_TOOL_EVENTS = {  # ours: (theirs, our field, their field)
    "tool-started": ("on_tool_start", "input", "input"),
    "tool-output-delta": ("on_tool_event", "delta", "data"),
    "tool-finished": ("on_tool_end", "output", "output"),
    "tool-error": ("on_tool_error", "message", "error"),
}


class LangGraphEncoder(Encoder):
    """Writes a run as the stream that LangGraph's clients read, for a `RunResponse`.

    Args:
        stream_mode: One of LangGraph's stream modes, or several. `checkpoints` and `debug` need
            their transformers on the run.
        subgraphs: Send the events of subgraphs too. Without it, even their tokens are left out.
        run_id: The id to tell the client. By default, a new one.
        thread_id: The thread's id, for the events that name a checkpoint.

    Raises:
        ValueError: A mode is unknown.
    """

    def __init__(
        self,
        stream_mode: str | Iterable[str] = ("values", "updates", "messages-tuple", "custom"),
        *,
        subgraphs: bool = False,
        run_id: str | None = None,
        thread_id: str | None = None,
    ) -> None:
        modes = [stream_mode] if isinstance(stream_mode, str) else list(stream_mode)
        if unknown := [mode for mode in modes if mode not in MODES]:
            raise ValueError(f"Unknown stream_mode {unknown[0]!r:.60}. Use: {', '.join(MODES)}.")
        self._modes = frozenset(modes)
        self.restates = "values" in modes
        self._subgraphs = subgraphs
        self._run_id = run_id or str(uuid4())
        self._thread_id = thread_id
        self._results = NewResults() if "messages-tuple" in modes else None
        self._whole = WholeMessageFrames() if "messages" in modes else None
        self._flat = FlatFrames(self._run_id) if "events" in modes else None
        self._tracker = Tracker()
        self._forms: dict[str, Callable[[ProtocolEvent], Any]] = {
            "values": lambda event: _values(event["params"]),
            "tools": self._tool,
            "lifecycle": lambda event: _lifecycle(event["params"]),
            "checkpoints": self._shown,
            "debug": self._shown,
        }

    def start(self) -> Iterable[str]:
        return (frame({"run_id": self._run_id, "attempt": 1}, "metadata"),)

    def encode(self, event: ProtocolEvent) -> Iterable[str]:
        frames = self._encode(event)
        if self._whole and (self._subgraphs or not event["params"]["namespace"]):
            frames = [*frames, *self._whole.encode(event)]
        return [*frames, *self._flat.encode(event)] if self._flat else frames

    def _encode(self, event: ProtocolEvent) -> Iterable[str]:
        method, params = event["method"], event["params"]
        namespace, data = params["namespace"], params["data"]
        if namespace and not self._subgraphs and method != "lifecycle":
            return ()
        if method == "messages":
            chunks: Iterable[str] = ()
            for phase, message, payload in self._tracker.feed(event) if self._results else ():
                if phase == "progress":
                    chunks = message.attached.progress(payload)
                elif phase == "start":
                    message.attached = ChunkFrames(message)
                elif payload is not None:
                    chunks = message.attached.last(payload)
            return chunks
        if method == EVENTS_LOST:  # in any mode
            return (frame({"run_id": self._run_id, "events_lost": True}, "metadata"),)
        results = self._results.of(method, data) if self._results else ()
        frames = [wire_frame(pair, "messages", namespace) for pair in results]
        if method not in _METHODS:  # a named channel, which this format has no event for
            method, data = "custom", {"name": method.removeprefix("custom:"), "payload": data}
        if method in self._modes:
            form = self._forms.get(method)
            frames.append(wire_frame(form(event) if form else data, method, namespace))
        return frames

    def end(self, ending: Ending) -> Iterable[str]:
        if ending.status == "failed":
            yield frame({"error": ending.error, "message": ending.message}, "error")
        yield frame({"run_id": self._run_id, "status": RUN_STATUSES[ending.status]}, "end")

    def broken(self, error: str, message: str) -> Iterable[str]:
        return self.end(Ending("failed", error=error, message=message))

    def _tool(self, event: ProtocolEvent) -> dict[str, Any]:
        data, changes = event["params"]["data"], self._tracker.feed(event)
        kind, ours, theirs = _TOOL_EVENTS[data["event"]]
        call = {"toolCallId": data["tool_call_id"], "name": changes[-1][1].name if changes else ""}
        return {"event": kind, **call, theirs: data.get(ours)}

    def _shown(self, event: ProtocolEvent) -> Any:
        return shown_data(event["method"], event["params"]["data"], self._thread_id)


def output_of(ending: Ending) -> Any:
    """The answer to a client that has waited for a run."""
    if ending.status == "failed":
        return {"__error__": {"error": ending.error, "message": ending.message}}
    if ending.status == "cancelled":
        return {"__error__": {"error": "RunAborted", "message": "It was cancelled."}}
    return _values({"data": ending.output, "interrupts": ending.interrupts})


def _values(params: Mapping[str, Any]) -> Any:
    data, interrupts = params["data"], params.get("interrupts")
    if not interrupts:
        return data
    return {**(data if isinstance(data, Mapping) else {}), "__interrupt__": interrupts}


def _lifecycle(params: Mapping[str, Any]) -> dict[str, Any]:
    shown = dict(params["data"])
    if cause := shown.pop("cause", None):
        shown["tool_call_id"] = cause.get("tool_call_id")
    if shown["event"] == "cancelled":  # the format has no such status
        shown.update(event="failed", error={"error": "RunAborted", "message": "It was cancelled."})
    elif "error" in shown:
        shown["error"] = {"error": "Error", "message": shown["error"]}
    return shown
