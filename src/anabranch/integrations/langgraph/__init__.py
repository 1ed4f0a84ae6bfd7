"""LangGraph's own graphs, read through anabranch. Needs `anabranch[langgraph]`."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from copy import copy
from functools import partial
from typing import Any, Literal, Self

from anyio import CancelScope
from anyio.lowlevel import checkpoint_if_cancelled
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel, Topic
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.runtime import RunControl
from langgraph.store.base import BaseStore
from langgraph.types import Durability, PregelTask, StateSnapshot

from anabranch import CheckpointError, ExternalGraph, GraphOutline, PartFeeder, Place, checkpoint
from anabranch.integrations.langgraph._astream import with_handler
from anabranch.integrations.langgraph._checking import check_input, input_keys
from anabranch.integrations.langgraph._copying import ThreadCopier
from anabranch.integrations.langgraph._history import History
from anabranch.integrations.langgraph._inputs import own_config, to_langgraph, with_originals
from anabranch.integrations.langgraph._loop import call
from anabranch.integrations.langgraph._origins import Origins
from anabranch.integrations.langgraph._outline import outline_of
from anabranch.integrations.langgraph._pump import BridgedRun
from anabranch.integrations.langgraph._returned import Returned
from anabranch.integrations.langgraph._savers import with_async_saver
from anabranch.integrations.langgraph._sqlite import sqlite_saver
from anabranch.integrations.langgraph._transformers import adapted
from anabranch.integrations.langgraph._unfinished import BridgedThread
from anabranch.integrations.langgraph._watcher import current_place, given_name
from anabranch.integrations.langgraph._witness import Witness

__all__ = ["LangGraphBridge", "from_langgraph"]


class LangGraphBridge(ExternalGraph[Any]):
    """A LangGraph graph as a `Graph`. `from_langgraph` makes one.

    Every method of `Graph` works, on asyncio, on trio and in sync code, whether the checkpointer
    has sync or async methods. Those that differ are described here.
    """

    storage_format = "LangGraph"
    graph: Pregel[Any, Any, Any, Any]
    """LangGraph's own object, for its own methods."""

    def __init__(
        self,
        graph: Pregel[Any, Any, Any, Any],
        stream_transformers: Sequence[Any] | None,
        options: dict[str, Any],
    ) -> None:
        keys = graph.output_channels
        super().__init__(
            name=given_name(graph.name),
            output_keys=None if isinstance(keys, str) else tuple(keys),
            stream_transformers=stream_transformers,
        )
        factories = adapted([*graph.stream_transformers, *self.stream_transformers])
        self._info = self._info._replace(transformers=tuple(dict.fromkeys(factories)))
        self._use(graph)
        self.config = graph.config or {}
        self._options = options

    def _use(self, graph: Pregel[Any, Any, Any, Any]) -> None:
        self.graph = graph
        self._graph: Pregel[Any, Any, Any, Any] = with_async_saver(graph)

    def _changed(self, **attributes: Any) -> Self:
        changed = copy(self)
        changed._use(self.graph.copy(attributes))
        return changed

    @property
    def node_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.graph.nodes if name != START)

    @property
    def reduced_keys(self) -> tuple[str, ...]:
        combining = BinaryOperatorAggregate, DeltaChannel, Topic
        return tuple(k for k, held in self.graph.channels.items() if isinstance(held, combining))

    @property
    def tool_names(self) -> frozenset[str]:
        return frozenset(tool for _, node in _tool_nodes(self.graph) for tool in node.tools_by_name)

    @property
    def input_keys(self) -> tuple[str, ...] | None:
        return input_keys(self._graph)

    @property
    def context_schema(self) -> type | None:
        return self.graph.context_schema

    @property
    def storage(self) -> Literal["none", "memory", "lasting"]:
        if not isinstance(saver := self.graph.checkpointer, BaseCheckpointSaver):
            return "none"
        return "memory" if type(saver) is InMemorySaver else "lasting"

    async def produce(self, input: Any, config: Any, feeder: PartFeeder) -> None:
        input = to_langgraph(input)
        async with self._turn(input, own_config(config)) as (config, witness):
            options = {
                **self._options,
                "context": self.context,
                "interrupt_before": sorted(self.interrupt_before),
                "interrupt_after": sorted(self.interrupt_after),
            }
            if self.control is not None and self.storage != "none":
                options["control"] = theirs = RunControl()
                self.control.on_drain(theirs.request_drain)
            origins = Origins(tool_nodes := list(_tool_nodes(self.graph)))
            config = with_handler(config, origins) if tool_nodes else config
            returned = Returned(self._graph, self.output_keys)
            await BridgedRun(
                self._graph, input, config, feeder, witness, returned, origins, options
            ).run()
            if self.control is not None and witness.drained:
                self.control.mark_drained()
                ending = {"event": "interrupted", "namespace": []}
                feeder.feed({"type": "lifecycle", "ns": (), "data": ending})

    def current_place(self) -> Place | None:
        return current_place()

    def for_node(self, input: Mapping[str, Any], output: Any) -> Any:
        return with_originals(input, output)

    @asynccontextmanager
    async def _turn(self, input: Any, config: Any) -> AsyncIterator[tuple[Any, Witness]]:
        """Around a run: settle the thread's unfinished step, and note what this run leaves."""
        witness, finished = Witness(), False
        if (thread := BridgedThread.of(self._graph, config)) is None:
            yield config, witness
            return
        await checkpoint_if_cancelled()
        with CancelScope(shield=True):  # settling may take two writes, which belong together
            config = await call(partial(thread.begin, input))
        try:
            yield with_handler(config, witness), witness
            finished = not (witness.paused or witness.drained)
        finally:
            if not finished:
                with CancelScope(shield=True):
                    await call(partial(thread.leave_note, witness))

    async def acheck_input(self, input: Any, config: Any = None) -> None:
        """Raise `InvalidUpdateError` for an input that would break the thread.

        LangGraph stores an input before it applies it, so check one that comes from outside.
        """
        await check_input(self._graph, input, config and partial(self.aget_state, config))

    async def aget_state(self, config: Any, *, subgraphs: bool = False) -> Any:
        """LangGraph's snapshot, with what an unfinished step has added to `messages` so far.

        Its `interrupts` are only the questions that are still open, and a task that was cancelled
        has no `error`.
        """

        async def load() -> StateSnapshot:
            return await self._shown(await self._graph.aget_state(config, subgraphs=subgraphs))

        return _corrected(await call(load))

    async def load_history(self, config: Any, before: Any, limit: int | None) -> AsyncIterator[Any]:
        async def page(bound: Any, size: int) -> list[StateSnapshot]:
            history = self._graph.aget_state_history(config, before=bound, limit=size)
            states = [state async for state in history]
            if states and bound is before:
                states[0] = await self._shown(states[0])
            return [*map(_corrected, states)]

        return await History(page, before, limit).begun()

    async def _shown(self, state: StateSnapshot) -> StateSnapshot:
        thread = BridgedThread.of(self._graph, state.config)
        return state if thread is None else await thread.shown(state)

    async def aupdate_state(
        self, config: Any, values: Any, as_node: str | None = None, *, context: Any = None
    ) -> Any:
        """Update the thread by LangGraph's rules. `context` is not used."""
        return await call(partial(self._graph.aupdate_state, config, to_langgraph(values), as_node))

    async def arecover(self, config: Any, *, repeat_all: bool = False) -> bool:
        """Prepare to carry a thread on after a crash, and tell whether that is safe.

        LangGraph does not store which calls had started, so no step with open calls is safe.
        """
        thread = BridgedThread.of(self._graph, config)
        return thread is not None and await call(partial(thread.may_run_again, repeat_all))

    async def asettle(self, config: Any) -> None:
        if (thread := BridgedThread.of(self._graph, config)) is None:
            return await super().asettle(config)
        await call(partial(thread.begin, {}))

    async def afork(self, config: Any) -> Any:
        return await self.aupdate_state(config, None, "__copy__")

    async def acopy_thread(self, thread_id: str, new_id: str) -> None:
        if self.storage == "none":
            return await super().acopy_thread(thread_id, new_id)
        await self._check_unused(str(new_id))
        await ThreadCopier(self.graph, None).copy(str(thread_id), str(new_id))

    async def adelete_thread(self, thread_id: str) -> None:
        if not isinstance(saver := self._graph.checkpointer, BaseCheckpointSaver):
            return await super().adelete_thread(thread_id)
        await call(partial(saver.adelete_thread, str(thread_id)))

    def with_checkpointer(self, checkpointer: Any) -> Self:
        """A copy with one of LangGraph's checkpointers, or with none.

        Raises:
            CheckpointError: It is one of our savers. Only `InMemorySaver` is taken, and LangGraph's
                own is used in its place.
        """
        if isinstance(checkpointer, checkpoint.InMemorySaver):
            checkpointer = InMemorySaver()
        if not isinstance(checkpointer, BaseCheckpointSaver | None):
            raise CheckpointError(
                "A LangGraph graph cannot store its threads in an anabranch saver. "
                "Compile it with one of LangGraph's checkpointers."
            )
        return self._changed(checkpointer=checkpointer)

    def with_store(self, store: BaseStore | None) -> Self:
        """A copy whose nodes and tools get this LangGraph Store as `runtime.store`."""
        if not isinstance(store, BaseStore | None):
            raise TypeError(
                "with_store() takes one of LangGraph's stores, such as InMemoryStore(), "
                f"not {type(store).__name__}."
            )
        return self._changed(store=store)

    @contextmanager
    def with_database(self, path: str) -> Iterator[Self]:
        with sqlite_saver(path) as saver:
            yield self.with_checkpointer(saver)

    def outline(self) -> GraphOutline:
        return outline_of(self.graph)

    def draw_mermaid(self) -> str:
        return self._graph.get_graph().draw_mermaid()


