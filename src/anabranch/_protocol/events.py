"""Stream parts (what a source yields), protocol events (what transformers see), and their data.

method       data
values       the state
updates      {node: update}
custom       what a node wrote
messages     (MessagePayload, MessageMetadata)
tools        ToolPayload
tasks        TaskStarted or TaskEnded
lifecycle    LifecyclePayload
"""

from collections.abc import Callable
from time import time_ns
from typing import Any, Literal, NotRequired, TypedDict, get_args

type Namespace = tuple[str, ...]
"""The path from the run to a subgraph. The run's own is `()`."""

StreamMode = Literal[
    "values", "updates", "messages", "tools", "custom", "tasks", "checkpoints", "debug"
]
STREAM_MODES: tuple[StreamMode, ...] = get_args(StreamMode)
DEFAULT_MODES: frozenset[str] = frozenset(STREAM_MODES) - {"checkpoints", "debug"}
"""Those that a transformer gets without asking for them."""

Status = Literal["started", "completed", "failed", "interrupted", "cancelled"]


class StreamPart(TypedDict):
    """One event as a source gives it: its method as `type`, and its namespace as `ns`."""

    type: str
    ns: Namespace
    data: Any
    interrupts: NotRequired[tuple[Any, ...]]
    timestamp: NotRequired[int]
    """When it happened, if that is not now."""
    transformers: NotRequired[tuple[Any, ...]]
    """On the first part of a subgraph: the transformers that it was compiled with."""


class EventParams(TypedDict):
    namespace: list[str]
    timestamp: int
    """Milliseconds since the epoch. Clocks can step back: order by `seq`."""
    data: Any
    interrupts: NotRequired[tuple[Any, ...]]


class ProtocolEvent(TypedDict):
    """The envelope in which transformers and the raw log get every event."""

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
    """The start of a graph, or its final status."""

    event: Status
    namespace: list[str]
    graph_name: NotRequired[str]
    agent_name: NotRequired[str]
    cause: NotRequired[Cause]
    error: NotRequired[str]


class MessageMetadata(TypedDict, total=False):
    """The same for all events of one reply. A source may add keys of its own."""

    run_id: str
    task_id: str
    langgraph_node: str
    langgraph_step: int
    hidden: bool
    requested_at: float
    """The `time.time()` at which the model was asked, if that was before the reply began."""
    returned: bool
    """True for a message that a node returned whole, and did not stream."""


class MessageStart(TypedDict):
    event: Literal["message-start"]
    role: NotRequired[str]
    id: NotRequired[str]


class BlockEdge(TypedDict):
    """The start of a content block, or its finish, which has all of it."""

    event: Literal["content-block-start", "content-block-finish"]
    index: int
    content: dict[str, Any]


class BlockDelta(TypedDict):
    event: Literal["content-block-delta"]
    index: int
    delta: dict[str, Any]


class MessageFinish(TypedDict):
    event: Literal["message-finish"]
    usage: NotRequired[dict[str, Any]]
    finish_reason: NotRequired[str]
    normalized_finish_reason: NotRequired[str]
    name: NotRequired[str]
    metadata: NotRequired[dict[str, Any]]
    counted_usage: NotRequired[dict[str, Any]]
    """The message's usage, if the run's total has it already."""


class MessageError(TypedDict):
    event: Literal["error"]
    message: str
    code: NotRequired[str]
    """`cancelled`, `interrupted`, or the name of the exception's class."""
    usage: NotRequired[dict[str, Any]]


type MessagePayload = MessageStart | BlockEdge | BlockDelta | MessageFinish | MessageError
"""One event of a reply. Test its `event`, and a type checker knows its other keys."""


class _OfCall(TypedDict):
    tool_call_id: str
    tool_name: str
    run_id: NotRequired[str]
    """Tells apart open calls that have the same id."""


class ToolStarted(_OfCall):
    event: Literal["tool-started"]
    input: NotRequired[Any]
    task_id: NotRequired[str]


class ToolDelta(_OfCall):
    event: Literal["tool-output-delta"]
    delta: Any


class ToolFinished(_OfCall):
    event: Literal["tool-finished"]
    output: Any


class ToolError(_OfCall):
    event: Literal["tool-error"]
    message: str
    code: NotRequired[str]
    """`cancelled`, or `handled` if the error became the call's result, so the graph goes on."""
    from_exception: NotRequired[bool]
    """False if the tool returned this error as its message."""


type ToolPayload = ToolStarted | ToolDelta | ToolFinished | ToolError
"""One event of a tool call. Test its `event`, and a type checker knows its other keys."""


class TaskStarted(TypedDict):
    id: str
    name: str
    input: Any
    triggers: tuple[str, ...]


class TaskEnded(TypedDict):
    id: str
    name: str
    result: Any
    error: str | None
    interrupts: list[dict[str, Any]]


type TaskPayload = TaskStarted | TaskEnded
"""The start of a node's task, or its end, which has the key `result`."""


def dict_maker(**fields: Any) -> Callable[[], Any]:
    """What makes plain dicts that start with these fields, in 60% of a literal's memory.

    A run keeps four dicts for each token. These share one table of keys, as the attributes of a
    class's instances do. The first instances of a class get spare room, so the last is copied.
    """
    kind = type("Fields", (), {})
    for _ in range(32):
        last: dict[str, Any] = vars(kind())
        last.update(fields.items())
    return last.copy


_new_event = dict_maker(type="event", method=None, params=None)
_new_params = dict_maker(namespace=None, timestamp=None, data=None)


def envelope(method: str, namespace: Namespace, data: Any, when: int | None) -> ProtocolEvent:
    event: ProtocolEvent = _new_event()
    event["method"] = method
    params = event["params"] = _new_params()
    params["namespace"], params["data"] = [*namespace], data
    params["timestamp"] = time_ns() // 1_000_000 if when is None else when
    return event


def convert_to_protocol_event(part: StreamPart) -> ProtocolEvent:
    """Put a v2 stream part in the envelope, with the time now unless it has one of its own."""
    event = envelope(part["type"], part["ns"], part["data"], part.get("timestamp"))
    if "interrupts" in part:
        event["params"]["interrupts"] = part["interrupts"]
    return event


def as_part(event: ProtocolEvent) -> StreamPart:
    """The other way, without the time."""
    params = event["params"]
    part: StreamPart = {
        "type": event["method"],
        "ns": tuple(params["namespace"]),
        "data": params["data"],
    }
    if event["method"] == "values":
        part["interrupts"] = params.get("interrupts", ())
    return part


def caller_of(namespace: Namespace) -> tuple[Namespace, str, str | None]:
    """The graph, the node and the id of the task that a subgraph runs in.

    Its last segment is `node:task_id`. A source may mark a task's second subgraph with one more
    segment, a bare counter.
    """
    own = 2 if len(namespace) > 1 and namespace[-1].isdigit() else 1
    node, _, rest = namespace[-own].partition(":")
    return namespace[:-own], node, rest.partition(":")[0] or None


def check_modes(modes: tuple[str, ...] | list[str], asked_by: str) -> None:
    for mode in modes:
        if mode not in STREAM_MODES:
            raise ValueError(
                f"{asked_by} has the unknown stream mode {mode!r}. "
                f"Choose from: {', '.join(STREAM_MODES)}."
            )
