"""What the server needs of a graph, whichever engine runs it."""

import sys
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import Any

from anabranch import (
    CompiledGraph,
    ExternalGraph,
    Run,
    RunContext,
    StateSnapshot,
    project,
)
from anabranch.checkpoint import InMemorySaver, Saver


class Served:
    """As it stands, this serves an `ExternalGraph`, which stores nothing."""

    input_keys: Collection[str] | None = None
    output_keys: Collection[str] | None = None
    config: Mapping[str, Any] = {}
    """The graph's own, whose limits a client cannot raise either."""
    stores = False
    keeps_pauses = False
    """Whether a fork can answer any of the pauses that a step has had."""

    def __init__(self, graph: Any, transformers: Sequence[Any]) -> None:
        self.graph = graph
        self.transformers = transformers

    def without_thread(self) -> Any:
        """The graph for one run that leaves nothing behind."""
        return self.graph

    async def misfit(self, values: Mapping[str, Any], config: Any) -> str | None:
        """A key whose value the state cannot take, if the engine would store it all the same."""
        return None

    def can_store(self, value: Any) -> bool:
        """Whether its saver takes this JSON value."""
        return True

    def filtered(self, parts: Sequence[Any]) -> RunContext[Run[Any], Any]:
        """A run of just these parts, through the graph's transformers and the app's."""

        async def source() -> AsyncIterator[Any]:
            for part in parts:
                yield part

        return project(source(), [*self.graph.stream_transformers, *self.transformers])

    async def state(self, config: Any) -> Any:
        return await self.graph.aget_state(config) if self.stores else StateSnapshot({}, (), config)

    async def history(self, config: Any, before: Any, limit: int) -> list[Any]:
        if not self.stores:
            return []
        states = self.graph.aget_state_history(config, before=before, limit=limit)
        return [state async for state in states]

    async def delete(self, key: str) -> None:
        """Forget a thread's states."""


class _Native(Served):
    stores = keeps_pauses = True

    def __init__(
        self, graph: CompiledGraph[Any], transformers: Sequence[Any], saver: Saver
    ) -> None:
        super().__init__(graph.with_checkpointer(saver), transformers)
        self.input_keys = graph.input_keys
        self.output_keys = graph.output_keys
        self._saver = saver

    def without_thread(self) -> Any:
        return self.graph.with_checkpointer(InMemorySaver())  # without any, it could not pause

    async def delete(self, key: str) -> None:
        await self._saver.adelete_thread(key)


def prepare(
    graphs: Mapping[str, Any], checkpointer: Saver | None, transformers: Sequence[Any]
) -> tuple[dict[str, Served], Saver]:
    """The graphs ready to serve, and the saver for the records of their threads."""
    if not isinstance(graphs, Mapping):
        raise TypeError('create_app() takes graphs by name, as in {"agent": graph}.')
    if not isinstance(checkpointer, Saver | None):
        raise TypeError("checkpointer= takes a saver from anabranch.checkpoint.")
    own = {name: g.checkpointer for name, g in graphs.items() if isinstance(g, CompiledGraph)}
    lasting = (saver for saver in own.values() if not isinstance(saver, InMemorySaver | None))
    records = checkpointer or next(lasting, None) or InMemorySaver()
    served: dict[str, Served] = {}
    for name, graph in graphs.items():
        if isinstance(graph, CompiledGraph):
            served[name] = _Native(graph, transformers, checkpointer or own[name] or records)
        else:
            served[name] = _external(name, graph, transformers, records)
    return served, records


def _external(name: str, graph: Any, transformers: Sequence[Any], records: Saver) -> Served:
    if "langgraph.pregel" in sys.modules:  # or else it cannot be one of LangGraph's
        from anabranch.server._service.bridged import Bridged

        if Bridged.takes(graph):
            return Bridged(name, graph, transformers, not isinstance(records, InMemorySaver))
    if not isinstance(graph, ExternalGraph):
        raise TypeError(f"{name!r} is a {type(graph).__name__}, not a compiled graph.")
    return Served(graph, transformers)
