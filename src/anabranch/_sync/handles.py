"""Runs and their handles as sync code sees them: each promise is a plain property."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from anabranch._protocol.blocks import Citation, FileBlock
from anabranch._protocol.events import (
    Cause,
    LifecyclePayload,
    MessagePayload,
    Namespace,
    ProtocolEvent,
    Status,
)
from anabranch._protocol.messages import Message, ToolCall, Usage
from anabranch._stream.channel import Projection
from anabranch._stream.promise import Promise
from anabranch._stream.reader import Reader
from anabranch._transformers.message_views import MessageView
from anabranch._transformers.messages import (
    ChatModelStream,
    Deltas,
    TextDeltas,
    Token,
    ToolCallChunk,
)
from anabranch._transformers.run import Run
from anabranch._transformers.tool_calls import ToolCallStream


class _SyncHandle:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return repr(self._handle)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name == "_handle":
                raise AttributeError(name)
            value = getattr(self._handle, name)
            return value.get() if isinstance(value, Promise) else value


class SyncChatModelStream(_SyncHandle):
    """A `ChatModelStream` in a sync run. It has the same attributes and methods.

    `output`, `usage` and `parse()` block until the reply ends. Read `text`, `reasoning` and
    `tool_calls` with `for`, or call their `get()` for the whole.
    """

    message_id: str
    """The id that the finished `Message` has."""
    node: str | None
    """The node that the reply comes from, if the source says."""
    namespace: list[str]
    """The path of the graph that it comes from. Empty for the root."""
    status: Status
    """`started`, and at the end `completed`, `failed`, `interrupted` or `cancelled`."""
    text: TextDeltas
    """The reply's text. Iterate it for the pieces, or call `get()` for the whole."""
    reasoning: TextDeltas
    """The model's readable reasoning. It is read as `text` is."""
    tool_calls: Deltas[ToolCallChunk, list[ToolCall]]
    """The calls that it asks for. Iterate for `ToolCallChunk`s, or `get()` the `ToolCall`s."""
    output: Message
    """The finished `Message`. Raises if the reply failed or was cancelled."""
    usage: Usage | None
    """The reply's token counts, or None if the model reported none."""
    citations: MessageView[Citation]
    """Each citation of the reply's text, as it arrives."""
    files: MessageView[FileBlock]
    """Each image or other file, as it arrives."""

    def partials(self, *, tool: str | None = None) -> MessageView[Any]:
        """The reply's JSON as it grows, or with `tool` the arguments of that call."""
        message: ChatModelStream = self._handle
        return message.partials(tool=tool)

    def parse[T](self, schema: type[T], *, tool: str | None = None) -> T:
        """Block until the reply ends, and give what `Message.parse` gives."""
        return self.output.parse(schema, tool=tool)

    def __iter__(self) -> Reader[MessagePayload]:
        message: ChatModelStream = self._handle
        return aiter(message)


class SyncToolCallStream(_SyncHandle):
    """A `ToolCallStream` in a sync run. Read it with `for`. `output` blocks until the call ends."""

    tool_call_id: str
    """The id that the model gave the call."""
    tool_name: str
    """The name of the tool."""
    name: str
    """The same as `tool_name`."""
    input: Any
    """The call's arguments."""
    output_deltas: Projection[Any]
    """What the tool yields, or gives to its tool writer, while it runs."""
    output: Any
    """The call's `tool` message. Raises if the call failed or was cancelled."""
    status: Status
    """`started`, and at the end `completed`, `failed`, `interrupted` or `cancelled`."""
    error: str | None
    """The text of the error, once `status` is `failed`."""

    def __iter__(self) -> Reader[Any]:
        return iter(self.output_deltas)


