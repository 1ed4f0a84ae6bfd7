"""The thread that called `invoke`, which runs plain code while it would otherwise only wait.

The engine runs on an event loop in another thread. When a step has one plain node, the engine hands
it to the caller's thread, where the caller's connections and thread-locals work, and where Ctrl-C
reaches it. Tasks that run side by side get worker threads as always.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from anyio import CancelScope, Event, sleep_forever

from anabranch._emitting.workers import settle
from anabranch._protocol.errors import RunAborted
from anabranch._protocol.waking import wait_through_cancellation, waker


class Errand:
    """One function for the calling thread to run."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = partial(copy_context().run, function)
        self.outcome: Future[Any] = Future()
        self.done = Event()
        self.wake = waker(self.done)
        self.cancelled = False
        self._scopes: list[CancelScope] = []

    def tie(self, scope: CancelScope) -> None:
        """Cancel `scope`, that of a graph which the function calls, along with it."""
        self._scopes.append(scope)
        if self.cancelled:
            scope.cancel()

    def cancel(self) -> None:
        self.cancelled = True
        for scope in self._scopes:
            scope.cancel()


class CallingThread:
    def __init__(self) -> None:
        self._queue: SimpleQueue[Errand | None] = SimpleQueue()
        self.errand: Errand | None = None
        """What it is running. Only the loop sets this."""

    async def run(self, errand: Errand) -> Any:
        """Cancelling this waits for the thread, as nothing can stop it."""
        self.errand = errand
        self._queue.put(errand)
        try:
            await errand.done.wait()
        except BaseException:
            errand.cancel()
            if not errand.outcome.cancel():
                await wait_through_cancellation(errand.done)
                error = errand.outcome.exception() if errand.outcome.done() else None
                if isinstance(error, Exception) and not isinstance(error, RunAborted):
                    raise error from error.__cause__  # a real failure outranks the cancellation
            raise
        finally:
            self.errand = None
        if not errand.outcome.done():  # abandoned, so a cancellation is on its way
            await sleep_forever()
        return errand.outcome.result()

    def serve_until(self, ended: Future[Any]) -> None:
        """Called by the thread itself."""
        ended.add_done_callback(lambda _: self._queue.put(None))
        while errand := self._queue.get():
            if errand.outcome.set_running_or_notify_cancel():
                settle(errand.outcome, errand.function)
                errand.wake()

    def abandon(self) -> None:
        """Called on the loop once Ctrl-C has taken the thread away, after cancelling the run."""
        if self.errand is not None:
            self.errand.done.set()
