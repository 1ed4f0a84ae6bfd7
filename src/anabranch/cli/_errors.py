"""Exit codes, and what standard error says when a command goes wrong."""

import os
import re
import sys
import traceback
from collections.abc import Callable
from enum import IntEnum
from types import TracebackType

from anabranch import AnabranchError

_EXTRAS = {
    "rich": "cli",
    "prometheus_client": "server",
    "httpx2": "client",
    "starlette": "server",
    "uvicorn": "server",
    "redis": "redis",
    "regex": "redact",
    "psycopg": "postgres",
    "psycopg_pool": "postgres",
    "trio": "trio",
    "openai": "openai",
    "anthropic": "anthropic",
    "langgraph": "langgraph",
    "langchain_core": "langgraph",
    "dotenv": "langgraph",
    "docstring_parser": "tools",
    "jiter": "tools",
    "pydantic": "tools",
}
"""The extra that installs each module."""

_RUNTIME = {
    "anabranch",
    "anyio",
    "asyncio",
    "concurrent",
    "contextlib",
    "functools",
    "importlib",
    "langchain_core",
    "langgraph",
    "trio",
    "uvicorn",
    "uvloop",
}
"""A traceback is shown from its first frame that is in none of these."""

_PASSWORD = re.compile(r"(://[^\s:/]*:)\S*(?=@)|(password=)\S+")


class Exit(IntEnum):
    COMPLETED = 0
    FAILED = 1
    USAGE = 2
    INTERRUPTED = 3
    # As a shell reports SIGINT and SIGPIPE.
    CANCELLED = 130
    PIPE_CLOSED = 141


class UsageError(Exception):
    """The command cannot be carried out as given. Its text is the one line that says why."""


def say(text: str) -> None:
    """Tell the person, on standard error. Escape codes in `text` stay text."""
    safe = (char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
    print("".join(safe), file=sys.stderr, flush=True)


def complain(text: str) -> None:
    say(_complaint(text))


def _complaint(text: str) -> str:
    """A mistyped option is quoted, and its value may be a URL with a password."""
    return "anabranch: " + _PASSWORD.sub(r"\1\2***", " ".join(text.splitlines()))


def reported(command: Callable[[], int]) -> int:
    """Call `command`, and turn whatever stops it into a report and an exit code."""
    try:
        code = command()
        sys.stdout.flush()
        return code
    except UsageError as error:
        complain(str(error))
        return Exit.USAGE
    except KeyboardInterrupt:
        return Exit.CANCELLED
    except BrokenPipeError:
        # Python flushes standard output as it exits, and would report the pipe then.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        return Exit.PIPE_CLOSED
    except Exception as error:
        if advice := missing_extra(error):
            complain(advice)
            return Exit.USAGE
        say(failure_report(error))
        return Exit.FAILED


def missing_extra(error: BaseException | None) -> str | None:
    """What to install, if `error` comes of a package that one of the extras has."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError):
            package = (error.name or "").partition(".")[0]
            if package in _EXTRAS and sys.modules.get(package) is None:
                return f"{package} is not installed: pip install 'anabranch[{_EXTRAS[package]}]'"
        error = error.__cause__
    return None


def failure_report(error: BaseException, shown: str | None = None) -> str:
    """The traceback of the user's code. `shown` is the text that the run's filters gave."""
    frames = _from_users_code(error.__traceback__)
    name = type(error).__name__
    if frames is None and isinstance(error, AnabranchError | OSError):
        return _complaint(f"{name}: {shown or error}")
    if shown is not None and shown != (str(error) or name):
        # Causes and notes are left out as well: they tend to repeat what was filtered.
        stack = "".join(traceback.format_tb(frames))
        return f"Traceback (most recent call last):\n{stack}{name}: {shown}"
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _from_users_code(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _RUNTIME:
        frames = frames.tb_next
    return frames
