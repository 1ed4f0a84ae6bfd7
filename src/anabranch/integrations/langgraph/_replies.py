"""Turns the `messages` parts of one LangGraph run into our message events."""

from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage

from anabranch import Message, MessageWriter, RunAborted, SourceError
from anabranch.integrations.langchain._chunks import ChunkReader
from anabranch.integrations.langgraph._watcher import Namespace, task_of

type Data = tuple[dict[str, Any], dict[str, Any]]
type _Key = tuple[Namespace, str | None, str | None]
"""The graph, the task and the message's id."""


class _OpenReply:
    def __init__(self, key: _Key, metadata: Mapping[str, Any]) -> None:
        self.key = key
        self.source = metadata
        self.task_id = task_of(metadata)
        self.writer = MessageWriter(id=key[2], metadata={**metadata, "task_id": self.task_id})
        self.reader = ChunkReader(self.writer)


def is_from_model(metadata: Mapping[str, Any]) -> bool:
    """False for a message that a node returned. Even as a chunk, that is all there is of it."""
    return "ls_model_type" in metadata or "ls_provider" in metadata


class Replies:
    """One per run. Its methods give the `(payload, metadata)` of `messages` events."""

    def __init__(self, heard: Callable[[str, Message], None]) -> None:
        self._heard = heard
        """Is told each reply as it ends, with the id of its task."""
        self._open: dict[_Key, _OpenReply] = {}
        self._latest: _OpenReply | None = None
        """The next chunk is nearly always its own."""
        self._tasks: dict[str, dict[_Key, None]] = {}

    def feed(
        self, namespace: Namespace, message: BaseMessage, metadata: Mapping[str, Any]
    ) -> list[Data]:
        """The events for one part. Only a model's replies have any."""
        if type(message) is not AIMessageChunk and not isinstance(message, AIMessage):
            return []
        reply = self._latest
        if reply is None or reply.source is not metadata or reply.key[2] != message.id:
            key = (namespace, metadata.get("langgraph_checkpoint_ns"), message.id)
            reply = self._latest = self._open.get(key) or self._start(key, metadata)
        if reply.reader.read(message):
            reply.writer.finish()
            self._forget(reply.key)
            self._heard(reply.task_id, reply.writer.message)
        return reply.writer.take()

    def end_task(
        self, task_id: str, error: BaseException | None = None
    ) -> list[tuple[Namespace, Data]]:
        """End what a task left open. LangGraph tells of a failed model call in no other way."""
        stopped = isinstance(error, RunAborted) or not isinstance(error, Exception)
        return self._end(list(self._tasks.get(task_id, ())), error, stopped)

    def end_all(self, error: BaseException | None = None) -> list[tuple[Namespace, Data]]:
        """End what the run left open: as cancelled, if `error` stopped it."""
        return self._end(list(self._open), error, stopped=True)

    def _start(self, key: _Key, metadata: Mapping[str, Any]) -> _OpenReply:
        reply = _OpenReply(key, metadata)
        # LangChain names a reply itself until the provider does, which can be after its first
        # chunk. All chunks of one call share one metadata object.
        for other in self._tasks.get(reply.task_id, ()) if not _is_stand_in(key) else ():
            if _is_stand_in(other) and self._open[other].source is metadata:
                reply = self._forget(other)
                break
        self._open[key], reply.key = reply, key
        self._tasks.setdefault(reply.task_id, {})[key] = None
        return reply

    def _forget(self, key: _Key) -> _OpenReply:
        reply, self._latest = self._open.pop(key), None
        del self._tasks[reply.task_id][key]
        if not self._tasks[reply.task_id]:
            del self._tasks[reply.task_id]
        return reply

    def _end(
        self, keys: list[_Key], error: BaseException | None, stopped: bool
    ) -> list[tuple[Namespace, Data]]:
        events: list[tuple[Namespace, Data]] = []
        for reply in map(self._forget, keys):
            reply.reader.close()
            self._heard(reply.task_id, reply.writer.message)
            if error is None and not is_from_model(reply.source):
                reply.writer.finish()
            elif error is None:
                reply.writer.fail(SourceError("The model call stopped before its reply ended."))
            elif not stopped:
                reply.writer.fail(error)
            elif isinstance(error, Exception):
                reply.writer.cancel(error)
            else:  # raising a cancellation in a reader would cancel the reader
                reply.writer.cancel(RunAborted("The model call was cancelled."))
            events += ((reply.key[0], data) for data in reply.writer.take())
        return events


def _is_stand_in(key: _Key) -> bool:
    return (key[2] or "").startswith("lc_run-")
