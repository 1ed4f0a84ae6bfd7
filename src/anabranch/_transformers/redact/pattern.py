"""A regular expression, and a twin of it that tells when more text could change the answer.

`re` has no partial matching, so the twin is built from the parse tree: each step also succeeds
at the end of the text. A match of the twin that reaches the end is undecided. Any other is a
match of the original, whatever text follows.

Only the private `re._parser` gives that tree. Without it, every stream would lag `max_length`
characters behind. The `regex` package matches partly, but is another dialect and a compiled
dependency. A step that this module does not know holds text back, and so cannot leak it.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from re import _compiler, _parser  # type: ignore[attr-defined]
from re import _constants as op  # type: ignore[attr-defined]
from typing import Any

_END = (op.AT, op.AT_END_STRING)
_CHARACTERS = (op.LITERAL, op.NOT_LITERAL, op.ANY, op.IN)
_REPEATS = (op.MAX_REPEAT, op.MIN_REPEAT, op.POSSESSIVE_REPEAT)
_LOOKS = (op.ASSERT, op.ASSERT_NOT)


class Pattern:
    def __init__(self, pattern: str | re.Pattern[str]) -> None:
        self.exact = exact = re.compile(pattern)
        tree = _parser.parse(exact.pattern, exact.flags)
        self.partial: re.Pattern[str] = _compiler.compile(_Twin(tree.state).of(tree), exact.flags)
        self.context: int = 1 + sum(
            value[1].getwidth()[1]
            for kind, value in _nodes(tree)
            if kind in _LOOKS and value[0] < 0
        )
        """How many characters before a match can bear on it."""
        self.needle = "" if exact.flags & re.IGNORECASE else _longest_literal(tree)
        """Text that every match contains. Looking for it is far quicker than a search."""


def _longest_literal(tree: Any) -> str:
    runs = (run for kind, run in groupby(tree, lambda node: node[0]) if kind is op.LITERAL)
    return max(("".join(chr(code) for _, code in run) for run in runs), key=len, default="")


def _nodes(tree: Any) -> Iterator[Any]:
    if isinstance(tree, _parser.SubPattern):
        for node in tree:
            yield node
            yield from _nodes(node[1])
    elif isinstance(tree, tuple | list):
        for part in tree:
            yield from _nodes(part)


def _looks_ahead(tree: Any) -> bool:
    return any(
        (kind in _LOOKS and value[0] > 0) or (kind is op.AT and value is op.AT_END)
        for kind, value in _nodes(tree)
    )


class _Twin:
    def __init__(self, state: Any) -> None:
        self._state = state

    def of(self, tree: Any) -> Any:
        return self._sequence(*map(self._step, tree))

    def _step(self, node: Any) -> Any:
        kind, value = node
        if kind is op.SUBPATTERN:
            return kind, (*value[:3], self.of(value[3]))
        if kind is op.ATOMIC_GROUP:
            return kind, self.of(value)
        if kind is op.BRANCH:
            return kind, (None, [self.of(branch) for branch in value[1]])
        if kind is op.GROUPREF_EXISTS:
            return kind, (value[0], self.of(value[1]), value[2] and self.of(value[2]))
        if kind in _REPEATS:
            least, most, body = value
            if len(body) != 1 or body[0][0] not in _CHARACTERS:
                return kind, (least, most, self.of(body))
            return self._ends_or(node, (op.MAX_REPEAT, (0, least - 1, body))) if least else node
        if kind is op.GROUPREF:
            width = self._state.groupwidths[value][1]
            return self._either([node], [self._anything(max(width - 1, 0)), _END])
        if kind in _LOOKS and value[0] > 0:
            return self._ends_or(node, *self.of(value[1]))
        if kind is op.AT and value is op.AT_END:  # `$` also matches before a last newline
            return self._either([_END], [(op.LITERAL, ord("\n")), _END], [node])
        if kind in (*_CHARACTERS, op.AT, op.FAILURE) or (
            kind in _LOOKS and not _looks_ahead(value[1])
        ):
            return self._ends_or(node)
        return self._anything(op.MAXREPEAT)  # any other step is undecided until the text ends

    def _ends_or(self, node: Any, *before_end: Any) -> Any:
        return self._either([*before_end, _END], [node])

    def _anything(self, most: int) -> Any:
        most = op.MAXREPEAT if most >= op.MAXREPEAT - 2 else most
        repeat = op.MAX_REPEAT, (0, most, self._sequence((op.ANY, None)))
        return op.SUBPATTERN, (None, op.SRE_FLAG_DOTALL, 0, self._sequence(repeat))

    def _either(self, *branches: list[Any]) -> Any:
        return op.BRANCH, (None, [self._sequence(*branch) for branch in branches])

    def _sequence(self, *nodes: Any) -> Any:
        return _parser.SubPattern(self._state, list(nodes))
