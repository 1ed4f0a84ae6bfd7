"""Reads the messages in a state: ours, LangChain's or dicts. A client may have made them up."""

from collections.abc import Mapping
from typing import Any

from anabranch import Message


def field_of(message: Any, name: str) -> Any:
    is_mapping = type(message) is not Message and isinstance(message, Mapping)  # which is slow
    return message.get(name) if is_mapping else getattr(message, name, None)


def messages_in(update: Any) -> list[Any]:
    """Of a state, a node's update, or LangGraph's list of several."""
    found: list[Any] = []
    for write in update if isinstance(update, list) else (update,):
        if (messages := field_of(write, "messages")) is not None:
            found += messages if isinstance(messages, list) else (messages,)
    return found


def role_of(message: Any) -> Any:
    """As it was written, so perhaps `user` for `human`. A `[role, content]` pair has one too."""
    if isinstance(message, list | tuple):
        return message[0] if len(message) == 2 else None
    return field_of(message, "role") or field_of(message, "type")


def id_of(message: Any) -> str | None:
    return _text(field_of(message, "id"))


def answered_call(message: Any) -> str | None:
    return _text(field_of(message, "tool_call_id"))


def call_ids(message: Any) -> set[str | None]:
    calls = field_of(message, "tool_calls")
    return set(map(id_of, calls)) if isinstance(calls, list | tuple) else set()


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None