def _tool_nodes(graph: Pregel[Any, Any, Any, Any]) -> Iterator[tuple[str, ToolNode]]:
    for name, node in graph.nodes.items():
        if isinstance(node.bound, ToolNode):
            yield name, node.bound
        elif isinstance(node.bound, Pregel):
            yield from _tool_nodes(node.bound)


def _corrected(state: StateSnapshot) -> StateSnapshot:
    """LangGraph goes on listing the question of a task that has since finished."""
    waiting = (item for task in state.tasks if task.result is None for item in task.interrupts)
    return state._replace(interrupts=tuple(waiting), tasks=tuple(map(_not_failed, state.tasks)))


def _not_failed(task: PregelTask) -> PregelTask:
    """LangGraph stores the `repr` of a cancellation as an error, so a Stop reads as a failure."""
    if isinstance(task.state, StateSnapshot):
        task = task._replace(state=_corrected(task.state))
    return task._replace(error=None) if str(task.error).startswith("CancelledError(") else task


def from_langgraph(
    graph: Pregel[Any, Any, Any, Any],
    stream_transformers: Sequence[Any] | None = None,
    *,
    context: Any = None,
    durability: Durability | None = None,
) -> LangGraphBridge:
    """Make a compiled LangGraph graph a `Graph`, to stream, serve or add as a node.

    Args:
        graph: A compiled graph, an agent or an `@entrypoint`. LangGraph still runs it.
        stream_transformers: Transformers for every run, after those that it was compiled with.
        context: The context of every run that is not given its own.
        durability: LangGraph's setting for when checkpoints are written.

    Raises:
        TypeError: `graph` is not a compiled LangGraph graph.
    """
    if not isinstance(graph, Pregel):
        kind = type(graph)
        raise TypeError(
            "from_langgraph() takes a compiled LangGraph graph, such as `builder.compile()`, "
            f"not {kind.__module__}.{kind.__name__}."
        )
    bridge = LangGraphBridge(graph, stream_transformers, {"durability": durability})
    return bridge.with_context(context)
