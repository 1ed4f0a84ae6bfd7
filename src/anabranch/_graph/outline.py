"""The shape of a graph, for clients that draw it or build a form for its input."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from anabranch._engine.blueprint import Blueprint
from anabranch._protocol.commands import END, START
lazy from anabranch._engine.destinations import of_commands, of_router


class GraphOutline(NamedTuple):
    """The shape of a graph, as `graph.outline()` gives it."""

    nodes: Sequence[str] = ()
    """The nodes' names, without `START` and `END`."""
    edges: Sequence[tuple[str, str, bool]] = ()
    """Each has its source, its target, and whether it is only one of a node's choices."""
    subgraphs: Mapping[str, GraphOutline] = frozendict()
    """The outline of each graph that is a node, by that node's name."""
    input_schema: type | None = None
    """The class of the input, or None if the graph does not say."""
    output_schema: type | None = None
    """The class of the output, or None."""
    context_schema: type | None = None
    """The class of the context, or None."""


def outline_of(blueprint: Blueprint) -> GraphOutline:
    nodes = blueprint.nodes
    below = {name: outline_of(node.subgraph) for name, node in nodes.items() if node.subgraph}
    edges = [*dict.fromkeys(_edges(blueprint))]
    return GraphOutline([*nodes], edges, below, *blueprint.io_schemas, blueprint.context_schema)


def _edges(blueprint: Blueprint) -> Iterator[tuple[str, str, bool]]:
    for name, node in {START: blueprint.entry, **blueprint.nodes}.items():
        fixed = [*node.targets, *(join.target for join in blueprint.joins if name in join.sources)]
        choices = [to for to, _ in of_commands(node)]
        choices += [to for router in node.routers for to, _ in of_router(router)]
        if node.finishes or not (fixed or choices or node.routers):
            fixed.append(END)
        yield from ((name, to, False) for to in fixed)
        yield from ((name, to, True) for to in choices if to == END or to in blueprint.nodes)
