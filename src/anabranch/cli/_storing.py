"""Gives a graph the saver that a command line asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from anabranch import CompiledGraph
from anabranch.checkpoint import InMemorySaver, SqliteSaver
from anabranch.cli._errors import UsageError
from anabranch.cli._target import Graph


def underlying(graph: Graph) -> Any:
    """LangGraph's own object for a bridged graph, or else the graph itself."""
    bridged = type(graph).__module__ == "anabranch.integrations.langgraph"
    return vars(graph)["graph"] if bridged else graph


def storage_of(graph: Graph) -> Literal["none", "memory", "lasting"]:
    saver = getattr(underlying(graph), "checkpointer", None)
    if saver is None or isinstance(saver, bool):
        return "none"
    return "memory" if type(saver).__name__ == "InMemorySaver" else "lasting"


@contextmanager
def with_saver(graph: Graph, db: str | None) -> Iterator[Graph]:
    """The graph, storing in `db`, or else in its own saver, or else in memory."""
    if db in ("", ":memory:"):
        raise UsageError("--db takes the name of a file.")
    if db is None and storage_of(graph) != "none":
        yield graph
    elif isinstance(graph, CompiledGraph):
        if db is None:
            yield graph.with_checkpointer(InMemorySaver())
        else:
            with SqliteSaver(db) as saver:
                yield graph.with_checkpointer(saver)
    elif underlying(graph) is not graph:
        from anabranch.cli._langgraph_saver import with_langgraph_saver

        with with_langgraph_saver(graph, db) as stored:
            yield stored
    elif db is None:
        yield graph
    else:
        raise UsageError(f"--db cannot store the threads of a {type(graph).__name__}.")
