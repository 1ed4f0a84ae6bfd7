"""`StateGraph`, and the compiled graph that users run."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Generic, Literal, TypeVar, overload

from anabranch._engine.builder import GraphBuilder
from anabranch._engine.commands import RunConfig
from anabranch._engine.execution import Graph
from anabranch._graph.session import RunContext, open_chunks, open_run
from anabranch._protocol.events import StreamMode
from anabranch._stream.limits import Limits
from anabranch._stream.reader import Reader
from anabranch._stream.run import StateT
from anabranch._stream.transformer import TransformerFactory, check_factories
from anabranch._sync.handles import SyncRun, run_sync
from anabranch._transformers.chunks import ChunkFormat
from anabranch._transformers.run import Run

TypedDictT = TypeVar("TypedDictT", bound=Mapping[str, object])


class CompiledGraph(Graph, Generic[StateT]):
    """Made by `StateGraph.compile()`. One can serve any number of runs at once."""

    async def ainvoke(self, input: Any, config: RunConfig | None = None) -> StateT:
        """Run to the end, and return the final state."""
        state: StateT = await super().ainvoke(input, config)
        return state

    def invoke(self, input: Any, config: RunConfig | None = None) -> StateT:
        """`ainvoke`, for sync code."""
        return run_sync(self.ainvoke, input, config)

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
        return open_chunks(partial(self._execute, input, config), self._info, chunks, limits)

    def stream_events(
        self,
        input: Any,
        config: RunConfig | None = None,
        *,
        transformers: Sequence[TransformerFactory] | None = None,
        limits: Limits | None = None,
        version: Literal["v3"] = "v3",
        stream_mode: None = None,
        subgraphs: None = None,
    ) -> RunContext[Run[StateT], SyncRun[StateT]]:
        """A context manager over a run and its projections."""
        if stream_mode is not None or subgraphs is not None:
            raise TypeError(
                "stream_events() takes no stream_mode or subgraphs: the run has them all. "
                "Read the projection that you want, or use graph.stream()."
            )
        if version != "v3":
            raise ValueError(f"stream_events() takes version='v3', not {version!r}.")
        source = partial(self._execute, input, config)
        return open_run(source, self._info, transformers, limits, "graph.stream_events(...) as run")


class StateGraph(GraphBuilder, Generic[StateT]):
    """Builds a graph over a `TypedDict`, dataclass or pydantic model.

    Nodes get an instance of the schema. Snapshots and the output are always dicts.
    """

    @overload
    def __init__(
        self: "StateGraph[TypedDictT]",
        schema: type[TypedDictT],
        input_schema: type | None = None,
        output_schema: type | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self: "StateGraph[dict[str, Any]]",
        schema: type,
        input_schema: type | None = None,
        output_schema: type | None = None,
    ) -> None: ...

    def __init__(
        self, schema: type, input_schema: type | None = None, output_schema: type | None = None
    ) -> None:
        super().__init__(schema, input_schema, output_schema)

    def compile(
        self,
        *,
        stream_transformers: Sequence[TransformerFactory] | None = None,
        name: str | None = None,
    ) -> CompiledGraph[StateT]:
        """Check the graph. Later changes to the builder do not reach the result."""
        transformers = check_factories(stream_transformers, "stream_transformers")
        return CompiledGraph(self._blueprint(), name, transformers)
