"""The two older stream modes of LangGraph's run streams: `messages` and `events`."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any
from uuid import NAMESPACE_OID, uuid5

from anabranch import Flattener, MessageAssembler, MessageChunk, ProtocolEvent, Span, Tracker
from anabranch.server._formats.langgraph_json import wire_frame
from anabranch.server._formats.langgraph_messages import NewResults, shown_metadata
from anabranch.server._formats.stored_messages import id_of

_SHORT = 2000
"""Characters of a reply. Beyond them, it is sent again only once it has grown by a fiftieth."""


class _PartialMessage:
    def __init__(self, message: Span, start: Mapping[str, Any]) -> None:
        self.assembler = MessageAssembler(message.id or "", start.get("role", "ai"))
        self._size = self._sent = 0

    def is_due_after(self, payload: Mapping[str, Any]) -> bool:
        if payload["event"] != "content-block-delta":
            self.assembler.mark(payload)
        elif field := self.assembler.add(payload["index"], payload["delta"]):
            self._size += len(payload["delta"][field])
        if due := self._size > self._sent * (1 if self._size < _SHORT else 1.02):
            self._sent = self._size
        return due


class WholeMessageFrames:
    """The mode `messages`, in which each frame has all of a reply so far."""

    def __init__(self) -> None:
        self._tracker = Tracker()
        self._results = NewResults()

    def encode(self, event: ProtocolEvent) -> Iterator[str]:
        method, params = event["method"], event["params"]

        def frame(kind: str, data: Any) -> str:
            return wire_frame(data, f"messages/{kind}", params["namespace"])

        for phase, span, payload in self._tracker.feed(event) if method == "messages" else ():
            if phase == "start":
                span.attached = _PartialMessage(span, payload)
                yield frame("metadata", {span.id: {"metadata": shown_metadata(span.metadata)}})
            elif payload is not None and (span.attached.is_due_after(payload) or phase == "end"):
                yield frame("partial", [span.attached.assembler.message()])
        for message, metadata in self._results.of(method, params["data"]):
            yield frame("metadata", {id_of(message): {"metadata": metadata}})
            yield frame("complete", [message])


class FlatFrames:
    """The mode `events`. Its ids follow from the run's, so a client that rejoins gets the same."""

    def __init__(self, run_id: str) -> None:
        ids = (str(uuid5(NAMESPACE_OID, f"{run_id} {n}")) if n else run_id for n in count())
        self._flattener = Flattener(new_id=ids.__next__)

    def encode(self, event: ProtocolEvent) -> Iterator[str]:
        for flat in self._flattener.feed(event):
            data = flat["data"]
            if isinstance(chunk := data.get("chunk"), MessageChunk):
                data = {"chunk": _chunk(chunk)}
            call = {k: v for k, v in flat["metadata"].items() if k == "tool_call_id"}
            metadata = shown_metadata(flat["metadata"]) | call
            yield wire_frame({**flat, "data": data, "metadata": metadata}, "events")


def _chunk(chunk: MessageChunk) -> dict[str, Any]:
    return {
        "type": "AIMessageChunk",
        "id": chunk.id,
        "content": chunk.content,
        "additional_kwargs": {"reasoning_content": chunk.reasoning} if chunk.reasoning else {},
        "tool_call_chunks": chunk.tool_call_chunks,
    }
