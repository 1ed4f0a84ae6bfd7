"""The `messages` frames of LangGraph's run streams, each `[message or chunk, metadata]`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from anabranch.recording import to_json
from anabranch.server._formats.encoder import frame
from anabranch.server._formats.stored_messages import answered_call, id_of, messages_in

# LangGraph copies the run's config into a message's metadata, and that is the server's own.
_SHOWN_METADATA = ("langgraph_", "ls_", "tags", "task_id", "checkpoint_ns")


def event_name(mode: str, namespace: Sequence[str]) -> str:
    return "|".join((mode, *namespace))


class _Reply:
    """The text around each chunk of one reply, encoded once."""

    def __init__(self, namespace: Sequence[str], id: Any, metadata: Mapping[str, Any]) -> None:
        opening = frame([{"type": "AIMessageChunk", "id": id}], event_name("messages", namespace))
        shown = {key: value for key, value in metadata.items() if key.startswith(_SHOWN_METADATA)}
        self.head = opening.removesuffix("}]") + ',"content":'
        self.tail = f"}},{to_json(shown)}]"
        self.calls: dict[int, dict[str, Any]] = {}
        """What has been sent of each tool call, by its block's index."""

    def chunk(self, **fields: Any) -> tuple[str]:
        return (f'{self.head}"",{to_json(fields)[1:-1]}{self.tail}',)

    def content(self, index: int, block: Mapping[str, Any]) -> Sequence[str]:
        """For a block's start or for a delta, which name their fields alike."""
        if text := block.get("text"):
            return (f"{self.head}{to_json(text)}{self.tail}",)
        if reasoning := block.get("reasoning"):
            return self.chunk(additional_kwargs={"reasoning_content": reasoning})
        if block["type"] in ("tool_call_chunk", "tool-call-delta"):
            return self.call(index, block, block.get("args") or "")
        if block["type"] == "block-delta" and index in self.calls:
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
        fields = {"response_metadata": {"finish_reason": reason}} if reason else {}
        if usage := payload.get("usage"):
            fields["usage_metadata"] = usage
        return self.chunk(**fields, chunk_position="last")


class MessageFrames:
    def __init__(self) -> None:
        self._replies: dict[Any, _Reply] = {}
        self._known_results: set[str] = set()

    def reply(
        self, namespace: Sequence[str], payload: Mapping[str, Any], metadata: Mapping[str, Any]
    ) -> Sequence[str]:
        event, key = payload["event"], metadata.get("run_id")
        reply = self._replies.get(key)
        if reply is None:
            if event == "message-start":
                self._replies[key] = _Reply(namespace, payload.get("id") or key, metadata)
            return ()
        if event == "content-block-delta":
            return reply.content(payload["index"], payload["delta"])
        if event == "content-block-start":
            return reply.content(payload["index"], payload["content"])
        if event == "content-block-finish":
            index = payload["index"]
            return reply.call(index, payload["content"], "") if index in reply.calls else ()
        return self._replies.pop(key).last(payload) if event in ("message-finish", "error") else ()

    def results(self, method: str, namespace: Sequence[str], data: Any) -> list[str]:
        """The tool messages that are new in an update. A subgraph's repeats the old ones."""
        frames = []
        if method == "values":
            self._known_results.update(message_id for message_id, _ in _tool_messages(data))
        elif method == "updates":
            for node, update in data.items():
                for message_id, message in _tool_messages(update):
                    if message_id not in self._known_results:
                        self._known_results.add(message_id)
                        pair = message, {"langgraph_node": node}
                        frames.append(frame(pair, event_name("messages", namespace)))
        return frames


def _tool_messages(update: Any) -> Iterator[tuple[str, Any]]:
    for message in messages_in(update):
        # Without an id, a client could not match it with the one in the state.
        if answered_call(message) and (message_id := id_of(message)):
            yield message_id, message
