"""The Chat Completions format, in and out."""

import json
from typing import Any

from anabranch import Message
from anabranch.integrations._relay import Decoder, counts
from anabranch.integrations._requests import (
    Json,
    Tools,
    calls_of,
    describe,
    history,
    marked_result,
    without_empty,
)

ROLES = {"human": "user", "ai": "assistant", "system": "system"}

_REASONING_FIELDS = ("reasoning_content", "reasoning")
"""Where compatible servers put reasoning. OpenAI's own sends none in this format."""


class ChatDecoder(Decoder):
    _reasoning_field: str | None = None

    def feed(self, event: Any) -> None:
        if event.get("usage"):
            self._usage(event.get("usage"))
        for choice in event.get("choices") or ():
            if choice.get("index"):
                raise ValueError("A relay carries one reply, so its request cannot set n above 1.")
            if choice.get("delta") is not None:
                self._delta(choice.get("delta"))
            if reason := choice.get("finish_reason"):
                self.ended_by(reason)
                self.finished = True

    def _delta(self, delta: Any) -> None:
        self._reasoning(delta)
        if delta.get("content"):
            self.reply.text(delta.get("content"))
        if delta.get("refusal"):
            self.refused = True
            self.reply.text(delta.get("refusal"))
        for call in delta.get("tool_calls") or ():
            function = call.get("function")
            name, args = (
                (function.get("name"), function.get("arguments")) if function else (None, None)
            )
            self.reply.tool_call(args or "", id=call.get("id"), name=name, index=call.get("index"))

    def _reasoning(self, extra: Json) -> None:
        for field in _REASONING_FIELDS:
            if text := extra.get(field):
                if self._reasoning_field is None:
                    self._reasoning_field = field
                    self.reply.reasoning(chat_field=field)
                self.reply.reasoning(text)
                return  # some servers fill both

    def _usage(self, usage: Any) -> None:
        self.reply.usage(
            usage.get("prompt_tokens") or 0,
            usage.get("completion_tokens") or 0,
            usage.get("total_tokens"),
            **usage_details(
                usage.get("prompt_tokens_details"), usage.get("completion_tokens_details")
            ),
        )


def usage_details(given: Any, made: Any) -> dict[str, dict[str, int]]:
    given, made = given or {}, made or {}
    return {
        "input_token_details": counts(
            cache_read=given.get("cached_tokens"),
            cache_creation=given.get("cache_write_tokens"),
            audio=given.get("audio_tokens"),
        ),
        "output_token_details": counts(
            reasoning=made.get("reasoning_tokens"),
            audio=made.get("audio_tokens"),
        ),
    }


def chat_request(messages: Any, tools: Tools = ()) -> Json:
    """Keyword arguments for a streamed call of `client.chat.completions`."""
    functions = [{"type": "function", "function": tool} for tool in describe(tools, "parameters")]
    return {
        "messages": [_turn(message) for message in history(messages)],
        "stream_options": {"include_usage": True},
        **without_empty(tools=functions),
    }


def _turn(message: Message) -> Json:
    if message.role == "tool":
        result = marked_result(message)
        return {"role": "tool", "tool_call_id": message.tool_call_id, "content": result}
    turn: Json = {"role": ROLES[message.role], "content": message.content}
    for block in message.reasoning_blocks:
        if block.get("chat_field") in _REASONING_FIELDS:
            turn[block["chat_field"]] = block["reasoning"]
    if calls := calls_of(message):
        turn["content"] = message.content or None
        turn["tool_calls"] = [
            {"type": "function", "id": call["id"], "function": function_of(call)} for call in calls
        ]
    return turn


def function_of(call: Any) -> Json:
    return {"name": call["name"], "arguments": json.dumps(call["args"], ensure_ascii=False)}
