"""Stream parts (what a source yields) and protocol events (what transformers see)."""

from typing import Any, Literal, NotRequired, TypedDict, get_args

type Namespace = tuple[str, ...]
"""The path from the run to a subgraph. The run's own is `()`."""

StreamMode = Literal[
    "values", "updates", "messages", "tools", "custom", "tasks", "checkpoints", "debug"
]
STREAM_MODES: tuple[StreamMode, ...] = get_args(StreamMode)

Status = Literal["started", "completed", "failed", "interrupted", "cancelled"]


class StreamPart(TypedDict):
    type: str
    ns: Namespace
    data: Any
    interrupts: NotRequired[tuple[Any, ...]]
    timestamp: NotRequired[int]
    """When it happened, if that is not now."""


class EventParams(TypedDict):
    namespace: list[str]
    timestamp: int
    """Milliseconds since the epoch. Clocks can step back: order by `seq`."""
    data: Any
    interrupts: NotRequired[tuple[Any, ...]]


class ProtocolEvent(TypedDict):
    type: Literal["event"]
    seq: NotRequired[int]
    """Given when the event enters the raw log, after the transformers have seen it."""
    method: str
    params: EventParams


class Cause(TypedDict):
    """The tool call that started a subgraph."""

    type: Literal["toolCall"]
    tool_call_id: str


class LifecyclePayload(TypedDict):
    event: Status
    namespace: list[str]
    graph_name: NotRequired[str]
    cause: NotRequired[Cause]
    error: NotRequired[str]


def check_modes(modes: tuple[str, ...] | list[str], asked_by: str) -> None:
    for mode in modes:
        if mode not in STREAM_MODES:
            raise ValueError(
                f"{asked_by} has the unknown stream mode {mode!r}. "
                f"Choose from: {', '.join(STREAM_MODES)}."
            )
