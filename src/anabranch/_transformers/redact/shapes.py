"""Which fields of an event are the protocol's own, and so are never redacted.

Readers match events by these ids, and resume by them. Every field not named here is data.
"""

import re
from collections.abc import Mapping
from typing import Any

type Shape = Mapping[str, "Shape | None"]
"""None for a field that stays whole, or else the shape of the dict, or dicts, in it."""


def shape(*kept: str, **nested: Shape) -> Shape:
    return {**dict.fromkeys(kept), **nested}


WITH_ID = shape("id")
BLOCK = shape(
    "type", "id", "index", "tool_call_id", "mime_type",
    extras=shape("type", "id"), annotations=shape("type", "id", "start_index", "end_index"),
)  # fmt: skip
"""A block of any kind. At every depth in it, but for its `ARGUMENTS`, `is_sealed` holds too."""
ARGUMENTS = ("args", "input", "arguments")
METADATA = shape("api", "response_id")
"""A message's `metadata`, whose other keys are the user's, and so are redacted like its values."""

_ENDING = ("usage", "counted_usage", "finish_reason", "normalized_finish_reason")
MESSAGE = shape("role", "id", "tool_call_id", "status", *_ENDING, blocks=BLOCK, metadata=METADATA)
LANGCHAIN_MESSAGE = shape(
    "type", "id", "role", "tool_call_id", "status", "usage_metadata",
    content=BLOCK, tool_calls=BLOCK, invalid_tool_calls=BLOCK, tool_call_chunks=BLOCK,
)  # fmt: skip
MESSAGE_EVENT = shape(
    "event", "index", "id", "role", "code", *_ENDING,
    content=BLOCK, delta=shape("type", fields=BLOCK), metadata=METADATA,
)  # fmt: skip
MESSAGE_METADATA = shape(
    "run_id", "task_id", "hidden", "langgraph_node", "langgraph_step", "langgraph_checkpoint_ns"
)

# LangGraph repeats the caller's own `configurable` here, and that may hold a secret.
_CONFIG = shape(configurable=shape("thread_id", "checkpoint_ns", "checkpoint_id", "checkpoint_map"))
_TASK = shape("id", "name", "triggers", interrupts=shape("id"))
_CHECKPOINT = shape(
    "next",
    config=_CONFIG,
    parent_config=_CONFIG,
    metadata=shape("source", "step", "parents"),
    tasks={**_TASK, "state": _CONFIG},
)

BY_METHOD = {
    "lifecycle": shape("event", "namespace", "graph_name", "agent_name", "cause"),
    "tools": shape("event", "code", "tool_call_id", "run_id", "task_id"),
    "tasks": _TASK,
    "checkpoints": _CHECKPOINT,
    "debug": shape("type", "step", "timestamp", payload={**_TASK, **_CHECKPOINT}),
}

_SEALED = frozenset({
    "base64", "file_id", "tool_use_id", "container_id",
    "encrypted_content", "encrypted_index", "encrypted_stdout",
})  # fmt: skip
_SEALED_AT_TOP = _SEALED | {"signature", "thought_signature", "redacted_data", "call_id", "status"}
"""Deeper in a block, as in a tool's output, these names can stand for anything."""
_OPAQUE = re.compile(r"[\w+/=\r\n-]*", re.ASCII)
_DATA_URL = re.compile(r"data:[\w/+.-]*(?:;charset=[\w-]+)?;base64,")


def is_sealed(fields: Mapping[Any, Any], key: Any, at_top: bool = True) -> bool:
    """Whether this field, somewhere in a block, is a provider's id or encoded data.

    A match in it would be chance, and a replacement would spoil it. Prose under such a name is not.
    """
    if type(text := fields[key]) is not str:
        return False
    if url := _DATA_URL.match(text):
        return bool(_OPAQUE.fullmatch(text, url.end()))
    is_encoded = key == "data" and (
        fields.get("type") in ("base64", "redacted_thinking", "image", "audio", "video", "file")
        or fields.get("source_type") == "base64"
        or fields.get("format") in ("wav", "mp3")
    )
    names = _SEALED_AT_TOP if at_top else _SEALED
    return (is_encoded or key in names) and bool(_OPAQUE.fullmatch(text))
