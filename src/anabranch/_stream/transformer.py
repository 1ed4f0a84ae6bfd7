"""The extension point: a transformer turns protocol events into projections."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine
from typing import Any, ClassVar, Literal, Protocol

from anyio import TaskHandle

from anabranch._protocol.events import Namespace, ProtocolEvent, Status
from anabranch._stream.channel import StreamChannel

type OnError = Literal["log", "raise"]


class Emitter(Protocol):
    """A transformer's line back to the mux, given to `on_register`."""

    @property
    def status(self) -> Status:
        """`started`, and from the transformer's ending hook on, how its scope has ended."""

    def emit(self, method: str, data: Any) -> None:
        """Inject a new event in this scope. Only later transformers see it."""

    def push(self, event: ProtocolEvent) -> None:
        """Inject a whole event, such as one that was held back."""

    def adopt[ChannelT: StreamChannel[Any]](self, channel: ChannelT) -> ChannelT:
        """Tie a channel to this scope. One made inside a hook is tied already."""

    def schedule[T](self, coro: Coroutine[Any, Any, T], on_error: OnError) -> TaskHandle[T | None]:
        """What `StreamTransformer.schedule` calls."""

    def cut_short(
        self, channel: StreamChannel[Any], error: BaseException, task_id: str | None = None
    ) -> None:
        """End a channel of something that failed in a task, such as a reply.

        Its promises raise `error` now. Its iterators end once the graph is seen to go on, and
        raise the run's error if the run ends first.
        """

    def subgraph[T](
        self,
        namespace: Namespace,
        handle: Callable[[Any], T],
        kept_by: StreamChannel[Any] | None = None,
    ) -> T:
        """A run handle of the class `handle` on an open subgraph.

        If you push it, pass the channel as `kept_by`, which then counts the subgraph's output.
        """


class StreamTransformer(ABC):
    """Built once per scope (the run, and each subgraph) by `factory(scope)`."""

    required_stream_modes: ClassVar[tuple[str, ...]] = ()
    """Modes that the source must produce, beyond those that the built-ins ask for."""
    before_builtins: ClassVar[bool] = False
    """Run upstream of every projection. Each event then goes to its own scope's instance."""
    supports_sync: ClassVar[bool] = False
    requires_async: ClassVar[bool] = False
    _native: ClassVar[bool] = False
    """Also offer the projections as `run.<key>`."""

    routed_methods: Collection[str] | None = None
    """See only events of these methods."""
    routed_depth: int | None = None
    """See only events from this many levels down: 0 is the transformer's own scope."""

    _anabranch_emitter: Emitter | None = None

    def __init__(self, scope: Namespace = ()) -> None:
        self.scope = scope

    @abstractmethod
    def init(self) -> dict[str, Any]:
        """Return the projections, which become `run.extensions[key]`."""

    def on_register(self, emitter: Emitter) -> None:  # noqa: B027
        """Keep `emitter`, to inject events."""

    def prepare_context(self) -> None:  # noqa: B027
        """Set context variables for the graph's nodes, such as those of a logger or a tracer.

        It is called in the task that runs the graph, before its first node.
        """

    def process(self, event: ProtocolEvent) -> bool:
        """See an event. False keeps it out of the raw log; an exception fails the run."""
        raise NotImplementedError(f"{type(self).__name__} must override process() or aprocess().")

    async def aprocess(self, event: ProtocolEvent) -> bool:
        """Like `process`. Every later event waits meanwhile: prefer `schedule`."""
        return self.process(event)

    def finalize(self) -> None:  # noqa: B027
        """The scope completed or was interrupted, and scheduled work has been joined."""

    async def afinalize(self) -> None:
        """Like `finalize`, when it must await."""
        self.finalize()

    def fail(self, err: BaseException) -> None:  # noqa: B027
        """The scope failed or was cancelled, and scheduled work has been cancelled."""

    async def afail(self, err: BaseException) -> None:
        """Like `fail`, when it must await. It is shielded from cancellation, so it must return."""
        self.fail(err)

    def schedule[T](
        self, coro: Coroutine[Any, Any, T], on_error: OnError = "log"
    ) -> TaskHandle[T | None]:
        """Run `coro` in the mux's task group. Its exception is logged, or fails the run."""
        if self._anabranch_emitter is None:
            coro.close()
            raise RuntimeError(
                f"{type(self).__name__}.schedule() works only while its run lasts: "
                "from init() until finalize() or fail()."
            )
        return self._anabranch_emitter.schedule(coro, on_error)


type TransformerFactory = Callable[[Namespace], StreamTransformer]
"""Builds the transformer of one scope from that scope's namespace. A class is one."""


def async_hooks(transformer: StreamTransformer) -> list[str]:
    hooks, kind = ("aprocess", "afinalize", "afail"), type(transformer)
    return [hook for hook in hooks if getattr(kind, hook) is not getattr(StreamTransformer, hook)]


def transformer_requires_async(transformer: StreamTransformer) -> bool:
    """Whether a run entered with a plain `with` refuses this transformer.

    It does if the transformer sets `requires_async` or overrides an async hook, unless it also
    sets `supports_sync`.
    """
    needs_loop = transformer.requires_async or bool(async_hooks(transformer))
    return needs_loop and not transformer.supports_sync


def check_factories(factories: object, argument: str) -> tuple[TransformerFactory, ...]:
    if factories is None:
        return ()
    if not isinstance(factories, list | tuple):
        raise TypeError(f"{argument}= takes a list of transformer classes or factories.")
    for factory in factories:
        if isinstance(factory, StreamTransformer):
            name = type(factory).__name__
            raise TypeError(
                f"{argument}= got an instance of {name}, but each scope needs its own. "
                f"Pass the class, or a factory: `lambda scope: {name}(scope, ...)`."
            )
        if not callable(factory):
            raise TypeError(f"{argument}= takes transformer classes or factories, not {factory!r}.")
    return tuple(factories)
