"""Shows one run, as the live view or as JSON Lines, and says how it ended."""

import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from anabranch import Run, RunContext
from anabranch.cli._errors import Exit
from anabranch.cli._signals import ctrl_c_aborts
from anabranch.recording import arecord

Display = Callable[[Run[Any]], Awaitable[object]]

_EXITS = {"completed": Exit.COMPLETED, "interrupted": Exit.INTERRUPTED, "cancelled": Exit.CANCELLED}


class Verdict(NamedTuple):
    code: Exit
    questions: list[Any]
    error: BaseException | None = None
    shown_error: str | None = None
    stopped: bool = False
    """Whether Ctrl-C was pressed."""


@contextmanager
def reserved_stdout() -> Iterator[BinaryIO]:
    """Standard output, for us alone. What other code or a child process prints goes to stderr."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with open(original, "wb", closefd=False) as output, redirect_stdout(sys.stderr):
            yield output
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def open_display(*, as_json: bool) -> Iterator[Display]:
    if not as_json:
        from anabranch.view import show

        yield show
        return

    with reserved_stdout() as output:
        yield partial(arecord, file=output)


async def watch(context: RunContext[Run[Any], Any], display: Display) -> Verdict:
    """Show a run to its end. Raises only what goes wrong with the display itself."""
    async with context as run:
        with ctrl_c_aborts(run) as pressed:
            try:
                await display(run)
            except BrokenPipeError:
                if run.status != "failed":  # else it may be a node's own
                    await run.abort()
                    raise
            except Exception, SystemExit:
                if run.status not in ("failed", "cancelled"):
                    raise
            try:
                await run.output
            except (Exception, SystemExit) as error:
                if run.status == "cancelled":
                    return Verdict(Exit.CANCELLED, [], stopped=pressed.is_set())
                return Verdict(Exit.FAILED, [], error, run.error)
            return Verdict(_EXITS[run.status], await run.interrupts)
