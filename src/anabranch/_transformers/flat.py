"""`stream_events(version="v2")` and `"v1"`: one flat stream of starts, chunks and ends.

All data comes from events, never from the source itself, so filters cover all of it.
"""

from collections.abc import Collection, Mapping
from typing import Any

from anabranch._protocol.assembler import MessageAssembler
from anabranch._protocol.events import Namespace, ProtocolEvent
from anabranch._protocol.interrupts import as_output
from anabranch._protocol.snapshot import snapshot
from anabranch._stream.channel import StreamChannel
from anabranch._transformers.flat_spans import FlatEvent, MessageChunk, Span
from anabranch._transformers.modes import NativeTransformer


class _Graph:
    """A graph that has not ended, and what is open in it."""

    def __init__(self, span: Span, namespace: Namespace, above: _Graph | None) -> None:
        self.span = span
        self.above = above
        self.namespace = namespace
        self.state: Any = {}
        self.interrupts: Collection[Any] = ()
        self.paused_below: set[str] = set()
        """The ids of the spans above each subgraph that has paused."""
        self.tasks: dict[str | None, Span] = {}
        self.tasks_by_node: dict[str, dict[str | None, Span]] = {}
        self.tools: dict[str | None, Span] = {}
        self.replies: dict[str | None, tuple[Span, MessageAssembler]] = {}

    def owner(self, task_id: str | None, node: str | None) -> Span:
        """The task that something belongs to, or the graph if that could be several."""
        if task_id in self.tasks:
            return self.tasks[task_id]
        candidates = self.tasks if node is None else self.tasks_by_node.get(node, {})
        return next(iter(candidates.values())) if len(candidates) == 1 else self.span


