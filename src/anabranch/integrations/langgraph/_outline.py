"""The shape of a LangGraph graph."""

from typing import Any

from langgraph.constants import END, START

from anabranch import GraphOutline


def outline_of(graph: Any) -> GraphOutline:
    drawn, builder = graph.get_graph(), getattr(graph, "builder", None)
    return GraphOutline(
        [name for name in drawn.nodes if name not in (START, END)],
        [(edge.source, edge.target, edge.conditional) for edge in drawn.edges],
        {name: outline_of(inner) for name, inner in graph.get_subgraphs()},
        getattr(builder, "input_schema", None),
        getattr(builder, "output_schema", None),
        getattr(graph, "context_schema", None),
    )
