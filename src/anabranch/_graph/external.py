"""The base of a graph that some other engine runs."""

from abc import abstractmethod
from collections.abc import AsyncIterable, Collection, Sequence
from typing import Any

from anabranch._engine.commands import RunConfig
from anabranch._graph.streamable import Streamable
from anabranch._protocol.events import StreamPart
from anabranch._protocol.sink import Outcome, ScopeInfo, Sink, Source
from anabranch._protocol.snapshot import snapshot
from anabranch._stream.parts import feed_parts
from anabranch._stream.run import StateT
from anabranch._stream.transformer import TransformerFactory, check_factories
from anabranch._sync.handles import run_sync


class ExternalGraph(Streamable[StateT]):
    """Define `parts`, and get `stream` and `stream_events` in all their versions."""

    snapshot = staticmethod(snapshot)
    """For a source that reads ahead: copy a state before its engine can edit it."""

    def __init__(
        self,
        *,
        name: str | None = None,
        output_keys: Collection[str] | None = None,
        stream_transformers: Sequence[TransformerFactory] | None = None,
    ) -> None:
        self.name = name
        transformers = check_factories(stream_transformers, "stream_transformers")
        self._info = ScopeInfo((), name, None, output_keys, transformers)

    @abstractmethod
    def parts(self, input: Any, config: Any, modes: Collection[str]) -> AsyncIterable[StreamPart]:
        """One run, as v2 stream parts of at least these modes. It is closed when the run stops."""

    async def ainvoke(self, input: Any, config: Any = None) -> StateT:
        """Run to the end or to a pause, and return the output."""
        async with self.stream_events(input, config) as run:
            return await run.output

    def invoke(self, input: Any, config: Any = None) -> StateT:
        """`ainvoke`, for sync code."""
        return run_sync(self.ainvoke, input, config)

    def _source(self, input: Any, config: RunConfig | None) -> Source:
        async def source(sink: Sink) -> Outcome:
            return await feed_parts(self.parts(input, config, sink.modes), sink)

        return source
