"""How a thread tells an event loop that it has finished, and how the loop waits for that."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from anyio.lowlevel import current_token


def waker(done: anyio.Event) -> Callable[[], None]:
    """What sets `done` from any thread. Unlike `from_thread.run_sync`, it never waits."""
    return partial(_set_soon, current_token().native_token, done)


def _set_soon(loop: Any, done: anyio.Event) -> None:
    soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
    with suppress(RuntimeError):  # a cancelled wait can outlast its loop
        soon(done.set)


async def wait_through_cancellation(done: anyio.Event) -> None:
    """A shield keeps out anyio's cancellation. A native one is held back until the end."""
    cancelled = None
    with anyio.CancelScope(shield=True):
        while not done.is_set():
            try:
                await done.wait()
            except anyio.get_cancelled_exc_class() as error:
                cancelled = error
    if cancelled is not None:
        raise cancelled
