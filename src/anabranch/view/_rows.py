"""What the view knows of a run's parts, and what it tells a renderer about them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, slots=True)
class Row:
    """A graph, a node's task or a tool call. Its texts are raw: renderers clean them."""

    name: str
    parent: Row | None
    started: int
    is_tool: bool = False
    number: int = 1
    """Its place among the siblings of the same name."""
    status: str = "started"
    ended: int | None = None
    note: str = ""
    """Its latest progress, result or error, in brief."""
    arguments: str = ""
    speaking: Speech | None = None
    running: dict[Row, None] = field(default_factory=dict)
    children: dict[Row, None] = field(default_factory=dict)
    names: Counter[str] = field(default_factory=Counter)
    forgotten: Counter[str] = field(default_factory=Counter)
    """How many children of each status were dropped, to bound memory."""

    def add(self, name: str, now: int, is_tool: bool = False) -> Row:
        self.names[name] += 1
        child = Row(name, self, now, is_tool, self.names[name])
        self.children[child] = self.running[child] = None
        return child


@dataclass(eq=False, slots=True)
class Speech:
    """One model reply."""

    row: Row
    pieces: list[str] = field(default_factory=list)
    """The text, without the reasoning."""
    tail: str = ""
    """The end of what it is writing now."""
    kind: str = "text"
    """What that is: `text`, `reasoning`, or the `call` of a tool."""


class Listener:
    """Hears each change of the tree, with its payload in full."""

    def started(self, row: Row, arguments: Any) -> None: ...

    def ended(self, row: Row, result: Any) -> None: ...

    def noted(self, row: Row, channel: str, payload: Any) -> None: ...

    def spoke(self, speech: Speech, delta: str) -> None: ...

    def paused(self, speech: Speech) -> None:
        """The reply has ended, or is about to change its `kind`."""
