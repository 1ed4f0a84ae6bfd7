"""`run.messages`, a handle for each reply of this scope, and `run.tokens`, of every depth."""

from collections.abc import Callable, Generator
from functools import cache
from typing import Any, NamedTuple, cast

from anabranch._protocol.assembler import MessageAssembler
from anabranch._protocol.blocks import Citation, FileBlock
from anabranch._protocol.events import MessagePayload, MessageStart, Status
from anabranch._protocol.messages import Message, Role, ToolCall, Usage
from anabranch._protocol.structured import read_partial
from anabranch._protocol.tracker import Span
from anabranch._stream.channel import ReplayChannel, StreamChannel
from anabranch._stream.promise import Promise
from anabranch._stream.reader import Reader
from anabranch._transformers.message_views import Citations, Files, GrowingJson, MessageView
from anabranch._transformers.spans import SpanTransformer

_HANDLE_BYTES, _EVENT_BYTES = 3000, 400
"""What a handle and each of its events hold, beside the content."""


class Token(NamedTuple):
    """One piece of a reply's text, and where it comes from. An item of `run.tokens`."""

    text: str
    """The piece."""
    message_id: str
    """The id of the reply that it belongs to."""
    node: str | None
    """The node that the reply comes from, if the source says."""
    namespace: list[str]
    """The path of the graph that it comes from. Empty for the root."""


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
    """One piece of a tool call that a model is writing, from `message.tool_calls`.

    It is a dict. `args` is the next piece of the call's JSON, and `index`, `id` and `name` tell
    which call that is.
    """

    __slots__ = ("_count", "_pieces")
    _count: int
    _pieces: list[str]

    @property
    def partial_args(self) -> dict[str, Any]:
        """The call's arguments up to this piece, or `{}` if they are not a JSON object.

        Each use parses them from the start.
        """
        args = read_partial("".join(self._pieces[: self._count]))
        return args if isinstance(args, dict) else {}


class ChatModelStream:
    """One model reply, as an item of `run.messages`.

    Every part of it can be read while it streams and afterwards, any number of times.

    ```python
    async for message in run.messages:
        async for piece in message.text:
            print(piece, end="")
        print(await message.usage)
    ```

    If the reply fails and the graph goes on, as with a retry, its iterators just end. Check
    `status` after the loop, or await a result, which raises.
    """

    def __init__(self, span: Span, start: MessageStart) -> None:
        self.message_id = cast("str", span.id)
        """The id that the finished `Message` has."""
        self.node = span.name or None
        """The node that the reply comes from, if the source says."""
        self.namespace = [*span.namespace]
        """The path of the graph that it comes from. Empty for the root."""
        self.status: Status = "started"
        """`started`, and at the end `completed`, `failed`, `interrupted` or `cancelled`."""
        self._assembler = MessageAssembler(self.message_id, cast("Role", start.get("role", "ai")))
        # The promises hold this and not the handle, so that no cycle keeps a reply alive.
        self._whole = whole = cache(self._assembler.message)
        self._events: ReplayChannel[MessagePayload] = ReplayChannel()
        self._events.push(start)
        self.text = TextDeltas(self._then(lambda: whole().text))
        """The reply's text. Iterate it for the pieces, or await it for the whole.

        `text.so_far` lists the pieces until now, without waiting, and even after a failure.
        """
        self.reasoning = TextDeltas(self._then(lambda: whole().reasoning))
        """The model's readable reasoning. It is read as `text` is."""
        self.tool_calls: Deltas[ToolCallChunk, list[ToolCall]] = Deltas(
            self._then(lambda: whole().tool_calls)
        )
        """The calls that it asks for. Iterate for `ToolCallChunk`s, or await the `ToolCall`s."""

    @property
    def output(self) -> Promise[Message]:
        """The finished `Message`. Awaiting it raises if the reply failed or was cancelled."""
        return self._then(self._whole)

    @property
    def usage(self) -> Promise[Usage | None]:
        """The reply's token counts, or None if the model reported none."""
        return self._then(lambda: self._whole().usage)

    @property
    def citations(self) -> MessageView[Citation]:
        """Each citation of the reply's text, as it arrives."""
        return MessageView(aiter(self._events), Citations())

    @property
    def files(self) -> MessageView[FileBlock]:
        """Each image or other file as it arrives, and again if a later version replaces it."""
        return MessageView(aiter(self._events), Files())

    def partials(self, *, tool: str | None = None) -> MessageView[Any]:
        """The reply's JSON each time it grows, as plain data that is not validated.

        Args:
            tool: Read the arguments of the first call with this name or id, and not the text.
        """
        return MessageView(aiter(self._events), GrowingJson(tool))

    def parse[T](self, schema: type[T], *, tool: str | None = None) -> Promise[T]:
        """The finished reply's JSON, validated, as `Message.parse` gives it.

        Args:
            schema: Any type that pydantic validates.
            tool: Read the arguments of the first call with this name or id, and not the text.

        Raises:
            StructuredOutputError: On awaiting, if the reply was cut off or does not fit.
        """
        return self._then(lambda: self._whole().parse(schema, tool=tool))

    def __aiter__(self) -> Reader[MessagePayload]:
        """Read its events, from `message-start` on. Each is a `MessagePayload`."""
        return aiter(self._events)

    def __await__(self) -> Generator[Any, None, Message]:
        """The same as awaiting `output`."""
        return self.output.__await__()

    def __repr__(self) -> str:
        return f"<ChatModelStream {self.message_id} from {self.node} {self.status}>"

    def _then[WholeT](self, result: Callable[[], WholeT]) -> Promise[WholeT]:
        return Promise(self._events, result)

    def _mark(self, payload: MessagePayload) -> None:
        """Take an event that is no delta."""
        self._events.push(payload)
        self._assembler.mark(payload)

    def _show(self, field: str | None, index: int, delta: dict[str, Any]) -> None:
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


