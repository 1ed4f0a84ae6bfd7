"""Turns LangGraph's stream parts into ours, as each arrives."""

from collections.abc import AsyncIterable, Collection, Iterable, Iterator
from typing import Any

from langchain_core.messages import AIMessageChunk, ToolMessage

from anabranch import ExternalGraph, RunAborted, StreamPart
from anabranch.integrations.langgraph._origins import Origins, is_deliberate
from anabranch.integrations.langgraph._replies import Data, ReplyTranslator
from anabranch.integrations.langgraph._returned import Returned
from anabranch.integrations.langgraph._subgraphs import Outlet, Subgraphs, error_text
from anabranch.integrations.langgraph._watcher import CallKey, Namespace, Note, Watcher, task_of
from anabranch.integrations.langgraph._witness import Witness

snapshot = ExternalGraph.snapshot


class Translator:
    def __init__(
        self,
        outlet: Outlet,
        watcher: Watcher,
        witness: Witness,
        returned: Returned,
        origins: Origins,
        modes: Collection[str],
    ) -> None:
        self._outlet = outlet
        self._watcher = watcher
        self._wants_tools = "tools" in modes
        self._wants_replies = "messages" in modes
        self._subgraphs = Subgraphs(outlet, watcher.transformers)
        self._replies = ReplyTranslator(witness.heard, watcher)
        self._witness = witness
        self._returned = returned
        self._origins = origins
        self._tool_calls: set[CallKey] = set()
        """Those started in this step of the root, whose message has not come yet."""
        self._starting = False

    async def read(self, parts: AsyncIterable[Any]) -> None:
        """Pass every part on. Pause before each step of the root, and whenever `put` asks."""
        outlet, apart, ahead = self._outlet, self._watcher.apart, False
        async for part in parts:
            mode, namespace, data = part["type"], part["ns"], part["data"]
            if (mode == "tasks" and not namespace and self._starts_step(data)) or ahead:
                await outlet.pause()
                ahead = False
            put = self._put if namespace else outlet.put
            if mode == "custom":
                if type(data) is Note:
                    self._subgraphs.follow(data)
                else:
                    ahead = put(part)
            elif mode == "messages":
                message, metadata = data
                if apart and self._watcher.is_apart(metadata):
                    self._close(((), event) for event in self._replies.count(message, metadata))
                    continue
                if type(message) is not AIMessageChunk and message.type == "tool":
                    self._tool_message(namespace, message, metadata)
                if self._returned.keeps(namespace, message, metadata):
                    withheld = self._returned.withholds(message)
                    events = self._replies.count(message, metadata) if withheld else []
                else:
                    events = self._replies.feed(namespace, message, metadata)
                for event in events:
                    ahead = put({"type": "messages", "ns": namespace, "data": event})
            elif mode != "tools" or (namespace, str(data["tool_call_id"])) not in apart:
                for event in self._due(mode, namespace, data) if self._wants_replies else ():
                    put({"type": "messages", "ns": namespace, "data": event})
                self._rewrite(part, mode, namespace, data)
                ahead = put(part)

    def _due(self, mode: str, namespace: Namespace, data: Any) -> Iterator[Data]:
        for reply, metadata in self._returned.due(mode, namespace, data):
            if self._returned.withholds(reply):
                yield from self._replies.count(reply, metadata)
            else:
                yield from self._replies.feed(namespace, reply, metadata)

    def _starts_step(self, task: dict[str, Any]) -> bool:
        """Whether this task opens a step of the root, whose nodes have not run yet."""
        was_starting, self._starting = self._starting, "result" not in task
        return self._starting and not was_starting

    def _rewrite(self, part: Any, mode: str, namespace: Namespace, data: Any) -> None:
        if mode == "values":
            part["data"] = snapshot(data)
            if not namespace and not part.get("interrupts"):
                self._end_step()
        elif mode == "updates":
            part["data"] = {node: snapshot(update) for node, update in data.items()}
        elif mode == "tools":
            part["data"] = self._tool_event(namespace, data)
        elif mode == "debug":
            part["data"] = {**data, "payload": _detached(data["payload"])}
        else:
            part["data"] = _detached(data)
            if mode == "tasks" and "result" in data:
                self._subgraphs.end_task(namespace, data)
                self._replies.forget_task(namespace, data["name"], data["id"])
                error = part["data"]["error"]
                self._close(self._replies.end_task(data["id"], getattr(error, "exception", None)))

    def finish(self, error: BaseException | None) -> None:
        self._subgraphs.settle()
        self._close(self._replies.end_all(error))

    def stop(self) -> None:
        """The run was cancelled, and has no readers left to tell."""
        self._replies.end_all(RunAborted("The run was cancelled."))

    def _end_step(self) -> None:
        self._starting = False  # a cached task gives no result
        self._subgraphs.settle()
        self._witness.forget()
        self._tool_calls.clear()
        self._watcher.forget()

    def _put(self, part: StreamPart) -> bool:
        if part["ns"] in self._subgraphs.open:
            return self._outlet.put(part)
        self._subgraphs.admit(part)
        return False

    def _close(self, leftovers: Iterable[tuple[Namespace, Any]]) -> None:
        for namespace, data in leftovers:
            if namespace in self._subgraphs.open:  # or else they ended with their subgraph
                self._outlet.put({"type": "messages", "ns": namespace, "data": data})

    def _tool_event(self, namespace: Namespace, data: dict[str, Any]) -> dict[str, Any]:
        data = {**data, "tool_call_id": str(data["tool_call_id"])}
        key = namespace, data["tool_call_id"]
        if data["event"] == "tool-started":
            self._tool_calls.add(key)
            return {**snapshot(data), "task_id": self._watcher.tool_tasks.pop(key, None)}
        if data["event"] == "tool-finished":
            return {**data, "output": self._origins.marked(data["output"])}
        if data["event"] == "tool-error" and (error := self._watcher.tool_errors.pop(key, None)):
            return {**data, "message": error_text(error)}
        return data

    def _tool_message(
        self, namespace: Namespace, message: ToolMessage, metadata: dict[str, Any]
    ) -> None:
        """A call that never reached a tool, as when its name is unknown, has only this message."""
        call_id = message.tool_call_id
        if (namespace, call_id) in self._tool_calls:
            self._tool_calls.remove((namespace, call_id))
        elif self._wants_tools and message.status == "error":
            name, task_id = message.name or "", task_of(metadata)
            by_person = message.additional_kwargs.get("lc_source") == "hitl_interrupt_decision"
            code = {"code": "rejected"} if by_person else {}
            origin = {"from_exception": False} if is_deliberate(message) else {}
            for event in (
                {"event": "tool-started", "tool_name": name, "task_id": task_id},
                {"event": "tool-error", "message": str(message.text), **code, **origin},
            ):
                data = {**event, "tool_call_id": call_id}
                self._put({"type": "tools", "ns": namespace, "data": data})


def _detached(record: dict[str, Any]) -> dict[str, Any]:
    """A task or a checkpoint, with its own copy of the state and its error as text."""
    result = record.copy()
    for key in ("input", "result", "values"):
        if key in record:
            result[key] = snapshot(record[key])
    if isinstance(error := record.get("error"), BaseException):
        result["error"] = error_text(error)
    return result