class SyncRun[StateT, NameT = Any](_SyncHandle):
    """A `Run` that was entered with a plain `with`. It has the same attributes and methods.

    Read its projections with `for`. `output`, `interrupted`, `interrupts` and `usage` are plain
    values, which block until the run ends. Its handles are `SyncChatModelStream`s,
    `SyncToolCallStream`s and `SyncRun`s.
    """

    values: Projection[StateT]
    """The whole state, after the input and after each step that wrote to it."""
    updates: Projection[dict[str, Any]]
    """`{node: update}` for each node that finishes."""
    custom: Projection[Any]
    """What this graph's nodes gave to their stream writer."""
    messages: Projection[SyncChatModelStream]
    """A handle for each model reply of this graph, as the reply starts."""
    tokens: Projection[Token]
    """Each piece of every reply's text, in this graph and in its subgraphs."""
    tool_calls: Projection[SyncToolCallStream]
    """A handle for each tool call of this graph, as the call starts."""
    subgraphs: Projection[SyncRun[Any]]
    """A run for each graph that this one starts directly."""
    subagents: Projection[SyncRun[Any]]
    """Those of `subgraphs` that are agents, each with its `name`."""
    lifecycle: Projection[LifecyclePayload]
    """The start and the end of this graph and of every graph below it."""
    tasks: Projection[dict[str, Any]]
    """The start and the result of each task. Needs `TasksTransformer`."""
    checkpoints: Projection[dict[str, Any]]
    """Each checkpoint, once it is stored. Needs `CheckpointsTransformer`."""
    debug: Projection[dict[str, Any]]
    """Tasks and checkpoints, with their step and time. Needs `DebugTransformer`."""
    extensions: Mapping[str, Any]
    """Every transformer's projections, by key. To be read here, it must set `supports_sync`."""
    output: StateT
    """The final state. Raises the run's error, or `RunAborted` if it was stopped early."""
    output_keys: tuple[str, ...] | None
    """The keys of the state that `output` keeps, or None if it keeps whatever there is."""
    interrupted: bool
    """Whether the run ended by pausing."""
    interrupts: list[Any]
    """The `Interrupt`s that the run paused with."""
    usage: Usage
    """The total of every model call here and below, hidden ones included."""
    status: Status
    """`started`, and at the end `completed`, `failed`, `interrupted` or `cancelled`."""
    error: str | None
    """The text of the error, once `status` is `failed`."""
    path: Namespace
    """The namespace: `()` for the root."""
    graph_name: str | None
    """The name given to `compile`. Failing that, a subgraph has the name of its node."""
    name: str | None
    """The name of a subagent. None for any other run."""
    cause: Cause | None
    """The tool call that started this subgraph, if one did."""

    def __iter__(self) -> Reader[ProtocolEvent]:
        run: Run[StateT] = self._handle
        return aiter(run)

    def map[T](self, function: Callable[[ProtocolEvent], T]) -> Reader[T]:
        """Open the raw log as a reader of `function(event)`, as `Run.map` does."""
        run: Run[StateT] = self._handle
        return run.map(function)

    def interleave(self, *names: NameT | Projection[Any]) -> Reader[tuple[str, Any]]:
        """Open several projections as one reader of `(name, item)`, as `Run.interleave` does."""
        run: Run[StateT] = self._handle
        return run.interleave(*names)

    @property
    def usage_so_far(self) -> Usage:
        """The total of the replies that have ended. Unlike `usage`, it neither waits nor raises."""
        run: Run[StateT] = self._handle
        return run.usage.so_far

    def abort(self, *, discard: bool = False) -> None:
        """Stop the whole run, as `Run.abort` does. It does not wait: leaving the block does."""
        self._handle.abort(discard=discard)


_WRAPPERS: dict[type, type[_SyncHandle]] = {
    Run: SyncRun,
    ChatModelStream: SyncChatModelStream,
    ToolCallStream: SyncToolCallStream,
}


def wrap(item: Any) -> Any:
    kind = type(item)
    if kind in _WRAPPERS:
        return _WRAPPERS[kind](item)
    if kind is tuple and len(item) == 2 and type(item[1]) in _WRAPPERS:  # from `interleave`
        return item[0], wrap(item[1])
    return item
