"""`stream_events(version="v2")` and `"v1"`: one flat stream of starts, chunks and ends.

All data comes from events, never from the source itself, so filters cover all of it.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from anabranch._protocol.assembler import MessageAssembler
from anabranch._protocol.events import Namespace, ProtocolEvent
from anabranch._protocol.ids import new_id
from anabranch._protocol.interrupts import as_output
from anabranch._protocol.snapshot import snapshot
from anabranch._protocol.tracker import Span, Tracker
from anabranch._stream.channel import StreamChannel
from anabranch._transformers.flat_events import FlatEvent, MessageChunk
from anabranch._transformers.modes import NativeTransformer

_KINDS = {"graph": "chain", "task": "chain", "message": "chat_model", "tool": "tool"}


class _FlatRun:
    """A span as flat events show it, under one `run_id`."""

    assembler: MessageAssembler
    """Of a message."""

    def __init__(self, id: str, span: Span, name: str, metadata: Mapping[str, Any]) -> None:
        parent: _FlatRun | None = span.parent.attached if span.parent else None
        self.kind = _KINDS[span.kind]
        self.name = name
        self.id = id
        self.parent_ids: list[str] = [*parent.parent_ids, parent.id] if parent else []
        self.metadata: dict[str, Any] = {**(parent.metadata if parent else {}), **metadata}
        self.given: dict[str, Any] | None = None
        """The data of its start, which its end repeats. None until it has started."""
        self.state: Any = {}
        """Of a graph: its latest snapshot, which came with `interrupts`."""
        self.interrupts: Collection[Any] = ()


_METHODS = ("lifecycle", "values", "updates", "tasks", "messages", "tools")


class FlatTransformer(NativeTransformer):
    def __init__(self, scope: Namespace, version: str, output_keys: Collection[str] | None) -> None:
        super().__init__(scope)
        self._flattener = Flattener(version, output_keys)
        self._channel: StreamChannel[FlatEvent] = StreamChannel()
        self.routed_methods = () if scope else _METHODS  # the root's instance follows every depth

    def init(self) -> dict[str, Any]:
        return {"flat_events": self._channel}

    def process(self, event: ProtocolEvent) -> bool:
        for flat in self._flattener.feed(event):
            self._channel.push(flat)
        return True


class Flattener:
    """Turns one run's raw log into `FlatEvent`s, for an encoder of your own. It does no I/O.

    Args:
        version: `"v2"` or `"v1"`.
        output_keys: The keys of the state that the last event shows. Pass `run.output_keys`.
        new_id: Gives each `run_id`.
    """

    def __init__(
        self,
        version: str = "v2",
        output_keys: Collection[str] | None = None,
        new_id: Callable[[], str] = new_id,
    ) -> None:
        self._v1 = version == "v1"
        self._output_keys = output_keys
        self._new_id = new_id
        self._tracker = Tracker()
        self._updates: list[Any] = []
        self._last_update: Any = None
        self._made: list[FlatEvent] = []

    def feed(self, event: ProtocolEvent) -> list[FlatEvent]:
        """Take the run's next event, and give the flat events that follow from it."""
        self._made = []
        method, params = event["method"], event["params"]
        for phase, span, payload in self._tracker.feed(event):
            if phase == "start":
                self._on_start(span, payload)
            elif span.attached is not None:
                (self._on_progress if phase == "progress" else self._on_end)(span, payload)
        if method in ("values", "updates"):
            graph = self._tracker.graph_at(params["namespace"]).attached
            if method == "values":
                graph.state, graph.interrupts = params["data"], params.get("interrupts", ())
            elif not params["namespace"]:
                self._updates.append(params["data"])  # it follows the end of its node
            self._start_graph(graph)
        elif method == "tasks" and not params["namespace"]:
            self._flush_updates()
        return self._made

    def _on_start(self, span: Span, payload: Any) -> None:
        if span.graph is not None:
            self._start_graph(span.graph.attached)
        if span.kind == "graph":
            span.attached = _FlatRun(self._new_id(), span, span.name, {})
        elif span.kind != "message":
            own = (
                {"tool_call_id": span.id} if span.kind == "tool" else {"langgraph_node": span.name}
            )
            span.attached = _FlatRun(self._new_id(), span, span.name, own)
            self._start(span.attached, {"input": payload.get("input")})
        elif not span.metadata.get("hidden"):
            name = span.metadata.get("ls_model_name", "model")
            run = span.attached = _FlatRun(self._new_id(), span, name, span.metadata)
            run.assembler = MessageAssembler(payload.get("id") or run.id, payload.get("role", "ai"))
            self._start(run, {})

    def _start_graph(self, graph: _FlatRun) -> None:
        """A graph's start waits for its first event, which is the snapshot of its input."""
        if graph.given is None:
            self._start(graph, {"input": snapshot(graph.state)})

    def _on_progress(self, span: Span, payload: Any) -> None:
        run = span.attached
        if span.kind == "tool":
            self._push(run, "stream", {"chunk": payload["delta"]})
        elif payload["event"] != "content-block-delta":
            run.assembler.mark(payload)
        elif chunk := _add_delta(run.assembler, payload["index"], payload["delta"]):
            self._push(run, "stream", {"chunk": chunk})

    def _on_end(self, span: Span, payload: Any) -> None:
        run, output = span.attached, None
        if span.kind == "graph":
            output = self._graph_output(span)
        if span.status in ("failed", "cancelled"):
            self._fail(span)
            return
        if payload is not None and span.kind == "message":
            run.assembler.mark(payload)
            output = run.assembler.message()
        elif payload is not None and span.kind == "tool":
            output = payload.get("output")
        elif payload is not None and span.kind == "task" and span.status == "completed":
            output = payload["result"] or None
            self._push(run, "stream", {"chunk": snapshot(output)})
        mark = {"interrupted": True} if span.status == "interrupted" else {}
        self._push(run, "end", {"output": output, **mark, **(run.given if span.parent else {})})

    def _graph_output(self, span: Span) -> Any:
        graph = span.attached
        self._start_graph(graph)
        if span.parent is not None:
            return snapshot(graph.state)
        self._flush_updates()
        if self._v1:
            return snapshot(self._last_update)
        return as_output(snapshot(graph.state), self._output_keys, graph.interrupts)

    def _flush_updates(self) -> None:
        for update in self._updates:
            self._push(self._tracker.root.attached, "stream", {"chunk": update})
            self._last_update = update
        self._updates.clear()

    def _start(self, run: _FlatRun, given: dict[str, Any]) -> None:
        run.given = given
        self._push(run, "start", snapshot(given))

    def _fail(self, span: Span) -> None:
        # Only the text: filters cannot rewrite an exception.
        error = span.status if span.error is None else str(span.error)
        data = {"error": error, **span.attached.given}
        if not self._v1:
            self._push(span.attached, "error", data)
        elif span.parent is not None:
            self._push(span.attached, "end", {"output": None, **data})

    def _push(self, run: _FlatRun, phase: str, data: dict[str, Any]) -> None:
        event: FlatEvent = {
            "event": f"on_{run.kind}_{phase}",
            "name": run.name,
            "run_id": run.id,
            "parent_ids": [] if self._v1 else run.parent_ids.copy(),
            "tags": [],
            "metadata": run.metadata.copy(),
            "data": data,
        }
        self._made.append(event)


def _add_delta(
    assembler: MessageAssembler, index: int, delta: Mapping[str, Any]
) -> MessageChunk | None:
    field = assembler.add(index, delta)
    if field == "text":
        return MessageChunk(assembler.message_id, delta["text"])
    if field == "reasoning":
        return MessageChunk(assembler.message_id, reasoning=delta["reasoning"])
    if field == "args":
        call = assembler.blocks[index].fields
        piece = {"index": index, "id": call.get("id"), "name": call.get("name")}
        return MessageChunk(
            assembler.message_id, tool_call_chunks=[piece | {"args": delta["args"]}]
        )
    return None
