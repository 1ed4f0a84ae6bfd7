"""The base of a graph that some other engine runs."""

from collections.abc import AsyncIterable, Collection, Sequence
from functools import partial
from typing import Any

from anabranch._engine.commands import RunConfig
from anabranch._graph.streamable import Streamable
from anabranch._protocol.events import StreamPart
from anabranch._protocol.sink import ScopeInfo, Source
from anabranch._protocol.snapshot import snapshot
from anabranch._stream.parts import PartFeeder, close_source, feed_all, run_producer
from anabranch._stream.transformer import TransformerFactory, check_factories
from anabranch._sync.handles import run_sync


class ExternalGraph[StateT](Streamable[StateT]):
    """Define `parts` or `produce`, and get `stream` and `stream_events` in all their versions."""

    snapshot = staticmethod(snapshot)
    """For a source that reads ahead: copy a state before its engine can edit it."""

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

    @property
    def stream_transformers(self) -> tuple[TransformerFactory, ...]:
        return self._info.transformers

    def parts(self, input: Any, config: Any, modes: Collection[str]) -> AsyncIterable[StreamPart]:
        """One run, as v2 stream parts of at least these modes. It is closed when the run stops."""
        raise NotImplementedError(f"{type(self).__name__} must define parts() or produce().")

    async def produce(self, input: Any, config: Any, feeder: PartFeeder) -> None:
        """One run, pushed: `feeder.feed(part)` each, and `await feeder.ready()` when it says so."""
        parts = aiter(self.parts(input, config, feeder.modes))
        try:
            await feed_all(parts, feeder)
        finally:
            await close_source(parts)

    async def ainvoke(self, input: Any, config: Any = None) -> StateT:
        """Run to the end or to a pause, and return the output."""
        async with self.stream_events(input, config) as run:
            return await run.output

    def invoke(self, input: Any, config: Any = None) -> StateT:
        """`ainvoke`, for sync code."""
        return run_sync(self.ainvoke, input, config)

    def _source(self, input: Any, config: RunConfig | None) -> Source:
        return partial(run_producer, partial(self.produce, input, config))
