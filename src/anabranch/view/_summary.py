"""What both renderers say at the end, and how a status looks."""

from rich.text import Text

from anabranch.view._text import duration, one_line, whole
from anabranch.view._tree import Tree

MARKS = {
    "started": ("•", "cyan"),
    "completed": ("✓", "green"),
    "failed": ("✗", "red"),
    "interrupted": ("?", "yellow"),
    "cancelled": ("-", "yellow"),
}


def usage_text(tree: Tree) -> str:
    if not tree.usage:
        return ""
    read, written = tree.usage["input_tokens"], tree.usage["output_tokens"]
    total = tree.usage["total_tokens"] or read + written
    return f"{total:,} tokens ({read:,} in, {written:,} out)"


def closing_line(tree: Tree) -> Text:
    root = tree.root
    usage = usage_text(tree) or "no usage reported"
    line = Text.assemble(
        (root.status, f"bold {MARKS[root.status][1]}"),
        f" in {duration(tree.now - root.started)}",
        (f", {usage}", "dim"),
    )
    if root.status == "failed" and root.note:
        line.append(f": {one_line(root.note)}", "red")
    return line


def final_state(tree: Tree) -> str:
    """The result of a run in which no model spoke."""
    silent = tree.answer is None and tree.root.status == "completed"
    return whole(tree.state) if silent and tree.state is not None else ""
