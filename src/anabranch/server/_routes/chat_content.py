"""The content of a chat client's messages, as portable blocks."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import unquote_to_bytes

from starlette.exceptions import HTTPException

from anabranch import Message
from anabranch.server._formats.chat_files import is_web, kind_for
from anabranch.server._formats.chat_steps import given
from anabranch.server._http.fields import Fields

type Block = dict[str, Any]

_LEFT_OUT = {"type": "text", "text": "[An attachment could not be read, and was left out.]"}


def read_parts(
    parts: Iterable[Fields], read: Callable[[Fields], Block], *, newest: bool
) -> list[Block]:
    """A bad attachment is an error only in the newest message.

    A client keeps a message that was refused, and sends it again with every later one.
    """
    blocks = []
    for part in parts:
        try:
            blocks.append(read(part))
        except HTTPException:
            if newest or part.values.get("type") == "text":
                raise
            blocks.append(dict(_LEFT_OUT))
    return blocks


def linked_file(part: Fields, key: str, mime_type: str | None, filename: str | None) -> Block:
    """The file at the URL in `part[key]`. Nothing is fetched."""
    url = part.id(key)
    if is_web(url):
        exact = mime_type if mime_type and "*" not in mime_type else None
        return given(type=kind_for(mime_type or ""), url=url, mime_type=exact, filename=filename)
    if not url.startswith("data:"):
        raise part.invalid(key, "must be an http, https or data URL")
    head, _, data = url.removeprefix("data:").partition(",")
    if not head.endswith(";base64"):
        data = b64encode(unquote_to_bytes(data)).decode()
    return inline_file(part, key, data, mime_type or head.partition(";")[0], filename)


def inline_file(part: Fields, key: str, data: str, mime_type: str, filename: str | None) -> Block:
    """Once stored, data that a provider cannot decode would fail every later run."""
    try:
        usable = b64decode(data, validate=True)
    except ValueError:
        usable = b""
    if not usable:
        raise part.invalid(key, "must hold the file's bytes in base64")
    mime_type = mime_type or "application/octet-stream"
    return given(type=kind_for(mime_type), base64=data, mime_type=mime_type, filename=filename)


def clients_reply(blocks: list[Block], format: str, **options: Any) -> Message:
    """A client's copy lacks what a provider needs back, so only its text and calls go to one."""
    return Message("ai", blocks=blocks, metadata={"api": format}, **options)


def provider_result(result: Message) -> Block:
    """Clients keep the result of a provider's call like any other. It belongs in the reply."""
    block = {"type": "server_tool_result", "tool_call_id": result.tool_call_id}
    return {**block, "status": result.status or "success", "output": result.content}
