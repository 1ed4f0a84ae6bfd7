"""Builds a Chat Completions request."""

import time
from typing import Any

from anabranch import Message
from anabranch.integrations._files import File, file_in
from anabranch.integrations._requests import (
    Json,
    Tools,
    cannot_send,
    describe,
    history,
    marked_result,
    without,
    without_empty,
)
from anabranch.integrations.openai._chat_decoder import REASONING_FIELDS
from anabranch.integrations.openai._common import ROLES, extras_of, function_of

_AUDIO_FORMATS = {
    **dict.fromkeys(("audio/wav", "audio/wave", "audio/x-wav", "audio/vnd.wave"), "wav"),
    **dict.fromkeys(("audio/mpeg", "audio/mp3"), "mp3"),
}
_NOT_SENT_BACK = ("server_tool_call", "server_tool_result", "video", "file")


def chat_request(messages: Any, tools: Tools = ()) -> Json:
    """Build a streamed Chat Completions request from a chat.

    Pass the dict as `extra_body`, beside `messages=[]`, or as keyword arguments. It has `messages`,
    any `tools`, and `stream_options` that ask for the usage. You may edit it.

    Args:
        messages: The chat, as anything that `add_messages` takes. It is left as it is.
        tools: A `ToolNode` or a list of functions, which needs the extra `tools`.

    Raises:
        ValueError: The user's newest message has a file that the API cannot take.
    """
    turns: list[Json] = []
    files: list[Json] = []
    for message in history(messages, "chat", _part):
        if message.role == "tool":
            turns.append(_result(message, files))
            continue
        if files:
            turns.append({"role": "user", "content": files})
            files = []
        turns.append(_reply(message) if message.role == "ai" else _prompt(message))
    if files:
        turns.append({"role": "user", "content": files})
    functions = [{"type": "function", "function": tool} for tool in describe(tools, "parameters")]
    return {
        "messages": turns,
        "stream_options": {"include_usage": True},
        **without_empty(tools=functions),
    }


def _prompt(message: Message) -> Json:
    content = message.content
    if not isinstance(content, str):
        content = list(map(_part, content))
        for part in content if message.role == "system" else ():
            if part["type"] != "text":
                what = f"a system message with a block of type {part['type']!r}"
                raise cannot_send(what, "chat", "Put the block in a user's message.")
    return {"role": ROLES[message.role], "content": content}


def _result(message: Message, files: list[Json]) -> Json:
    """A result holds only text. Its `files` follow all the results, in a user's turn."""
    content = marked_result(message)
    if not isinstance(content, str):
        parts = list(map(_part, content))
        content = [part for part in parts if part["type"] == "text"]
        if others := [part for part in parts if part["type"] != "text"]:
            content.append(_text("The files of this result follow."))
            files += _text(f"The files of the result of call {message.tool_call_id}:"), *others
    return {"role": "tool", "tool_call_id": message.tool_call_id, "content": content}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _part(block: Json) -> Json:
    """A block of a kind that is not known passes whole, for a server that knows it."""
    if block["type"] in ("text", "input_text"):
        return without(block, "id", "index", "extras", "annotations") | {"type": "text"}
    file = file_in(block, "chat")
    return block if file is None else _file_part(file)


def _file_part(file: File) -> Json:
    if (text := file.text) is not None and file.kind == "file":
        return _text(text)
    match file.kind:
        case "image" if file.link:
            image = {"url": file.link, **without_empty(detail=file.extras.get("detail"))}
            return {"type": "image_url", "image_url": image}
        case "audio" if file.base64 and file.mime_type in _AUDIO_FORMATS:
            audio = {"data": file.base64, "format": _AUDIO_FORMATS[file.mime_type]}
            return {"type": "input_audio", "input_audio": audio}
        case "file" if file.base64:
            data = {"file_data": file.link, "filename": file.filename or "file"}
            return {"type": "file", "file": data}
        case "file" if file.file_id:
            return {"type": "file", "file": {"file_id": file.file_id}}
    takes = "images as data or a URL, WAV and MP3 as data, and other files as data or a file id"
    raise cannot_send(file, "chat", f"It takes {takes}, and no video.")


def _reply(message: Message) -> Json:
    turn: Json = {"role": "assistant"}
    is_own = message.metadata.get("api") == "chat"
    parts: list[Json] = []
    for block in message.blocks:
        kind, extras = block["type"], extras_of(block)
        if kind == "text":
            parts.append(_text(block["text"]))
        elif kind == "tool_call":
            turn.setdefault("tool_calls", []).append(_call(block, extras if is_own else {}))
        elif kind == "reasoning" and "part" in extras:
            thought = [_text(block.get("reasoning", ""))]
            parts.append({"type": "thinking", "thinking": thought, **extras["part"]})
        elif kind == "reasoning":
            # Version 0.1 stored the field's name on the block itself.
            if (field := (extras or block).get("chat_field")) in REASONING_FIELDS:
                turn[field] = block.get("reasoning", "")
            turn |= {k: extras[k] for k in ("reasoning_details", "extra_content") if k in extras}
        elif not is_own or kind in _NOT_SENT_BACK:
            continue
        elif kind == "audio":  # once the server has let it go, the transcript stands for it
            if "id" in block and extras.get("expires_at", 0) > time.time():
                turn["audio"] = {"id": block["id"]}
        elif kind == "image":
            turn.setdefault("images", []).append(_part(block))
        else:
            parts.append(block)
    if any(part["type"] != "text" for part in parts):
        return turn | {"content": parts}
    text = "".join([part["text"] for part in parts])
    return turn | {"content": text if text or "tool_calls" not in turn else None}


def _call(call: Json, extras: Json) -> Json:
    if extras.get("type") == "custom":
        custom = {"name": call["name"], "input": call["args"].get("input", "")}
        return {**extras, "id": call["id"], "custom": custom}
    return {**extras, "type": "function", "id": call["id"], "function": function_of(call)}
