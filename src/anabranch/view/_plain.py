"""The renderer for pipes and files: whole lines, each headed by who it is from."""

from time import monotonic
from typing import Any

from rich.console import Console

from anabranch.view._rows import Listener, Row, Speech
from anabranch.view._summary import closing_line, final_state
from anabranch.view._text import clean, duration, one_line, whole
from anabranch.view._tree import Tree

_LINE = 100
_PATIENCE = 0.5
"""Seconds of silence after which a reply's unfinished line is printed."""


class PlainLines(Listener):
    def __init__(self, console: Console) -> None:
        self._file, self._encoding = console.file, console.encoding
        self._lines: list[str] = []
        self._unfinished: dict[Speech, str] = {}
        self._heard: dict[Speech, float] = {}

    def started(self, row: Row, arguments: Any) -> None:
        self._add(row, f"called with {whole(arguments)}" if arguments else "started")

    def ended(self, row: Row, result: Any) -> None:
        if row.parent is not None:
            outcome = f"{row.status} in {duration((row.ended or 0) - row.started)}"
            self._add(row, outcome if result is None else f"{outcome}: {whole(result)}")

    def noted(self, row: Row, channel: str, payload: Any) -> None:
        self._add(row, whole(payload), f"{one_line(channel) or 'progress'}: ")

    def spoke(self, speech: Speech, delta: str) -> None:
        if speech.kind == "call":
            return  # its arguments are printed when the tool starts
        text = self._unfinished.get(speech, "") + delta
        if "\n" in delta or len(text) > _LINE:
            *lines, text = text.replace("\r\n", "\n").split("\n")
            start = 0
            while len(text) - start > _LINE:
                end = text.rfind(" ", start, start + _LINE) + 1 or start + _LINE
                lines.append(text[start:end])
                start = end
            text = text[start:]
            for line in lines:
                self._say(speech, line)
        self._unfinished[speech] = text
        self._heard[speech] = monotonic()

    def paused(self, speech: Speech) -> None:
        self._heard.pop(speech, None)
        if text := self._unfinished.pop(speech, ""):
            self._say(speech, text)

    def open(self, tree: Tree) -> None: ...

    def changed(self) -> None:
        if self._lines:
            text, self._lines = "".join(self._lines), []
            self._file.write(text.encode(self._encoding, "backslashreplace").decode(self._encoding))
            self._file.flush()

    def tick(self) -> None:
        for speech, heard in list(self._heard.items()):
            if monotonic() - heard > _PATIENCE:
                self.paused(speech)
        self.changed()

    def close(self, tree: Tree) -> None:
        if state := final_state(tree):
            self._add(tree.root, state, "output: ")
        self._lines.append(closing_line(tree).plain + "\n")
        self.changed()

    def _say(self, speech: Speech, line: str) -> None:
        self._add(speech.row, line, "thinking: " if speech.kind == "reasoning" else "> ")

    def _add(self, row: Row, text: str, mark: str = "") -> None:
        head = f"[{_address(row)}] {mark}"
        self._lines += (f"{head}{line}\n" for line in clean(text).split("\n"))


def _address(row: Row) -> str:
    name = one_line(row.name) + (f"#{row.number}" if row.number > 1 else "")
    return f"{_address(row.parent)}/{name}" if row.parent and row.parent.parent else name
