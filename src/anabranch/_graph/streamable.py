"""`stream` and `stream_events`, for any graph that can be a source."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from anabranch._engine.commands import RunConfig
from anabranch._graph.session import RunContext, open_chunks, open_flat, open_run
from anabranch._protocol.events import StreamMode
from anabranch._protocol.sink import ScopeInfo, Source
from anabranch._stream.limits import Limits
from anabranch._stream.reader import Reader
from anabranch._stream.transformer import TransformerFactory
from anabranch._sync.handles import SyncRun
from anabranch._transformers.chunks import ChunkFormat
from anabranch._transformers.run import Run

if TYPE_CHECKING:
    from anabranch._transformers.flat_events import FlatEvent


class Streamable[StateT](ABC):
    """A subclass sets `_info` and defines `_source`."""

    _info: ScopeInfo

    @abstractmethod
    def _source(self, input: Any, config: RunConfig | None) -> Source:
        """One run of the graph, not yet started."""

    def stream(
        self,
        input: Any,
        config: RunConfig | None = None,
        *,
        stream_mode: StreamMode | Sequence[StreamMode] = "updates",
        subgraphs: bool = False,
        version: Literal["v1", "v2"] = "v1",
        limits: Limits | None = None,
    ) -> RunContext[Reader[Any], Reader[Any]]:
        """A context manager over the raw chunks of the modes asked for."""
        chunks = ChunkFormat(stream_mode, subgraphs, version)
        return open_chunks(self._source(input, config), self._info, chunks, limits)

    @overload
    def stream_events(
        self,
        input: Any,
        config: RunConfig | None = None,
        *,
        transformers: Sequence[TransformerFactory] | None = None,
        limits: Limits | None = None,
        version: Literal["v3"] = "v3",
    ) -> RunContext[Run[StateT], SyncRun[StateT]]: ...

    @overload
    def stream_events(
        self,
        input: Any,
        config: RunConfig | None = None,
        *,
        transformers: Sequence[TransformerFactory] | None = None,
        limits: Limits | None = None,
        version: Literal["v1", "v2"],
    ) -> RunContext[Reader[FlatEvent], Reader[FlatEvent]]: ...

    def stream_events(
        self,
        input: Any,
        config: RunConfig | None = None,
        *,
        transformers: Sequence[TransformerFactory] | None = None,
        limits: Limits | None = None,
        version: str = "v3",
        stream_mode: None = None,
        subgraphs: None = None,
    ) -> RunContext[Any, Any]:
        """A context manager over a run and its projections, or in v1 and v2 over flat events."""
        if stream_mode is not None or subgraphs is not None:
            raise TypeError(
                "stream_events() takes no stream_mode or subgraphs: the run has them all. "
                "Read the projection that you want, or use graph.stream()."
            )
        if version not in ("v1", "v2", "v3"):
            raise ValueError(f"stream_events() takes version='v1', 'v2' or 'v3', not {version!r}.")
        source = self._source(input, config)
        if version != "v3":
            return open_flat(source, self._info, transformers, limits, version)
        return open_run(source, self._info, transformers, limits, "graph.stream_events(...) as run")

    if not TYPE_CHECKING:  # so that a misspelt name fails the type checker

        def __getattr__(self, name):
            if name in ("astream", "astream_events"):
                raise AttributeError(f"For {name}(), write `async with graph.{name[1:]}(...)`.")
            return object.__getattribute__(self, name)
