"""The Chat Completions format, in and out."""

import json
from typing import Any

from openai.types import CompletionUsage
from openai.types.chat import ChatCompletionChunk
from openai.types.chat.chat_completion_chunk import ChoiceDelta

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

    def feed(self, event: ChatCompletionChunk) -> None:
        if event.usage:
            self._usage(event.usage)
        for choice in event.choices or ():
            if choice.index:
                raise ValueError("A relay carries one reply, so its request cannot set n above 1.")
            if choice.delta is not None:
                self._delta(choice.delta)
            if reason := choice.finish_reason:
                self.ended_by(reason)
                self.finished = True

    def _delta(self, delta: ChoiceDelta) -> None:
        if extra := delta.model_extra:
            self._reasoning(extra)
        if delta.content:
            self.reply.text(delta.content)
        if delta.refusal:
            self.refused = True
            self.reply.text(delta.refusal)
        for call in delta.tool_calls or ():
            function = call.function
            name, args = (function.name, function.arguments) if function else (None, None)
            self.reply.tool_call(args or "", id=call.id, name=name, index=call.index)

    def _reasoning(self, extra: Json) -> None:
        for field in _REASONING_FIELDS:
            if text := extra.get(field):
                if self._reasoning_field is None:
                    self._reasoning_field = field
                    self.reply.reasoning(chat_field=field)
                self.reply.reasoning(text)
                return  # some servers fill both

    def _usage(self, usage: CompletionUsage) -> None:
        self.reply.usage(
            usage.prompt_tokens or 0,
            usage.completion_tokens or 0,
            usage.total_tokens,
            **usage_details(usage.prompt_tokens_details, usage.completion_tokens_details),
        )


def usage_details(given: object, made: object) -> dict[str, dict[str, int]]:
    return {
        "input_token_details": counts(
            cache_read=getattr(given, "cached_tokens", None),
            cache_creation=getattr(given, "cache_write_tokens", None),
            audio=getattr(given, "audio_tokens", None),
        ),
        "output_token_details": counts(
            reasoning=getattr(made, "reasoning_tokens", None),
            audio=getattr(made, "audio_tokens", None),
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
