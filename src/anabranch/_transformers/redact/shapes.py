"""Which fields of an event are the protocol's own, and so are never redacted.

Readers match events by these ids, and resume by them. Every field not named here is data.
"""

from collections.abc import Mapping

type Shape = Mapping[str, "Shape | None"]
"""None for a field that stays whole, or else the shape of the dict, or dicts, in it."""


def shape(*kept: str, **nested: Shape) -> Shape:
    return {**dict.fromkeys(kept), **nested}


BLOCK = shape("type", "id", "index")
MESSAGE_EVENT = shape(
    "event", "index", "id", "role", "usage", "code", "finish_reason", "normalized_finish_reason",
    content=BLOCK, delta=shape("type", fields=BLOCK),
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
    "lifecycle": shape("event", "namespace", "graph_name", "cause"),
    "tools": shape("event", "code", "tool_call_id", "run_id", "task_id"),
    "tasks": _TASK,
    "checkpoints": _CHECKPOINT,
    "debug": shape("type", "step", "timestamp", payload={**_TASK, **_CHECKPOINT}),
}
