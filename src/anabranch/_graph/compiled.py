"""`StateGraph`, and the compiled graph that users run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from anabranch._engine.blueprint import Breakpoints
from anabranch._engine.builder import GraphBuilder
from anabranch._engine.execution import BlueprintGraph
from anabranch._engine.snapshots import StateSnapshot
from anabranch._graph.interface import NO_THREADS, Graph
from anabranch._protocol.commands import RunConfig, merge_config
from anabranch._protocol.errors import CheckpointError
from anabranch._stream.transformer import TransformerFactory, check_factories
lazy from anabranch._engine.drawing import draw_mermaid
lazy from anabranch._engine.store import Threads
lazy from anabranch._sync.portal import find_loop
lazy from anabranch.checkpoint import InMemorySaver, Saver, SqliteSaver


class CompiledGraph[StateT](BlueprintGraph, Graph[StateT]):
    """The `Graph` that `StateGraph.compile()` makes. One can serve any number of runs at once."""

    keeps_old_pauses = True

    @property
    def input_keys(self) -> tuple[str, ...]:
        return tuple(self._blueprint.input_keys)

    @property
    def output_keys(self) -> tuple[str, ...]:
        return tuple(self._blueprint.output_keys)

    @property
    def storage(self) -> Literal["none", "memory", "lasting"]:
        if self.checkpointer is None:
            return "none"
        return "memory" if isinstance(self.checkpointer, InMemorySaver) else "lasting"

    def invoke(self, input: Any, config: RunConfig | None = None, *, context: Any = None) -> StateT:
        """`ainvoke`, for sync code. A plain node that is alone in its step runs on this thread."""
        return find_loop().wait_helping(partial(self.ainvoke, input, config, context=context))

    async def aget_state(self, config: RunConfig, *, subgraphs: bool = False) -> StateSnapshot:
        return await self._stored().state(merge_config(None, config), subgraphs=subgraphs)

    async def load_history(
        self, config: RunConfig, before: RunConfig | None, limit: int | None
    ) -> Iterator[StateSnapshot]:
        return islice(await self._stored().history(merge_config(None, config), before), limit)

    async def aupdate_state(
        self, config: RunConfig, values: Any, as_node: str | None = None, *, context: Any = None
    ) -> RunConfig:
        return await self._stored().update(
            merge_config(None, config), values, as_node, self.with_context(context).context
        )

    async def arecover(self, config: RunConfig, *, repeat_all: bool = False) -> bool:
        return await self._stored().recover(merge_config(None, config), repeat_all=repeat_all)

    async def asettle(self, config: RunConfig) -> None:
        await self._stored().settle(merge_config(None, config))

    async def adelete_thread(self, thread_id: str) -> None:
        await self._stored().saver.adelete_thread(thread_id)

    def with_checkpointer(self, checkpointer: Saver | None) -> Self:
        changed = type(self)(self._blueprint, self.name, self.stream_transformers, checkpointer)
        changed.context, changed.control = self.context, self.control
        return changed

    @contextmanager
    def with_database(self, path: str) -> Iterator[Self]:
        with SqliteSaver(path) as saver:
            yield self.with_checkpointer(saver)

    def without_threads(self) -> Self:
        return self.with_checkpointer(InMemorySaver())  # without any, it could not pause

    def draw_mermaid(self) -> str:
        """The graph and its subgraphs as a Mermaid flowchart."""
        return draw_mermaid(self._blueprint)

    def _stored(self) -> Threads:
        if self._threads is None:
            raise CheckpointError(NO_THREADS)
        return self._threads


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
        *,
        context_schema: type | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self: StateGraph[dict[str, Any]],
        schema: type,
        input_schema: type | None = None,
        output_schema: type | None = None,
        *,
        context_schema: type | None = None,
    ) -> None: ...

    def __init__(
        self,
        schema: type,
        input_schema: type | None = None,
        output_schema: type | None = None,
        *,
        context_schema: type | None = None,
    ) -> None:
        super().__init__(schema, input_schema, output_schema, context_schema=context_schema)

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
