"""LangGraph's own graphs, read through anabranch. Needs `anabranch[langgraph]`."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from anyio import CancelScope
from anyio.lowlevel import checkpoint_if_cancelled
from langgraph.pregel import Pregel
from langgraph.types import Durability, StateSnapshot

from anabranch import ExternalGraph, PartFeeder
from anabranch.integrations.langgraph._astream import with_handler
from anabranch.integrations.langgraph._inputs import own_config, to_langgraph
from anabranch.integrations.langgraph._loop import call
from anabranch.integrations.langgraph._pump import Pump
from anabranch.integrations.langgraph._unfinished import Thread
from anabranch.integrations.langgraph._watcher import given_name
from anabranch.integrations.langgraph._witness import Witness

__all__ = ["LangGraphBridge", "from_langgraph"]


class LangGraphBridge(ExternalGraph[Any]):
    """Made by `from_langgraph`. Every method works on asyncio and on trio."""

    def __init__(
        self,
        graph: Pregel[Any, Any, Any, Any],
        stream_transformers: Sequence[Any] | None,
        options: dict[str, Any],
    ) -> None:
        keys = graph.output_channels
        super().__init__(
            name=given_name(graph.name),
            output_keys=None if isinstance(keys, str) else frozenset(keys),
            stream_transformers=stream_transformers,
        )
        self.graph = graph
        self._options = options

    async def produce(self, input: Any, config: Any, feeder: PartFeeder) -> None:
        input = to_langgraph(input)
        async with self._turn(input, own_config(config)) as (config, witness):
            await Pump(self.graph, input, config, feeder, witness, self._options).run()

    async def ainvoke(self, input: Any, config: Any = None) -> Any:
        """The graph's own `ainvoke`. Cancelling it stops and joins the nodes."""
        input = to_langgraph(input)
        async with self._turn(input, own_config(config)) as (config, _):
            return await call(partial(self.graph.ainvoke, input, config, **self._options))

    @asynccontextmanager
    async def _turn(self, input: Any, config: Any) -> AsyncIterator[tuple[Any, Witness]]:
        """Around a run: settle the thread's unfinished step, and note what this run leaves."""
        witness, finished = Witness(), False
        if (thread := Thread.of(self.graph, config)) is None:
            yield config, witness
            return
        await checkpoint_if_cancelled()
        with CancelScope(shield=True):  # settling may take two writes, which belong together
            config = await call(partial(thread.begin, input))
        try:
            yield with_handler(config, witness), witness
            finished = not witness.paused
        finally:
            if not finished:
                with CancelScope(shield=True):
                    await call(partial(thread.leave_note, witness))

    async def aget_state(self, config: Any, *, subgraphs: bool = False) -> StateSnapshot:
        """The graph's own, with what an unfinished step has added to `messages` so far."""

        async def load() -> StateSnapshot:
            return await self._shown(await self.graph.aget_state(config, subgraphs=subgraphs))

        return await call(load)

    async def aget_state_history(
        self, config: Any, *, before: Any = None, limit: int | None = None
    ) -> AsyncIterator[StateSnapshot]:
        """The thread's checkpoints, newest first."""

        async def load() -> list[StateSnapshot]:
            history = self.graph.aget_state_history(config, before=before, limit=limit)
            states = [state async for state in history]
            return [await self._shown(states[0]), *states[1:]] if states else []

        for state in await call(load):
            yield state

    async def _shown(self, state: StateSnapshot) -> StateSnapshot:
        thread = Thread.of(self.graph, state.config)
        return state if thread is None else await thread.shown(state)

    async def aupdate_state(self, config: Any, values: Any, as_node: str | None = None) -> Any:
        return await call(partial(self.graph.aupdate_state, config, to_langgraph(values), as_node))


def from_langgraph(
    graph: Pregel[Any, Any, Any, Any],
    stream_transformers: Sequence[Any] | None = None,
    *,
    context: Any = None,
    durability: Durability | None = None,
) -> LangGraphBridge:
    """Give a compiled LangGraph graph our `stream` and `stream_events`.

    `context` and `durability` are LangGraph's, and go to each run.
    """
    if not isinstance(graph, Pregel):
        kind = type(graph)
        raise TypeError(
            "from_langgraph() takes a compiled LangGraph graph, such as `builder.compile()`, "
            f"not {kind.__module__}.{kind.__name__}."
        )
    options = {"context": context, "durability": durability}
    return LangGraphBridge(graph, stream_transformers, options)
