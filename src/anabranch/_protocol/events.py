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
"""A kind of event that `graph.stream()` can be asked for. `ProtocolEvent` lists their data."""
STREAM_MODES: tuple[StreamMode, ...] = get_args(StreamMode)
DEFAULT_MODES: frozenset[str] = frozenset(STREAM_MODES) - {"checkpoints", "debug"}
"""Those that a transformer gets without asking for them."""

Status = Literal["started", "completed", "failed", "interrupted", "cancelled"]


class StreamPart(TypedDict):
    """One event as a source gives it to `project()`, and as `stream(version="v2")` yields it."""

    type: str
    """The kind of event: a `method` of `ProtocolEvent`."""
    ns: Namespace
    """The path of the graph that it comes from, which is `()` for the root."""
    data: Any
    """The payload, as `ProtocolEvent` lists it."""
    interrupts: NotRequired[tuple[Any, ...]]
    """On a `values` part: the questions that the graph has paused with."""
    timestamp: NotRequired[int]
    """When it happened, in milliseconds since the epoch, if that is not now."""
    transformers: NotRequired[tuple[Any, ...]]
    """On the first part of a subgraph: the transformers that it was compiled with."""


class EventParams(TypedDict):
    namespace: list[str]
    timestamp: int
    """Milliseconds since the epoch. Clocks can step back: order by `seq`."""
    data: Any
    interrupts: NotRequired[tuple[Any, ...]]


class ProtocolEvent(TypedDict):
    """One event, as transformers and the raw log get it.

    Its `method` tells what `event["params"]["data"]` is:

    - `values`: the whole state, after the input and after each step that wrote to it.
    - `updates`: `{node: update}` or `{node: None}`. At a pause, `{"__interrupt__": interrupts}`.
    - `custom`: what a node gave to its stream writer.
    - `messages`: a pair of a `MessagePayload` and a `MessageMetadata`.
    - `tools`: a `ToolPayload`.
    - `tasks`: a `TaskPayload`.
    - `lifecycle`: a `LifecyclePayload`.
    - `checkpoints`: `{config, parent_config, values, metadata, next, tasks}`, once a step is
      stored, and on resume.
    - `debug`: `{step, timestamp, type, payload}`. `type` is `task`, `task_result` or `checkpoint`.
    - `custom:<name>`: an item of the `StreamChannel` with that name. Only the raw log has these.
    """

    type: Literal["event"]
    """Always `"event"`."""
    seq: NotRequired[int]
    """Its place in the run's order. It is set after the transformers have seen the event."""
    method: str
    """The kind of event."""
    params: EventParams
    """The event's `data`, its graph's `namespace` as a list, and its `timestamp`.

    The timestamp is in milliseconds since the epoch. Clocks can step back, so order by `seq`. A
    `values` event also has `interrupts`.
    """


class Cause(TypedDict):
    """The tool call that started a subgraph."""

    type: Literal["toolCall"]
    tool_call_id: str


class LifecyclePayload(TypedDict):
    """The start or the end of a graph. An item of `run.lifecycle`."""

    event: Status
    """`started`, or else how it ended."""
    namespace: list[str]
    """The graph's path. Empty for the root."""
    graph_name: NotRequired[str]
    """The name given to `compile`. Failing that, a subgraph has the name of its node."""
    agent_name: NotRequired[str]
    """Its name, if it is one of `run.subagents`."""
    cause: NotRequired[Cause]
    """`{"type": "toolCall", "tool_call_id": ...}`, if a tool call started it."""
    error: NotRequired[str]
    """The text of the error, as filters have left it, if it failed."""


class MessageMetadata(TypedDict, total=False):
    """Where a reply comes from. It is the same for all its events, and a source may add keys."""

    run_id: str
    """Tells this reply's events from those of any other."""
    task_id: str
    """The task that wrote it."""
    langgraph_node: str
    """The name of that task's node."""
    langgraph_step: int
    """The number of the graph's step."""
    hidden: bool
    """True if readers get none of its content. Its usage still counts."""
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
"""One event of a reply. Test its `event`, and a type checker knows its other keys.

- `message-start` has `role` and `id`.
- `content-block-start` has `index`, and `content`: the block as far as it is known. A call starts
  as a `tool_call_chunk`. Several blocks may be open at once.
- `content-block-delta` has `index` and `delta`. By its `type`, a delta appends (`text-delta` has
  `text`, `reasoning-delta` has `reasoning`, `tool-call-delta` has `args`) or overwrites
  (`block-delta` has `fields`).
- `content-block-finish` has `index` and the whole `content`. A call is now a `tool_call` or an
  `invalid_tool_call`.
- `message-finish` may have `usage`, `finish_reason`, `normalized_finish_reason`, `name` and
  `metadata`. A reply that streamed hidden and was then returned has `counted_usage` in place of
  `usage`, as the run has counted it already.
- `error` ends a reply that did not finish. It has `message`, may have `usage`, and its `code` is
  `cancelled`, `interrupted` or the name of the exception's class.
"""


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
"""One event of a tool call. Test its `event`, and a type checker knows its other keys.

Each has `tool_call_id` and `tool_name`. A call whose id another open call has also has a `run_id`.

- `tool-started` has `input` and `task_id`.
- `tool-output-delta` has `delta`.
- `tool-finished` has `output`.
- `tool-error` has `message`. Its `code`, if any, is `cancelled`, `handled` if the error became the
  call's result, or `rejected` if a person said no in LangChain's review. `from_exception` is False
  if the tool returned the error and did not raise it.
"""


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
"""The start or the end of a task, which is one run of a node.

A start is `{id, name, input, triggers}`. An end is `{id, name, result, error, interrupts}`.
"""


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
    """Make an event of a stream part, as for `StreamMux.push`. It is timed now, unless it says."""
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
