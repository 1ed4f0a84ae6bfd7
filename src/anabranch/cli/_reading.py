"""Reads what a person gives: JSON options, and answers."""

import json
import sys
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from anabranch.cli._errors import UsageError

# As text these are true, so `if interrupt(...)` would take them for consent.
_REFUSALS = {"n", "no", "false", "none"}


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise UsageError("- reads standard input, and that is closed.")
    return sys.stdin.buffer


def read_json(option: str, given: str) -> Any:
    """The value of an option that takes JSON, `@file`, or `-` for standard input."""
    source: str | bytes = given
    if given == "-":
        source, option = standard_input().read(), f"{option} (standard input)"
    elif given.startswith("@"):
        option = f"{option} {given}"
        try:
            source = Path(given[1:]).expanduser().read_bytes()
        except OSError as error:
            raise UsageError(f"{option} cannot be read: {error.strerror}.") from error
    try:
        return _parse(source)
    except ValueError as error:
        hint = f" To read that file, write @{given}." if given.endswith(".json") else ""
        raise UsageError(f"{option} is not JSON: {error}.{hint * (source is given)}") from error


def read_answer(text: str) -> Any:
    """JSON if it is that, or else the text itself."""
    try:
        return _parse(text)
    except ValueError as error:
        if text.lstrip().startswith(("{", "[")):
            raise UsageError(f"The answer is not JSON: {error}. Quote it if it is text.") from error
    if (word := text.strip()).lower() in _REFUSALS:
        raise UsageError(
            f'The text {word} counts as true in Python. Answer false, or "{word}" in double '
            "quotes for the text."
        )
    return text


def _parse(source: str | bytes) -> Any:
    try:
        return json.loads(source, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")
