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
    """A graph that can be run, served or added as a node, whichever engine runs it.

    `StateGraph.compile()` and `from_langgraph()` each give one. For an engine of your own, subclass
    `ExternalGraph`.

    The methods that read or change a thread raise `CheckpointError` if the graph has no
    checkpointer or the config has no `thread_id`. Those that write raise `ThreadBusy` while a run
    holds the thread.

    The type parameters are those of its output, its `context=`, its input, and the names that a
    run's `interleave` takes.
    """

    config: Mapping[str, Any] = frozendict()
    """The config that its runs start from. A server lets no client raise the limits in it."""
    checkpointer: Saver | None = None
    """The saver from `anabranch.checkpoint` that stores its threads, or None."""
    storage_format: str | None = None
    """If its engine stores threads only in savers of its own, that engine's name."""
    keeps_old_pauses = False
    """Whether a fork can answer any of the pauses that a step has had, and not just the last."""

    @property
    def input_keys(self) -> tuple[str, ...] | None:
        """The keys that an input may have, or None if the graph does not say."""
        return None

    @property
    def reduced_keys(self) -> tuple[str, ...]:
        """The state keys that have a reducer."""
        return ()

    @property
    def tool_names(self) -> frozenset[str]:
        """The names of the tools in its `ToolNode`s, and in those of graphs that are its nodes."""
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
        """The transformers that it was compiled with, which take part in every run."""
        return self._info.transformers

    @property
    def storage(self) -> Literal["none", "memory", "lasting"]:
        """Where its threads are kept: nowhere, in memory, or in a store that lasts."""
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
        """Run the graph to its end or to a pause, and return the state.

        An exception that a node raises arrives as itself.

        Args:
            input: The state keys to start with, as a dict, a dataclass or a pydantic model. On a
                stored thread they are added to its state. There, `None` carries on from the last
                step, and a `Command` can answer a pause.
            config: The thread to use, and limits on the run.
            context: What nodes get as `runtime.context`. It is never stored or streamed.
            interrupt_before: Pause before these nodes, for this call alone. See `with_breakpoints`.
            interrupt_after: Pause after these nodes, for this call alone.

        Returns:
            The output keys of the state, which no transformer filters. If the run paused with
                questions, the key `"__interrupt__"` lists them.

        Raises:
            InvalidUpdateError: The input, or a node's result, does not fit the state.
            GraphRecursionError: The run took more steps than the config's `recursion_limit`.
            CheckpointError: The thread cannot be read, stored or resumed.
        """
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
        """`ainvoke`, for sync code.

        In a `CompiledGraph`, a plain node that is alone in its step runs on the calling thread.
        """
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
        """Run the graph, and read its raw chunks from one iterator.

        `stream_events` is easier for most uses. The arguments that are not listed here are those of
        `ainvoke`.

        ```python
        async with graph.stream(input, stream_mode="updates") as chunks:
            async for update in chunks:
                print(update)
        ```

        Args:
            stream_mode: The kind of event to read, or a list of kinds. A `messages` payload is a
                message event with its metadata, not a message chunk.
            subgraphs: Include the chunks of subgraphs.
            version: In `"v1"`, a chunk is the payload, or `(mode, payload)` for a list of modes,
                and `subgraphs=True` puts the namespace in front. In `"v2"`, it is a `StreamPart`.
            limits: How far the run may get ahead of its reader.

        Returns:
            A context manager, for `async with` or `with`. Leaving it stops the run.
        """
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
        """Run the graph, and read its tokens, messages, tool calls and states as they happen.

        The arguments that are not listed here are those of `ainvoke`. Do not pass `stream_mode` or
        `subgraphs`: a run has every mode, and its subgraphs.

        ```python
        async with graph.stream_events({"messages": ["Hi"]}) as run:
            async for token in run.tokens:
                print(token.text, end="")
        ```

        Args:
            transformers: Transformer classes or factories for this run, beside the graph's own.
            limits: How far the run may get ahead of its readers, and what it keeps for late ones.
            version: With `"v1"` or `"v2"`, the block gets a reader of `FlatEvent`s, not a run.

        Returns:
            A context manager. `async with` gives a `Run`, and `with` gives a `SyncRun`. Leaving the
                block stops the run.
        """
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
        """Check an input before a run, for an engine that would store a bad one.

        A `CompiledGraph` refuses a bad input before it stores anything, so it checks nothing here.

        Raises:
            InvalidUpdateError: The input would damage the thread that `config` names.
        """

    async def aget_state(self, config: RunConfig, *, subgraphs: bool = False) -> StateSnapshot:
        """Read a thread's state. A thread with nothing stored has empty `values`.

        Args:
            config: Names the thread. With a `checkpoint_id`, it names an earlier checkpoint.
            subgraphs: Give each task the `state` of the subgraph that it has under way.
        """
        raise CheckpointError(NO_THREADS)

    def aget_state_history(
        self, config: RunConfig, *, before: RunConfig | None = None, limit: int | None = None
    ) -> AsyncIterator[StateSnapshot]:
        """Iterate over a thread's checkpoints, newest first.

        Args:
            config: Names the thread. With a `checkpoint_id`, the history starts there.
            before: Give only checkpoints older than the one that this config names.
            limit: The most checkpoints to give.
        """
        return _LazyHistory(partial(self.load_history, config, before, limit))

    async def load_history(
        self, config: RunConfig, before: RunConfig | None, limit: int | None
    ) -> _States:
        """For an engine: define it to get `aget_state_history` and `get_state_history`.

        It returns an iterator of snapshots, or an async one if it reads a page at a time.
        """
        raise CheckpointError(NO_THREADS)

    async def afind_message(self, config: RunConfig, message_id: str) -> RunConfig:
        """Find the checkpoint at which a message joined the state key `messages`.

        To edit the message, run from that checkpoint's `parent_config`.

        Returns:
            The config of the checkpoint that `config` names, or of an ancestor. If the named
                checkpoint lacks the message, the result names that checkpoint.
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
        """Write to a thread's state from outside a run, as a new checkpoint.

        Args:
            config: Names the thread. With a `checkpoint_id`, the thread forks from there.
            values: The keys to write. They go through the reducers, as a node's writes do.
            as_node: Act as if this node had returned `values`, so that what follows it runs next.
                If the node was due, the work that it had finished stays, and the other unfinished
                tasks of its step stay due and start afresh. Without `as_node`, the same tasks stay
                due, with their questions and progress. But if one node's router chose them and none
                has made progress, it chooses again.
            context: What a router gets as `runtime.context`.

        Returns:
            The config of the new checkpoint.

        Raises:
            InvalidUpdateError: `values` does not fit the state, or `as_node` is not a node.
        """
        raise CheckpointError(NO_THREADS)

    async def arecover(self, config: RunConfig, *, repeat_all: bool = False) -> bool:
        """After a crash, prepare a thread to be carried on with `None`, if that is safe.

        It is safe if each unfinished node has a `RetryPolicy` or is a `ToolNode`. A tool call that
        had started is not repeated: the model is told that it may have taken effect.

        A thread that may be waiting at a breakpoint is never recovered. Nor is a LangGraph graph's
        thread that has an open call, as LangGraph does not store which calls had started.

        Args:
            config: Names the thread.
            repeat_all: Take every unfinished node as safe to run again.

        Returns:
            Whether the thread can be carried on. If not, it is unchanged, and `asettle` can close
                its step.
        """
        return False

    async def asettle(self, config: RunConfig) -> None:
        """Close a thread's unfinished step as a new input would, and run nothing.

        Finished work and streamed text join the state, and each open tool call gets an error
        result.
        """
        raise CheckpointError(NO_THREADS)

    async def afork(self, config: RunConfig) -> RunConfig:
        """Store a copy of the checkpoint that `config` names as the latest. Return its config."""
        return await self.aupdate_state(config, None)

    async def acopy_thread(self, thread_id: str, new_id: str) -> None:
        """Copy all of a thread's checkpoints and pauses to a new thread.

        Raises:
            CheckpointError: The thread `new_id` has something stored already.
        """
        if (saver := self.checkpointer) is None:
            raise CheckpointError(NO_THREADS)
        async with saver.claim(str(new_id)) as claim:
            await self._check_unused(new_id)
            for record in await saver.read(str(thread_id), history=True):
                await claim.append(record)

    async def _check_unused(self, thread_id: str) -> None:
        if (await self.aget_state({"configurable": {"thread_id": thread_id}})).created_at:
            raise CheckpointError(
                f"Thread {thread_id!r} has checkpoints already. Delete it, or copy to another id."
            )

    async def adelete_thread(self, thread_id: str) -> None:
        """Delete all that is stored of a thread."""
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
        """Return a copy whose runs get this as `runtime.context`. With None, the graph itself."""
        if context is None:
            return self
        changed = copy(self)
        changed.context = context
        return changed

    def with_breakpoints(self, before: Breakpoints = None, after: Breakpoints = None) -> Self:
        """Return a copy whose runs pause before or after these nodes, or every node for `"*"`.

        Each list that is not empty replaces the one that the graph was compiled with.

        Raises:
            InvalidGraphError: A name is not one of `node_names`.
            TypeError: The graph's engine has no breakpoints.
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
        """Return a copy for one run, which `control` can stop at the end of a step."""
        changed = copy(self)
        changed.control = control
        return changed

    def with_checkpointer(self, checkpointer: Saver | None) -> Self:
        """Return a copy that keeps its threads in this saver, or with None keeps none.

        A graph that has no state to keep returns itself, and its `storage` stays `"none"`.
        """
        return self

    def with_database(self, path: str) -> AbstractContextManager[Self]:
        """Open a SQLite file, for a `with` block that gets a copy which keeps its threads there.

        Raises:
            CheckpointError: The graph's engine cannot store threads.
        """
        raise CheckpointError(f"A {type(self).__name__} cannot store threads.")

    def without_threads(self) -> Self:
        """Return a copy for one run, which may end in a pause but leaves nothing stored."""
        return self.with_checkpointer(None)

    def outline(self) -> GraphOutline:
        """Describe its nodes, edges, subgraphs and schemas, as far as its engine tells them."""
        return GraphOutline()

    def draw_mermaid(self) -> str:
        """Draw the graph as a Mermaid flowchart, with its subgraphs, joins and breakpoints.

        Dotted edges are choices. They come from path maps, from `Literal` and
        `Command[Literal[...]]` return annotations, and from a node's `destinations`.

        Raises:
            NotImplementedError: The graph's engine cannot draw.
        """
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


class _LazyHistory(AsyncIterator[StateSnapshot]):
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
