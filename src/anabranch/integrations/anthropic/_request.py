"""Builds a request of the Messages API. It undoes the table in `_decoder`."""

from collections.abc import Iterator
from typing import Any

from anabranch import Message
from anabranch.integrations._files import File, file_in
from anabranch.integrations._requests import (
    BLANK,
    Json,
    Tools,
    cannot_send,
    describe,
    history,
    without,
    without_empty,
)
from anabranch.integrations._server_calls import ServerCalls

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_THINKING = ("thinking", "redacted_thinking")
_DECLINED = (*_THINKING, "connector_text", "tool_use")
"""What the API does not take back from before the last `fallback` block of a reply."""


def messages_request(messages: Any, tools: Tools = ()) -> Json:
    """Build the keyword arguments of a call of `client.messages` from a chat.

    All system messages become `system`. If the chat ends with a finished reply, the request asks
    the model to carry that reply on, which not all models allow.

    Args:
        messages: The chat, as anything that `add_messages` takes. It is left as it is.
        tools: A `ToolNode` or a list of functions, which needs the extra `tools`. A dict in the
            list is sent as it is, which is how to offer a tool that Anthropic runs.

    Raises:
        ValueError: The user's newest message has a file that the API cannot take.
    """
    chat = history(messages, "anthropic", _input_block)
    server_calls = ServerCalls(chat, "anthropic")
    system: list[Json] = []
    turns: list[Json] = []
    calls: dict[str | None, Json] = {}
    for message in chat:
        match message.role:
            case "system":
                system += _system(message)
            case "human":
                _add(turns, "user", _input(message))
            case "ai":
                blocks = _reply(message, server_calls)
                calls = {block["id"]: block for block in blocks if block["type"] == "tool_use"}
                _add(turns, "assistant", blocks)
            case "tool" if message.tool_call_id in calls:
                _add(turns, "user", [_result(message, calls[message.tool_call_id])])
    if not turns or (turns[-1]["role"] == "assistant" and chat[-1].role == "tool"):
        _add(turns, "user", [{"type": "text", "text": BLANK}])
    if turns[-1]["role"] == "assistant" and (last := turns[-1]["content"][-1])["type"] == "text":
        last["text"] = last["text"].rstrip()  # the API carries on only from a reply that ends so
    given = list(getattr(tools, "tools", tools))  # type: ignore[arg-type]
    offered = [t if isinstance(t, dict) else describe([t], "input_schema")[0] for t in given]
    container = _container(chat, server_calls.pending)
    return {"messages": turns, **without_empty(system=system, tools=offered, container=container)}


def _add(turns: list[Json], role: str, blocks: list[Json]) -> None:
    """The results of parallel calls are one turn, as are a paused reply and what follows it."""
    if turns and turns[-1]["role"] == role:
        turns[-1]["content"] += blocks
    elif blocks:
        turns.append({"role": role, "content": blocks})


def _container(chat: list[Message], pending: set[str]) -> str | None:
    """Work that the server has not finished can go on only in the container that it began in."""
    if chat and (pending or chat[-1].normalized_finish_reason == "paused"):
        for message in reversed(chat):
            if message.role == "human":
                break
            match message.metadata:
                case {"api": "anthropic", "container": {"id": str(container)}}:
                    return container
    return None


def _reply(message: Message, server_calls: ServerCalls) -> list[Json]:
    is_own = message.metadata.get("api") == "anthropic"
    blocks = server_calls.paired(message) if is_own else message.blocks
    made = [converted for block in blocks if (converted := _reply_block(block, is_own))]
    if len(made) > 1:
        seam = max((at for at, b in enumerate(made) if b["type"] == "fallback"), default=0)
        made[:seam] = [block for block in made[:seam] if block["type"] not in _DECLINED]
    made = _without_blanks(made)
    while made and made[-1]["type"] in _THINKING:  # no reply may end in it
        made.pop()
    return made


def _reply_block(block: Json, is_own: bool) -> Json | None:
    extras = (block.get("extras") or {}) if is_own else {}
    match block["type"]:
        case "text":
            notes = block.get("annotations", ()) if is_own else ()
            cited = [_citation(note) for note in notes if "type" in note.get("extras", ())]
            return _text(block) | extras | without_empty(citations=cited)
        case "tool_call":
            return {"type": "tool_use", **_call(block), **extras}
        case "reasoning":
            return _thinking(block, extras if is_own else block.get("extras") or {})
        case "server_tool_call" if "block_type" in extras:
            return {"type": extras["block_type"], **_call(block), **without(extras, "block_type")}
        case "server_tool_result" if "block_type" in extras:
            result = {"tool_use_id": block["tool_call_id"], "content": block.get("output")}
            return {"type": extras["block_type"], **without(result | extras, "block_type")}
        case "server_tool_call" | "server_tool_result" | "non_standard":
            return None
        case "image" | "audio" | "video" | "file" if not is_own:  # a reply has no place for one
            return None
    return dict(block)


