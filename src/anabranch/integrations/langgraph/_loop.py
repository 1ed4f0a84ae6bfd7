"""Where LangGraph runs: the caller's asyncio loop or, from trio, one that the process shares."""

import asyncio  # noqa: TID251
import os
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context, copy_context
from functools import cache
from threading import Lock, Thread
from typing import Any

from anyio import CancelScope, Event, get_cancelled_exc_class
from anyio.lowlevel import checkpoint_if_cancelled, current_token
from langchain_core.runnables.config import ensure_config, set_config_context

from anabranch import RunAborted
from anabranch.integrations.langgraph._strays import Strays

_starting = Lock()


@cache
def _shared_loop(pid: int) -> asyncio.AbstractEventLoop:
    """It lasts, so that a client works from run to run. A forked child gets its own."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="anabranch langgraph", daemon=True).start()
    return loop


def _claim_for_asyncio() -> None:
    # HTTP clients ask sniffio which backend runs, and the copied context would say trio.
    if (sniffio := sys.modules.get("sniffio")) is not None:
        sniffio.current_async_library_cvar.set("asyncio")


def on_asyncio() -> bool:
    return get_cancelled_exc_class() is asyncio.CancelledError


async def on_loop[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine on LangGraph's loop, in a copy of this context if that is elsewhere."""
    if on_asyncio():
        return await coroutine
    with _starting:
        loop = _shared_loop(os.getpid())
    trio_token: Any = current_token().native_token
    done, context = Event(), copy_context()
    context.run(_claim_for_asyncio)
    future = context.run(asyncio.run_coroutine_threadsafe, coroutine, loop)
    future.add_done_callback(lambda _: trio_token.run_sync_soon(done.set))
    try:
        await done.wait()
    finally:
        future.cancel()
    return future.result()


def _outside_any_node() -> Context:
    """A copy of this context. In another graph's node, LangGraph would tie a run to that graph."""
    if "checkpoint_ns" not in ensure_config()["configurable"]:
        return copy_context()
    with set_config_context({}) as context:
        return context.copy()


class LoopTask[T]:
    """LangGraph at work in a plain asyncio task, out of the reach of any cancel scope.

    A cancel scope cancels again and again, which breaks LangGraph's cleanup and leaves its
    nodes running. This task is cancelled once, and then joined.
    """

    def __init__(self, function: Callable[[], Awaitable[T]]) -> None:
        self._function = function
        self._task: asyncio.Task[None] | None = None
        self._strays = Strays()
        self._value: T
        self._error: BaseException | None = None

    def start(self) -> asyncio.Task[None]:
        if self._task is None:
            self._task = asyncio.create_task(self._work(), context=_outside_any_node())
        return self._task

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value

    async def wait(self) -> None:
        await asyncio.wait([self.start()])

    async def stop(self) -> None:
        """Cancel the work if it still runs, and join it. Call this from the caller's loop."""
        with CancelScope(shield=True):
            await on_loop(self._join())

    async def _work(self) -> None:
        self._strays.watch()
        try:
            self._value = await self._function()
        except asyncio.CancelledError:
            self._error = RunAborted("LangGraph's run was cancelled.")
        except BaseException as error:  # even SystemExit is the caller's, and must not end the loop
            self._error = error

    def _has_strays(self) -> bool:
        return bool(self._strays.tasks or self._strays.threads)

    async def _join(self) -> None:
        if (task := self._task) is None or (task.done() and not self._has_strays()):
            return self._strays.release()
        task.cancel()
        joining = asyncio.create_task(self._wait_for_all())
        cancelled = None
        while not joining.done():
            try:
                await asyncio.wait([joining])
            except asyncio.CancelledError as error:  # a native one, which no shield stops
                cancelled = error
        if cancelled is not None:
            raise cancelled

    async def _wait_for_all(self) -> None:
        await self.wait()
        await self._strays.join()
        self._strays.release()


async def call[T](function: Callable[[], Awaitable[T]]) -> T:
    """Await one of LangGraph's methods. Nothing of it outlives the call."""
    await checkpoint_if_cancelled()
    job = LoopTask(function)
    try:
        await on_loop(job.wait())
    finally:
        await job.stop()
    return job.result()
