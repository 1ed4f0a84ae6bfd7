"""Reads a LangChain message as the dict of one of ours, without importing LangChain."""

from typing import Any

from anabranch._protocol.blocks import Block, new_call_id

_CALLS = ("tool_call", "tool_call_chunk", "invalid_tool_call")


def is_langchain(value: Any) -> bool:
    return hasattr(type(value), "content_blocks")


def langchain_dict(message: Any) -> dict[str, Any]:
    """What ours has no field for is kept in `metadata`, under LangChain's names."""
    fields, about = vars(message), message.response_metadata
    metadata = {
        key: fields[key] for key in ("additional_kwargs", "response_metadata") if fields[key]
    }
    if fields.get("artifact") is not None:
        metadata["artifact"] = fields["artifact"]
    role = fields.get("role") or message.type.removesuffix("MessageChunk").lower()
    parts = [message.content] if isinstance(message.content, str) else message.content
    blocks = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    flat = {key: fields.get(key) for key in ("id", "name", "tool_call_id", "status")}
    if "tool_calls" in fields:
        if not isinstance(message.content, str):  # `content_blocks` can skip a bare str
            message = message.model_copy(update={"content": blocks})
        blocks = _reply_blocks(message)
        if about or any(block.get("type") not in ("text", *_CALLS) for block in blocks):
            metadata["api"] = "langchain"
        if model := about.get("model_name"):
            metadata["model"] = model
        reason = about.get("finish_reason") or about.get("stop_reason")
        flat["finish_reason"] = reason and str(getattr(reason, "name", reason))  # maybe an enum
        flat["normalized_finish_reason"] = about.get("normalized_finish_reason")
        flat["usage"] = fields["usage_metadata"]
    return {**flat, "role": role, "blocks": blocks, "metadata": metadata}


def _reply_blocks(message: Any) -> list[Block]:
    """Its standard blocks. They place the calls, but its lists of calls say what they are."""
    calls = [{**call, "type": "tool_call"} for call in message.tool_calls]
    for call in message.invalid_tool_calls:
        texts = {key: call.get(key) or "" for key in ("name", "args", "error")}
        calls.append({**call, **texts, "type": "invalid_tool_call"})
    unplaced: dict[str, list[Block]] = {}
    for call in calls:
        call["id"] = call.get("id") or new_call_id()
        unplaced.setdefault(call["id"], []).append(call)
    blocks: list[Block] = []
    for block in message.content_blocks:
        if block.get("type") not in _CALLS:
            blocks.append(block)
        elif same_id := unplaced.get(block.get("id")):
            extras = {"extras": block["extras"]} if block.get("extras") else {}
            blocks.append(extras | same_id.pop(0))
    blocks += (call for rest in unplaced.values() for call in rest)
    return [{key: value for key, value in block.items() if key != "index"} for block in blocks]
