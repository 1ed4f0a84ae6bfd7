"""`StateGraph`, and the compiled graph that users run."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from anabranch._engine.blueprint import Breakpoints
from anabranch._engine.builder import GraphBuilder
from anabranch._engine.execution import BlueprintGraph
from anabranch._engine.snapshots import StateSnapshot
from anabranch._graph.interface import NO_THREADS, Graph
from anabranch._graph.outline import GraphOutline, outline_of
from anabranch._graph.signatures import AnyState, BuiltinProjection, Context
from anabranch._protocol.commands import RunConfig, merge_config
from anabranch._protocol.errors import CheckpointError
lazy from anabranch._engine.drawing import draw_mermaid
lazy from anabranch._engine.store import StoredThreads
lazy from anabranch._stream.transformer import TransformerFactory, check_factories
lazy from anabranch._sync.portal import find_loop
lazy from anabranch.checkpoint import InMemorySaver, Saver, SqliteSaver


class CompiledGraph[StateT, ContextT = Any, InputT = Any, NameT = Any](
    BlueprintGraph, Graph[StateT, ContextT, InputT, NameT]
):
    """The `Graph` that `StateGraph.compile()` makes. Its methods are those of `Graph`.

    One compiled graph can serve any number of runs at once, so compile once and keep the result.
    """

    keeps_old_pauses = True

    @property
    def reduced_keys(self) -> tuple[str, ...]:
        return tuple(self._blueprint.reducers)

    @property
    def tool_names(self) -> frozenset[str]:
        return self._blueprint.tool_names

    @property
    def input_keys(self) -> tuple[str, ...]:
        return tuple(self._blueprint.input_keys)

    @property
    def output_keys(self) -> tuple[str, ...]:
        return tuple(self._blueprint.output_keys)

    @property
    def node_names(self) -> tuple[str, ...]:
        return tuple(self._blueprint.nodes)

    @property
    def context_schema(self) -> type | None:
        return self._blueprint.context_schema

    @property
    def storage(self) -> Literal["none", "memory", "lasting"]:
        if self.checkpointer is None:
            return "none"
        return "memory" if isinstance(self.checkpointer, InMemorySaver) else "lasting"

    def _wait_for[T](self, run: Callable[[], Awaitable[T]]) -> T:
        return find_loop().wait_helping(run)

    async def aget_state(self, config: RunConfig, *, subgraphs: bool = False) -> StateSnapshot:
        return await self._stored().state(merge_config(None, config), subgraphs=subgraphs)

    async def load_history(
        self, config: RunConfig, before: RunConfig | None, limit: int | None
    ) -> AsyncIterator[StateSnapshot]:
        return await self._stored().history(merge_config(None, config), before, limit)

    async def afind_message(self, config: RunConfig, message_id: str) -> RunConfig:
        return await self._stored().find_message(merge_config(None, config), message_id)

    async def aupdate_state(
        self,
        config: RunConfig,
        values: Any,
        as_node: str | None = None,
        *,
        context: Context[ContextT] = None,
    ) -> RunConfig:
        return await self._stored().update(
            merge_config(None, config), values, as_node, self.with_context(context).context
        )

    async def arecover(self, config: RunConfig, *, repeat_all: bool = False) -> bool:
        return await self._stored().recover(merge_config(None, config), repeat_all=repeat_all)

    async def asettle(self, config: RunConfig) -> None:
        await self._stored().settle(merge_config(None, config))

    async def adelete_thread(self, thread_id: str) -> None:
        await self._stored().delete(str(thread_id))

    def with_checkpointer(self, checkpointer: Saver | None) -> Self:
        changed = type(self)(self._blueprint, self.name, self.stream_transformers, checkpointer)
        changed.context, changed.control = self.context, self.control
        changed.interrupt_before = self.interrupt_before
        changed.interrupt_after = self.interrupt_after
        return changed

    @contextmanager
    def with_database(self, path: str) -> Iterator[Self]:
        with SqliteSaver(path) as saver:
            yield self.with_checkpointer(saver)

    def without_threads(self) -> Self:
        return self.with_checkpointer(InMemorySaver())  # without any, it could not pause

    def outline(self) -> GraphOutline:
        return outline_of(self._blueprint)

    def draw_mermaid(self) -> str:
        """The graph and its subgraphs as a Mermaid flowchart."""
        return draw_mermaid(self._blueprint)

    def _stored(self) -> StoredThreads:
        if self._threads is None:
            raise CheckpointError(NO_THREADS)
        return self._threads


class StateGraph[StateT, ContextT = Any, InputT = Any, NameT = Any, NodeT = Any](
    GraphBuilder[NodeT]
):
    """Builds a graph: add nodes and edges, then call `compile()`.

    Each method that adds something returns the builder, so calls can be chained.

    ```python
    builder = StateGraph(MessagesState).add_node(chat).add_edge(START, "chat")
    graph = builder.compile()
    ```

    Args:
        schema: The class of the state: a `TypedDict`, a dataclass or a pydantic model. Nodes get an
            instance of it, but snapshots and the output are always dicts. Give a key a reducer with
            `Annotated`, directly or through a `type` alias. A key's own type and its reducer must
            exist at run time. Names inside the type, such as `Doc` in `list[Doc]`, need not.
        input_schema: The keys that an input may set, by default those of `schema`. Other keys are
            ignored, but an input that has only other keys is an error.
        output_schema: The keys that the output has, by default those of `schema`. When the graph is
            a subgraph, its `values` and `updates` show only these too.
        context_schema: The class of a run's `context=`. A dict is made into this class. With no
            context, nodes get the class's defaults if every field has one, and otherwise None.
        strict_types: Have a type checker hold each node and input to its schema, and the names in
            `interleave` to those of the built-in projections. It changes nothing at run time.

    Raises:
        InvalidGraphError: Two schemas give one key different reducers.
    """

    @overload
    def __init__[S: Mapping[str, object], C = Any](
        self: StateGraph[S, C, AnyState, str, Any],
        schema: type[S],
        input_schema: type | None = None,
        output_schema: type | None = None,
        *,
        context_schema: type[C] | None = None,
        strict_types: Literal[False] = False,
    ) -> None: ...

    @overload
    def __init__[C = Any](
        self: StateGraph[dict[str, Any], C, AnyState, str, Any],
        schema: type,
        input_schema: type | None = None,
        output_schema: type | None = None,
        *,
        context_schema: type[C] | None = None,
        strict_types: Literal[False] = False,
    ) -> None: ...

    @overload
    def __init__[S: Mapping[str, object], C = Any](
        self: StateGraph[S, C, S, BuiltinProjection, S],
        schema: type[S],
        input_schema: None = None,
        output_schema: type | None = None,
        *,
        context_schema: type[C] | None = None,
        strict_types: Literal[True],
    ) -> None: ...

    @overload
    def __init__[S: Mapping[str, object], I, C = Any](
        self: StateGraph[S, C, I, BuiltinProjection, S],
        schema: type[S],
        input_schema: type[I],
        output_schema: type | None = None,
        *,
        context_schema: type[C] | None = None,
        strict_types: Literal[True],
    ) -> None: ...

    @overload
    def __init__[S, C = Any](
        self: StateGraph[dict[str, Any], C, S, BuiltinProjection, S],
        schema: type[S],
        input_schema: None = None,
        output_schema: type | None = None,
        *,
        context_schema: type[C] | None = None,
        strict_types: Literal[True],
    ) -> None: ...

    @overload
    def __init__[S, I, C = Any](
        self: StateGraph[dict[str, Any], C, I, BuiltinProjection, S],
        schema: type[S],
        input_schema: type[I],
        output_schema: type | None = None,
        *,
        context_schema: type[C] | None = None,
        strict_types: Literal[True],
    ) -> None: ...

    def __init__(
        self,
        schema: type,
        input_schema: type | None = None,
        output_schema: type | None = None,
        *,
        context_schema: type | None = None,
        strict_types: bool = False,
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
    ) -> CompiledGraph[StateT, ContextT, InputT, NameT]:
        """Check the graph, and return it ready to run.

        Later changes to the builder do not reach the result.

        ```python
        graph = builder.compile(checkpointer=SqliteSaver("threads.db"))
        graph.invoke({"messages": ["Hi"]}, {"configurable": {"thread_id": "ada"}})
        ```

        Args:
            checkpointer: A saver from `anabranch.checkpoint`, which stores the state after each
                step. Every call then needs a `thread_id` in its config, and starts from the state
                that this thread has. Without a checkpointer, each run starts empty, and cannot
                pause or be carried on. A subgraph needs none, as it is stored with its caller.
            interrupt_before: Breakpoints: runs pause before these nodes, or before every node for
                `"*"`. Carry on with `None` as the input. It needs a checkpointer.
            interrupt_after: The same, but runs pause after these nodes.
            stream_transformers: Transformer classes or factories that take part in every run.
            name: The graph's name in events, and its default name as a node.

        Raises:
            InvalidGraphError: No edge leaves `START`, or an edge or a breakpoint names no node.
            TypeError: `checkpointer` is not a `Saver`.
        """
        transformers = check_factories(stream_transformers, "stream_transformers")
        blueprint = self._blueprint()
        blueprint.set_breakpoints(interrupt_before, interrupt_after)
        return CompiledGraph(blueprint, name, transformers, checkpointer)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.removeprefix("a") in ("invoke", "stream", "stream_events"):
                raise AttributeError(f"A builder has no {name}(). Call .compile() on it first.")
            return object.__getattribute__(self, name)
