"""Builds a Responses request.

The API ties the items of a reply together by their ids: it refuses reasoning without the item
that followed it, and that item without its reasoning. So a reply goes back as its own items only
while it has all of them, which its `metadata["item_ids"]` tells. One that was cut short or has
lost a block goes as another provider's would: as text and calls, with no ids.
"""

from collections.abc import Iterator
from typing import Any

from anabranch import Message
from anabranch.integrations._files import File, file_in
from anabranch.integrations._paragraphs import GAP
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
from anabranch.integrations.openai._common import ROLES, annotation_of, extras_of
from anabranch.integrations.openai._responses_items import add_server_block, call_item, output_item

_TEXT_TYPES = {"summary": "summary_text", "content": "reasoning_text"}


def responses_request(messages: Any, tools: Tools = ()) -> Json:
    """Build a Responses request from a chat.

    Pass the dict as `extra_body`, beside `input=[]`, or as keyword arguments. It has `input` and
    any `tools`. You may edit it.

    Args:
        messages: The chat, as anything that `add_messages` takes. It is left as it is.
        tools: A `ToolNode` or a list of functions, which needs the extra `tools`.

    Raises:
        ValueError: The user's newest message has a file that the API cannot take.
    """
    items: list[Json] = []
    used_ids: set[str] = set()
    turns = history(messages, "responses", _part)
    for at, message in enumerate(turns):
        if message.role == "ai":
            calls = sum([block["type"] == "tool_call" for block in message.blocks])
            items += _exchange(message, turns[at + 1 : at + 1 + calls], used_ids)
        elif message.role != "tool":
            items += _prompt(message)
    # Strict mode refuses a schema that has optional parameters.
    functions = [
        {"type": "function", "strict": False, **tool} for tool in describe(tools, "parameters")
    ]
    return {"input": _with_denials(items), **without_empty(tools=functions)}


def _with_denials(items: list[Json]) -> list[Json]:
    """The API refuses a history in which a request for approval has no answer."""
    answered = {item.get("approval_request_id") for item in items}
    denial = {"type": "mcp_approval_response", "approve": False}
    complete = []
    for item in items:
        complete.append(item)
        if item.get("type") == "mcp_approval_request" and item["id"] not in answered:
            complete.append(denial | {"approval_request_id": item["id"]})
    return complete


def _prompt(message: Message) -> Iterator[Json]:
    content = _input(message.content)
    if not isinstance(content, str):  # an answer to a request for approval is an item of its own
        yield from (part for part in content if part["type"] == "mcp_approval_response")
        content = [part for part in content if part["type"] != "mcp_approval_response"]
    if content:
        yield {"role": ROLES[message.role], "content": content}


def _input(content: str | list[Json]) -> str | list[Json]:
    return content if isinstance(content, str) else list(map(_part, content))


def _part(block: Json) -> Json:
    """A block of a kind that is not known passes whole, for a server that knows it."""
    if block["type"] == "text":
        unknown_here = ("id", "index", "extras", "annotations", "cache_control", "citations")
        return without(block, *unknown_here) | {"type": "input_text"}
    file = file_in(block, "responses")
    return block if file is None else _file_part(file)


def _file_part(file: File) -> Json:
    by_id = {"file_id": file.file_id}
    match file.kind:
        case "image":
            source = {"image_url": file.link} if file.link else by_id
            return {"type": "input_image", "detail": file.extras.get("detail", "auto"), **source}
        case "audio" if not file.url:
            return {"type": "input_audio", **({"audio_url": file.link} if file.link else by_id)}
        case "file" if (text := file.text) is not None:
            return {"type": "input_text", "text": text}
        case "file" if file.base64:
            name = file.filename or "file"
            return {"type": "input_file", "file_data": file.link, "filename": name}
        case "file":
            return {"type": "input_file", **({"file_url": file.url} if file.url else by_id)}
    raise cannot_send(file, "responses", "It takes no video, and audio as data or a file id.")


def _exchange(reply: Message, results: list[Message], used_ids: set[str]) -> list[Json]:
    """A reply's items, then the outputs of its calls."""
    if "item_ids" in reply.metadata:
        items = _own_items(reply.blocks)
        is_whole = [item.get("id") for item in items] == reply.metadata["item_ids"]
    else:
        items = _stored_items(reply.blocks)
        is_whole = bool(items)
    while items and items[-1].get("type") == "reasoning":  # it led to nothing
        items.pop()
    ids = [item["id"] for item in items if item.get("id")]
    if is_whole and used_ids.isdisjoint(ids) and (answered := _answered(items, results)):
        used_ids.update(ids)
        return answered
    return _answered(list(_plain_items(reply)), results) or []


