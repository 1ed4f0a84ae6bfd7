"""How blocking code reaches an event loop: the one that sync runs share, or its node's own."""

import atexit
import os
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from threading import Event, Lock, Thread, get_ident
from typing import Any, NamedTuple, TypeVar

from anyio import from_thread
from anyio.from_thread import BlockingPortal
from anyio.lowlevel import EventLoopToken, current_token

from anabranch._emitting.context import TaskContext, current_task
from anabranch._protocol.errors import RunAborted

T = TypeVar("T")


class Loop(NamedTuple):
    portal: BlockingPortal
    token: EventLoopToken
    thread: int


class _SharedLoop:
    """One loop for the whole process, so that an async client works from run to run."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = Lock()
        self._loop: Loop | None = None

    def get(self) -> Loop:
        with self._lock:
            if self._loop is None:
                stack = ExitStack()
                portal = stack.enter_context(from_thread.start_blocking_portal(name="anabranch"))
                self._loop = portal.call(lambda: Loop(portal, current_token(), get_ident()))
                atexit.register(_stop, portal, stack, os.getpid())
            return self._loop


def _stop(portal: BlockingPortal, stack: ExitStack, pid: int) -> None:
    if pid == os.getpid():
        portal.call(portal.stop, True)
        stack.close()


_shared = _SharedLoop()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.forget)


def refuse_to_block(loop_thread: int) -> None:
    if get_ident() == loop_thread:
        raise RuntimeError(
            "This call would block the event loop that it needs. In an async node, a router or "
            "a transformer, use `await graph.ainvoke(...)` or `async with`."
        )


def _calling_node() -> TaskContext | None:
    task = current_task.get()
    if task is None or task.ended:
        return None
    refuse_to_block(task.graph.loop_thread)
    return task


@contextmanager
def _node_loop(task: TaskContext) -> Iterator[Loop]:
    """A portal into the loop of the node that this thread runs, which may be trio's."""
    opened: Future[BlockingPortal] = Future()

    async def serve() -> None:
        async with BlockingPortal() as portal:
            opened.set_result(portal)
            await portal.sleep_until_stopped()

    token = task.graph.token
    host = Thread(target=from_thread.run, args=(serve,), kwargs={"token": token}, daemon=True)
    host.start()
    portal = opened.result()
    try:
        yield Loop(portal, token, task.graph.loop_thread)
    finally:
        portal.call(portal.stop)
        host.join()


@contextmanager
def borrow_loop() -> Iterator[Loop]:
    if (task := _calling_node()) is not None:
        with _node_loop(task) as loop:
            yield loop
    else:
        loop = _shared.get()
        refuse_to_block(loop.thread)
        yield loop


def run_on(token: EventLoopToken, function: Callable[[], Awaitable[T]]) -> T:
    """Await `function()` on the loop. From a node's thread, it is cancelled with that node."""
    cancelled = (CancelledError, token.backend_class.cancelled_exception_class())
    try:
        # Given no token, anyio runs the call under the cancel scope that waits for this thread.
        return from_thread.run(_call, function, token=None if _in_node_thread(token) else token)
    except cancelled:
        raise RunAborted("The node that made this call is being stopped.") from None


def _in_node_thread(token: EventLoopToken) -> bool:
    task = current_task.get()
    return task is not None and task.graph.token == token and get_ident() in task.threads


async def _call(function: Callable[[], Awaitable[T]]) -> T:
    return await function()


def run_sync(function: Callable[[], Awaitable[T]]) -> T:
    """Await `function()` to its end. Ctrl-C cancels it, and waits until it has unwound."""
    if (task := _calling_node()) is not None:
        return run_on(task.graph.token, function)
    loop = _shared.get()
    refuse_to_block(loop.thread)
    with Background(loop, function) as call:
        result: T = call.result()
    return result


class Background:
    """A task on the loop, in the caller's context. Leaving the block cancels and joins it."""

    def __init__(self, loop: Loop, function: Callable[[], Awaitable[Any]]) -> None:
        self._unwound = Event()
        self._future = loop.portal.start_task_soon(self._run, function, copy_context())

    async def _run(self, function: Callable[[], Awaitable[Any]], context: Any) -> Any:
        try:
            for variable, value in context.items():
                if not variable.name.startswith("current_async_library"):
                    variable.set(value)
            return await function()
        finally:
            self._unwound.set()

    def __enter__(self) -> Future[Any]:
        return self._future

    def __exit__(self, *exc_info: object) -> None:
        self._future.cancel()
        self._unwound.wait()
