"""A graph as a Mermaid flowchart. Ids are made up, so that users' text is only ever a label."""

import re
from collections.abc import Iterator
from itertools import count

from anabranch._engine.blueprint import Blueprint, Node
from anabranch._engine.destinations import Destinations, of_commands, of_router
from anabranch._protocol.commands import END, START

# Mermaid reads Markdown, HTML and directives in labels, and finds "direction TB" even in quotes.
_NOT_PLAIN = re.compile(r"[^\w -]|(?<![^\W_])[ _-]|[ _-](?![^\W_])|(?<=direction) ")


def draw_mermaid(blueprint: Blueprint) -> str:
    ids = (f"n{number}" for number in count())
    return "\n".join(["flowchart TD", *_indent(_Chart(blueprint, ids).lines())]) + "\n"


class _Chart:
    """One graph, without those nested in it."""

    def __init__(self, blueprint: Blueprint, fresh_ids: Iterator[str]) -> None:
        self._blueprint = blueprint
        self._fresh_ids = fresh_ids
        self._ids = {name: next(fresh_ids) for name in (START, *blueprint.nodes, END)}

    def lines(self) -> Iterator[str]:
        blueprint, ids = self._blueprint, self._ids
        yield f'{ids[START]}(["START"])'
        for node in blueprint.nodes.values():
            yield from self._box(node)
        yield f'{ids[END]}(["END"])'
        joined = {source for join in blueprint.joins for source in join.sources}
        for node in (blueprint.entry, *blueprint.nodes.values()):
            edges = list(dict.fromkeys(self._edges(node)))
            yield from edges
            if not edges and node.name not in joined:
                yield f"{ids[node.name]} --> {ids[END]}"
        for join in blueprint.joins:
            gate = next(self._fresh_ids)
            yield f'{gate}{{{{"all"}}}}'
            yield from (f"{ids[source]} --> {gate}" for source in sorted(join.sources))
            yield f"{gate} --> {ids[join.target]}"

    def _box(self, node: Node) -> Iterator[str]:
        label = _text(node.name)
        if node.name in self._blueprint.interrupt_before:
            label += "<br>(pauses before)"
        if node.name in self._blueprint.interrupt_after:
            label += "<br>(pauses after)"
        if node.subgraph is None:
            yield f'{self._ids[node.name]}["{label}"]'
        else:
            yield f'subgraph {self._ids[node.name]} ["{label.replace("<br>", " ")}"]'
            yield from _indent(_Chart(node.subgraph, self._fresh_ids).lines())
            yield "end"

    def _edges(self, node: Node) -> Iterator[str]:
        source = self._ids[node.name]
        for target in (*node.targets, *([END] if node.finishes else [])):
            yield f"{source} --> {self._ids[target]}"
        yield from self._choices(source, of_commands(node))
        for router in node.routers:
            choices = list(self._choices(source, of_router(router)))
            yield from choices or [f'{source} -.-> {next(self._fresh_ids)}{{"?"}}']

    def _choices(self, source: str, destinations: Destinations) -> Iterator[str]:
        for target, label in destinations:
            if target in self._ids:
                caption = "" if label in ("", target) else f'|"{_text(label)}"|'
                yield f"{source} -.->{caption} {self._ids[target]}"


def _text(text: str) -> str:
    visible = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return _NOT_PLAIN.sub(lambda match: f"#{ord(match[0])};", visible)


def _indent(lines: Iterator[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)
