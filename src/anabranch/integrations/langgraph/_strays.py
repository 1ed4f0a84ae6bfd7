"""Joins the work that LangGraph abandons when a task is cancelled, fails or pauses.

The threads of plain nodes and tools have no hook, but each starts by `loop.run_in_executor(None,
...)`. So while any of our runs lasts, that method has a wrapper, which notes their work and passes
all other calls on as they are.

The calls of a `ToolNode` are tasks under `asyncio.gather`, which leaves the rest running when one
raises. The watcher notes those as their tools start.
"""

import asyncio  # noqa: TID251
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

_current: ContextVar[Strays | None] = ContextVar("anabranch_strays", default=None)


class Strays:
    """The threads and the tools' tasks that are at work for one job. Use it on that job's loop."""

    def __init__(self) -> None:
        self.threads: set[Future[None]] = set()
        self.tasks: set[asyncio.Task[Any]] = set()
        self._wrapper: _Noting | None = None

    def watch(self) -> None:
        """Note the work of this task, and of the tasks that it starts, until `release`."""
        loop = asyncio.get_running_loop()
        method = loop.run_in_executor
        self._wrapper = method if isinstance(method, _Noting) else _Noting(loop)
        self._wrapper.users += 1
        _current.set(self)

    def release(self) -> None:
        if (wrapper := self._wrapper) is not None:
            self._wrapper = None
            wrapper.users -= 1
            if not wrapper.users:
                wrapper.remove()

    async def join(self) -> None:
        """Cancel the tasks, and wait for them and for the threads."""
        while self.tasks:
            await join_tasks(self.tasks, cancel=True)
        if futures := [asyncio.wrap_future(future) for future in self.threads.copy()]:
            await asyncio.wait(futures)


def this_task() -> asyncio.Task[Any] | None:
    """The running task, if it is on the loop of the job that it works for."""
    try:
        task = asyncio.current_task()
    except RuntimeError:  # a plain node's thread
        return None
    wrapper = (strays := _current.get()) and strays._wrapper
    return task if task and wrapper and task.get_loop() is wrapper.loop else None


def note_task(task: asyncio.Task[Any]) -> None:
    """Have the current job join this task."""
    if (strays := _current.get()) is not None and task not in strays.tasks:
        strays.tasks.add(task)
        task.add_done_callback(strays.tasks.discard)


async def join_tasks(tasks: Iterable[asyncio.Task[Any]], *, cancel: bool) -> None:
    tasks = list(tasks)
    for task in tasks:
        if cancel and not task.cancelling():  # a second cancellation would break its cleanup
            task.cancel()
    await asyncio.wait(tasks)


class _Noting:
    """Stands in for a loop's `run_in_executor`, from its making until `remove`."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self.users = 0
        self._was_patched = "run_in_executor" in vars(loop)
        self._run_in_executor: Callable[..., asyncio.Future[Any]] = loop.run_in_executor
        loop.run_in_executor = self

    def remove(self) -> None:
        if self.loop.run_in_executor is not self:
            return  # another library has wrapped this one since
        if self._was_patched:
            self.loop.run_in_executor = self._run_in_executor
        else:
            del self.loop.run_in_executor

    def __call__(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        if executor is not None or (strays := _current.get()) is None:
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
        strays.threads.add(thread)
        thread.add_done_callback(strays.threads.discard)
        return result