type _Outlets = tuple[ChatModelStream | None, tuple[Any, ...] | None]
"""A reply's handle, and the fields of its `Token`s but the text, if anyone can read them."""


class MessagesTransformer(SpanTransformer):
    """Builds `run.messages` and `run.tokens`. Every run has it."""

    noun = "message"
    required_stream_modes = routed_methods = ("messages",)

    def init(self) -> dict[str, Any]:
        self._messages: StreamChannel[ChatModelStream] = StreamChannel(
            size_of=lambda _: _HANDLE_BYTES
        )
        self._tokens: StreamChannel[Token] = StreamChannel(
            size_of=lambda token: 160 + len(token[0])
        )
        return {"messages": self._messages, "tokens": self._tokens}

    def start(self, span: Span, payload: MessageStart) -> _Outlets | None:
        if span.metadata.get("hidden"):
            return None
        message = None
        if span.namespace == self.scope and self._messages.wanted:
            self._messages.push(message := ChatModelStream(span, payload))
        origin = span.id, span.name or None, [*span.namespace]
        # A handle that was let go at once has no reader.
        return message if self._messages.wanted else None, origin if self._tokens.wanted else None

    def progress(self, attached: _Outlets, payload: MessagePayload) -> None:
        message, origin = attached
        if payload["event"] != "content-block-delta":
            if message is not None:
                message._mark(payload)
            return
        delta = payload["delta"]
        if message is not None:
            message._events.push(payload)
            if (field := message._assembler.add(payload["index"], delta)) == "text":
                message.text.push(delta["text"])
            else:
                message._show(field, payload["index"], delta)
        if origin is not None and delta["type"] == "text-delta":
            # Half the cost of Token(...).
            self._tokens.push(tuple.__new__(Token, (delta["text"],) + origin))  # noqa: RUF005

    def end(self, span: Span, payload: MessagePayload | None, error: BaseException | None) -> None:
        if (message := span.attached[0]) is None:
            return
        if payload is not None:
            message._mark(payload)
        message.status = span.status
        self._messages.count(message._assembler, size=_EVENT_BYTES * len(message._events.so_far))
        for channel in (message.text, message.reasoning, message.tool_calls, message._events):
            if error is None:
                channel.close()
            else:
                self._emitter.cut_short(channel, error, span.metadata.get("task_id"))
