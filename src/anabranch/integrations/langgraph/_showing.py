"""Shows our events to a transformer on LangGraph's base as it expects them, and takes its edits.

A filter that was written for LangGraph counts on two things, and would leak or lose text without:

- A reply that a node returned is one event, whose payload is the `AIMessage`. So its events are
  gathered and shown as that message, and then written again from what the filter left.
- A block's finish outranks its deltas, so a filter may hold a tail back and never release it.
  Here the deltas are the block, so what the finish has beyond them is sent as a last delta.
"""

import json
from typing import Any

from langchain_core.messages import AIMessage

from anabranch import Emitter, Message, MessageWriter, ProtocolEvent
from anabranch.integrations.langchain._chunks import ChunkReader
from anabranch.integrations.langchain._history import langchain_message
from anabranch.integrations.langgraph._replies import is_from_model

_FIELDS = {"text-delta": "text", "reasoning-delta": "reasoning", "tool-call-delta": "args"}
_STATE_KEYS = ("input", "result", "values")


class _ShownBlock:
    """What a filter has let through of one block."""

    def __init__(self, delta_type: str) -> None:
        self.delta_type = delta_type
        self.sent: list[str] = []
        self.held: list[str] = []

    def rest(self, content: dict[str, Any]) -> str:
        whole, sent = content.get(_FIELDS[self.delta_type]), "".join(self.sent)
        if self.delta_type == "tool-call-delta" and not self.held:
            return ""
        whole = json.dumps(whole, default=str) if isinstance(whole, dict) else whole or ""
        return whole.removeprefix(sent) if whole.startswith(sent) else "".join(self.held)


class Showing:
    """One per transformer. Give each event to `before`, and what became of it to `after`.

    With `all_as_values`, the state in updates and tasks is shown as a snapshot. That is for a
    filter that takes any value, and does not expect those events: LangGraph leaves them out.
    """

    def __init__(self, emitter: Emitter, *, filters: bool, all_as_values: bool) -> None:
        self._emitter = emitter
        self._filters = filters
        self._all_as_values = all_as_values
        self._gathered: dict[str, list[dict[str, Any]]] = {}
        self._blocks: dict[str, dict[int, _ShownBlock]] = {}
        self._unedited: Any = None

    def before(self, event: ProtocolEvent) -> ProtocolEvent | None:
        """The event to show, or None while a returned reply is not whole."""
        method, data = event["method"], event["params"]["data"]
        if method == "messages":
            payload, metadata = data
            if not is_from_model(metadata) and not metadata.get("hidden"):
                return self._gather(event, payload, metadata)
            self._unedited = payload.get("delta", {}).get("args")
        elif self._all_as_values and method in ("updates", "tasks", "checkpoints"):
            keys = data if method == "updates" else [key for key in _STATE_KEYS if key in data]
            return _with_data(event, {key: data[key] for key in keys}, "values")
        return event

    def after(self, event: ProtocolEvent, shown: ProtocolEvent, verdict: bool) -> bool:
        """The verdict on `event`, given the transformer's on what it was shown."""
        params = event["params"]
        if not self._filters:
            return verdict
        if event["method"] != "messages":
            if shown is not event:
                params["data"] = params["data"] | shown["params"]["data"]
            return verdict
        if shown is not event:
            self._write_again(event, shown["params"]["data"][0] if verdict is not False else None)
            return False
        return verdict is not False and self._follow(event)

    def _gather(self, event: ProtocolEvent, payload: Any, metadata: Any) -> ProtocolEvent | None:
        self._gathered.setdefault(metadata["run_id"], []).append(payload)
        if payload["event"] not in ("message-finish", "error"):
            return None
        start, *rest = self._gathered.pop(metadata["run_id"])
        message = Message(
            "ai",
            blocks=[each["content"] for each in rest if each["event"] == "content-block-finish"],
            id=start.get("id") or metadata["run_id"],
            name=payload.get("name"),
            usage=payload.get("usage"),
            metadata=payload.get("metadata"),
        )
        return _with_data(event, (langchain_message(message), metadata))

    def _write_again(self, ending: ProtocolEvent, message: Any) -> None:
        """A message that the filter dropped stays as a hidden one, for its usage."""
        end, metadata = ending["params"]["data"]
        writer = MessageWriter(id=getattr(message, "id", None))
        if isinstance(message, AIMessage):
            ChunkReader(writer).read(message.model_copy(update={"usage_metadata": None}))
        else:
            metadata = {**metadata, "hidden": True}
        writer.finish()
        *payloads, finish = (payload for payload, _ in writer.take())
        finish |= {key: end[key] for key in ("usage", "counted_usage") if key in end}
        for payload in (*payloads, end if end["event"] == "error" else finish):
            self._emitter.push(_with_data(ending, (payload, metadata)))

    def _follow(self, event: ProtocolEvent) -> bool:
        payload, metadata = event["params"]["data"]
        kind, blocks = payload["event"], self._blocks.setdefault(metadata["run_id"], {})
        if kind in ("message-finish", "error"):
            del self._blocks[metadata["run_id"]]
        elif kind == "content-block-delta" and (field := _FIELDS.get(payload["delta"]["type"])):
            block = blocks.setdefault(payload["index"], _ShownBlock(payload["delta"]["type"]))
            piece = payload["delta"][field]
            # The finish has the arguments parsed, so edited pieces may not be a prefix of them.
            if field == "args" and (block.held or piece != self._unedited):
                block.held.append(piece)
                return False
            block.sent.append(piece)
            return bool(piece)
        elif kind == "content-block-finish" and payload["index"] in blocks:
            block = blocks.pop(payload["index"])
            if rest := block.rest(payload["content"]):
                delta = {"type": block.delta_type, _FIELDS[block.delta_type]: rest}
                last = {"event": "content-block-delta", "index": payload["index"], "delta": delta}
                self._emitter.push(_with_data(event, (last, metadata)))
                self._emitter.push(event)
                return False
        return True


def _with_data(event: ProtocolEvent, data: Any, method: str | None = None) -> ProtocolEvent:
    return {
        **event,
        "method": method or event["method"],
        "params": {**event["params"], "data": data},
    }