def _answered(items: list[Json], results: list[Message]) -> list[Json] | None:
    """None if a result does not fit its kind of call. Any fits a function's."""
    calls = {item["call_id"]: item for item in reversed(items) if "call_id" in item}
    outputs = []
    for result in results:
        content, call = _input(marked_result(result)), calls.get(result.tool_call_id)
        if not (output := call and output_item(call, content, result.status == "error")):
            return None
        outputs.append(output)
    return items + outputs


def _plain_items(reply: Message) -> Iterator[Json]:
    is_own = reply.metadata.get("api") == "responses"
    spoken: Json | None = None
    for block in reply.blocks:
        if block["type"] == "text" and block["text"]:
            if spoken is not None and not is_own:  # another API may cut a sentence into blocks
                spoken["content"] += block["text"]
            else:
                phase = without_empty(phase=is_own and extras_of(block).get("phase"))
                spoken = {"type": "message", "role": "assistant", "content": block["text"], **phase}
                yield spoken
        elif block["type"] == "tool_call":
            spoken = None
            space = extras_of(block).get("namespace") if is_own else None
            yield call_item(block, without_empty(namespace=space))
        elif block["type"] == "compaction" and is_own and block.get("encrypted_content"):
            yield without(block, "id", "created_by")


def _own_items(blocks: list[Json]) -> list[Json]:
    items: list[Json] = []
    server_calls: dict[str, Json] = {}
    for block in blocks:
        extras = extras_of(block)
        if block["type"] == "text" or "part" in extras:
            last = items[-1] if items else {}
            if last.get("type") != "message" or last.get("id") != block.get("id"):
                items.append(_message(block.get("id"), extras.get("phase")))
            items[-1]["content"].append(extras.get("part") or _output_part(block, extras))
        elif block["type"] == "reasoning":
            items.append(_reasoning(block.get("id"), block.get("reasoning", ""), extras))
        elif block["type"] == "tool_call":
            items.append(call_item(block, extras))
        else:
            add_server_block(block, items, server_calls)
    return items


def _message(item_id: str | None, phase: str | None = None) -> Json:
    head = {"type": "message", "role": "assistant", "status": "completed"}
    return {**head, **without_empty(id=item_id, phase=phase), "content": []}


def _output_part(block: Json, extras: Json) -> Json:
    text = block["text"]
    if extras.get("refusal"):
        return {"type": "refusal", "refusal": text}
    annotations = map(annotation_of, block.get("annotations") or ())
    typed = [annotation for annotation in annotations if "type" in annotation]
    return {"type": "output_text", "text": text, "annotations": typed}


def _reasoning(item_id: str | None, text: str, extras: Json) -> Json:
    """`parts` has the field and the length of each text that the block's is made of."""
    item = {"type": "reasoning", **without_empty(id=item_id), "summary": []}
    parts = extras.get("parts") or [["summary", 0]]
    if sum(length + len(GAP) for _, length in parts) != len(text) + len(GAP):  # it was edited
        parts = [[parts[0][0], len(text)]]
    start = 0
    for name, length in parts if text else ():
        part = {"type": _TEXT_TYPES[name], "text": text[start : start + length]}
        item.setdefault(name, []).append(part)
        start += length + len(GAP)
    return item | without(extras, "parts")


def _stored_items(blocks: list[Json]) -> list[Json]:
    """The items of a reply that version 0.1 stored, where reasoning names what it `led_to`."""
    before: dict[str | None, list[Json]] = {}
    ids: dict[str | None, str | None] = {}
    pending: list[Json] = []
    for block in blocks:
        if block["type"] == "reasoning" and "item_id" in block:
            extras = without_empty(encrypted_content=block.get("encrypted_content"))
            extras["parts"] = [["content" if "raw" in block else "summary", 0]]
            pending.append(_reasoning(block["item_id"], block.get("reasoning", ""), extras))
        if "led_to" in block:
            call_id = block["led_to"].get("call_id")
            before.setdefault(call_id, []).extend(pending)
            ids[call_id], pending = block["led_to"].get("id"), []
    items: list[Json] = []
    for block in blocks if before else ():
        if block["type"] == "text":
            spoken = _message(ids.pop(None, None)) | {"content": [_output_part(block, {})]}
            items += *before.pop(None, ()), spoken
        elif block["type"] == "tool_call":
            call = call_item(block, without_empty(id=ids.get(block["id"])))
            items += *before.get(block["id"], ()), call
    return items
