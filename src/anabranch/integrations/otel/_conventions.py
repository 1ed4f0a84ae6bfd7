"""The names and attributes of spans, by version 0.1.0 of OpenTelemetry's GenAI conventions."""

from collections.abc import Mapping
from typing import Any

from anabranch import Block, Message, Span
from anabranch.recording import to_json

type Attributes = dict[str, Any]

_PROVIDERS = {"chat": "openai", "responses": "openai", "anthropic": "anthropic"}
"""By a reply's `api`. A relay knows the format that a server speaks, but not who runs it."""

_DETAILS = {
    "gen_ai.usage.cache_read.input_tokens": ("input_token_details", "cache_read"),
    "gen_ai.usage.cache_write.input_tokens": ("input_token_details", "cache_creation"),
    "gen_ai.usage.reasoning.output_tokens": ("output_token_details", "reasoning"),
}


def graph(name: str) -> tuple[str, Attributes]:
    named = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    return f"invoke_agent {name}", named


def node(name: str) -> tuple[str, Attributes]:
    return name, {"anabranch.node": name}


def tool(name: str, call_id: str | None) -> tuple[str, Attributes]:
    return f"execute_tool {name}".rstrip(), {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call_id or "",
    }


def chat(reply: Span, ending: Mapping[str, Any]) -> tuple[str, Attributes]:
    """`ending` is the payload that finished the reply, or failed it."""
    about, asked = ending.get("metadata") or {}, reply.metadata
    reason = ending.get("normalized_finish_reason") or ending.get("finish_reason")
    if reply.status != "completed":
        reason = "error" if reply.status == "failed" else "interrupted"
    known = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": asked.get("ls_provider") or _PROVIDERS.get(about.get("api", "")),
        "gen_ai.request.model": asked.get("ls_model_name"),
        "gen_ai.response.model": about.get("model"),
        "gen_ai.response.id": about.get("response_id"),
        "gen_ai.response.finish_reasons": reason and [reason],
    }
    model = asked.get("ls_model_name") or about.get("model")
    return f"chat {model}" if model else "chat", {k: v for k, v in known.items() if v}


def usage(counts: Mapping[str, Any]) -> Attributes:
    totals = {
        f"gen_ai.usage.{key}": counts.get(key, 0) for key in ("input_tokens", "output_tokens")
    }
    details = {name: (counts.get(side) or {}).get(key) for name, (side, key) in _DETAILS.items()}
    return totals | {name: count for name, count in details.items() if count}


def error_type(error: object) -> str:
    """The exception's class, which holds no content. Only text crosses a wire."""
    exception = getattr(error, "exception", error)
    return type(exception).__qualname__ if isinstance(exception, BaseException) else "_OTHER"


def tool_input(payload: Mapping[str, Any]) -> Attributes:
    return {"gen_ai.tool.call.arguments": to_json(payload.get("input"))}


def tool_output(payload: Mapping[str, Any]) -> Attributes:
    output = payload["output"]
    result = getattr(output, "content", output)  # a message's, ours or LangChain's
    return {"gen_ai.tool.call.result": result if isinstance(result, str) else to_json(result)}


def reply_output(message: Message) -> Attributes:
    output = {"role": "assistant", "parts": [*map(_part, message.blocks)]}
    return {"gen_ai.output.messages": to_json([output])}


def _part(block: Block) -> dict[str, Any]:
    kind = block.get("type")
    if kind in ("text", "reasoning"):
        return {"type": kind, "content": block.get(kind, "")}
    if kind in ("tool_call", "invalid_tool_call"):
        call = {"id": block.get("id"), "name": block.get("name"), "arguments": block.get("args")}
        return {"type": "tool_call", **call}
    return {"type": "other", "type_original": kind}  # a file would outweigh the whole trace
