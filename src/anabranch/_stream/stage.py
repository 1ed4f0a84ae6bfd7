"""A transformer as its scope holds it: its place in the pipeline, and its guarded hooks."""

from collections.abc import Callable, Collection, Coroutine
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, Final, Protocol

from anyio import CancelScope, TaskHandle

from anabranch._protocol.events import Namespace, ProtocolEvent, Status
from anabranch._protocol.sink import Outcome
from anabranch._stream.channel import RawLog, StreamChannel, this_thread
from anabranch._stream.control import Control
from anabranch._stream.flow import Flow
from anabranch._stream.transformer import (
    OnError,
    StreamTransformer,
    async_hooks,
    transformer_requires_async,
)
from anabranch._stream.work import Work

_TOO_LATE = "An emitter works only while its run lasts: until finalize() or fail()."

FRONT: Final = 0
BUILTIN: Final = 1
USER: Final = 2
"""The tiers of the pipeline, in order. `FRONT` has the `before_builtins` transformers."""


class Host(Protocol):
    """What a stage needs of its scope."""

    flow: Flow
    control: Control
    work: Work
    raw_log: RawLog
    namespace: Namespace
    stages: list[Stage]
    channels: dict[StreamChannel[Any], None]

    def event(self, method: str, data: Any) -> ProtocolEvent: ...

    def inject(self, sender: Stage, event: ProtocolEvent) -> None: ...

    def log_push(self, method: str, data: Any) -> None: ...

    def subgraph(self, namespace: Namespace, kept_by: StreamChannel[Any] | None) -> Any: ...


class Stage:
    """Also the transformer's `Emitter`, and the owner of the channels that its hooks make."""

    def __init__(self, scope: Host, transformer: StreamTransformer, tier: int) -> None:
        self.scope = scope
        self.transformer = transformer
        self.tier = tier
        self.methods = transformer.routed_methods
        self.reach = 0 if tier == FRONT else transformer.routed_depth
        self.broken = True  # until it is registered: a half-built transformer gets no calls
        self.registered = False
        self.status: Status = "started"
        self.sync_refusal: str | None = None
        self.awaited: Collection[str] = ()
        """The async hooks that it overrides."""

    def rank(self) -> tuple[int, int, int]:
        return self.tier, -len(self.scope.namespace), self.scope.stages.index(self)

    def check(self, *, sync: bool) -> None:
        """Refuse a user's transformer that could not work, and say why."""
        transformer, name = self.transformer, type(self.transformer).__name__
        for hook in ("process", "finalize", "fail"):
            if iscoroutinefunction(getattr(transformer, hook)):
                raise TypeError(
                    f"{name}.{hook}() is async, so it would never be awaited. Name it a{hook}()."
                )
        hooks = self.awaited = async_hooks(transformer)
        if sync and transformer_requires_async(transformer):
            reason = f"overrides {hooks[0]}()" if hooks else "sets requires_async"
            raise RuntimeError(
                f"{name} {reason}, so it cannot join a sync run. Use `async with`, "
                "or set `supports_sync = True` on it."
            )
        if sync and not transformer.supports_sync:
            self.sync_refusal = (
                f"To read the projections of {name} on a sync run, "
                "set `supports_sync = True` on it."
            )

    def prepare_context(self) -> None:
        try:
            if not self.broken:
                self.transformer.prepare_context()
        except BaseException as error:
            self.broke(error)

    def broke(self, error: BaseException | None) -> bool:
        """Retire the stage, and give its verdict on this event and all later ones.

        A filter that has broken lets nothing through.
        """
        if error is not None and not self.broken:
            self.scope.control.fail(error)
        self.broken = True
        return self.tier != FRONT

    def end(self, outcome: Outcome) -> None:
        """Call the transformer's one ending hook."""
        if not self.registered:
            return
        transformer, self.status, error = self.transformer, outcome.status, outcome.error
        awaits = error is None and "afinalize" in self.awaited
        if awaits and (work := self.scope.work).cancelled is not None:
            # It would be cancelled as it began.
            self.status, error, work.cut = "cancelled", work.cancelled, True
        turn = this_thread.turn
        outer, turn.owner = turn.owner, self
        try:
            if awaits:
                self.schedule(transformer.afinalize(), "raise")
            elif error is None:
                transformer.finalize()
            elif "afail" in self.awaited:
                self.schedule(self._afail(error), "raise")
            else:
                transformer.fail(error)
        except BaseException as failure:
            self.scope.control.fail(failure)
        turn.owner = outer
        self.broken = True

    def release(self) -> None:
        """Cut the cycles, so that a finished run is freed without the garbage collector."""
        self.transformer._anabranch_emitter = None
        del self.transformer

    async def _afail(self, error: BaseException) -> None:
        with CancelScope(shield=True):
            await self.transformer.afail(error)

    # The `Emitter` protocol

    def emit(self, method: str, data: Any) -> None:
        self.push(self.scope.event(method, data))

    def push(self, event: ProtocolEvent) -> None:
        if not self.scope.stages:
            raise RuntimeError(_TOO_LATE)
        # The mux alone announces scopes, so one held back and pushed again is not doubled.
        if event["method"] != "lifecycle":
            self.scope.inject(self, event)

    def adopt[ChannelT: StreamChannel[Any]](self, channel: ChannelT) -> ChannelT:
        if channel._flow is None:
            scope = self.scope
            channel._flow = scope.flow
            channel._sync_refusal = self.sync_refusal
            if channel._kept:
                channel._charge_all()
            if not channel._concluded:
                channel._siblings = scope.channels
                scope.channels[channel] = None
            if channel.name is not None and scope.stages:
                method = channel.name if self.transformer._native else f"custom:{channel.name}"
                channel._to_log = partial(scope.log_push, method)
        return channel

    def schedule[T](self, coro: Coroutine[Any, Any, T], on_error: OnError) -> TaskHandle[T | None]:
        if not self.scope.stages:
            coro.close()
            raise RuntimeError(_TOO_LATE)
        if on_error not in ("log", "raise"):
            coro.close()
            raise ValueError(f"on_error is 'log' or 'raise', not {on_error!r}.")
        return self.scope.work.start(self, type(self.transformer).__name__, coro, on_error)

    def cut_short(
        self, channel: StreamChannel[Any], error: BaseException, task_id: str | None = None
    ) -> None:
        if channel._conclude(error):
            self.scope.control.setbacks.add((self.scope.namespace, task_id), [channel])

    def subgraph[T](
        self,
        namespace: Namespace,
        handle: Callable[[Any], T],
        kept_by: StreamChannel[Any] | None = None,
    ) -> T:
        return handle(self.scope.subgraph(namespace, kept_by))
