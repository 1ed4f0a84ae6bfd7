"""`run.tool_calls`: one handle per tool call of this scope."""

from collections.abc import Generator
from typing import Any

from anabranch._protocol.errors import SourceError, exception_behind
from anabranch._protocol.events import ProtocolEvent, Status, ToolPayload, ToolStarted
from anabranch._stream.channel import Projection, StreamChannel
from anabranch._stream.promise import Promise
from anabranch._stream.reader import Reader
from anabranch._stream.transformer import Emitter
from anabranch._transformers.modes import NativeTransformer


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


class ToolCallTransformer(NativeTransformer):
    required_stream_modes = ("tools",)
    routed_methods = ("tools", "lifecycle")
    routed_depth = 0

    def init(self) -> dict[str, Any]:
        self._channel: StreamChannel[ToolCallStream] = StreamChannel(size_of=lambda _: 1000)
        self._open: dict[tuple[str, str | None], ToolCallStream] = {}
        return {"tool_calls": self._channel}

    def on_register(self, emitter: Emitter) -> None:
        self._emitter = emitter

    def process(self, event: ProtocolEvent) -> bool:
        data = event["params"]["data"]
        if event["method"] == "tools":
            self._follow(data)
        elif self._open and data["event"] == "interrupted":
            self._end_all("interrupted")
        return True

    def _follow(self, data: ToolPayload) -> None:
        try:
            _, key = data["event"], (data["tool_call_id"], data.get("run_id"))
            call = self._open.get(key)
        except TypeError, LookupError:
            raise SourceError(
                f"A tools event is a dict with 'event' and 'tool_call_id', not {data!r:.120}."
            ) from None
        if data["event"] == "tool-started":
            if call is not None:
                self._end(self._open.pop(key), "failed", _unfinished())
            if self._channel.wanted:
                self._open[key] = call = ToolCallStream(data)
                self._channel.push(call)
                self._channel.count(call.input)
        elif call is None:
            return
        elif data["event"] == "tool-output-delta":
            call._deltas.push(data.get("delta"))
        elif data["event"] == "tool-finished":
            call._output = data.get("output")
            self._channel.count(call._output)
            self._end(self._open.pop(key), "completed")
        elif data["event"] == "tool-error":
            code, error = data.get("code"), data.get("message") or "The tool failed."
            status: Status = "cancelled" if code == "cancelled" else "failed"
            self._end(self._open.pop(key), status, error, handled=code == "handled")

    def _end(
        self, call: ToolCallStream, status: Status, error: object = None, *, handled: bool = False
    ) -> None:
        call.status = status
        if status == "failed":
            call.error = error if isinstance(error, str) else str(error)
        if error is None or handled:
            call._deltas.close()
        else:
            self._emitter.cut_short(call._deltas, exception_behind(error), call._task_id)
        call._ended.close() if error is None else call._ended.fail(exception_behind(error))

    def finalize(self) -> None:
        if self._open:
            self._end_all("failed", _unfinished())

    def fail(self, err: BaseException) -> None:
        self._end_all("cancelled", err)

    def _end_all(self, status: Status, error: BaseException | None = None) -> None:
        for call in self._open.values():
            self._end(call, status, error)
        self._open.clear()


def _unfinished() -> SourceError:
    return SourceError("The source never finished this tool call.")
