"""`run.messages`: one handle per model reply of this scope."""

from collections.abc import Callable, Generator, Mapping
from sys import getsizeof
from typing import Any

from anabranch._protocol.assembler import MessageAssembler
from anabranch._protocol.errors import SourceError, exception_behind
from anabranch._protocol.events import ProtocolEvent, Status
from anabranch._protocol.messages import Message, ToolCall, Usage
from anabranch._stream.channel import StreamChannel
from anabranch._stream.promise import Promise, ReplayChannel
from anabranch._stream.transformer import Emitter
from anabranch._transformers.modes import NativeTransformer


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
        try:
            from jiter import from_json
        except ModuleNotFoundError as error:
            raise ImportError(
                "partial_args needs jiter. Install it with: pip install 'anabranch[tools]'"
            ) from error
        try:
            text = "".join(self._pieces[: self._count]).encode()
            args = from_json(text, partial_mode="trailing-strings")
        except ValueError:
            return {}
        return args if isinstance(args, dict) else {}


class ChatModelStream:
    """One model reply, readable while it streams and at any time after."""

    def __init__(self, emitter: Emitter, event: ProtocolEvent) -> None:
        payload, metadata = event["params"]["data"]
        self.message_id: str = payload.get("id") or metadata.get("run_id")
        self.node: str | None = metadata.get("langgraph_node")
        self.namespace = [*event["params"]["namespace"]]
        self.status: Status = "started"
        self._assembler = MessageAssembler(self.message_id, payload.get("role", "ai"))
        self._reply = reply = _Assembled(self._assembler)
        self._ended: StreamChannel[None] = emitter.adopt(StreamChannel())
        self.text = emitter.adopt(TextDeltas(self._then(lambda: reply.message().text)))
        self.reasoning = emitter.adopt(TextDeltas(self._then(lambda: reply.message().reasoning)))
        self.tool_calls: Deltas[ToolCallChunk, list[ToolCall]] = emitter.adopt(
            Deltas(self._then(lambda: reply.message().tool_calls))
        )

    @property
    def output(self) -> Promise[Message]:
        return self._then(self._reply.message)

    @property
    def usage(self) -> Promise[Usage | None]:
        return self._then(lambda: self._reply.message().usage)

    def __await__(self) -> Generator[Any, None, Message]:
        return self.output.__await__()

    def __repr__(self) -> str:
        return f"<ChatModelStream {self.message_id} from {self.node} {self.status}>"

    def _then[WholeT](self, result: Callable[[], WholeT]) -> Promise[WholeT]:
        return Promise(self._ended, result)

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

    def _end(self, status: Status, error: BaseException | None = None) -> None:
        self.status = status
        for channel in (self.text, self.reasoning, self.tool_calls, self._ended):
            channel.close() if error is None else channel.fail(error)


class _Assembled:
    """The finished message, assembled when it is first asked for."""

    def __init__(self, assembler: MessageAssembler) -> None:
        self._assembler = assembler
        self._message: Message | None = None

    def message(self) -> Message:
        if self._message is None:
            self._message = self._assembler.message()
        return self._message


class MessagesTransformer(NativeTransformer):
    required_stream_modes = routed_methods = ("messages",)
    routed_depth = 0

    def init(self) -> dict[str, Any]:
        self._channel: StreamChannel[ChatModelStream] = StreamChannel(size_of=getsizeof)
        self._open: dict[str | None, ChatModelStream] = {}
        return {"messages": self._channel}

    def on_register(self, emitter: Emitter) -> None:
        self._emitter = emitter

    def process(self, event: ProtocolEvent) -> bool:
        payload, metadata = event["params"]["data"]
        kind, key = payload["event"], metadata.get("run_id")
        if kind == "content-block-delta":
            if (message := self._open.get(key)) is not None:
                index, delta = payload["index"], payload["delta"]
                if (field := message._assembler.add(index, delta)) == "text":
                    message.text.push(delta["text"])
                else:
                    message._show(field, index, delta)
        elif kind == "message-start":
            if key in self._open:
                self._open.pop(key)._end("failed", _cut_short())
            if self._channel.wanted and not metadata.get("hidden"):
                self._open[key] = ChatModelStream(self._emitter, event)
                self._channel.push(self._open[key])
        elif (message := self._open.get(key)) is not None:
            message._assembler.mark(payload)
            if kind == "message-finish":
                self._open.pop(key)._end("completed")
            elif kind == "error" and payload.get("code") == "interrupted":
                self._open.pop(key)._end("interrupted")
            elif kind == "error":
                status: Status = "cancelled" if payload.get("code") == "cancelled" else "failed"
                self._open.pop(key)._end(status, exception_behind(payload.get("message")))
        return True

    def finalize(self) -> None:
        for message in self._open.values():
            message._end("failed", _cut_short())

    def fail(self, err: BaseException) -> None:
        for message in self._open.values():
            message._end("cancelled", err)


def _cut_short() -> SourceError:
    return SourceError("The source never finished this message.")
