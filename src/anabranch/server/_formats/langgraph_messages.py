"""The `messages` frames of LangGraph's run streams, each `[message or chunk, metadata]`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from anabranch import Span
from anabranch._wire.shown import SHOWN_METADATA
from anabranch.recording import to_json
from anabranch.server._formats.langgraph_json import wire_frame
from anabranch.server._formats.stored_messages import answered_call, id_of, messages_in

_STREAMED = ("reasoning_content", "tool_calls")
"""Keys of `additional_kwargs` that earlier chunks have carried, and a client would add twice."""


def shown_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key.startswith(SHOWN_METADATA)}


class ChunkFrames:
    """The text around each chunk of one reply, encoded once."""

    def __init__(self, message: Span) -> None:
        chunk = {"type": "AIMessageChunk", "id": message.id}
        opening = wire_frame([chunk], "messages", message.namespace)
        self.head = opening.removesuffix("}]") + ',"content":'
        self.tail = f"}},{to_json(shown_metadata(message.metadata))}]"
        self.calls: dict[int, dict[str, Any]] = {}
        """What has been sent of each tool call, by its block's index."""

    def chunk(self, **fields: Any) -> tuple[str]:
        return (f'{self.head}"",{to_json(fields)[1:-1]}{self.tail}',)

    def progress(self, payload: Mapping[str, Any]) -> Sequence[str]:
        event, index = payload["event"], payload["index"]
        if event == "content-block-finish":
            return self.call(index, payload["content"], "") if index in self.calls else ()
        # A block's start and a delta name their fields alike.
        block = payload["delta" if event == "content-block-delta" else "content"]
        kind = block.get("type")
        if kind in ("text", "text-delta") and (text := block.get("text")):
            return (f"{self.head}{to_json(text)}{self.tail}",)
        if kind in ("reasoning", "reasoning-delta") and (reasoning := block.get("reasoning")):
            return self.chunk(additional_kwargs={"reasoning_content": reasoning})
        if kind in ("tool_call_chunk", "tool-call-delta"):
            return self.call(index, block, block.get("args") or "")
        if kind == "block-delta" and index in self.calls:
            return self.call(index, block["fields"], "")
        return ()

    def call(self, index: int, fields: Mapping[str, Any], args: str) -> Sequence[str]:
        # Clients concatenate every field, so each of id and name is sent once.
        sent = self.calls.setdefault(index, {})
        new = {key: fields[key] for key in ("id", "name") if fields.get(key) and key not in sent}
        if not new and not args:
            return ()
        sent.update(new)
        piece = {"type": "tool_call_chunk", "index": index, **new, "args": args}
        return self.chunk(tool_call_chunks=[piece])

    def last(self, payload: Mapping[str, Any]) -> Sequence[str]:
        reason = "error" if payload["event"] == "error" else payload.get("finish_reason")
        kept = payload.get("metadata") or {}
        about = {
            **kept.get("response_metadata", {}),
            **({"finish_reason": reason} if reason else {}),
        }
        more = {k: v for k, v in kept.get("additional_kwargs", {}).items() if k not in _STREAMED}
        fields = {"response_metadata": about, "additional_kwargs": more}
        fields = {name: value for name, value in fields.items() if value}
        if usage := payload.get("usage"):
            fields["usage_metadata"] = usage
        return self.chunk(**fields, chunk_position="last")


class NewResults:
    def __init__(self) -> None:
        self._known_results: set[str] = set()

    def of(self, method: str, data: Any) -> Iterator[tuple[Any, dict[str, str]]]:
        """The tool messages that are new in an update, each with its metadata."""
        # A subgraph's update repeats the old ones.
        if method == "values":
            self._known_results.update(message_id for message_id, _ in _tool_messages(data))
        elif method == "updates":
            for node, update in data.items():
                for message_id, message in _tool_messages(update):
                    if message_id not in self._known_results:
                        self._known_results.add(message_id)
                        yield message, {"langgraph_node": node}


def _tool_messages(update: Any) -> Iterator[tuple[str, Any]]:
    for message in messages_in(update):
        # Without an id, a client could not match it with the one in the state.
        if answered_call(message) and (message_id := id_of(message)):
            # A node may write a dict with only a `role`, and React's hook fails without a `type`.
            typed = {**message, "type": "tool"} if isinstance(message, Mapping) else message
            yield message_id, typed
