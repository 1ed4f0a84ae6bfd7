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
    """A `ChatModelStream` in sync code. `output` and `usage` block until the reply ends."""

    message_id: str
    node: str | None
    namespace: list[str]
    status: Status
    text: TextDeltas
    reasoning: TextDeltas
    tool_calls: Deltas[ToolCallChunk, list[ToolCall]]
    output: Message
    usage: Usage | None
    citations: MessageView[Citation]
    files: MessageView[FileBlock]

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
    """A `ToolCallStream` in sync code. `output` blocks until the call ends."""

    tool_call_id: str
    tool_name: str
    name: str
    input: Any
    output_deltas: Projection[Any]
    output: Any
    status: Status
    error: str | None

    def __iter__(self) -> Reader[Any]:
        return iter(self.output_deltas)


class SyncRun[StateT, NameT = Any](_SyncHandle):
    """A `Run` in sync code. Read its projections with `for`. Its results block until it ends."""

    values: Projection[StateT]
    updates: Projection[dict[str, Any]]
    custom: Projection[Any]
    messages: Projection[SyncChatModelStream]
    tokens: Projection[Token]
    tool_calls: Projection[SyncToolCallStream]
    subgraphs: Projection[SyncRun[Any]]
    subagents: Projection[SyncRun[Any]]
    lifecycle: Projection[LifecyclePayload]
    tasks: Projection[dict[str, Any]]
    checkpoints: Projection[dict[str, Any]]
    debug: Projection[dict[str, Any]]
    extensions: Mapping[str, Any]
    output: StateT
    output_keys: tuple[str, ...] | None
    interrupted: bool
    interrupts: list[Any]
    usage: Usage
    status: Status
    error: str | None
    path: Namespace
    graph_name: str | None
    name: str | None
    cause: Cause | None

    def __iter__(self) -> Reader[ProtocolEvent]:
        run: Run[StateT] = self._handle
        return aiter(run)

    def map[T](self, function: Callable[[ProtocolEvent], T]) -> Reader[T]:
        run: Run[StateT] = self._handle
        return run.map(function)

    def interleave(self, *names: NameT | Projection[Any]) -> Reader[tuple[str, Any]]:
        run: Run[StateT] = self._handle
        return run.interleave(*names)

    @property
    def usage_so_far(self) -> Usage:
        """What `usage.so_far` is to an async run: it neither waits for the end nor raises."""
        run: Run[StateT] = self._handle
        return run.usage.so_far

    def abort(self, *, discard: bool = False) -> None:
        """Stop the whole run now. With `discard`, readers end without their waiting items."""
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
