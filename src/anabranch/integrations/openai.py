"""Relays a stream of the `openai` SDK into the run. Needs the extra `openai`."""

from collections.abc import Awaitable
from inspect import isawaitable

from anyio import CancelScope
from openai import AsyncStream
from openai.types.chat import ChatCompletionChunk

from anabranch import Message, Reply, stream_message

_FINISH_REASONS = {
    "stop": "stop",
    "length": "length",
    "tool_calls": "tool_call",
    "function_call": "tool_call",
    "content_filter": "content_filter",
}


async def relay(
    stream: AsyncStream[ChatCompletionChunk] | Awaitable[AsyncStream[ChatCompletionChunk]],
    *,
    hidden: bool = False,
) -> Message:
    """Stream `client.chat.completions.create(..., stream=True)` as this node's reply."""
    chunks = await stream if isawaitable(stream) else stream
    try:
        async with stream_message(hidden=hidden) as reply:
            finished = False
            async for chunk in chunks:
                finished |= await _relay_chunk(chunk, reply)
            if not finished:
                raise ConnectionError("The model's stream ended before its finish reason.")
    finally:
        with CancelScope(shield=True):
            await chunks.close()
    return reply.message


async def _relay_chunk(chunk: ChatCompletionChunk, reply: Reply) -> bool:
    if usage := chunk.usage:
        await reply.usage(usage.prompt_tokens, usage.completion_tokens, usage.total_tokens)
    if not chunk.choices:
        return False
    choice = chunk.choices[0]
    if text := choice.delta.content:
        await reply.text(text)
    for call in choice.delta.tool_calls or ():
        name, args = (call.function.name, call.function.arguments) if call.function else (None, "")
        await reply.tool_call(args or "", id=call.id, name=name, index=call.index)
    if reason := choice.finish_reason:
        await reply.finish_reason(reason, _FINISH_REASONS.get(reason, "other"))
    return bool(reason)
