"""Messages and tools, read in the way that every request format needs."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from anabranch import Message, ToolCall, add_messages
from anabranch.history import NO_RESULT, pair_calls
lazy from anabranch import Tool, ToolNode

type Tools = Iterable[Any] | ToolNode
type Json = dict[str, Any]


def history(messages: Any) -> list[Message]:
    """The turns to send. APIs need each call to have one result, right after its reply.

    They also refuse an empty reply, and a result whose call is gone, so those are left out.
    """
    given = add_messages([], messages)
    results: dict[str, list[Message]] = {}
    for exchange in pair_calls(given):
        result = exchange.result or exchange.error(exchange.call.get("error") or NO_RESULT)
        results.setdefault(exchange.reply.id, []).append(result)
    turns: list[Message] = []
    for message in given:
        if message.role == "tool":
            if not message.tool_call_id:
                raise ValueError(f"A tool message needs a tool_call_id: {message!r:.80}")
        elif message.role != "ai" or message.content or message.id in results:
            turns += message, *results.get(message.id, ())
    return turns


def calls_of(message: Message) -> list[ToolCall]:
    """Every call. Servers parse past arguments, so broken ones go back inside an object."""
    invalid: list[ToolCall] = [
        {"id": call["id"], "name": call["name"] or "unnamed", "args": _as_object(call["args"])}
        for call in message.invalid_tool_calls
    ]
    return [*message.tool_calls, *invalid]


def _as_object(text: str) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(args := json.loads(text or "{}"), dict):
            json.dumps(args, allow_nan=False)  # Python reads NaN, which no request can carry
            return args
    return {"invalid_json": text}


def marked_result(message: Message) -> str | list[Json]:
    """A tool's result, for a format that has no flag for failure."""
    if message.status != "error" or message.text.startswith("Error"):
        return message.content
    return f"Error: {message.text}"


def describe(tools: Tools, schema_key: str) -> list[Json]:
    given = list(getattr(tools, "tools", tools))  # type: ignore[arg-type]
    return [
        {"name": tool.name, schema_key: tool.parameters}
        | ({"description": tool.description} if tool.description else {})
        for tool in map(Tool.of, given)
    ]


def without_empty(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}