class FlatTransformer(NativeTransformer):
    def __init__(self, scope: Namespace, version: str, output_keys: Collection[str] | None) -> None:
        super().__init__(scope)
        self._v1 = version == "v1"
        self._output_keys = output_keys
        self._graphs: dict[Namespace, _Graph] = {}
        self._updates: list[Any] = []
        self._last_update: Any = None
        self._channel: StreamChannel[FlatEvent] = StreamChannel()
        # The root's instance follows every depth.
        methods = ("lifecycle", "values", "updates", "tasks", "messages", "tools")
        self.routed_methods = () if scope else methods

    def init(self) -> dict[str, Any]:
        return {"flat_events": self._channel}

    def process(self, event: ProtocolEvent) -> bool:
        method, data = event["method"], event["params"]["data"]
        namespace = tuple(event["params"]["namespace"])
        if method == "lifecycle" and data["event"] == "started":
            self._open_graph(namespace, data)
        elif (graph := self._graphs.get(namespace)) is not None:
            if method == "values":
                graph.state, graph.interrupts = data, event["params"].get("interrupts", ())
            self._start_graph(graph)
            if method == "messages":
                self._on_message(graph, *data)
            elif method == "tasks":
                self._on_task(graph, data)
            elif method == "tools":
                self._on_tool(graph, data)
            elif method == "lifecycle":
                self._end_graph(graph, data)
            elif method == "updates" and not namespace:
                self._updates.append(data)  # it follows the end of its node
        return True

    def _open_graph(self, namespace: Namespace, data: Mapping[str, Any]) -> None:
        above = parent = None
        if namespace:
            # A source may mark a task's second call with one more segment, a bare counter.
            above = self._graphs[namespace[: -2 if namespace[-1].isdigit() else -1]]
            self._start_graph(above)
            node, _, rest = namespace[len(above.namespace)].partition(":")
            call = above.tools.get(data.get("cause", {}).get("tool_call_id"))
            parent = call or above.owner(rest.partition(":")[0], node)
        span = Span("chain", data.get("graph_name") or "graph", parent)
        self._graphs[namespace] = _Graph(span, namespace, above)

    def _start_graph(self, graph: _Graph) -> None:
        """A graph's start waits for its first event, which is the snapshot of its input."""
        if graph.span.given is None:
            self._start(graph.span, {"input": snapshot(graph.state)})

    def _end_graph(self, graph: _Graph, data: Mapping[str, Any]) -> None:
        del self._graphs[graph.namespace]
        replies = [span for span, _ in graph.replies.values()]
        paused = data["event"] == "interrupted"
        for span in (*replies, *graph.tools.values(), *graph.tasks.values()):
            self._pause(span) if paused else self._fail(span, "Its graph ended first.")
        is_root, output = not graph.namespace, snapshot(graph.state)
        if is_root:
            self._flush_updates(graph)
            if self._v1:
                output = snapshot(self._last_update)
            else:
                output = as_output(output, self._output_keys, graph.interrupts)
        if data["event"] in ("failed", "cancelled"):
            if not (is_root and self._v1):
                self._fail(graph.span, data.get("error", data["event"]))
        elif graph.above is None:
            mark = {"interrupted": True} if paused else {}
            self._push(graph.span, "end", {"output": output, **mark})
        elif paused:
            graph.above.paused_below.update(graph.span.parent_ids)
            self._pause(graph.span, output)
        else:
            self._end(graph.span, output)

    def _on_task(self, graph: _Graph, task: Mapping[str, Any]) -> None:
        key, node = task["id"], task["name"]
        if "result" not in task:
            started = graph.tasks[key] = Span("chain", node, graph.span, {"langgraph_node": node})
            graph.tasks_by_node.setdefault(node, {})[key] = started
            self._start(started, {"input": task.get("input")})
        elif (span := graph.tasks.pop(key, None)) is not None:
            del graph.tasks_by_node[span.name][key]
            if task.get("error") is not None:
                self._fail(span, task["error"])
            elif task.get("interrupts") or (span.id in graph.paused_below and not task["result"]):
                for call in [k for k, tool in graph.tools.items() if span.id in tool.parent_ids]:
                    self._pause(graph.tools.pop(call))
                self._pause(span)
            else:
                self._push(span, "stream", {"chunk": snapshot(task["result"]) or None})
                self._end(span, task["result"] or None)
        if not graph.namespace:
            self._flush_updates(graph)

    def _flush_updates(self, root: _Graph) -> None:
        for update in self._updates:
            self._push(root.span, "stream", {"chunk": update})
            self._last_update = update
        self._updates.clear()

    def _on_message(
        self, graph: _Graph, payload: Mapping[str, Any], metadata: dict[str, Any]
    ) -> None:
        kind, key = payload["event"], metadata.get("run_id")
        if kind == "message-start":
            if key in graph.replies:
                self._fail(graph.replies.pop(key)[0], "The source never finished this message.")
            if not metadata.get("hidden"):
                owner = graph.owner(metadata.get("task_id"), metadata.get("langgraph_node"))
                span = Span("chat_model", metadata.get("ls_model_name", "model"), owner, metadata)
                message_id = payload.get("id") or span.id
                graph.replies[key] = span, MessageAssembler(message_id, payload.get("role", "ai"))
                self._start(span, {})
        elif key in graph.replies:
            span, assembler = graph.replies[key]
            if kind == "content-block-delta":
                if chunk := _add_delta(assembler, payload["index"], payload["delta"]):
                    self._push(span, "stream", {"chunk": chunk})
                return
            assembler.mark(payload)
            if kind == "message-finish":
                self._end(graph.replies.pop(key)[0], assembler.message())
            elif kind == "error" and payload.get("code") == "interrupted":
                self._pause(graph.replies.pop(key)[0], assembler.message())
            elif kind == "error":
                self._fail(graph.replies.pop(key)[0], payload.get("message"))

    def _on_tool(self, graph: _Graph, data: Mapping[str, Any]) -> None:
        kind, call_id = data["event"], data["tool_call_id"]
        key = data.get("run_id", call_id)  # only a call whose id is in use has a run_id
        if kind == "tool-started":
            if key in graph.tools:
                self._fail(graph.tools.pop(key), "Another call started with the same id.")
            owner = graph.owner(data.get("task_id"), None)
            graph.tools[key] = Span("tool", data["tool_name"], owner, {"tool_call_id": call_id})
            self._start(graph.tools[key], {"input": data.get("input")})
        elif key in graph.tools:
            if kind == "tool-output-delta":
                self._push(graph.tools[key], "stream", {"chunk": data["delta"]})
            elif kind == "tool-finished":
                self._end(graph.tools.pop(key), data["output"])
            elif kind == "tool-error":
                self._fail(graph.tools.pop(key), data["message"])

    def _start(self, span: Span, given: dict[str, Any]) -> None:
        span.given = given
        self._push(span, "start", snapshot(given))

    def _end(self, span: Span, output: Any) -> None:
        self._push(span, "end", {"output": output, **(span.given or {})})

    def _pause(self, span: Span, output: Any = None) -> None:
        self._push(span, "end", {"output": output, "interrupted": True, **(span.given or {})})

    def _fail(self, span: Span, error: object) -> None:
        # Only the text: filters cannot rewrite an exception.
        data = {"error": str(error), **(span.given or {})}
        if self._v1:
            self._push(span, "end", {"output": None, **data})
        else:
            self._push(span, "error", data)

    def _push(self, span: Span, phase: str, data: dict[str, Any]) -> None:
        event = span.event(phase, data)
        if self._v1:
            event["parent_ids"] = []
        self._channel.push(event)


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
