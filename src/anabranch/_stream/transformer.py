"""The extension point: a transformer turns protocol events into projections."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine
from typing import Any, ClassVar, Literal, Protocol

from anyio import TaskHandle

from anabranch._protocol.events import Namespace, ProtocolEvent, Status
from anabranch._stream.channel import StreamChannel

type OnError = Literal["log", "raise"]


class Emitter(Protocol):
    """What a transformer uses to add events to its run. `on_register` is given one.

    It works until the transformer's `finalize` or `fail` has returned.
    """

    @property
    def status(self) -> Status:
        """`started`, and from `finalize` or `fail` on, how the transformer's graph ended."""

    def emit(self, method: str, data: Any) -> None:
        """Add a new event in the transformer's namespace. Only later transformers see it."""

    def push(self, event: ProtocolEvent) -> None:
        """Add a whole event, such as one that was held back. A `lifecycle` event is ignored."""

    def adopt[ChannelT: StreamChannel[Any]](self, channel: ChannelT) -> ChannelT:
        """Have a channel end with this graph, and return it. One made in a hook does already."""

    def schedule[T](self, coro: Coroutine[Any, Any, T], on_error: OnError) -> TaskHandle[T | None]:
        """What `StreamTransformer.schedule` calls."""

    def cut_short(
        self, channel: StreamChannel[Any], error: BaseException, task_id: str | None = None
    ) -> None:
        """End the channel of something that failed while the run may go on, such as a reply.

        Its promises raise `error` now. Its iterators end once the graph is seen to go on, and raise
        the run's error if the run ends first.

        Args:
            channel: The channel to end.
            error: What went wrong.
            task_id: The task that it failed in, if that is known.
        """

    def subgraph[T](
        self,
        namespace: Namespace,
        handle: Callable[[Any], T],
        kept_by: StreamChannel[Any] | None = None,
    ) -> T:
        """Make a handle on a subgraph that has started and not yet ended.

        Args:
            namespace: The subgraph's path.
            handle: The handle's class: `Run`, or one of your own that derives from `BaseRun`.
            kept_by: The channel that you will push the handle to. It then counts the subgraph's
                output against `Limits.keep_bytes`.
        """


class StreamTransformer(ABC):
    """The base class of a transformer, which sees a run's events and builds projections from them.

    Define `init`, and `process` or `aprocess`. Pass the class, not an instance, to
    `stream_events(transformers=)` or `compile(stream_transformers=)`: the run and each of its
    subgraphs get an instance of their own.

    Each instance gets exactly one ending, `finalize` or `fail`, and then its channels end. An
    exception in any hook fails the run. Hooks run on the event loop, so they must not block.

    Set `_native = True` on the class to offer its projections as `run.<key>` too.

    Args:
        scope: The namespace of this instance's graph, which is `()` for the root. An `__init__` of
            your own takes it first.
    """

    required_stream_modes: ClassVar[tuple[str, ...]] = ()
    """Modes that it needs. Only `checkpoints` and `debug` are not produced unless asked for."""
    before_builtins: ClassVar[bool] = False
    """Makes it a filter, which runs before every projection and can change or drop events.

    A filter sees each event once, in the instance of the graph that the event comes from.
    """
    supports_sync: ClassVar[bool] = False
    """Lets a sync run read its channels. Its hooks still run on the event loop."""
    requires_async: ClassVar[bool] = False
    """Makes a sync run refuse it, unless `supports_sync` is set."""
    _native: ClassVar[bool] = False
    """Also offer the projections as `run.<key>`."""

    routed_methods: Collection[str] | None = None
    """If set, `process` gets only events of these methods. Others then cost it nothing."""
    routed_depth: int | None = None
    """If set, `process` gets only events from up to this many levels down. 0 is its own graph."""

    _anabranch_emitter: Emitter | None = None

    def __init__(self, scope: Namespace = ()) -> None:
        self.scope = scope
        """The namespace of this instance's graph."""

    @abstractmethod
    def init(self) -> dict[str, Any]:
        """Make the projections, and return them by key. Each becomes `run.extensions[key]`.

        A key that another transformer has taken is a `ValueError`.
        """

    def on_register(self, emitter: Emitter) -> None:  # noqa: B027
        """Called once, after `init`. Keep `emitter` if you will add events."""

    def prepare_context(self) -> None:  # noqa: B027
        """Set context variables for the graph's nodes, such as those of a logger or a tracer.

        It is called in the task that runs the graph, before its first node.
        """

    def process(self, event: ProtocolEvent) -> bool:
        """See an event of this instance's graph, or of one below it.

        Returns:
            False to keep the event out of this graph's raw log. A filter's False drops it
            everywhere.
        """
        raise NotImplementedError(f"{type(self).__name__} must override process() or aprocess().")

    async def aprocess(self, event: ProtocolEvent) -> bool:
        """`process`, for when it must await. All later events wait, so prefer `schedule`."""
        return self.process(event)

    def finalize(self) -> None:  # noqa: B027
        """Called when the graph has completed or paused, and scheduled tasks have finished."""

    async def afinalize(self) -> None:
        """Like `finalize`, when it must await."""
        self.finalize()

    def fail(self, err: BaseException) -> None:  # noqa: B027
        """Called when the graph has failed or was stopped, and scheduled tasks are cancelled."""

    async def afail(self, err: BaseException) -> None:
        """Like `fail`, when it must await. It is shielded from cancellation, so it must return."""
        self.fail(err)

    def schedule[T](
        self, coro: Coroutine[Any, Any, T], on_error: OnError = "log"
    ) -> TaskHandle[T | None]:
        """Start a task that belongs to the run. Events keep flowing while it runs.

        The graph's end waits for the task. If the graph fails or is stopped, the task is cancelled.

        Args:
            coro: The coroutine to run.
            on_error: What its exception does. `"log"` logs it to the `anabranch` logger, and
                `"raise"` fails the run at once.

        Returns:
            anyio's handle on the task.

        Raises:
            RuntimeError: It was called before `init`, or after the transformer's ending.
        """
        if self._anabranch_emitter is None:
            coro.close()
            raise RuntimeError(
                f"{type(self).__name__}.schedule() works only while its run lasts: "
                "from init() until finalize() or fail()."
            )
        return self._anabranch_emitter.schedule(coro, on_error)


type TransformerFactory = Callable[[Namespace], StreamTransformer]
"""Builds a transformer from the namespace of its graph. A transformer's class is one.

To pass arguments of your own, use a function: `lambda scope: Counter(scope, limit=3)`.
"""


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
