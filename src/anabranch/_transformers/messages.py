"""`run.messages`: one handle per model reply of this scope."""

from collections.abc import Callable, Generator, Mapping
from typing import Any

from anabranch._protocol.assembler import MessageAssembler
from anabranch._protocol.blocks import Citation, FileBlock
from anabranch._protocol.errors import SourceError, exception_behind
from anabranch._protocol.events import MessageMetadata, MessagePayload, ProtocolEvent, Status
from anabranch._protocol.messages import Message, ToolCall, Usage
from anabranch._protocol.structured import read_partial
from anabranch._stream.channel import ReplayChannel, StreamChannel
from anabranch._stream.promise import Promise
from anabranch._stream.reader import Reader
from anabranch._stream.transformer import Emitter
from anabranch._transformers.message_views import Citations, Files, GrowingJson, MessageView
from anabranch._transformers.modes import NativeTransformer

_HANDLE_BYTES, _EVENT_BYTES = 3000, 400
"""What a handle and each of its events hold, beside the content."""


class Deltas[DeltaT, WholeT](ReplayChannel[DeltaT]):
    """Iterate for the pieces, any number of times. Await, or `get()`, for the whole."""

    def __init__(self, whole: Promise[WholeT]) -> None:
        super().__init__()
        self._whole = whole

    def __await__(self) -> Generator[Any, None, WholeT]:
        return self._whole.__await__()

    def __bool__(self) -> bool:
        return bool(self.get() if self.blocks else self._whole)

    def get(self) -> WholeT:
        """Block until the whole is known. For sync runs."""
        return self._whole.get()


class TextDeltas(Deltas[str, str]):
    def __str__(self) -> str:
        """The whole text on a sync run. On an async one, which cannot block, the text so far."""
        return self.get() if self.blocks else "".join(self.so_far)


class ToolCallChunk(dict[str, Any]):
    """The next piece of a call's JSON, as `args`, with the call's `index`, `id` and `name`."""

    __slots__ = ("_count", "_pieces")
    _count: int
    _pieces: list[str]

    @property
    def partial_args(self) -> dict[str, Any]:
        """The arguments up to this piece, parsed when asked for. Empty if they are no object."""
        args = read_partial("".join(self._pieces[: self._count]))
        return args if isinstance(args, dict) else {}


class ChatModelStream:
    """One model reply, readable while it streams and at any time after.

    Iterate it for its events, from `message-start` on. Await it for the whole `Message`.
    """

    def __init__(self, event: ProtocolEvent) -> None:
        payload, metadata = event["params"]["data"]
        self.message_id: str = payload.get("id") or metadata.get("run_id")
        self.node: str | None = metadata.get("langgraph_node")
        self.namespace = [*event["params"]["namespace"]]
        self.status: Status = "started"
        self._assembler = MessageAssembler(self.message_id, payload.get("role", "ai"))
        self._task_id: str | None = metadata.get("task_id")
        self._whole = whole = _Whole(self._assembler)
        self._events: ReplayChannel[MessagePayload] = ReplayChannel()
        self._events.push(payload)
        self.text = TextDeltas(self._then(lambda: whole.message().text))
        self.reasoning = TextDeltas(self._then(lambda: whole.message().reasoning))
        self.tool_calls: Deltas[ToolCallChunk, list[ToolCall]] = Deltas(
            self._then(lambda: whole.message().tool_calls)
        )

    @property
    def output(self) -> Promise[Message]:
        return self._then(self._whole.message)

    @property
    def usage(self) -> Promise[Usage | None]:
        return self._then(lambda: self._whole.message().usage)

    @property
    def citations(self) -> MessageView[Citation]:
        """Each citation of the reply's text, as it arrives."""
        return MessageView(aiter(self._events), Citations())

    @property
    def files(self) -> MessageView[FileBlock]:
        """Each image or other file as it arrives, and again if a later version replaces it."""
        return MessageView(aiter(self._events), Files())

    def partials(self, *, tool: str | None = None) -> MessageView[Any]:
        """The reply's JSON as it grows, as plain data and unchecked. The last has all that came.

        With `tool`, it reads the arguments of the first call that has this name or id.
        """
        return MessageView(aiter(self._events), GrowingJson(tool))

    def parse[T](self, schema: type[T], *, tool: str | None = None) -> Promise[T]:
        """Await it for what `Message.parse` gives, once the reply has ended."""
        whole = self._whole
        return self._then(lambda: whole.message().parse(schema, tool=tool))

    def __aiter__(self) -> Reader[MessagePayload]:
        return aiter(self._events)

    def __await__(self) -> Generator[Any, None, Message]:
        return self.output.__await__()

    def __repr__(self) -> str:
        return f"<ChatModelStream {self.message_id} from {self.node} {self.status}>"

    def _then[WholeT](self, result: Callable[[], WholeT]) -> Promise[WholeT]:
        return Promise(self._events, result)

    def _show(self, field: str | None, index: int, delta: Mapping[str, Any]) -> None:
        """Push a delta other than text."""
        if field == "reasoning":
            self.reasoning.push(delta["reasoning"])
        elif field == "args":
            block = self._assembler.blocks[index]
            chunk = ToolCallChunk(
                type="tool_call_chunk",
                index=index,
                id=block.fields.get("id"),
                name=block.fields.get("name"),
                args=delta["args"],
            )
            chunk._pieces, chunk._count = block.pieces, len(block.pieces)
            self.tool_calls.push(chunk)


