"""How blocking code reaches an event loop: the one that sync runs share, or its node's own."""

import atexit
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import partial
from threading import Lock, Thread, get_ident
from typing import Any, NamedTuple

from anyio import CancelScope, RunFinishedError, from_thread
from anyio.lowlevel import EventLoopToken, current_token

from anabranch._emitting.calling_thread import CallingThread
from anabranch._emitting.context import (
    TaskContext,
    current_task,
    offered_thread,
    shared_loop_threads,
)
from anabranch._emitting.workers import await_from_thread, is_worker, settle_awaited

Job = Callable[[], Coroutine[Any, Any, None]]
Launch = Callable[[Job], object]


class Loop(NamedTuple):
    """An event loop, as other threads see it."""

    token: EventLoopToken
    thread: int
    launch: Launch
    """Starts a task in the caller's context."""

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        if get_ident() == self.thread:
            return function(*args)
        try:
            return from_thread.run_sync(function, *args, token=self.token)
        except RunFinishedError:  # a reader can be closed as the program exits
            return function(*args)

    def wait[T](self, function: Callable[[], Awaitable[T]]) -> T:
        """Await `function()`. Ctrl-C, or cancelling the calling node, cancels and joins it."""
        self._refuse_to_block()
        launch = self.launch
        if not is_worker():
            # The quickest way, but anyio would tie a worker thread's call to that thread's scope.
            launch = partial(from_thread.run, token=self.token)
        elif (node := _calling_node()) and node.graph.token == self.token and not node.errand:
            return await_from_thread(self.token, function)
        with self.background(function, launch) as outcome:
            return outcome.result()

    def wait_helping[T](self, function: Callable[[], Awaitable[T]]) -> T:
        """As `wait`, while this thread runs the plain code of the graph that `function` starts."""
        node = _calling_node()
        if node is not None and node.errand is None:  # only `wait` is cancelled with a worker
            return self.wait(function)
        thread = CallingThread()

        async def offer() -> T:
            offered_thread.set(thread)
            return await function()

        with self.background(offer, cancelled=thread.abandon) as outcome:
            thread.serve_until(outcome)
            return outcome.result()

    @contextmanager
    def background[T](
        self,
        function: Callable[[], Awaitable[T]],
        launch: Launch | None = None,
        cancelled: Callable[[], None] | None = None,
    ) -> Iterator[Future[T]]:
        """Run `function()` as a task. Leaving the block cancels and joins it."""
        self._refuse_to_block()
        outcome: Future[T] = Future()
        scopes: list[CancelScope] = []
        caller = current_task.get()

        async def job() -> None:
            with CancelScope() as scope:
                scopes.append(scope)
                if caller is not None and caller.errand is not None:
                    caller.errand.tie(scope)
                if outcome.set_running_or_notify_cancel():
                    await settle_awaited(outcome, function)

        try:
            (launch or self.launch)(job)
            yield outcome
        finally:
            if not outcome.done() and not outcome.cancel():
                self.call(scopes[0].cancel)
                if cancelled is not None:
                    self.call(cancelled)
                # The garbage collector closes a dropped generator wherever it happens to run.
                # On the loop or in some node's thread, to wait could be to wait for itself.
                if get_ident() != self.thread and current_task.get() in (caller, None):
                    wait([outcome])

    def _refuse_to_block(self) -> None:
        if get_ident() == self.thread:
            raise RuntimeError(
                "This call would block the event loop that it needs. In an async node, a router "
                "or a transformer, use `await graph.ainvoke(...)` or `async with`."
            )


class _SharedLoop:
    """One loop for the whole process, so that an async client works from run to run."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        shared_loop_threads.clear()
        self._lock = Lock()
        self._loop: Loop | None = None

    def get(self) -> Loop:
        with self._lock:
            if self._loop is None:
                stack = ExitStack()
                portal = stack.enter_context(from_thread.start_blocking_portal(name="anabranch"))
                self._loop = portal.call(
                    lambda: Loop(current_token(), get_ident(), portal.start_task_soon)
                )
                shared_loop_threads.add(self._loop.thread)
                stack.callback(portal.call, portal.stop, True)
                atexit.register(_close_in, os.getpid(), stack)
            return self._loop


def _close_in(pid: int, stack: ExitStack) -> None:
    if pid == os.getpid():  # a forked child does not have the loop's thread
        stack.close()


_shared = _SharedLoop()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.forget)


def _calling_node() -> TaskContext | None:
    task = current_task.get()
    return None if task is None or task.ended else task


def _launch_by_thread(token: EventLoopToken, job: Job) -> None:
    """A node's loop has no portal, so a thread stands by while the task runs."""
    run = partial(from_thread.run, job, token=token)
    Thread(target=copy_context().run, args=(run,), name="anabranch call", daemon=True).start()


def find_loop() -> Loop:
    """Inside a node, that node's loop, which may be trio's. Elsewhere, the shared one."""
    if (node := _calling_node()) is None:
        return _shared.get()
    graph = node.graph
    return Loop(graph.token, graph.loop_thread, partial(_launch_by_thread, graph.token))


def run_sync[T](function: Callable[..., Awaitable[T]], *args: Any, **options: Any) -> T:
    """Block until `await function(...)` returns. Ctrl-C cancels and joins it."""
    return find_loop().wait(partial(function, *args, **options))
