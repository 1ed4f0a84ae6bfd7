"""Our messages as LangChain's."""

from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from anabranch import Message, add_messages
from anabranch.integrations._requests import Json, history, without, without_empty
from anabranch.integrations._server_calls import ServerCalls

_CALLS = ("tool_call", "invalid_tool_call")


def to_langchain(messages: Any, *, provider: str | None = None) -> list[BaseMessage]:
    """Turn a chat into the input of a LangChain chat model.

    A message that came from LangChain gets back its `additional_kwargs`, `response_metadata` and
    `artifact`.

    Args:
        messages: The chat, as anything that `add_messages` takes. It is left as it is.
        provider: The next model's provider, such as `"anthropic"`, if the chat changes providers.
            The replies of any other then have only their text and calls.
    """
    if provider:
        messages = [_as_seen_by(provider, message) for message in add_messages([], messages)]
    chat = history(messages, "langchain")
    server_calls = ServerCalls(chat, "langchain")
    return [langchain_message(message, server_calls) for message in chat]


def _as_seen_by(provider: str, message: Message) -> Message:
    origin = _provider_of(message)
    return message if origin in (None, provider) else replace(message, metadata={"api": origin})


def _provider_of(reply: Message) -> str | None:
    """It is in the `response_metadata`, or else in a reasoning block."""
    holders = (reply.metadata.get("response_metadata", {}), *reply.reasoning_blocks)
    return next(filter(None, (holder.get("model_provider") for holder in holders)), None)


def langchain_message(message: Message, server_calls: ServerCalls | None = None) -> BaseMessage:
    """With `server_calls`, a reply of Anthropic's has only those that it takes back."""
    kept = {key: message.metadata.get(key) for key in ("additional_kwargs", "response_metadata")}
    content = message.content
    fields: Json = {"content": content, "name": message.name, "id": message.id, **without(kept)}
    match message.role:
        case "human":
            return HumanMessage(**fields)
        case "system":
            return SystemMessage(**fields)
        case "tool":
            return ToolMessage(
                **fields,
                tool_call_id=message.tool_call_id,
                status=message.status or "success",
                artifact=message.metadata.get("artifact"),
            )
    return AIMessage(
        **fields | _reply_fields(message, server_calls),
        tool_calls=[{key: c[key] for key in ("id", "name", "args")} for c in message.tool_calls],
        invalid_tool_calls=[
            {key: call.get(key) for key in ("id", "name", "args", "error")}
            for call in message.invalid_tool_calls
        ],
        usage_metadata=message.usage,
    )


def _reply_fields(reply: Message, server_calls: ServerCalls | None) -> Json:
    """LangChain turns standard blocks back into a provider's, if told whose they are."""
    about, api = reply.metadata.get("response_metadata", {}), reply.metadata.get("api")
    origin = _provider_of(reply)
    if api not in (None, "langchain"):
        return {"content": reply.text, "additional_kwargs": {}, "response_metadata": {}}
    if not (api or origin):
        return {}
    blocks = server_calls.paired(reply) if server_calls and origin == "anthropic" else reply.blocks
    blocks = _for_openai(blocks) if origin == "openai" else blocks
    blocks = [_standard(block) for block in blocks]
    if all(map(_is_plain, blocks)) and isinstance(reply.content, str):
        return {}
    standard = without_empty(model_provider=origin, output_version="v1")
    return {"content": blocks, "response_metadata": about | standard}


def _for_openai(blocks: list[Json]) -> list[Json]:
    """Less what `ChatOpenAI` would send twice, as a custom tool's call, or in no API's form."""
    values = [block.get("value", {}) for block in blocks]
    twice = {value["call_id"] for value in values if "call_id" in value}
    return [
        block
        for block, value in zip(blocks, values, strict=True)
        if not (block["type"] in _CALLS and block["id"] in twice)
        and value.get("type") != "thinking"
    ]


def _is_plain(block: Json) -> bool:
    if block["type"] == "text":
        return len(block) == 2
    return block["type"] in _CALLS and "extras" not in block


def _standard(block: Json) -> Json:
    if "non_standard" in block:
        return {"type": "non_standard", "value": block["non_standard"]}
    empty = [key for key in ("extras", "reasoning") if not block.get(key)]
    return without(block, "model_provider", *empty)
