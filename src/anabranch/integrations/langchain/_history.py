"""Our messages as LangChain's."""

from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from anabranch import Message
from anabranch.integrations._requests import Json, calls_of, history, without_empty


def to_langchain(messages: Any) -> list[BaseMessage]:
    """The input for a chat model, from anything that `add_messages` takes."""
    return [
        langchain_message(replace(message, tool_calls=calls_of(message), invalid_tool_calls=[]))
        for message in history(messages, "langchain")
    ]


def langchain_message(message: Message, id: str | None = None) -> BaseMessage:
    fields: Json = {"content": message.content, "name": message.name, "id": id}
    match message.role:
        case "human":
            return HumanMessage(**fields)
        case "system":
            return SystemMessage(**fields)
        case "tool":
            status = message.status or "success"
            return ToolMessage(**fields, tool_call_id=message.tool_call_id, status=status)
    calls = [{"id": c["id"], "name": c["name"], "args": c["args"]} for c in message.tool_calls]
    # Given the provider, LangChain sends reasoning back to it and to no other.
    if reasoning := [block for block in message.reasoning_blocks if block.get("model_provider")]:
        provider = reasoning[0]["model_provider"]
        fields["response_metadata"] = {"model_provider": provider, "output_version": "v1"}
        fields["content"] = [
            *map(_reasoning_block, reasoning),
            *([{"type": "text", "text": message.text}] if message.text else ()),
            *({"type": "tool_call", **call} for call in calls),
        ]
    invalid = message.invalid_tool_calls
    return AIMessage(
        **fields, tool_calls=calls, invalid_tool_calls=invalid, usage_metadata=message.usage
    )


def _reasoning_block(block: Json) -> Json:
    if "non_standard" in block:
        return {"type": "non_standard", "value": block["non_standard"]}
    kept = without_empty(id=block.get("id"), extras=block.get("extras"))
    return {"type": "reasoning", "reasoning": block["reasoning"], **kept}
