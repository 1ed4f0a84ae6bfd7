"""Joins the threads of plain nodes and tools, which LangGraph abandons when it is cancelled.

LangGraph has no hook for them, but starts each by `loop.run_in_executor(None, ...)`. So that
method gets a wrapper, which notes the work of our runs and passes all other calls on as they are.
"""

import asyncio  # noqa: TID251
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

_running: ContextVar[set[Future[None]] | None] = ContextVar("anabranch_threads", default=None)


class _Noting:
    def __init__(self, run_in_executor: Callable[..., asyncio.Future[Any]]) -> None:
        self._run_in_executor = run_in_executor

    def __call__(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        if executor is not None or (running := _running.get()) is None:
            return self._run_in_executor(executor, func, *args)
        # Unlike the loop's future, this one cannot be cancelled once its thread has begun.
        thread: Future[None] = Future()

        def work() -> Any:
            if not thread.set_running_or_notify_cancel():
                return None
            try:
                return func(*args)
            finally:
                thread.set_result(None)

        result = self._run_in_executor(None, work)
        result.add_done_callback(lambda _: thread.cancel())
        running.add(thread)
        thread.add_done_callback(running.discard)
        return result


def note_threads(running: set[Future[None]]) -> None:
    """Keep in `running` the threads at work for this task and the tasks that it starts."""
    loop: Any = asyncio.get_running_loop()
    if not isinstance(loop.run_in_executor, _Noting):
        loop.run_in_executor = _Noting(loop.run_in_executor)
    _running.set(running)


async def join_threads(running: set[Future[None]]) -> None:
    if futures := [asyncio.wrap_future(future) for future in running.copy()]:
        await asyncio.wait(futures)
