"""LangGraph's own graphs, read through anabranch. Needs `anabranch[langgraph]`."""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

from langgraph.pregel import Pregel
from langgraph.types import Durability, StateSnapshot

from anabranch import ExternalGraph, PartFeeder
from anabranch.integrations.langgraph._inputs import own_config, to_langgraph
from anabranch.integrations.langgraph._loop import call
from anabranch.integrations.langgraph._pump import Pump
from anabranch.integrations.langgraph._watcher import given_name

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
        await Pump(self.graph, to_langgraph(input), own_config(config), feeder, self._options).run()

    async def ainvoke(self, input: Any, config: Any = None) -> Any:
        """The graph's own `ainvoke`. Cancelling it stops and joins the nodes."""
        config = own_config(config)
        return await call(partial(self.graph.ainvoke, to_langgraph(input), config, **self._options))

    async def aget_state(self, config: Any, *, subgraphs: bool = False) -> StateSnapshot:
        return await call(partial(self.graph.aget_state, config, subgraphs=subgraphs))

    async def aget_state_history(
        self, config: Any, *, before: Any = None, limit: int | None = None
    ) -> AsyncIterator[StateSnapshot]:
        """The thread's checkpoints, newest first."""

        async def load() -> list[StateSnapshot]:
            history = self.graph.aget_state_history(config, before=before, limit=limit)
            return [state async for state in history]

        for state in await call(load):
            yield state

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
