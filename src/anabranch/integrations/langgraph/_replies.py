"""Turns the `messages` parts of one LangGraph run into our message events."""

import re
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage

from anabranch import Message, MessageWriter, RunAborted, SourceError
from anabranch.integrations.langchain._chunks import ChunkReader
from anabranch.integrations.langgraph._watcher import Namespace, Watcher, task_of

type Data = tuple[dict[str, Any], dict[str, Any]]
type _Key = tuple[Namespace, str | None, str | None]
"""The graph, the task and the message's id."""
type _Said = tuple[_OpenReply, Message]

_MINTED = re.compile(r"(lc_)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
"""An id made up for a chunk that had none, as under a model's `astream_events(version="v3")`."""


class _OpenReply:
    def __init__(self, key: _Key, metadata: Mapping[str, Any], requested_at: float | None) -> None:
        self.key = key
        self.source = metadata
        self.task_id = task_of(metadata)
        self.nameless = False
        """Whether its chunks come with no id. Its model then sends it once more, whole."""
        ours = {**metadata, "task_id": self.task_id}
        if not is_from_model(metadata):
            ours["returned"] = True
        elif requested_at is not None:
            ours["requested_at"] = requested_at
        self.writer = MessageWriter(id=key[2], metadata=ours)
        self.reader = ChunkReader(self.writer)


def is_from_model(metadata: Mapping[str, Any]) -> bool:
    """False for a message that a node returned. Even as a chunk, that is all there is of it."""
    return "ls_model_type" in metadata or "ls_provider" in metadata


class ReplyTranslator:
    """One per run. Its methods give the `(payload, metadata)` of `messages` events."""

    def __init__(self, heard: Callable[[str, Message], None], watcher: Watcher) -> None:
        self._heard = heard
        """Is told each reply as it ends, with the id of its task."""
        self._writing: dict[str, dict[_Key, _OpenReply]] = {}
        """The reply that each id's chunks are written to, by task."""
        self._latest: _OpenReply | None = None
        """The next chunk is nearly always its own."""
        self._model_calls = watcher.model_calls
        self._counted: set[str | None] = set()
        """The ids of the replies whose usage has been given without them."""
        self._said: dict[tuple[Namespace, str | None], dict[str, list[_Said]]] = {}
        """What the models of each running node have said, by task."""

    def feed(
        self, namespace: Namespace, message: BaseMessage, metadata: Mapping[str, Any]
    ) -> list[Data]:
        """The events for one part. Only a model's replies have any."""
        if type(message) is not AIMessageChunk and not isinstance(message, AIMessage):
            return []
        reply = self._latest
        if reply is None or reply.source is not metadata or reply.key[2] != message.id:
            if (reply := self._find(namespace, message, metadata)) is None:
                return []
            self._latest = reply
        if reply.nameless and not isinstance(message, AIMessageChunk):
            message = AIMessageChunk(content="", chunk_position="last")
        if not reply.reader.read(message):
            return reply.writer.take()
        reply.writer.finish()
        self._forget(reply)
        self._heard(reply.task_id, whole := reply.writer.message)
        if is_from_model(metadata):
            node = namespace, metadata.get("langgraph_node")
            self._said.setdefault(node, {}).setdefault(reply.task_id, []).append((reply, whole))
        events = reply.writer.take()
        if reply.key[2] in self._counted and "usage" in (finish := events[-1][0]):
            finish["counted_usage"] = finish.pop("usage")
        return events

    def count(self, message: BaseMessage, metadata: Mapping[str, Any]) -> list[Data]:
        """The events of a hidden reply with just the usage of this one, which is withheld."""
        if not isinstance(message, AIMessage) or not message.usage_metadata:
            return []
        if isinstance(message, AIMessageChunk) and is_from_model(metadata):
            if _MINTED.fullmatch(message.id or ""):
                return []
        elif message.id in self._counted:
            return []
        self._counted.add(message.id)
        kept = {"task_id": task_of(metadata), "langgraph_node": metadata.get("langgraph_node")}
        writer = MessageWriter(metadata={**kept, "hidden": True})
        ChunkReader(writer).read(AIMessageChunk(content="", usage_metadata=message.usage_metadata))
        writer.finish()
        return writer.take()

    def _find(
        self, namespace: Namespace, message: AIMessage, metadata: Mapping[str, Any]
    ) -> _OpenReply | None:
        """The reply that this starts or adds to. None if it only repeats one that has ended."""
        key = (namespace, metadata.get("langgraph_checkpoint_ns"), message.id)
        writing = self._writing.get(task_of(metadata), {})
        if key in writing:
            return writing[key]
        tasks = self._said.get((namespace, metadata.get("langgraph_node")), {})
        # A reply that was taken from an update comes with no task.
        said = tasks.get(task_of(metadata), ()) if key[1] else chain.from_iterable(tasks.values())
        if not is_from_model(metadata):
            # A node may read a model, and return what it said as a new message.
            repeats = any(_says_the_same(message, whole) for _, whole in said)
            return None if repeats else self._start(key, metadata)
        # All parts of one model call share one metadata object.
        ours = [reply for reply in writing.values() if reply.source is metadata]
        if not isinstance(message, AIMessageChunk):
            if any(reply.nameless and reply.source is metadata for reply, _ in said):
                return None
            return next((r for r in ours if r.nameless), None) or self._start(key, metadata)
        if not _MINTED.fullmatch(message.id or "") or id(metadata) not in self._model_calls:
            return self._start(key, metadata)
        name = f"lc_run--{self._model_calls[id(metadata)][1]}"  # as LangChain will name it
        reply = ours[0] if ours else self._start((*key[:2], name), metadata)
        reply.nameless = True
        return reply

    def forget_task(self, namespace: Namespace, node: str, task_id: str) -> None:
        """A task has ended, and all that it returned has been read."""
        if tasks := self._said.get((namespace, node)):
            tasks.pop(task_id, None)
            if not tasks:
                del self._said[namespace, node]

    def end_task(
        self, task_id: str, error: BaseException | None = None
    ) -> list[tuple[Namespace, Data]]:
        """End what a task left open. LangGraph tells of a failed model call in no other way."""
        stopped = isinstance(error, RunAborted) or not isinstance(error, Exception)
        return self._end([task_id], error, stopped)

    def end_all(self, error: BaseException | None = None) -> list[tuple[Namespace, Data]]:
        """End what the run left open: as cancelled, if `error` stopped it."""
        return self._end(list(self._writing), error, stopped=True)

    def _start(self, key: _Key, metadata: Mapping[str, Any]) -> _OpenReply:
        call = self._model_calls.get(id(metadata))
        reply = _OpenReply(key, metadata, call and call[2])
        # LangChain names a reply itself until the provider does, which can be after its first
        # chunk. All chunks of one call share one metadata object.
        writing = self._writing.setdefault(reply.task_id, {})
        for other in writing if not _is_stand_in(key) else ():
            if _is_stand_in(other) and writing[other].source is metadata:
                reply = writing.pop(other)
                break
        writing[key], reply.key = reply, key
        return reply

    def _forget(self, reply: _OpenReply) -> None:
        writing, self._latest = self._writing[reply.task_id], None
        del writing[reply.key]
        if not writing:
            del self._writing[reply.task_id]

    def _end(
        self, task_ids: list[str], error: BaseException | None, stopped: bool
    ) -> list[tuple[Namespace, Data]]:
        events: list[tuple[Namespace, Data]] = []
        for reply in [r for task_id in task_ids for r in self._writing.get(task_id, {}).values()]:
            self._forget(reply)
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


def _says_the_same(message: AIMessage, streamed: Message) -> bool:
    def calls(reply: Any) -> list[tuple[Any, ...]]:
        return [(call["id"], call["name"], call["args"]) for call in reply.tool_calls]

    same = message.text == streamed.text and calls(message) == calls(streamed)
    return same and bool(streamed.text or streamed.tool_calls)
