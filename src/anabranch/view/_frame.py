"""Draws the tree as it stands at one moment."""

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from anabranch.view._layout import Folded, Placed, place
from anabranch.view._rows import Row, Speech
from anabranch.view._summary import MARKS, usage_text
from anabranch.view._text import duration, one_line
from anabranch.view._tree import Tree

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_SPEECH_STYLES = {"text": "", "reasoning": "dim italic", "call": "magenta"}


def draw(tree: Tree, now: float, console: Console) -> Text:
    width, height = console.size
    items = list(place(tree.root, max(height - 2, 1)))
    heads = {item.row: _head(item, now) for item in items if isinstance(item, Placed)}
    column = min(max(head.cell_len for head in heads.values()), width // 2)
    lines = []
    for item in items:
        if isinstance(item, Folded):
            lines.append(_fold(item))
            continue
        row = item.row
        line = heads[row]
        line.truncate(column, overflow="ellipsis", pad=True)
        line.append(f" {duration((row.ended or now) - row.started):>6}  ", "dim")
        if row is tree.root and row.ended is None and tree.usage:
            line.append(f"{usage_text(tree)}  ", "dim")
        lines.append(line + _detail(item, width - line.cell_len))
        if row.speaking and item.speech_lines:
            lines += _speech(row.speaking, item, console)
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return Text("\n", no_wrap=True).join(lines)


def label(row: Row) -> str:
    twins = row.parent is not None and row.parent.names[row.name] > 1
    return one_line(row.name) + (f" #{row.number}" if twins else "")


def _head(item: Placed, now: float) -> Text:
    row = item.row
    mark, colour = MARKS[row.status]
    if row.ended is None:
        mark = _SPINNER[int(now / 100) % len(_SPINNER)]
    style = "magenta" if row.is_tool else "bold" if row.ended is None or not row.parent else ""
    return Text.assemble((item.guide, "dim"), (mark, colour), " ", (label(row), style))


def _fold(item: Folded) -> Text:
    line = Text.assemble((f"{item.guide}… {item.statuses.total():,} more:", "dim"))
    for status, (_, colour) in MARKS.items():
        if count := item.statuses[status]:
            line.append(f"  {count:,} {'running' if status == 'started' else status}", colour)
    return line


def _detail(item: Placed, width: int) -> Text:
    """What stands beside a row. A collapsed one speaks for the latest row below it."""
    row, detail = item.row, Text()
    while item.collapsed and row.children and not row.speaking and row.status != "failed":
        if row.note and not row.running:
            break
        row = next(reversed(row.running or row.children))
    if row is not item.row and (row.is_tool or item.row.ended is None):
        detail.append(label(row), "magenta" if row.is_tool else "cyan")
    if row.arguments:
        detail.append(f"({one_line(row.arguments)})", "dim")
        if row.note:
            detail.truncate(max(width * 2 // 3, 1), overflow="ellipsis")
    if detail:
        detail.append(" ")
    if row.speaking and not item.speech_lines:
        text = _end_of(one_line(row.speaking.tail[-400:]), width - detail.cell_len)
        return detail.append(text, _SPEECH_STYLES[row.speaking.kind])
    troubled = row.status in ("failed", "interrupted")
    mark, colour = MARKS[row.status]
    if troubled and row is not item.row:
        detail.append(f"{mark} ", colour)
    return detail.append(one_line(row.note), colour if troubled else "dim")


def _end_of(text: str, width: int) -> str:
    if cell_len(text) <= width:
        return text
    text = text[-max(width, 1) :]
    while text and (excess := cell_len(text) + 1 - width) > 0:
        text = text[(excess + 1) // 2 :]
    return f"…{text}"


def _speech(speech: Speech, item: Placed, console: Console) -> list[Text]:
    width = max(console.width - len(item.indent), 2)
    wrapped = list(Text(one_line(speech.tail)).wrap(console, width))[-item.speech_lines :]
    style = _SPEECH_STYLES[speech.kind]
    return [Text.assemble((item.indent, "dim"), (line.plain, style)) for line in wrapped]
