"""Puts a paused run's questions to the person at the terminal."""

import json
import signal
import sys
from typing import Any

from anabranch import Command
from anabranch.cli._errors import UsageError, say
from anabranch.cli._reading import read_answer
from anabranch.cli._signals import on_ctrl_c
from anabranch.recording import to_json


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def ask(questions: list[Any]) -> Command[Any] | None:
    """The input that carries the run on. Raises `EOFError` if the person gives none."""
    # Blocking the loop is harmless here: a paused run has no tasks.
    with on_ctrl_c(signal.default_int_handler):
        if not questions:
            _read_line("Paused at a breakpoint. Enter carries on, Ctrl-D stops. ")
            return None
        answers = {}
        for number, question in enumerate(questions, 1):
            count = f"({number} of {len(questions)}) " if len(questions) > 1 else ""
            say(f"\n? {count}{wording(question)}")
            answers[question.id] = _read_answer()
        return Command(resume=answers)


def wording(question: Any) -> str:
    value = json.loads(to_json(question.value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _read_answer() -> Any:
    while True:
        if not (line := _read_line("answer> ")):
            say("Type text, or JSON such as true or false. Ctrl-D stops.")
            continue
        try:
            return read_answer(line)
        except UsageError as error:
            say(str(error))


def _read_line(prompt: str) -> str:
    line = ""
    try:
        print(prompt, end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
    finally:
        if not line.endswith("\n"):
            say("")
    if not line.endswith("\n"):
        raise EOFError
    return line.strip()
