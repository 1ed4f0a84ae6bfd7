"""What a scope must wait for before it ends: scheduled tasks, subgraphs, queued events."""

from collections.abc import Coroutine, Iterator
from math import inf
from typing import TYPE_CHECKING, Any
lazy import logging

from anyio import TaskHandle, current_effective_deadline, get_cancelled_exc_class

from anabranch._stream.channel import current_owner
from anabranch._stream.transformer import OnError

if TYPE_CHECKING:
    from anabranch._stream.stage import Stage


class Work:
    __slots__ = ("_steps", "_tasks", "cancelled", "cut", "pending")

    def __init__(self) -> None:
        self.pending = 0
        self.cancelled: BaseException | None = None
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
        self, stage: Stage, coro: Coroutine[Any, Any, T], on_error: OnError
    ) -> TaskHandle[T | None]:
        mux = stage.scope.mux
        name = f"scheduled by {type(stage.transformer).__name__}"
        # The run's own context, not the emitting node's: this task is no part of that node.
        task = mux.flow.group.create_task(
            self._run(stage, coro, on_error), name=name, context=mux.context.copy()
        )
        self.pending += 1
        self._tasks[coro] = task
        if self.cancelled is not None:
            self.cut = True
            task.cancel()
        return task

    async def _run[T](
        self, stage: Stage, coro: Coroutine[Any, Any, T], on_error: OnError
    ) -> T | None:
        current_owner.set(stage)
        try:
            return await coro
        except get_cancelled_exc_class():
            if self._tasks[coro].status is TaskHandle.Status.CANCELLING:
                raise
            # It comes from outside the block, or from a cancelled future that the task awaited.
            if on_error == "raise" or current_effective_deadline() == -inf:
                stage.scope.mux.abort()
                raise
            return None
        except BaseException as error:
            if on_error == "raise" or not isinstance(error, Exception):
                stage.scope.mux.fail(error)
            else:
                _log_failure(type(stage.transformer).__name__)
            return None
        finally:
            del self._tasks[coro]
            self.done()


def _log_failure(owner: str) -> None:
    logging.getLogger("anabranch").exception("A task scheduled by %s failed", owner)
