"""The base of the built-ins that give a handle for each reply or tool call."""

from abc import abstractmethod
from typing import Any, ClassVar

from anabranch._protocol.errors import SourceError, exception_behind
from anabranch._protocol.events import ProtocolEvent
from anabranch._protocol.tracker import Span, Tracker
from anabranch._stream.transformer import Emitter
from anabranch._transformers.modes import NativeTransformer


class SpanTransformer(NativeTransformer):
    """A `Tracker` tells it what starts and ends in the events that are routed to it."""

    noun: ClassVar[str]
    _tracker: Tracker | None = None

    @abstractmethod
    def start(self, span: Span, payload: Any) -> Any:
        """What to attach to a span, or None to hear no more of it."""

    @abstractmethod
    def progress(self, attached: Any, payload: Any) -> None: ...

    @abstractmethod
    def end(self, span: Span, payload: Any, error: BaseException | None) -> None:
        """`payload` is None if the source never ended it."""

    def on_register(self, emitter: Emitter) -> None:
        self._emitter = emitter

    def process(self, event: ProtocolEvent) -> bool:
        if self._tracker is None:
            self._tracker = Tracker(self.scope)
        for phase, span, payload in self._tracker.feed(event):
            if phase == "progress":
                if span.attached is not None:
                    self.progress(span.attached, payload)
            elif phase == "start":
                span.attached = self.start(span, payload)
            else:
                self._end(span, payload, None)
        return True

    def finalize(self) -> None:
        for _, span, _ in self._tracker.close(self._emitter.status) if self._tracker else ():
            self._end(span, None, None)

    def fail(self, err: BaseException) -> None:
        for _, span, _ in self._tracker.close("cancelled") if self._tracker else ():
            self._end(span, None, err)

    def _end(self, span: Span, payload: Any, error: BaseException | None) -> None:
        if span.attached is None:
            return
        if error is None and span.status in ("failed", "cancelled"):
            if payload is None:
                error = SourceError(f"The source never finished this {self.noun}.")
            else:
                error = exception_behind(span.error or f"The {self.noun} failed.")
        self.end(span, payload, error)
