"""The renderer for terminals: redraws the tree in place, and leaves the answer below it."""

import sys
from time import monotonic

from rich.console import Console
from rich.live import Live
from rich.text import Text

from anabranch.view._frame import draw
from anabranch.view._rows import Listener
from anabranch.view._summary import closing_line, final_state
from anabranch.view._text import clean
from anabranch.view._tree import Tree

_WORD_WRAP_LIMIT = 20_000
"""Wrapping at words is slow, so the terminal wraps an answer with more characters."""


class LiveTree(Listener):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._changed = monotonic()
        # What nodes print goes above the tree, if it was bound for the same screen.
        on_stdout = console.file is sys.stdout
        self._live = Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=on_stdout,
            redirect_stderr=on_stdout and sys.stderr.isatty(),
        )

    def open(self, tree: Tree) -> None:
        self._tree = tree
        self._live.start()

    def changed(self) -> None:
        self._changed = monotonic()

    def tick(self) -> None:
        if self._tree.now:
            now = self._tree.now + (monotonic() - self._changed) * 1000
            self._live.update(draw(self._tree, now, self._console), refresh=True)

    def close(self, tree: Tree) -> None:
        console = self._console
        self._live.update(Text())
        self._live.stop()
        console.print(draw(tree, tree.now, console))
        answer = "".join(tree.answer.pieces) if tree.answer else final_state(tree)
        if answer:
            text = Text("\n" + clean(answer).strip("\n"))
            console.print(text, soft_wrap=len(text) > _WORD_WRAP_LIMIT)
        console.print(Text("\n") + closing_line(tree), soft_wrap=True)
