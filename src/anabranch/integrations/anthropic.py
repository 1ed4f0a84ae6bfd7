"""The Messages API, from the `anthropic` SDK. Needs the extra `anthropic`."""

from collections.abc import Iterator
from typing import Any

from anabranch import Message, Reply
from anabranch.integrations._relay import (
    AsyncSource,
    Decoder,
    SyncSource,
    counts,
    drive,
    drive_sync,
)
from anabranch.integrations._requests import Json, Tools, calls_of, describe, history, without_empty

__all__ = ["messages_request", "relay", "relay_sync"]


async def relay(stream: AsyncSource, *, hidden: bool = False) -> Message:
    """Stream an async client's `create(..., stream=True)` or `stream(...)` as this node's reply."""
    return await drive(stream, _MessagesDecoder, hidden)


def relay_sync(stream: SyncSource, *, hidden: bool = False) -> Message:
    """`relay` for a sync client, in a plain node."""
    return drive_sync(stream, _MessagesDecoder, hidden)


class _MessagesDecoder(Decoder):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._totals: dict[str, int] = {}
        self._inputs: dict[int, Any] = {}
        """By open call, the arguments that it started with. Any delta replaces them."""

    def feed(self, event: Any) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._delta(event.get("delta"), event.get("index"))
            case "content_block_start":
                self._start(event.get("content_block"), event.get("index"))
            case "content_block_stop":
                if args := self._inputs.pop(event.get("index"), None):
                    self.reply.tool_call(args, index=event.get("index"))
            case "message_start":
                self._usage(event["message"].get("usage"))
            case "message_delta":
                self._usage(event.get("usage"))
                if reason := event["delta"].get("stop_reason"):
                    self.ended_by(reason)
            case "message_stop":
                self.finished = True

    def _start(self, block: Any, index: int) -> None:
        match block.get("type"):
            case "text":
                self.reply.text(block.get("text") or "")
            case "thinking":
                signed = without_empty(signature=block.get("signature"))
                self.reply.reasoning(block.get("thinking") or "", index=index, **signed)
            case "redacted_thinking":
                self.reply.reasoning(index=index, redacted_data=block.get("data"))
            case "tool_use":
                self._inputs[index] = block.get("input")
                self.reply.tool_call(id=block.get("id"), name=block.get("name"), index=index)

    def _delta(self, delta: Any, index: int) -> None:
        match delta.get("type"):
            case "text_delta":
                self.reply.text(delta.get("text"))
            case "thinking_delta":
                self.reply.reasoning(delta.get("thinking"), index=index)
            case "signature_delta":
                self.reply.reasoning(index=index, signature=delta.get("signature"))
            # Tools that the server runs stream their arguments too, but are not ours to call.
            case "input_json_delta" if index in self._inputs and delta.get("partial_json"):
                self._inputs[index] = None
                self.reply.tool_call(delta.get("partial_json"), index=index)

    def _usage(self, usage: Any) -> None:
        """Each count is a running total, and one that is left out stands."""
        if usage is None:
            return
        totals = self._totals
        totals |= counts(
            fresh=usage.get("input_tokens"),
            read=usage.get("cache_read_input_tokens"),
            written=usage.get("cache_creation_input_tokens"),
            output=usage.get("output_tokens"),
            thinking=(usage.get("output_tokens_details") or {}).get("thinking_tokens"),
        )
        cache = counts(cache_read=totals.get("read"), cache_creation=totals.get("written"))
        self.reply.usage(
            totals.get("fresh", 0) + sum(cache.values()),  # Anthropic counts cached input apart
            totals.get("output", 0),
            input_token_details=cache,
            output_token_details=counts(reasoning=totals.get("thinking")),
        )


def messages_request(messages: Any, tools: Tools = ()) -> Json:
    """Keyword arguments for a call of `client.messages`."""
    system: list[Json] = []
    turns: list[Json] = []
    for message in history(messages, "anthropic"):
        role = "assistant" if message.role == "ai" else "user"
        blocks = list(_blocks(message))
        if message.role == "system":
            system += blocks
        elif turns and turns[-1]["role"] == role:  # the results of parallel calls are one turn
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    tool_list = describe(tools, "input_schema")
    return {"messages": turns, **without_empty(system=system, tools=tool_list)}


def _blocks(message: Message) -> Iterator[Json]:
    if message.role == "tool":
        result = without_empty(content=message.content, is_error=message.status == "error")
        yield {"type": "tool_result", "tool_use_id": message.tool_call_id, **result}
        return
    for block in message.reasoning_blocks:  # unsigned reasoning is another provider's
        if "redacted_data" in block:
            yield {"type": "redacted_thinking", "data": block["redacted_data"]}
        elif "signature" in block:
            signature = block["signature"]
            yield {"type": "thinking", "thinking": block["reasoning"], "signature": signature}
    if not isinstance(message.content, str):
        yield from message.content
    elif message.content.strip():  # the API refuses a blank text block
        yield {"type": "text", "text": message.content}
    for call in calls_of(message):
        yield {"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["args"]}
