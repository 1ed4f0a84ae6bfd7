"""Crossing between a node's thread and its event loop, with cancellation carried along."""

from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

from anyio import (
    CancelScope,
    CapacityLimiter,
    NoEventLoopError,
    create_task_group,
    from_thread,
    get_cancelled_exc_class,
    to_thread,
)
from anyio.lowlevel import EventLoopToken, current_token

from anabranch._protocol.errors import RunAborted


class _OtherLoop(Exception):
    """The thread is a worker of some other event loop than the one asked for."""


def settle[T](outcome: Future[T], function: Callable[[], T]) -> None:
    try:
        outcome.set_result(function())
    except BaseException as error:
        outcome.set_exception(error)


async def settle_awaited[T](outcome: Future[T], function: Callable[[], Awaitable[T]]) -> None:
    """Even Ctrl-C and `SystemExit` are the caller's. Raised in a task, they would end the loop."""
    try:
        outcome.set_result(await function())
    except get_cancelled_exc_class():
        outcome.set_exception(RunAborted("This was cancelled before its end."))
        raise
    except BaseException as error:
        outcome.set_exception(error)


async def run_in_thread[T](function: Callable[[], T], limiter: CapacityLimiter) -> T:
    """Cancelling this waits for the thread, which can see that it is cancelled."""
    outcome: Future[T] = Future()
    try:
        # The group turns a native asyncio cancellation, which no thread can see, into anyio's.
        async with create_task_group() as group:
            group.create_task(to_thread.run_sync(settle, outcome, function, limiter=limiter))
    except BaseException:
        error = outcome.exception() if outcome.done() else None
        if not isinstance(error, Exception) or isinstance(error, RunAborted):
            raise  # a real failure outranks the cancellation
    return outcome.result()


def is_worker() -> bool:
    """Whether some loop's task waits for this thread."""
    return probe_worker() is not None


def probe_worker() -> bool | None:
    """Whether the task that waits for this thread is cancelled. None if no task does."""
    try:
        from_thread.check_cancelled()
    except NoEventLoopError:
        return None
    except KeyboardInterrupt:
        raise
    except BaseException:  # the cancellation of whichever backend owns the thread
        return True
    return False


def await_from_thread[T](token: EventLoopToken, function: Callable[[], Awaitable[T]]) -> T:
    """Await `function()` on the loop. From a worker thread, it is cancelled with that thread."""

    outcome: Future[T] = Future()

    async def call() -> None:
        if current_token() != token:
            raise _OtherLoop
        # On asyncio, a task that joins a scope after its cancellation is not told of it
        # until it leaves a scope of its own.
        with CancelScope():
            pass
        await settle_awaited(outcome, function)

    try:
        # Given no token, anyio runs the call under the cancel scope that waits for this thread.
        from_thread.run(call, token=None if is_worker() else token)
    except CancelledError, token.backend_class.cancelled_exception_class():
        raise RunAborted("The node that made this call is being stopped.") from None
    except _OtherLoop:
        # anyio would tie the call to that loop's cancel scope, so go by a thread with no ties.
        again: Callable[[], T] = partial(await_from_thread, token, function)
        context = copy_context()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: context.run(again)).result()
    return outcome.result()
