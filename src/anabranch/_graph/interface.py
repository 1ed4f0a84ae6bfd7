"""`Graph`: all that a caller may ask of a graph, whichever engine runs it.

An engine defines one run, as `_execute`, and the async methods on stored threads. The ways to
read a run, and every sync method, are written here once. The defaults store nothing.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, cast, overload

from anabranch._engine.add_messages import has_message
from anabranch._engine.blueprint import Breakpoints, read_breakpoints
from anabranch._engine.execution import Invocable
from anabranch._engine.snapshots import StateSnapshot
from anabranch._graph.outline import GraphOutline
from anabranch._graph.signatures import Context, Input
from anabranch._protocol.commands import RunConfig
from anabranch._protocol.control import RunControl
from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.events import StreamMode
from anabranch._protocol.sink import Outcome, Sink, Source
lazy from anabranch._graph.session import RunContext, open_chunks, open_flat, open_run
lazy from anabranch._stream.limits import Limits
lazy from anabranch._stream.reader import Reader
lazy from anabranch._stream.transformer import TransformerFactory
lazy from anabranch._sync.handles import SyncRun
lazy from anabranch._sync.portal import run_sync
lazy from anabranch._transformers.chunks import ChunkFormat
lazy from anabranch._transformers.run import Run

if TYPE_CHECKING:
    from anabranch._transformers.flat_events import FlatEvent
    from anabranch.checkpoint import Saver

NO_THREADS = "This graph has no threads: give compile() a checkpointer."

type _States = Iterator[StateSnapshot] | AsyncIterator[StateSnapshot]


class Graph[StateT, ContextT = Any, InputT = Any, NameT = Any](Invocable):
    """Any graph that can be run, served or added as a node.

    `StateGraph.compile()` and `from_langgraph()` each give one. For an engine of your own,
    subclass `ExternalGraph`. Its type parameters are those of its output, its `context=`, its input
    and the names that a run's `interleave` takes.
    """

    config: Mapping[str, Any] = frozendict()
    """The config that its runs start from. A server lets no client raise the limits in it."""
    checkpointer: Saver | None = None
    """The saver from `anabranch.checkpoint` that has its threads, if one does."""
    storage_format: str | None = None
    """The name of an engine that stores threads only in savers of its own."""
    keeps_old_pauses = False
    """Whether a fork can answer any of the pauses that a step has had, and not just the last."""

    @property
    def input_keys(self) -> tuple[str, ...] | None:
        """The keys that an input may have, or None if the graph does not say."""
        return None

    @property
    def reduced_keys(self) -> tuple[str, ...]:
        """The keys whose reducers combine a write with what they hold."""
        return ()

    @property
    def tool_names(self) -> frozenset[str]:
        """The tools of its `ToolNode`s, and of those in graphs that are its nodes."""
        return frozenset()

    @property
    def output_keys(self) -> tuple[str, ...] | None:
        """The keys of the output, or None if the graph does not say. All others are private."""
        return None if (keys := self._info.output_keys) is None else tuple(keys)

    @property
    def node_names(self) -> tuple[str, ...] | None:
        """The nodes that a breakpoint may name, or None if the engine has no breakpoints."""
        return None

    @property
    def context_schema(self) -> type | None:
        """The class of its runs' context, or None if the graph does not say."""
        return None

    @property
    def stream_transformers(self) -> tuple[TransformerFactory, ...]:
        """The graph's own, which take part in every run."""
        return self._info.transformers

    @property
    def storage(self) -> Literal["none", "memory", "lasting"]:
        """Whether it keeps threads, and whether they outlive the process."""
        return "none"

    async def ainvoke(
        self,
        input: Input[InputT],
        config: RunConfig | None = None,
        *,
        context: Context[ContextT] = None,
        interrupt_before: Breakpoints = None,
        interrupt_after: Breakpoints = None,
    ) -> StateT:
        """Run to the end or to a pause, and return the state, which no transformer filters."""
        graph = self.with_context(context).with_breakpoints(interrupt_before, interrupt_after)
        state: StateT = await graph._invoke(input, config, own_task=True)
        return state

    def invoke(
        self,
        input: Input[InputT],
        config: RunConfig | None = None,
        *,
        context: Context[ContextT] = None,
        interrupt_before: Breakpoints = None,
        interrupt_after: Breakpoints = None,
    ) -> StateT:
        """`ainvoke`, for sync code. Our engine runs a plain node that is alone on this thread."""
        graph = self.with_context(context).with_breakpoints(interrupt_before, interrupt_after)
        return self._wait_for(partial(graph.ainvoke, input, config))

    def _wait_for[T](self, run: Callable[[], Awaitable[T]]) -> T:
        """How `invoke` blocks. An engine that can put the caller's thread to work overrides it."""
        return run_sync(run)

    def stream(
        self,
        input: Input[InputT],
        config: RunConfig | None = None,
        *,
        stream_mode: StreamMode | Sequence[StreamMode] = "updates",
        subgraphs: bool = False,
        version: Literal["v1", "v2"] = "v1",
        limits: Limits | None = None,
        context: Context[ContextT] = None,
        interrupt_before: Breakpoints = None,
        interrupt_after: Breakpoints = None,
    ) -> RunContext[Reader[Any], Reader[Any]]:
        """A context manager over the raw chunks of the modes asked for."""
        chunks = ChunkFormat(stream_mode, subgraphs, version)
        graph = self.with_context(context).with_breakpoints(interrupt_before, interrupt_after)
        return open_chunks(graph._source(input, config), self._info, chunks, limits)

    @overload
    def stream_events(
        self,
        input: Input[InputT],
        config: RunConfig | None = None,
        *,
        transformers: Sequence[TransformerFactory] | None = None,
        limits: Limits | None = None,
        context: Context[ContextT] = None,
        interrupt_before: Breakpoints = None,
        interrupt_after: Breakpoints = None,
        version: Literal["v3"] = "v3",
    ) -> RunContext[Run[StateT, NameT], SyncRun[StateT, NameT]]: ...

    @overload
    def stream_events(
        self,
        input: Input[InputT],
        config: RunConfig | None = None,
        *,
        transformers: Sequence[TransformerFactory] | None = None,
        limits: Limits | None = None,
        context: Context[ContextT] = None,
        interrupt_before: Breakpoints = None,
        interrupt_after: Breakpoints = None,
        version: Literal["v1", "v2"],
    ) -> RunContext[Reader[FlatEvent], Reader[FlatEvent]]: ...

    def stream_events(
        self,
        input: Input[InputT],
        config: RunConfig | None = None,
        *,
        transformers: Sequence[TransformerFactory] | None = None,
        limits: Limits | None = None,
        context: Context[ContextT] = None,
        interrupt_before: Breakpoints = None,
        interrupt_after: Breakpoints = None,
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
        graph = self.with_context(context).with_breakpoints(interrupt_before, interrupt_after)
        source = graph._source(input, config)
        if version != "v3":
            return open_flat(source, self._info, transformers, limits, version)
        return open_run(source, self._info, transformers, limits, "graph.stream_events(...) as run")

    async def acheck_input(self, input: Any, config: RunConfig | None = None) -> None:
        """Raise `InvalidUpdateError` if this input would damage the thread that `config` names.

        An engine that refuses a bad input before it stores anything has nothing to check here.
        """

    async def aget_state(self, config: RunConfig, *, subgraphs: bool = False) -> StateSnapshot:
        """The thread's latest checkpoint, or the one that `checkpoint_id` names.

        With `subgraphs`, each task has the `state` of the graph that it has under way.
        """
        raise CheckpointError(NO_THREADS)

    def aget_state_history(
        self, config: RunConfig, *, before: RunConfig | None = None, limit: int | None = None
    ) -> AsyncIterator[StateSnapshot]:
        """The thread's checkpoints, newest first."""
        return _History(partial(self.load_history, config, before, limit))

    async def load_history(
        self, config: RunConfig, before: RunConfig | None, limit: int | None
    ) -> _States:
        """What an engine defines to get `aget_state_history` and `get_state_history`.

        An engine that reads a page at a time returns an async iterator.
        """
        raise CheckpointError(NO_THREADS)

    async def afind_message(self, config: RunConfig, message_id: str) -> RunConfig:
        """The checkpoint at which a message joined the key `messages`: an edit forks before it.

        It is the one that `config` names, or an ancestor. If that one lacks the message, the result
        names it.
        """
        found, at = config, cast("RunConfig | None", config)
        while at is not None:
            state = await self.aget_state(at)
            if not has_message(state.values.get("messages"), message_id):
                break
            found, at = state.config, state.parent_config
        return found

    async def aupdate_state(
        self,
        config: RunConfig,
        values: Any,
        as_node: str | None = None,
        *,
        context: Context[ContextT] = None,
    ) -> RunConfig:
        """Write `values` through the reducers, as a new checkpoint. Returns its config."""
        raise CheckpointError(NO_THREADS)

    async def arecover(self, config: RunConfig, *, repeat_all: bool = False) -> bool:
        """After a crash, prepare a thread to be carried on with `None`, if that is safe.

        It is if each unfinished node has a `RetryPolicy` or is a `ToolNode`, or with `repeat_all`.
        Tool calls that had started are then reported to the model as in doubt, and not repeated.
        False if it is not safe, and then the thread is unchanged.
        """
        return False

    async def asettle(self, config: RunConfig) -> None:
        """Make history of a thread's unfinished step, as a new input would, and run nothing."""
        raise CheckpointError(NO_THREADS)

    async def afork(self, config: RunConfig) -> RunConfig:
        """Make a copy of the checkpoint that `config` names the thread's latest, and give that."""
        return await self.aupdate_state(config, None)

    async def acopy_thread(self, thread_id: str, new_id: str) -> None:
        """Give a thread that has nothing stored all of another's checkpoints and pauses."""
        if (saver := self.checkpointer) is None:
            raise CheckpointError(NO_THREADS)
        async with saver.claim(new_id) as claim:
            for record in await saver.read(thread_id, history=True):
                await claim.append(record)

    async def adelete_thread(self, thread_id: str) -> None:
        """Forget all of a thread's checkpoints."""
        raise CheckpointError(NO_THREADS)

    def get_state(self, config: RunConfig, *, subgraphs: bool = False) -> StateSnapshot:
        """`aget_state`, for sync code."""
        return run_sync(self.aget_state, config, subgraphs=subgraphs)

    def get_state_history(
        self, config: RunConfig, *, before: RunConfig | None = None, limit: int | None = None
    ) -> Iterator[StateSnapshot]:
        """`aget_state_history`, for sync code."""
        states = run_sync(self.load_history, config, before, limit)
        if isinstance(states, AsyncIterator):
            following: Callable[[], Any] = partial(run_sync, anext, states, None)
            return iter(following, None)
        return states

    def update_state(
        self,
        config: RunConfig,
        values: Any,
        as_node: str | None = None,
        *,
        context: Context[ContextT] = None,
    ) -> RunConfig:
        """`aupdate_state`, for sync code."""
        return run_sync(self.aupdate_state, config, values, as_node, context=context)

    def delete_thread(self, thread_id: str) -> None:
        """`adelete_thread`, for sync code."""
        run_sync(self.adelete_thread, thread_id)

    def with_context(self, context: Context[ContextT]) -> Self:
        """A copy whose runs get this as `runtime.context`. With None, the graph itself."""
        if context is None:
            return self
        changed = copy(self)
        changed.context = context
        return changed

    def with_breakpoints(self, before: Breakpoints = None, after: Breakpoints = None) -> Self:
        """A copy whose runs pause before or after these nodes, or every node for `"*"`.

        Each list that is not empty stands in for the one that the graph was compiled with.
        """
        if not (before or after):
            return self
        if (nodes := self.node_names) is None:
            raise TypeError(f"A {type(self).__name__} takes no breakpoints.")
        changed = copy(self)
        if before:
            changed.interrupt_before = read_breakpoints(before, nodes, "interrupt_before")
        if after:
            changed.interrupt_after = read_breakpoints(after, nodes, "interrupt_after")
        return changed

    def with_control(self, control: RunControl) -> Self:
        """A copy for one run, which `control` can stop at the end of a step."""
        changed = copy(self)
        changed.control = control
        return changed

    def with_checkpointer(self, checkpointer: Saver | None) -> Self:
        """A copy that keeps its threads in this saver, or with None keeps none.

        A graph that has no state to keep gives itself, and its `storage` stays `"none"`.
        """
        return self

    def with_database(self, path: str) -> AbstractContextManager[Self]:
        """A context manager over a copy that keeps its threads in this SQLite file."""
        raise CheckpointError(f"A {type(self).__name__} cannot store threads.")

    def without_threads(self) -> Self:
        """A copy for one run, which may end in a pause but leaves nothing stored."""
        return self.with_checkpointer(None)

    def outline(self) -> GraphOutline:
        """Its nodes, edges, subgraphs and schemas, as far as its engine tells them."""
        return GraphOutline()

    def draw_mermaid(self) -> str:
        """The graph as a Mermaid flowchart."""
        raise NotImplementedError(f"A {type(self).__name__} has no draw_mermaid() to draw it with.")

    def _source(self, input: Any, config: RunConfig | None) -> Source:
        """One run, not yet started."""
        return partial(self._execute, input, config)

    async def _execute_watched(self, input: Any, config: RunConfig | None) -> Outcome:
        outcomes: list[Outcome] = []

        async def source(sink: Sink) -> Outcome:
            outcomes.append(await self._execute(input, config, sink))
            return outcomes[0]

        async with open_run(source, self._info, None, Limits(keep=0), "") as run:
            await run.output
        return outcomes[0]  # as the graph left it, whatever a filter made of the output

    if not TYPE_CHECKING:  # so that a misspelt name fails the type checker

        def __getattr__(self, name):
            if name in ("astream", "astream_events"):
                raise AttributeError(f"For {name}(), write `async with graph.{name[1:]}(...)`.")
            return object.__getattribute__(self, name)


class _History(AsyncIterator[StateSnapshot]):
    """A class, so that leaving a loop over it early needs no cleaning up."""

    def __init__(self, load: Callable[[], Awaitable[_States]]) -> None:
        self._load = load
        self._states: _States | None = None

    async def __anext__(self) -> StateSnapshot:
        if self._states is None:
            self._states = await self._load()
        if isinstance(self._states, AsyncIterator):
            return await anext(self._states)
        for state in self._states:
            return state
        raise StopAsyncIteration
