"""Messages as flat JSON objects, and back."""

from typing import Any

from anabranch import Message, RemoveMessage

_BASE = frozenset({"type", "id", "content"})
_ALWAYS = {
    role: Message.from_dict({"type": role}).to_dict().keys()
    for role in ("human", "ai", "system", "tool")
}
_SHARED_WITH_LANGCHAIN = (
    "id",
    "name",
    "tool_calls",
    "invalid_tool_calls",
    "tool_call_id",
    "status",
)
_BLOCK_LISTS = ("reasoning_blocks", "tool_calls", "invalid_tool_calls", "layout")
_LANGCHAIN_ROLES = {
    "HumanMessage": "human",
    "AIMessage": "ai",
    "SystemMessage": "system",
    "ToolMessage": "tool",
}


def flatten_removal(removal: RemoveMessage) -> dict[str, Any]:
    return {"type": "remove", "id": removal.id, "content": ""}


def flatten_langchain(value: Any) -> dict[str, Any] | None:
    """None for what is not one of LangChain's messages."""
    classes = [
        kind.__name__
        for kind in type(value).__mro__
        if kind.__module__.startswith("langchain_core.messages.")
    ]
    if "BaseMessage" not in classes:
        return None
    # By class, as the `type` of a chunk is the name of its class.
    roles = (_LANGCHAIN_ROLES[name] for name in classes if name in _LANGCHAIN_ROLES)
    role = next(roles, None)
    flat = {name: getattr(value, name, None) for name in _SHARED_WITH_LANGCHAIN}
    flat["usage"] = getattr(value, "usage_metadata", None) or None
    kept = {name: getattr(value, name) for name in ("additional_kwargs", "response_metadata")}
    flat["metadata"] = metadata = {name: part for name, part in kept.items() if part}
    if role == "ai":
        about = value.response_metadata
        reason = about.get("finish_reason") or about.get("stop_reason")
        flat["finish_reason"] = reason and str(getattr(reason, "name", reason))  # maybe an enum
        flat["normalized_finish_reason"] = about.get("normalized_finish_reason")
    if (artifact := getattr(value, "artifact", None)) is not None:
        metadata["artifact"] = artifact
    content = value.content
    if isinstance(content, list):
        content = [{"type": "text", "text": b} if isinstance(b, str) else b for b in content]
    flat = Message.from_dict({**flat, "type": role or "human", "content": content}).to_dict()
    return {**flat, "type": role or getattr(value, "role", value.type)}


def restore(flat: dict[str, Any]) -> Any:
    """The message, if the object has exactly the form of one. Any other stays as it is."""
    if "content" not in flat or "id" not in flat or type(role := flat.get("type")) is not str:
        return flat
    if role == "remove" and len(flat) == len(_BASE) and flat["content"] == "":
        return RemoveMessage(flat["id"])
    if role not in _ALWAYS or not _ALWAYS[role] <= flat.keys() or not _has_sound_fields(flat):
        return flat
    try:
        message = Message.from_dict(flat)
    except TypeError, ValueError:
        return flat
    return message if flat.keys() <= message.to_dict().keys() else flat


def _has_sound_fields(flat: dict[str, Any]) -> bool:
    blocks = [] if isinstance(flat["content"], str) else flat["content"]
    lists = [blocks, *(flat.get(name, []) for name in _BLOCK_LISTS)]
    return (
        isinstance(flat["id"], str | None)
        and all(type(items) is list and all(type(b) is dict for b in items) for items in lists)
        and all(type(b.get("text")) is str for b in blocks if b.get("type") == "text")
        and all(type(b.get("reasoning", "")) is str for b in flat.get("reasoning_blocks", ()))
    )
