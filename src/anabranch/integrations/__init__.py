"""One module per outside system. Each needs the extra of the same name."""

import sys
from typing import Any

from anabranch import Graph

__all__ = ["as_graph"]


def as_graph(value: object) -> Graph[Any] | None:
    """Give a `Graph` as it is, a bridge for a compiled LangGraph graph, and else None."""
    pregel = sys.modules.get("langgraph.pregel")  # slow to import, and loaded if this is one
    if pregel is not None and isinstance(value, pregel.Pregel):
        from anabranch.integrations.langgraph import from_langgraph

        return from_langgraph(value)
    return value if isinstance(value, Graph) else None
