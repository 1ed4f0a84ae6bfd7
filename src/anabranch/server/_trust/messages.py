"""What is kept of the messages in an end user's input.

Clients resend whole chats, so the rest is left out and not refused. A message that is kept is
built anew from the fields that a user may set. Both engines read more forms than these, and a
field or block that is not listed here may mean something to them, or to a provider.
"""

from collections.abc import Collection, Mapping
from typing import Any

from anabranch import Message
from anabranch.server._errors import Invalid
from anabranch.server._formats.chat_files import FILE_KINDS, is_web, texts
from anabranch.server._formats.stored_messages import (
    answered_call,
    field_of,
    id_of,
    role_of,
)

_USER = ("human", "user")
_ROLES = (
    *_USER,
    *("ai", "assistant", "system", "developer", "tool", "function", "chat", "remove"),
    *(f"{kind}MessageChunk" for kind in ("Human", "AI", "System", "Tool", "Function", "Chat")),
)
_MESSAGE_FIELDS = frozenset({"content", "blocks", "tool_calls", "kwargs"})

_MEDIA = (*FILE_KINDS, "text-plain", "document", "image_url", "input_audio")
_PLACES = ("url", "base64", "data", "file_data", "image_url")
_DETAILS = ("type", "source_type", "filename", "name", "title", "detail", "format", "text")
_MIME_TYPES = ("mime_type", "mimeType", "media_type")
_NESTED = ("source", "file", "image_url", "input_audio")
"""Where the providers' own forms of a file have its bytes or its URL."""


def own_part(key: str, value: Any, stored: Any, waiting: set[str], *, edits: bool) -> Any:
    """What the user may write of one input key. Any key can be a chat, so the shape decides.

    They may answer the calls in `waiting`, and with `edits` replace a message of their own.
    """
    items = value if isinstance(value, list) else [value]
    if key != "messages" and not any(map(_is_message, items)):
        return value
    chat = stored if isinstance(stored, list) else []
    taken = {id_of(m) for m in chat if not (edits and role_of(m) in _USER)} - {None}
    kept = []
    for item in items:
        role = role_of(item)
        if not (_is_message(item) or (key == "messages" and role is not None)):
            kept.append(item)  # text, other data, or a `RemoveMessage`, which JSON cannot make
        elif str(field_of(item, "id")) in taken:
            continue
        elif role in _USER:
            kept.append(_rebuilt(item, "name"))
        elif role == "tool" and (call_id := answered_call(item) or "") in waiting:
            waiting.remove(call_id)
            kept.append(_rebuilt(item, "name", "tool_call_id", "status"))
    return kept if isinstance(value, list) or not kept else kept[0]


def _is_message(item: Any) -> bool:
    if isinstance(item, Mapping):
        has_body = not _MESSAGE_FIELDS.isdisjoint(item)
        roles = (*_ROLES, "constructor")  # the last is LangChain's serialized form
        return has_body and any(item.get(key) in roles for key in ("role", "type"))
    has_body = not isinstance(item, list) or (len(item) == 2 and isinstance(item[1], str | list))
    return has_body and role_of(item) in _ROLES


def clients_calls(chat: Any, own_tools: Collection[str]) -> set[str]:
    """The ids of the open calls that end a chat, but for those to the graph's `own_tools`."""
    answered: set[str] = set()
    for message in reversed(chat) if isinstance(chat, list) else ():
        if (call_id := answered_call(message)) is None:
            calls = field_of(message, "tool_calls") or ()
            theirs = (id_of(call) for call in calls if field_of(call, "name") not in own_tools)
            return {id for id in theirs if id and id not in answered}
        answered.add(call_id)
    return set()


def _rebuilt(item: Any, *names: str) -> Any:
    """In the form that it came in, since a state with no reducer keeps that."""
    if isinstance(item, list):
        return [item[0], _content(item[1])]
    fields = {name: field_of(item, name) for name in ("id", *names)}
    fields = {name: value for name, value in fields.items() if value is not None}
    if isinstance(item, Message):
        return Message(item.role, _content(item.blocks), **fields)
    content = _content(item.get("content") or item.get("blocks") or "")
    return {"role" if "role" in item else "type": role_of(item), "content": content, **fields}


def _content(content: Any) -> Any:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise Invalid("A message's content is text or a list of content blocks.")
    return [block for block in map(_block, content) if block]


def _block(block: Any) -> dict[str, Any] | None:
    if isinstance(block, str):
        return {"type": "text", "text": block}
    if not isinstance(block, Mapping):
        return None
    if block.get("type") == "text":
        return {"type": "text", "text": block["text"]} if texts(block, "text") else None
    if block.get("type") not in _MEDIA:
        return None
    inner = {key: _file(block[key]) for key in _NESTED if isinstance(block.get(key), Mapping)}
    file: dict[str, Any] = _file(block)
    if not (any(map(_has_place, [file, *inner.values()])) or "text" in file):
        return None
    if isinstance(about := block.get("metadata"), Mapping):
        file["metadata"] = texts(about, "name", "filename")
    return file | inner


def _file(fields: Mapping[str, Any]) -> dict[str, str]:
    """With no file id or bucket URL: a provider opens those with the server's credentials."""
    return {
        key: value
        for key, value in texts(fields, *_PLACES, *_DETAILS, *_MIME_TYPES).items()
        if not key.endswith("url") or is_web(value) or value.startswith("data:")
    }


def _has_place(fields: Mapping[str, Any]) -> bool:
    return not fields.keys().isdisjoint(_PLACES)
