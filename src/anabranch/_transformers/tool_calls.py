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
    """One tool call. Iterate it for the output deltas, and await it for the output."""

    def __init__(self, started: ToolStarted) -> None:
        self.tool_call_id: str = started["tool_call_id"]
        self.tool_name: str = started.get("tool_name", "")
        self.name = self.tool_name
        self.input: Any = started.get("input")
        self.status: Status = "started"
        self.error: str | None = None
        """The text of the error, once `status` is `failed`."""
        self._output: Any = None
        self._deltas: StreamChannel[Any] = StreamChannel()
        self._ended: StreamChannel[None] = StreamChannel()
        self._task_id = started.get("task_id")
        self.output_deltas: Projection[Any] = self._deltas

    @property
    def output(self) -> Promise[Any]:
        """The tool's message, or None if the call was interrupted. Raises what the tool raised."""
        return Promise(self._ended, lambda: self._output)

    def __aiter__(self) -> Reader[Any]:
        return aiter(self._deltas)

    def __await__(self) -> Generator[Any, None, Any]:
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
