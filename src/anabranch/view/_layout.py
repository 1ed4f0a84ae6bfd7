"""Chooses which rows fit in so many lines. Work in progress and failures come first."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from anabranch.view._rows import Row

_SPEECH_LINES = 4
_HISTORY = 4
"""The lines that finished rows keep, if the running ones each have one."""


class Placed(NamedTuple):
    row: Row
    guide: str
    """The tree's lines, left of the row."""
    indent: str
    """The same, for the lines under it."""
    speech_lines: int
    collapsed: bool


class Folded(NamedTuple):
    guide: str
    statuses: Counter[str]


def place(row: Row, lines: int, guide: str = "", indent: str = "") -> Iterator[Placed | Folded]:
    """Lay out a row and what is below it, in at most `lines` lines."""
    spare = lines - 1
    speech = min(_SPEECH_LINES, spare // 2 if row.children else spare) if row.speaking else 0
    shares = _share(row, spare - speech)
    yield Placed(row, guide, indent + ("│ " if shares else "  "), speech, not shares)
    if not shares:
        return
    hidden = row.forgotten + Counter(child.status for child in row.children if child not in shares)
    shown = [child for child in row.children if child in shares]
    fold_last = "started" in hidden
    if hidden and not fold_last:
        yield Folded(indent + "├ ", hidden)
    for child in shown:
        last = child is shown[-1] and not fold_last
        branch, below = ("└ ", "  ") if last else ("├ ", "│ ")
        yield from place(child, shares[child], indent + branch, indent + below)
    if fold_last:
        yield Folded(indent + "└ ", hidden)


def _wanted(row: Row) -> int:
    own = 1 + bool(row.forgotten) + (_SPEECH_LINES if row.speaking else 0)
    return own + sum(map(_wanted, row.children))


def _share(row: Row, lines: int) -> dict[Row, int]:
    """The lines of each child that is shown. One is left over if any child is not."""
    ended = [child for child in reversed(row.children) if child.ended is not None]
    troubled = [child for child in ended if child.status in ("failed", "interrupted")][:_HISTORY]
    urgent = [*troubled, *row.running]
    history = [child for child in ended if child not in troubled]
    if row.forgotten or len(row.children) > lines:
        lines -= 1
    shares = dict.fromkeys([*urgent, *history[:_HISTORY]][: max(lines, 0)], 1)
    if not row.forgotten and len(row.children) <= min(lines, 3 * _HISTORY):
        shares = dict.fromkeys(row.children, 1)
    elif not row.forgotten and len(shares) < len(row.children) <= lines:
        lines -= 1
    spare = _grow(shares, [child for child in urgent if child in shares], lines - len(shares))
    for child in history[: _HISTORY + max(spare, 0)]:
        if child not in shares and spare > 0:
            shares[child] = 1
            spare -= 1
    # Finished rows open all together or not at all, so that twins look alike.
    closed = {child: _wanted(child) for child in history if child in shares}
    if sum(closed.values()) - len(closed) <= spare:
        shares.update(closed)
    return shares


def _grow(shares: dict[Row, int], rows: list[Row], spare: int) -> int:
    """Deal spare lines evenly to the rows that can use them, and give what is left."""
    wanted = {row: _wanted(row) for row in rows}
    while (rows := [row for row in rows if shares[row] < wanted[row]]) and len(rows) <= spare:
        for row in rows:
            shares[row] += 1
        spare -= len(rows)
    return spare
