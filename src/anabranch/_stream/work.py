"""What a scope must wait for before it ends: scheduled tasks, subgraphs, queued events."""

from collections.abc import Coroutine, Iterator
from math import inf
from typing import Any
lazy import logging

from anyio import TaskHandle, current_effective_deadline, get_cancelled_exc_class

from anabranch._stream.channel import Owner, current_owner
from anabranch._stream.control import Control
from anabranch._stream.transformer import OnError


class Work:
    __slots__ = ("_control", "_steps", "_tasks", "cancelled", "cut", "pending")

    def __init__(self, control: Control, cancelled: BaseException | None) -> None:
        self._control = control
        self.pending = 0
        self.cancelled = cancelled
        self.cut = False
        """Whether the cancellation has cost a transformer any of its work."""
        self._tasks: dict[object, TaskHandle[Any]] = {}
        self._steps: Iterator[bool] | None = None

    def run_when_idle(self, steps: Iterator[bool]) -> None:
        """Take each step once nothing is pending: here and now, unless something is."""
        self._steps = steps
        self.pending += 1
        self.done()

    def done(self) -> None:
        # The last count is kept through a step, so that work inside it starts no other.
        while self.pending == 1 and self._steps is not None:
            if not next(self._steps, False):
                self._steps = None
        self.pending -= 1

    def cancel(self, reason: BaseException) -> None:
        if self.cancelled is None:
            self.cancelled = reason
        for task in self._tasks.values():
            self.cut = True
            task.cancel()

    def start[T](
        self, owner: Owner, name: str, coro: Coroutine[Any, Any, T], on_error: OnError
    ) -> TaskHandle[T | None]:
        task = self._control.flow.group.create_task(
            self._run(owner, name, coro, on_error),
            name=f"scheduled by {name}",
            context=self._control.context.copy(),
        )
        self.pending += 1
        self._tasks[coro] = task
        if self.cancelled is not None:
            self.cut = True
            task.cancel()
        return task

    async def _run[T](
        self, owner: Owner, name: str, coro: Coroutine[Any, Any, T], on_error: OnError
    ) -> T | None:
        current_owner.set(owner)
        try:
            return await coro
        except get_cancelled_exc_class():
            if self._tasks[coro].status is TaskHandle.Status.CANCELLING:
                raise
            # It comes from outside the block, or from a cancelled future that the task awaited.
            if on_error == "raise" or current_effective_deadline() == -inf:
                self._control.abort()
                raise
            return None
        except BaseException as error:
            if on_error == "raise" or not isinstance(error, Exception):
                self._control.fail(error)
            else:
                logging.getLogger("anabranch").exception("A task scheduled by %s failed", name)
            return None
        finally:
            del self._tasks[coro]
            self.done()
