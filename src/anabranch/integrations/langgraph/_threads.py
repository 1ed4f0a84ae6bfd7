"""Joins the threads of plain nodes and tools, which LangGraph abandons when it is cancelled.

They run in the loop's default executor, so that gets a wrapper which notes whose work is whose.
"""

import asyncio  # noqa: TID251
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

_running: ContextVar[set[Future[Any]] | None] = ContextVar("anabranch_threads", default=None)


class _NotingExecutor(ThreadPoolExecutor):
    """Starts no thread of its own. A loop takes only this class as its default."""

    def __init__(self, inner: ThreadPoolExecutor) -> None:
        super().__init__()
        self._inner = inner

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = self._inner.submit(function, *args, **kwargs)
        if (running := _running.get()) is not None:
            running.add(future)
            future.add_done_callback(running.discard)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._inner.shutdown(wait, cancel_futures=cancel_futures)


def note_threads(running: set[Future[Any]]) -> None:
    """Keep in `running` the threads at work for this task and the tasks that it starts."""
    loop = asyncio.get_running_loop()
    if not hasattr(loop, "_default_executor"):
        return  # a loop such as uvloop's hides it, and the program's own must not be replaced
    executor = loop._default_executor
    if not isinstance(executor, _NotingExecutor):
        inner = executor or ThreadPoolExecutor(thread_name_prefix="asyncio")
        loop.set_default_executor(_NotingExecutor(inner))
    _running.set(running)


async def join_threads(running: set[Future[Any]]) -> None:
    if futures := [asyncio.wrap_future(future) for future in running.copy()]:
        await asyncio.gather(*futures, return_exceptions=True)