class _Whole:
    """The finished message, assembled when it is first asked for."""

    def __init__(self, assembler: MessageAssembler) -> None:
        self._assembler = assembler
        self._message: Message | None = None

    def message(self) -> Message:
        if self._message is None:
            self._message = self._assembler.message()
        return self._message


class MessagesTransformer(NativeTransformer):
    """Builds `run.messages`: a `ChatModelStream` for each reply. Every run has it."""

    required_stream_modes = routed_methods = ("messages",)
    routed_depth = 0

    def init(self) -> dict[str, Any]:
        self._channel: StreamChannel[ChatModelStream] = StreamChannel(
            size_of=lambda _: _HANDLE_BYTES
        )
        self._open: dict[str | None, ChatModelStream] = {}
        return {"messages": self._channel}

    def on_register(self, emitter: Emitter) -> None:
        self._emitter = emitter

    def process(self, event: ProtocolEvent) -> bool:
        payload: MessagePayload
        metadata: MessageMetadata
        payload, metadata = event["params"]["data"]
        key = metadata.get("run_id")
        if payload["event"] == "message-start":
            if key in self._open:
                self._end(key, "failed", _unfinished())
            if self._channel.wanted and not metadata.get("hidden"):
                self._open[key] = ChatModelStream(event)
                self._channel.push(self._open[key])
                if not self._channel.wanted:  # it was let go at once, so nobody can read it
                    del self._open[key]
        elif (message := self._open.get(key)) is not None:
            message._events.push(payload)
            if payload["event"] == "content-block-delta":
                index, delta = payload["index"], payload["delta"]
                if (field := message._assembler.add(index, delta)) == "text":
                    message.text.push(delta["text"])
                else:
                    message._show(field, index, delta)
                return True
            message._assembler.mark(payload)
            if payload["event"] == "message-finish":
                self._end(key, "completed")
            elif payload["event"] == "error" and payload.get("code") == "interrupted":
                self._end(key, "interrupted")
            elif payload["event"] == "error":
                status: Status = "cancelled" if payload.get("code") == "cancelled" else "failed"
                self._end(key, status, exception_behind(payload.get("message")))
        return True

    def _end(self, key: str | None, status: Status, error: BaseException | None = None) -> None:
        message = self._open.pop(key)
        message.status = status
        self._channel.count(message._assembler, size=_EVENT_BYTES * len(message._events.so_far))
        for channel in (message.text, message.reasoning, message.tool_calls, message._events):
            if error is None:
                channel.close()
            else:
                self._emitter.cut_short(channel, error, message._task_id)

    def finalize(self) -> None:
        for key in list(self._open):
            self._end(key, "failed", _unfinished())

    def fail(self, err: BaseException) -> None:
        for key in list(self._open):
            self._end(key, "cancelled", err)


def _unfinished() -> SourceError:
    return SourceError("The source never finished this message.")
