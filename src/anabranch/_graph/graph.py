"""`StateGraph`, and the compiled graph that users run."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, overload

from anabranch._engine.blueprint import Breakpoints
from anabranch._engine.builder import GraphBuilder
from anabranch._engine.commands import RunConfig
from anabranch._graph.session import open_run
from anabranch._graph.streamable import Streamable
from anabranch._graph.threads import ThreadMethods
from anabranch._protocol.sink import Outcome, Sink, Source
from anabranch._stream.limits import Limits
from anabranch._stream.transformer import TransformerFactory, check_factories
lazy from anabranch._engine.drawing import draw_mermaid
lazy from anabranch._sync.portal import find_loop

if TYPE_CHECKING:
    from anabranch.checkpoint import Saver


class CompiledGraph[StateT](ThreadMethods, Streamable[StateT]):
    """Made by `StateGraph.compile()`. One can serve any number of runs at once."""

    async def ainvoke(self, input: Any, config: RunConfig | None = None) -> StateT:
        """Run to the end or to a pause, and return the state."""
        state: StateT = await super().ainvoke(input, config)
        return state

    def invoke(self, input: Any, config: RunConfig | None = None) -> StateT:
        """`ainvoke`, for sync code. A plain node that is alone in its step runs on this thread."""
        return find_loop().wait_helping(partial(self.ainvoke, input, config))

    @property
    def input_keys(self) -> tuple[str, ...]:
        return tuple(self._blueprint.input_keys)

    @property
    def output_keys(self) -> tuple[str, ...]:
        return tuple(self._blueprint.output_keys)

    @property
    def stream_transformers(self) -> tuple[TransformerFactory, ...]:
        """Those given to `compile`."""
        return self._info.transformers

    def with_checkpointer(self, checkpointer: Saver | None) -> Self:
        """A copy that keeps its threads in this saver, or with None keeps none."""
        return type(self)(self._blueprint, self.name, self.stream_transformers, checkpointer)

    def draw_mermaid(self) -> str:
        """The graph and its subgraphs as a Mermaid flowchart."""
        return draw_mermaid(self._blueprint)

    def _source(self, input: Any, config: RunConfig | None) -> Source:
        return partial(self._execute, input, config)

    async def _execute_watched(self, input: Any, config: RunConfig | None) -> Outcome:
        outcomes: list[Outcome] = []

        async def source(sink: Sink) -> Outcome:
            outcomes.append(await self._execute(input, config, sink))
            return outcomes[0]

        async with open_run(source, self._info, None, Limits(keep=0), "") as run:
            await run.output
        return outcomes[0]  # as the graph left it, whatever a filter made of the output


class StateGraph[StateT](GraphBuilder):
    """Builds a graph over a `TypedDict`, dataclass or pydantic model.

    Nodes get an instance of the schema. Snapshots and the output are always dicts.
    """

    @overload
    def __init__[TypedDictT: Mapping[str, object]](
        self: StateGraph[TypedDictT],
        schema: type[TypedDictT],
        input_schema: type | None = None,
        output_schema: type | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self: StateGraph[dict[str, Any]],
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
        checkpointer: Saver | None = None,
        *,
        interrupt_before: Breakpoints = None,
        interrupt_after: Breakpoints = None,
        stream_transformers: Sequence[TransformerFactory] | None = None,
        name: str | None = None,
    ) -> CompiledGraph[StateT]:
        """Check the graph. Later changes to the builder do not reach the result."""
        transformers = check_factories(stream_transformers, "stream_transformers")
        blueprint = self._blueprint()
        blueprint.set_breakpoints(interrupt_before, interrupt_after)
        return CompiledGraph(blueprint, name, transformers, checkpointer)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.removeprefix("a") in ("invoke", "stream", "stream_events"):
                raise AttributeError(f"A builder has no {name}(). Call .compile() on it first.")
            return object.__getattribute__(self, name)
