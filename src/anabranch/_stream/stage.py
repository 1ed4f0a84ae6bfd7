"""A transformer as the mux holds it: its place in the pipeline, and its guarded hooks."""

from collections.abc import Callable, Coroutine
from functools import partial
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Final

from anyio import CancelScope, TaskHandle

from anabranch._protocol.events import Namespace, ProtocolEvent
from anabranch._stream.channel import StreamChannel, current_owner
from anabranch._stream.transformer import OnError, StreamTransformer

if TYPE_CHECKING:
    from anabranch._stream.scope import Scope


_TOO_LATE = "An emitter works only while its run lasts: until finalize() or fail()."


class Tier:
    """Where a transformer stands in the pipeline."""

    FRONT: Final = 0
    BUILTIN: Final = 1
    USER: Final = 2


def _overrides(transformer: StreamTransformer, hook: str) -> bool:
    return getattr(type(transformer), hook) is not getattr(StreamTransformer, hook)


def _check_plain_hooks(transformer: StreamTransformer) -> None:
    for hook in ("process", "finalize", "fail"):
        if iscoroutinefunction(getattr(transformer, hook)):
            raise TypeError(
                f"{type(transformer).__name__}.{hook}() is async, so it would never be awaited. "
                f"Name it a{hook}()."
            )


class Stage:
    """Also the transformer's `Emitter`."""

    __slots__ = (
        "awaits",
        "broken",
        "methods",
        "position",
        "reach",
        "receiver",
        "registered",
        "scope",
        "sync_refusal",
        "tier",
        "transformer",
    )

    def __init__(self, scope: Scope, transformer: StreamTransformer, *, builtin: bool) -> None:
        self.scope = scope
        self.transformer = transformer
        self.methods = transformer.routed_methods
        self.reach = transformer.routed_depth
        self.broken = True  # until it is registered: a half-built transformer gets no calls
        self.awaits = self.registered = False
        self.sync_refusal: str | None = None
        self.receiver: Stage | StreamTransformer
        if builtin:
            # Built-ins adopt their own channels, so they can be called with nothing around them.
            self.tier: int = Tier.BUILTIN
            self.receiver = transformer
        else:
            self.tier = Tier.FRONT if transformer.before_builtins else Tier.USER
            self.receiver = self
            self.awaits = _overrides(transformer, "aprocess")
            _check_plain_hooks(transformer)
            if scope.flow.blocking is not None:
                self._check_sync()
            if self.tier == Tier.FRONT:
                self.reach = 0
        self.position = len(scope.stages)

    @property
    def rank(self) -> tuple[int, int, int]:
        return self.tier, -self.scope.depth, self.position

    @property
    def _released(self) -> bool:
        return not self.scope.stages

    def _check_sync(self) -> None:
        transformer, name = self.transformer, type(self.transformer).__name__
        if transformer.supports_sync:
            return
        hooks = [h for h in ("aprocess", "afinalize", "afail") if _overrides(transformer, h)]
        if hooks or transformer.requires_async:
            reason = f"overrides {hooks[0]}()" if hooks else "sets requires_async"
            raise RuntimeError(
                f"{name} {reason}, so it cannot join a sync run. Use `async with`, "
                "or set `supports_sync = True` on it."
            )
        self.sync_refusal = (
            f"To read the projections of {name} on a sync run, set `supports_sync = True` on it."
        )

    def call[T](self, hook: Callable[..., T], *args: Any) -> T:
        token = current_owner.set(self)
        try:
            return hook(*args)
        finally:
            current_owner.reset(token)

    def process(self, event: ProtocolEvent) -> bool:
        if self.broken:
            return self.tier != Tier.FRONT
        return self.call(self.transformer.process, event)

    async def aprocess(self, event: ProtocolEvent) -> bool:
        if not self.awaits or self.broken:
            return self.receiver.process(event)
        token = current_owner.set(self)
        try:
            return await self.transformer.aprocess(event)
        finally:
            current_owner.reset(token)

    def broke(self, error: BaseException | None) -> bool:
        """Retire the stage, and give its verdict on this event and all later ones.

        A filter that has broken lets nothing through.
        """
        if error is not None and not self.broken:
            self.scope.mux.fail(error)
        self.broken = True
        return self.tier != Tier.FRONT

    def end(self, error: BaseException | None) -> None:
        """Call the one ending hook of a user's transformer."""
        if not self.registered:
            return
        transformer, work = self.transformer, self.scope.work
        if error is None and work.cancelled is not None and _overrides(transformer, "afinalize"):
            error, work.cut = work.cancelled, True  # it would be cancelled as it began
        try:
            if error is None:
                if _overrides(transformer, "afinalize"):
                    self.schedule(transformer.afinalize(), "raise")
                else:
                    self.call(transformer.finalize)
            elif _overrides(transformer, "afail"):
                self.schedule(self._afail(error), "raise")
            else:
                self.call(transformer.fail, error)
        except BaseException as failure:
            self.scope.mux.fail(failure)
        self.broken = True

    def release(self) -> None:
        """Cut the cycles, so that a finished run is freed without the garbage collector."""
        self.transformer._anabranch_emitter = None
        del self.receiver, self.transformer

    async def _afail(self, error: BaseException) -> None:
        with CancelScope(shield=True):
            await self.transformer.afail(error)

    def emit(self, method: str, data: Any) -> None:
        self.push(self.scope.event(method, data))

    def push(self, event: ProtocolEvent) -> None:
        if self._released:
            raise RuntimeError(_TOO_LATE)
        # The mux alone announces scopes, so one held back and pushed again is not doubled.
        if event["method"] != "lifecycle":
            self.scope.inject(self, event)

    def adopt[ChannelT: StreamChannel[Any]](self, channel: ChannelT) -> ChannelT:
        scope = self.scope
        if channel._flow is None:
            channel._flow = scope.flow
            channel._sync_refusal = self.sync_refusal
            if not channel._ended:
                channel._siblings = scope.channels
                scope.channels[channel] = None
            if channel.name is not None and not self._released:
                method = channel.name if self.transformer._native else f"custom:{channel.name}"
                channel._to_log = partial(scope.log_data, method)
        return channel

    def schedule[T](self, coro: Coroutine[Any, Any, T], on_error: OnError) -> TaskHandle[T | None]:
        if self._released:
            coro.close()
            raise RuntimeError(_TOO_LATE)
        if on_error not in ("log", "raise"):
            coro.close()
            raise ValueError(f"on_error is 'log' or 'raise', not {on_error!r}.")
        return self.scope.work.start(self, coro, on_error)

    def subgraph[T](self, namespace: Namespace, handle: Callable[[Any], T]) -> T:
        return handle(self.scope.mux.scopes[namespace])
