"""Gives each graph that an app serves a place for its threads, and a Store."""

from collections.abc import Mapping
from typing import Any

lazy from langgraph.store.base import BaseStore

from anabranch import CheckpointError, Graph
from anabranch.checkpoint import InMemorySaver, Saver
from anabranch.integrations import as_graph
lazy from anabranch.integrations.langgraph.project.default_store import default_store


def prepare(
    given: Mapping[str, Any], checkpointer: Saver | None
) -> tuple[dict[str, Graph[Any]], Saver]:
    """The graphs ready to serve, and the saver for the records of their threads."""
    if not isinstance(given, Mapping):
        raise TypeError('create_app() takes graphs by name, as in {"agent": graph}.')
    if not isinstance(checkpointer, Saver | None):
        raise TypeError("checkpointer= takes a saver from anabranch.checkpoint.")
    graphs: dict[str, Graph[Any]] = {}
    for name, value in given.items():
        if (graph := as_graph(value)) is None:
            raise TypeError(f"{name!r} is a {type(value).__name__}, not a compiled graph.")
        graphs[name] = graph
    lasting = (graph.checkpointer for graph in graphs.values() if graph.storage == "lasting")
    records = checkpointer or next(filter(None, lasting), None) or InMemorySaver()
    for name, graph in graphs.items():
        if graph.storage == "none" or (checkpointer and graph.checkpointer):
            try:
                graphs[name] = graph.with_checkpointer(records)
            except CheckpointError as error:
                raise ValueError(f"{name!r} cannot be served. {error}") from None
    return graphs, records


def share_store(graphs: dict[str, Graph[Any]], store: Any, records: Saver) -> Any:
    """Give a Store to each LangGraph graph that has none. Gives the Store that clients reach."""
    bridges: dict[str, Any] = {n: g for n, g in graphs.items() if g.storage_format == "LangGraph"}
    if store is not None and not isinstance(store, BaseStore):
        raise TypeError("store= takes one of LangGraph's stores, such as InMemoryStore().")
    if store is None:
        store = next(filter(None, (b.graph.store for b in bridges.values())), None)
    if store is None and bridges:
        store = default_store([b.graph.checkpointer for b in bridges.values()], records)
    for name, bridge in bridges.items():
        if bridge.graph.store is None:
            graphs[name] = bridge.with_store(store)
    return store
