"""`run.tool_calls`: one handle per tool call of this scope."""

from collections.abc import Generator
from typing import Any

from anabranch._protocol.events import Status, ToolDelta, ToolStarted
from anabranch._protocol.tracker import Span
from anabranch._stream.channel import Projection, StreamChannel
from anabranch._stream.promise import Promise
from anabranch._stream.reader import Reader
from anabranch._transformers.spans import SpanTransformer


class ToolCallStream:
    """One tool call, as an item of `run.tool_calls`.

    ```python
    async for call in run.tool_calls:
        async for delta in call.output_deltas:
            print(call.name, delta)
    ```
    """

    def __init__(self, started: ToolStarted) -> None:
        self.tool_call_id: str = started["tool_call_id"]
        """The id that the model gave the call."""
        self.tool_name: str = started.get("tool_name", "")
        """The name of the tool."""
        self.name = self.tool_name
        """The same as `tool_name`."""
        self.input: Any = started.get("input")
        """The call's arguments."""
        self.status: Status = "started"
        """`started`, and at the end `completed`, `failed`, `interrupted` or `cancelled`."""
        self.error: str | None = None
        """The text of the error, once `status` is `failed`."""
        self._output: Any = None
        self._deltas: StreamChannel[Any] = StreamChannel()
        self._ended: StreamChannel[None] = StreamChannel()
        self._task_id = started.get("task_id")
        self.output_deltas: Projection[Any] = self._deltas
        """What the tool yields, or gives to its tool writer, while it runs."""

    @property
    def output(self) -> Promise[Any]:
        """The call's `tool` message, or None if the run paused with the call open.

        If the call failed, awaiting this raises the tool's exception, or a `ToolError` for an error
        result. If it was cancelled, it raises the reason.
        """
        return Promise(self._ended, lambda: self._output)

    def __aiter__(self) -> Reader[Any]:
        """The same as iterating `output_deltas`."""
        return aiter(self._deltas)

    def __await__(self) -> Generator[Any, None, Any]:
        """The same as awaiting `output`."""
        return self.output.__await__()

    def __repr__(self) -> str:
        return f"<ToolCallStream {self.tool_call_id} of {self.name} {self.status}>"


class ToolCallTransformer(SpanTransformer):
    noun = "tool call"
    required_stream_modes = routed_methods = ("tools",)
    routed_depth = 0

    def init(self) -> dict[str, Any]:
        self._calls: StreamChannel[ToolCallStream] = StreamChannel(size_of=lambda _: 1000)
        return {"tool_calls": self._calls}

    def start(self, span: Span, payload: ToolStarted) -> ToolCallStream | None:
        if not self._calls.wanted:
            return None
        self._calls.push(call := ToolCallStream(payload))
        self._calls.count(call.input)
        return call

    def progress(self, attached: ToolCallStream, payload: ToolDelta) -> None:
        attached._deltas.push(payload.get("delta"))

    def end(self, span: Span, payload: Any, error: BaseException | None) -> None:
        call: ToolCallStream = span.attached
        call.status, payload = span.status, payload or {}
        call._output = payload.get("output")
        self._calls.count(call._output)
        if span.status == "failed":
            text = payload.get("message") or error
            call.error = text if isinstance(text, str) else str(text)
        if error is None or payload.get("code") == "handled":
            call._deltas.close()
        else:
            self._emitter.cut_short(call._deltas, error, call._task_id)
        call._ended.close() if error is None else call._ended.fail(error)
