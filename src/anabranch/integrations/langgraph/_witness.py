"""What a run's tasks did that LangGraph stores only if they finish: tool results, and text."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal, TypedDict
from uuid import UUID

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.callbacks import GraphCallbackHandler
from langgraph.errors import GraphInterrupt

from anabranch import Message
from anabranch.history import CUT_SHORT
from anabranch.integrations.langgraph._watcher import namespace_of, task_of

type CallState = ToolMessage | Literal["started", "asking"]
_NO_CALL = "", ""


class TaskProgress(TypedDict):
    """How far one task got."""

    calls: dict[str, CallState]
    replies: list[AIMessage]


class Witness(GraphCallbackHandler):
    """Watches one run."""

    run_inline = True
    ignore_llm = ignore_chat_model = ignore_chain = True
    ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self) -> None:
        self.paused = self.drained = False
        self._tasks: dict[str, TaskProgress] = defaultdict(
            lambda: TaskProgress(calls={}, replies=[])
        )
        self._running: dict[UUID, tuple[str, str]] = {}
        self._hosts: set[str] = set()
        """The tasks with a subagent that called a tool, and so may have acted before asking."""

    def forget(self) -> None:
        """A step of the root has finished, so LangGraph has stored all of this."""
        self._tasks.clear()
        self._hosts.clear()

    def progress(self, task_ids: Iterable[str]) -> dict[str, TaskProgress]:
        return {task_id: self._tasks[task_id] for task_id in task_ids}

    def heard(self, task_id: str, reply: Message) -> None:
        if reply.text.strip():
            ending = {"finish_reason": CUT_SHORT}
            cut = AIMessage(reply.text, id=reply.id, response_metadata=ending)
            self._tasks[task_id]["replies"].append(cut)

    def on_interrupt(self, event: Any) -> None:
        self.paused = True

    def on_tool_start(
        self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        metadata = kwargs.get("metadata") or {}
        self._hosts.update(part.rpartition(":")[2] for part in namespace_of(metadata))
        if call_id := kwargs.get("tool_call_id"):
            self._running[run_id] = task_of(metadata), call_id
            self._tasks[task_of(metadata)]["calls"][call_id] = "started"

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        task_id, call_id = self._running.pop(run_id, _NO_CALL)
        if call_id and isinstance(output, ToolMessage):
            self._tasks[task_id]["calls"][call_id] = output

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        task_id, call_id = self._running.pop(run_id, _NO_CALL)
        if call_id and isinstance(error, GraphInterrupt) and task_id not in self._hosts:
            self._tasks[task_id]["calls"][call_id] = "asking"
