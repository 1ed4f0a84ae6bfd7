"""Ctrl-C: the first one cancels the run, and a second one does not wait for it."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread, current_thread, main_thread
from types import FrameType
from typing import Any

from anyio import RunFinishedError, from_thread, lowlevel

from anabranch import Run
from anabranch.cli._errors import Exit

_SHOW_CURSOR = b"\x1b[?25h\n"


@contextmanager
def on_ctrl_c(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    if current_thread() is not main_thread():  # no other thread gets signals
        yield
        return
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def ctrl_c_aborts(run: Run[Any]) -> Iterator[Event]:
    """Unlike `KeyboardInterrupt`, an abort lets the readers see the run end."""
    token, pressed = lowlevel.current_token(), Event()

    def abort_on_loop() -> None:
        with suppress(RunFinishedError):
            from_thread.run_sync(run.abort, token=token)

    def abort(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, _leave_now)
        pressed.set()
        # A handler runs between any two lines of the loop's code. A thread waits for its turn.
        Thread(target=abort_on_loop, daemon=True).start()

    with on_ctrl_c(abort):
        yield pressed


def _leave_now(number: int, frame: FrameType | None) -> None:
    if os.isatty(2):
        os.write(2, _SHOW_CURSOR)
    os._exit(Exit.CANCELLED)