def _call(block: Json) -> Json:
    return {"id": block["id"], "name": block["name"], "input": block["args"]}


def _thinking(block: Json, extras: Json) -> Json | None:
    """Only what Anthropic sealed. The seal is in `extras`, or else in the block itself."""
    if block.get("model_provider", "anthropic") != "anthropic":
        return None
    extras = without({key: block.get(key) for key in ("signature", "redacted_data")}) | extras
    if data := extras.pop("redacted_data", None):
        return {"type": "redacted_thinking", "data": data, **extras}
    if extras.get("signature"):
        return {"type": "thinking", "thinking": block.get("reasoning", ""), **extras}
    return None


def _citation(note: Json) -> Json:
    extras = note["extras"]
    title = "document_title" if "document_index" in extras else "title"
    shown = {"cited_text": note.get("cited_text"), "url": note.get("url"), title: note.get("title")}
    # A reply names the file that it cites, but a request may not.
    return {key: value for key, value in extras.items() if key != "file_id"} | without(shown)


def _text(block: Json) -> Json:
    """With any option that was written in the API's own form."""
    if len(block) == 2:
        return {"type": "text", "text": block["text"]}
    options: Json = {key: block[key] for key in ("cache_control", "citations") if key in block}
    return {"type": "text", "text": block["text"], **_options(block, "cache_control"), **options}


def _options(block: Json, *names: str) -> Json:
    extras = block.get("extras")  # a client may have put anything here
    return {name: extras[name] for name in names if isinstance(extras, dict) and name in extras}


def _without_blanks(blocks: list[Json]) -> list[Json]:
    """The API refuses a blank text block, though it sends them. One joins the text before it."""
    kept: list[Json] = []
    for block in blocks:
        if block["type"] != "text" or block["text"].strip():
            kept.append(block)
        elif kept and kept[-1]["type"] == "text":
            kept[-1]["text"] += block["text"]
    return kept


def _system(message: Message) -> Iterator[Json]:
    for block in _input(message):
        if block["type"] != "text":
            what = f"a system message with a block of type {block['type']!r}"
            raise cannot_send(what, "anthropic", "Put the block in a user's message.")
        yield block


def _result(message: Message, call: Json) -> Json:
    blocks, failed = _input(message), message.status == "error"
    content = blocks[0]["text"] if len(blocks) == 1 and _is_plain(blocks[0]) else blocks
    result = {"type": "tool_result", "tool_use_id": call["id"]}
    return result | without_empty(
        content=content or (failed and BLANK),
        is_error=failed,
        toolset_name=call.get("toolset_name"),
    )


def _is_plain(block: Json) -> bool:
    return block["type"] == "text" and len(block) == 2


def _input(message: Message) -> list[Json]:
    return _without_blanks([_input_block(block) for block in message.blocks])


def _input_block(block: Json) -> Json:
    if block["type"] in ("text", "input_text"):
        return _text(block)
    if (file := file_in(block, "anthropic")) is None:
        return block
    if file.kind == "image":
        return {"type": "image", "source": _image(file), **_options(block, "cache_control")}
    options = _options(block, "cache_control", "citations", "title", "context")
    titled = without_empty(title=file.filename) | options
    return {"type": "document", "source": _document(file), **titled}


def _image(file: File) -> Json:
    mime_type = "image/jpeg" if file.mime_type == "image/jpg" else file.mime_type
    if mime_type and mime_type not in _IMAGE_TYPES:
        raise cannot_send(file, "anthropic", "It takes JPEG, PNG, GIF and WebP images.")
    return _source(file, mime_type)


def _document(file: File) -> Json:
    if (text := file.text) is not None:
        return {"type": "text", "media_type": "text/plain", "data": text}
    if file.kind != "file" or not (file.file_id or file.mime_type in ("application/pdf", None)):
        raise cannot_send(file, "anthropic", "It takes images, PDFs, and text files as base64.")
    return _source(file, file.mime_type)


def _source(file: File, mime_type: str | None) -> Json:
    if file.base64:
        return {"type": "base64", "media_type": mime_type, "data": file.base64}
    if file.url:
        return {"type": "url", "url": file.url}
    return {"type": "file", "file_id": file.file_id}
