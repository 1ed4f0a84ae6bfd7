"""Messages as flat JSON objects, and back."""

from dataclasses import fields
from typing import Any

from anabranch import Message, RemoveMessage

_OPTIONS = tuple(f.name for f in fields(Message) if f.kw_only and f.name != "id")
_BASE = ("type", "id", "content")
_ALWAYS: dict[str, frozenset[str]] = {
    "human": frozenset(_BASE),
    "system": frozenset(_BASE),
    "ai": frozenset({*_BASE, "tool_calls"}),
    "tool": frozenset({*_BASE, "tool_call_id", "name", "status"}),
}
_KNOWN = frozenset({*_BASE, *_OPTIONS})
_BLOCK_LISTS = ("reasoning_blocks", "tool_calls", "invalid_tool_calls")
_LANGCHAIN_ROLES = {
    "HumanMessage": "human",
    "AIMessage": "ai",
    "SystemMessage": "system",
    "ToolMessage": "tool",
}


def flatten(message: Any, role: str) -> dict[str, Any]:
    flat = {"type": role, "id": message.id, "content": message.content}
    always = _ALWAYS.get(role, ())
    for name in _OPTIONS:
        value = getattr(message, name, None)
        if name in always or value not in (None, []):
            flat[name] = value
    return flat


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
    flat = flatten(value, next(roles, None) or getattr(value, "role", value.type))
    if isinstance(value.content, list):
        flat["content"] = [
            {"type": "text", "text": block} if isinstance(block, str) else block
            for block in value.content
        ]
    if usage := getattr(value, "usage_metadata", None):
        flat["usage"] = usage
    return flat


def restore(flat: dict[str, Any]) -> Any:
    """The message, if the object has exactly the form of one. Any other stays as it is."""
    if "content" not in flat or "id" not in flat or type(role := flat.get("type")) is not str:
        return flat
    if role == "remove" and len(flat) == len(_BASE) and flat["content"] == "":
        return RemoveMessage(flat["id"])
    if role not in _ALWAYS or not _ALWAYS[role] <= flat.keys() <= _KNOWN:
        return flat
    if not _has_sound_fields(flat):
        return flat
    options = dict(flat)
    return Message(options.pop("type"), **options)


def _has_sound_fields(flat: dict[str, Any]) -> bool:
    blocks = [] if isinstance(flat["content"], str) else flat["content"]
    lists = [blocks, *(flat.get(name, []) for name in _BLOCK_LISTS)]
    return (
        isinstance(flat["id"], str | None)
        and all(type(items) is list and all(type(b) is dict for b in items) for items in lists)
        and all(type(b.get("text")) is str for b in blocks if b.get("type") == "text")
        and all(type(b.get("reasoning")) is str for b in flat.get("reasoning_blocks", ()))
    )
