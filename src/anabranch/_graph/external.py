"""The base of a graph that some other engine runs."""

from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

from anabranch._emitting.context import GraphContext, TaskContext
from anabranch._emitting.place import in_other_engine
from anabranch._engine.execution import calling_node, names_own_thread
from anabranch._engine.schema import fields_of
from anabranch._engine.sinks import Unwatched
from anabranch._graph.interface import Graph
from anabranch._protocol.deadline import demand
from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.events import Namespace, StreamPart
from anabranch._protocol.interrupts import INTERRUPT, as_output
from anabranch._protocol.place import Place
from anabranch._protocol.sink import Outcome, ScopeInfo, Sink, Source
from anabranch._protocol.snapshot import snapshot
from anabranch._stream.parts import PartFeeder, feed_all, run_producer
from anabranch._stream.transformer import TransformerFactory, check_factories
lazy from anabranch._sync.portal import run_sync


class ExternalGraph[StateT](Graph[StateT]):
    """The base class of a `Graph` that some other engine runs.

    Define `parts` or `produce`, and the graph can be streamed, served and added as a node. If your
    engine stores threads, also define `storage` and the async methods on threads.

    ```python
    class Echo(ExternalGraph):
        async def parts(self, input, config, modes):
            yield {"type": "values", "ns": (), "data": input}
    ```

    Args:
        name: The graph's name.
        output_keys: The keys of the state that a run's output keeps. By default, all.
        stream_transformers: Transformers that take part in every run.
        started_at: The time of a run's first event, in milliseconds, if that is not now.
    """

    snapshot = staticmethod(snapshot)
    """Copies a state and the containers directly in it, before your engine can edit them."""

    @staticmethod
    def run_sync[T](function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """For sync methods of your own: block until `await function(*args)` returns."""
        return run_sync(function, *args)

    def __init__(
        self,
        *,
        name: str | None = None,
        output_keys: Collection[str] | None = None,
        stream_transformers: Sequence[TransformerFactory] | None = None,
        started_at: int | None = None,
    ) -> None:
        self.name = name
        transformers = check_factories(stream_transformers, "stream_transformers")
        self._info = ScopeInfo((), name, None, output_keys, transformers, started_at)

    def parts(self, input: Any, config: Any, modes: Collection[str]) -> AsyncIterable[StreamPart]:
        """Define it to give one run's `StreamPart`s. It is closed when the run stops.

        Args:
            input: The run's input.
            config: The run's config, which may be None.
            modes: The types of part that are needed. It may give others too.
        """
        raise NotImplementedError(f"{type(self).__name__} must define parts() or produce().")

    async def produce(self, input: Any, config: Any, feeder: PartFeeder) -> None:
        """Define it in place of `parts`, if your engine pushes its events. It lasts for one run.

        ```python
        if feeder.feed(part):
            await feeder.ready()
        ```
        """
        await feed_all(self.parts(input, config, feeder.modes), feeder)

    def current_place(self) -> Place | None:
        """Override it to tell `current_place()` which of your engine's nodes is calling."""
        return None

    async def _produce(
        self, input: Any, config: Any, prefix: Namespace, feeder: PartFeeder
    ) -> None:
        with in_other_engine(self.current_place, prefix):
            await self.produce(input, config, feeder)

    def for_node(self, input: Mapping[str, Any], output: Any) -> Any:
        """Override it to change the `output` that a calling node gets, as to undo a conversion."""
        return output

    def _as_node(self, input: Any) -> Awaitable[Any]:
        if (fields := fields_of(input)) is not None:  # the argument of a `Send` can be anything
            keys = self.input_keys
            input = snapshot({k: v for k, v in fields.items() if keys is None or k in keys})
        return super()._as_node(input)

    def _source(self, input: Any, config: Any) -> Source:
        async def source(sink: Sink) -> Outcome:
            if calling_node() is not None:
                return await self._execute(input, config, sink)
            return await run_producer(partial(self._produce, input, config, ()), sink)

        return source

    async def _execute(self, input: Any, config: Any, sink: Sink | None) -> Outcome:
        if (caller := calling_node()) is None:
            return await self._feed(input, config, _Relay(sink or Unwatched(), (), set()))
        if not isinstance(config, Mapping | None):
            raise TypeError(f"config is a dict, not {type(config).__name__}.")
        run = partial(self._run_below, caller, input, config or {}, watched=sink is not None)
        return await self._as_subgraph(caller, caller.graph.config, sink, run)

    async def _feed(self, input: Any, config: Any, relay: _Relay) -> Outcome:
        def produce(feeder: PartFeeder) -> Awaitable[None]:
            feeder.watched = relay.watched
            return self._produce(input, config, relay.prefix, feeder)

        sink: Any = relay
        outcome = await run_producer(produce, sink)
        if outcome.error is not None:
            raise outcome.error
        if relay.interrupts and not isinstance(outcome.output, dict):
            outcome = outcome._replace(output={})  # so that there is a place for them
        return outcome._replace(interrupts=tuple(relay.interrupts))

    async def _run_below(
        self, caller: TaskContext, input: Any, given: Any, context: GraphContext, *, watched: bool
    ) -> Outcome:
        """The caller's saver cannot hold this engine's state, so only a thread of its own lasts."""
        own = given.get("configurable") or {}
        graph = copy(self if own.get("thread_id") is not None else self.without_threads())
        graph.context = context.dependencies
        if (keys := self.output_keys) is not None:
            public = [key for key in keys if key not in context.private_keys]
            graph._info = graph._info._replace(output_keys=public)
        configurable = {**context.config["configurable"], **own}
        if not names_own_thread(caller, given) or "checkpoint_id" not in own:
            configurable.pop("checkpoint_id", None)  # it is one of the caller's
        config = {**context.config, **given, "configurable": configurable}
        shown = set(_ids_in(input))
        relay = _Relay(context.sink, context.namespace, replies := set[str]())
        relay.keys = None if watched else keys
        outcome = await graph._feed(input, config, relay)
        if outcome.status == "interrupted" and not (
            graph.storage != "none" and names_own_thread(caller, given)
        ):
            raise CheckpointError(
                f"The graph in node {caller.node!r} paused, but another engine runs it, so this "
                "run cannot resume it. Call interrupt() in a node of the outer graph. Or give it a "
                "checkpointer, call it with a thread_id of its own, and read '__interrupt__'."
            )
        if replies:  # it streams its own, and may store one under another id than it streamed
            shown.update(replies, _ids_in(outcome.output))
        context.shown.update(dict.fromkeys(shown, True))
        output = as_output(outcome.output, relay.keys, ())
        return outcome._replace(output=self.for_node(fields_of(input) or {}, output))


class _Relay:
    """The sink of a graph whose result a caller awaits. It passes events on, below `prefix`."""

    keys: Collection[str] | None = None
    """The only keys of the state to pass on."""

    def __init__(self, sink: Sink, prefix: Namespace, replies: set[str]) -> None:
        self.modes = {*sink.modes, "values", "updates"}  # the output and the pauses come by these
        self.watched = bool(sink.modes)
        self.interrupts: list[Any] = []
        self._sink = sink
        self.prefix = prefix
        self._replies = replies

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sink, name)

    def ready(self) -> Awaitable[None]:
        return demand(self._sink)  # so that the wait is off a calling node's timeout

    def emit(self, method: str, data: Any, interrupts: tuple[Any, ...] | None = None) -> bool:
        if method == "messages" and data[0]["event"] == "message-start":
            self._replies.add(data[0].get("id"))
        elif method == "values":
            self.interrupts += [item for item in interrupts or () if item not in self.interrupts]
            data = as_output(data, self.keys, ())
        elif method == "updates" and self.keys is not None and INTERRUPT not in data:
            data = {node: as_output(update, self.keys, ()) for node, update in data.items()}
        return self._sink.emit(method, data, interrupts)

    def open(self, info: ScopeInfo) -> _Relay:
        sink = self._sink.open(info._replace(namespace=(*self.prefix, *info.namespace)))
        return _Relay(sink, self.prefix, self._replies)


def _ids_in(state: Any) -> list[str]:
    """Of the messages in a state, whichever library's they are."""
    values = (fields_of(state) or {}).values()
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [id for item in items if isinstance(id := getattr(item, "id", None), str)]
