"""Folds a raw log into a tree of rows. No I/O, and no clock but the events' own."""

from collections import Counter, deque
from typing import Any

from anabranch import ProtocolEvent
from anabranch.view._rows import Listener, Row, Speech
from anabranch.view._text import brief

_ENDED_ROWS_KEPT = 300
_TAIL = 2000
_DELTAS = {
    "text-delta": ("text", "text"),
    "reasoning-delta": ("reasoning", "reasoning"),
    "tool-call-delta": ("call", "args"),
}

Path = tuple[str, ...]


class Tree:
    def __init__(self, name: str, path: Path, listener: Listener) -> None:
        self.root = Row(name, None, 0)
        self.now = 0
        self.usage: Counter[str] = Counter()
        self.answer: Speech | None = None
        """The last reply that had text."""
        self.state: Any = None
        self._path = path
        self._listener = listener
        self._graphs: dict[Path, Row] = {path: self.root}
        self._tasks: dict[tuple[Path, Any], Row] = {}
        self._tools: dict[tuple[Path, Any, Any], Row] = {}
        self._speeches: dict[tuple[Path, Any], Speech] = {}
        self._keys: dict[Row, tuple[dict[Any, Row], Any]] = {}
        self._has_tasks = False
        """If a source has no `tasks` events, its nodes are known only by what they emit."""
        self._ended: deque[Row] = deque()

    def apply(self, event: ProtocolEvent) -> None:
        method, params = event["method"], event["params"]
        path, data = tuple(params["namespace"]), params["data"]
        if not self.now:
            self.root.started = params["timestamp"]
        self.now = params["timestamp"]
        if method == "messages":
            self._message(path, *data)
        elif method == "tasks":
            self._task_event(path, data)
        elif method == "tools":
            self._tool_event(path, data)
        elif method == "lifecycle":
            self._lifecycle(tuple(data["namespace"]), data)
        elif method == "updates":
            self._updates(path, data)
        elif method == "values":
            if path == self._path:
                self.state = data
        elif method not in ("checkpoints", "debug"):
            channel = "" if method == "custom" else method.removeprefix("custom:")
            self._note(self._author(path), channel, data)

    def close(self, status: str, error: str | None) -> None:
        """End what the log left open."""
        for key in list(self._speeches):
            self._end_speech(key)
        self._end(self.root, status, error)

    # Rows

    def _start(self, index: dict[Any, Row], key: Any, row: Row, arguments: Any = None) -> Row:
        index[key] = row
        self._keys[row] = index, key
        self._listener.started(row, arguments)
        return row

    def _end(self, row: Row, status: str, result: Any = None) -> None:
        if row.ended is not None:
            return
        for child in list(row.running):
            self._end(child, "cancelled" if status == "failed" else status)
        row.status, row.ended = status, self.now
        if result is not None:
            row.note = brief(result)
        self._listener.ended(row, result)
        if row.parent is None:
            return
        del row.parent.running[row]
        index, key = self._keys.pop(row)
        if index.get(key) is row:
            del index[key]
        self._ended.append(row)
        if len(self._ended) > _ENDED_ROWS_KEPT and (parent := self._ended[0].parent):
            oldest = self._ended.popleft()
            del parent.children[oldest]
            parent.forgotten[oldest.status] += 1

    def _note(self, row: Row, channel: str, payload: Any) -> None:
        row.note = f"{channel}: {brief(payload)}" if channel else brief(payload)
        self._listener.noted(row, channel, payload)

    def _graph(self, path: Path) -> Row:
        while path and path not in self._graphs:
            path = path[:-1]
        return self._graphs.get(path, self.root)

    def _author(self, path: Path) -> Row:
        """A custom event names no node, but if only one is running then it is that one's."""
        graph = self._graph(path)
        alone = len(graph.running) == 1 and self._has_tasks
        return next(iter(graph.running)) if alone else graph

    def _task(self, path: Path, task_id: Any, node: Any) -> Row:
        if row := self._tasks.get((path, task_id)):
            return row
        graph = self._graph(path)
        if not node:
            return graph
        if self._has_tasks or task_id is None:
            named = [row for row in graph.running if row.name == node]
            if named or self._has_tasks:
                return named[0] if len(named) == 1 else graph
        return self._start(self._tasks, (path, task_id or node), graph.add(str(node), self.now))

    # Events

    def _task_event(self, path: Path, data: dict[str, Any]) -> None:
        self._has_tasks = True
        key = path, data["id"]
        if "result" not in data:
            if key not in self._tasks:
                self._start(self._tasks, key, self._graph(path).add(str(data["name"]), self.now))
        elif row := self._tasks.get(key):
            if asked := data.get("interrupts"):
                self._end(row, "interrupted", asked[0]["value"])
            elif (error := data.get("error")) is None:
                if not row.note and not row.children and data["result"]:
                    row.note = brief(data["result"])
                self._end(row, "completed")
            elif error == "cancelled":
                self._end(row, "cancelled")
            else:
                self._end(row, "failed", error)

    def _updates(self, path: Path, data: Any) -> None:
        if self._has_tasks or not isinstance(data, dict):
            return
        graph = self._graph(path)
        for node in data:
            if node != "__interrupt__":
                # Of several tasks of one node, an update does not say which it is from.
                rows = (row for row in graph.running if row.name == node)
                idle = next((row for row in rows if not row.running and not row.speaking), None)
                self._end(idle or self._task(path, object(), node), "completed")

    def _tool_event(self, path: Path, data: dict[str, Any]) -> None:
        kind, key = data["event"], (path, data["tool_call_id"], data.get("run_id"))
        if kind == "tool-started":
            parent = self._tasks.get((path, data.get("task_id"))) or self._author(path)
            call = parent.add(str(data.get("tool_name")), self.now, is_tool=True)
            call.arguments = brief(data.get("input") or {})
            self._start(self._tools, key, call, data.get("input"))
        elif row := self._tools.get(key):
            if kind == "tool-output-delta":
                self._note(row, "", data.get("delta"))
            elif kind == "tool-finished":
                output = data.get("output")
                self._end(row, "completed", getattr(output, "text", output))
            elif data.get("code") in ("cancelled", "interrupted"):
                self._end(row, data["code"])
            else:
                self._end(row, "failed", data.get("message"))

    def _lifecycle(self, path: Path, data: dict[str, Any]) -> None:
        if data["event"] == "started":
            if path != self._path:
                self._open_graph(path, data)
            elif data.get("graph_name"):
                self.root.name = str(data["graph_name"])
        elif path == self._path:
            self.close(data["event"], data.get("error"))
        elif row := self._graphs.get(path):
            if row in self._keys and self._keys[row][0] is self._graphs:
                self._end(row, data["event"], data.get("error"))
            else:  # it shares its node's row, which ends with the node
                del self._graphs[path]
                for child in list(row.running):
                    self._end(child, "cancelled" if data["event"] == "failed" else data["event"])

    def _open_graph(self, path: Path, data: dict[str, Any]) -> None:
        # LangGraph gives a task's second subgraph one more segment, a bare counter.
        own = 2 if len(path) > 1 and path[-1].isdigit() else 1
        above = path[:-own]
        node, task_id, *_ = *path[-own].split(":"), None
        call_id = (data.get("cause") or {}).get("tool_call_id")
        name = str(data.get("graph_name") or node)
        parent = self._tools.get((above, call_id, None)) or self._task(above, task_id, node)
        if parent.name == name and parent is not self._graph(above):
            self._graphs[path] = parent
        else:
            self._start(self._graphs, path, parent.add(name, self.now))

    def _message(self, path: Path, payload: dict[str, Any], metadata: dict[str, Any]) -> None:
        kind, key = payload["event"], (path, metadata.get("run_id"))
        if kind == "content-block-delta":
            delta = payload["delta"]
            if (speech := self._speeches.get(key)) and (known := _DELTAS.get(delta["type"])):
                self._speak(speech, known[0], delta[known[1]])
        elif kind == "message-start":
            row = self._task(path, metadata.get("task_id"), metadata.get("langgraph_node"))
            self._speeches[key] = Speech(row)
        elif kind in ("message-finish", "error"):
            usage = payload.get("usage") or {}
            self.usage.update({k: v for k, v in usage.items() if isinstance(v, int)})
            if key in self._speeches:
                row = self._end_speech(key)
                if kind == "error" and payload.get("code") not in ("cancelled", "interrupted"):
                    self._note(row, "reply failed", payload.get("message"))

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

    def _end_speech(self, key: tuple[Path, Any]) -> Row:
        speech = self._speeches.pop(key)
        self._listener.paused(speech)
        speech.row.speaking = None
        if text := "".join(speech.pieces).strip():
            speech.row.note = brief(text)
            self.answer = speech
        return speech.row
