"""The mux: owns the task group in which the source and all scheduled work run."""

from collections.abc import Awaitable, Callable
from contextvars import copy_context
from math import inf
from threading import RLock
from typing import NamedTuple

from anyio import (
    CancelScope,
    create_task_group,
    current_effective_deadline,
    get_cancelled_exc_class,
)

from anabranch._protocol.errors import RunAborted, as_one
from anabranch._protocol.events import Namespace
from anabranch._protocol.interrupts import Paused
from anabranch._protocol.sink import Outcome, ScopeInfo, Source
from anabranch._stream.builtin import Builtins
from anabranch._stream.channel import current_owner
from anabranch._stream.ending import announce_start
from anabranch._stream.flow import Blocking, Flow
from anabranch._stream.lane import Lane
from anabranch._stream.limits import Limits
from anabranch._stream.registration import register_all
from anabranch._stream.scope import Scope


class Plan(NamedTuple):
    """All that a run is made from."""

    source: Source
    info: ScopeInfo
    builtins: Builtins
    modes: frozenset[str]
    limits: Limits
    full: bool = True
    """False for a bare stream: no raw log, and of users' transformers only the filters."""
    discard: Callable[[], Awaitable[None]] | None = None
    """Called in place of the source, if the run stops before its first read."""


class Mux:
    """`start()` and `leave()` are the two halves of the user's block, in the user's task."""

    def __init__(self, plan: Plan, blocking: Blocking | None = None) -> None:
        self.plan = plan
        self.flow = Flow(plan.limits, create_task_group(), blocking)
        self.context = copy_context()
        # A run that starts inside a transformer's hook is no part of that transformer.
        self.context.run(current_owner.set, None)
        self.scopes: dict[Namespace, Scope] = {}
        """Those that have not ended."""
        self.lane: Lane | None = None
        self.building = RLock()
        """Held to add or retire built-ins: any thread may be first to ask for a projection."""
        self.seq = 0
        self.source_time = plan.info.started_at
        self.failure: BaseException | None = None
        self._failures: list[BaseException] = []
        self._pause: Paused | None = None
        self._source_scope = CancelScope()

    async def start(self) -> Scope:
        await self.flow.group.__aenter__()
        token = current_owner.set(None)
        try:
            root = Scope(self, None, self.plan.info)
            try:
                register_all(root)
            except BaseException as error:
                self.fail(error)
                root.close(Outcome("failed", error=error))
                await self.leave(error)
                raise
            self.flow.group.create_task(self._drive(root), name="anabranch source")
        finally:
            current_owner.reset(token)
        return root

    async def leave(self, raised: BaseException | None = None) -> None:
        """Stop what still runs, and join it. `raised` is the block's own exception."""
        self.abort()
        group = self.flow.group
        # No task of the group raises, and the block's own exception stays out of it, so
        # nothing is wrapped. The shield keeps an outer cancellation from replacing an error.
        group.cancel_scope.shield = True
        try:
            await group.__aexit__(None, None, None)
        except get_cancelled_exc_class():
            # On asyncio one can pass the shield, and must not hide a failure. The block's own
            # error outranks only a cancel scope's, which will come again.
            comes_again = current_effective_deadline() == -inf
            outranked = comes_again and raised is not None and _is_real(raised)
            if self._unseen(raised) is None and not outranked:
                raise

    def _unseen(self, raised: BaseException | None) -> BaseException | None:
        seen = any(self.failure is error for error in (raised, *self.flow.errors_seen))
        return None if seen else self.failure

    def raise_unseen(self, raised: BaseException | None) -> None:
        """After `leave()`, raise a failure that no reader saw."""
        if self.failure is None and raised is None and self._pause is not None:
            raise self._pause
        if (failure := self._unseen(raised)) is None:
            return
        parts = failure.exceptions if isinstance(failure, BaseExceptionGroup) else ()
        if raised is None or raised in parts or not _is_real(raised):
            raise failure
        raise as_one([raised, failure]) from None

    def abort(self, discard: bool = False) -> None:
        if discard:
            self.flow.discard()
        root = self.scopes.get(())
        if self.flow.stop_reason is None and root is not None and root.status == "started":
            self._stop(RunAborted("The run was stopped before its end, so this is not final."))

    def fail(self, error: BaseException) -> None:
        self._record(error)
        if self.flow.stop_reason is None:
            self._stop(error)

    def _record(self, error: BaseException) -> None:
        if not any(error is known for known in self._failures):
            # A step can report, in its group, an error that the mux has had already.
            parts = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
            self._failures = [known for known in self._failures if known not in parts] + [error]
            self.failure = as_one(self._failures)

    def _stop(self, reason: BaseException) -> None:
        self._source_scope.cancel()
        self.flow.stop(reason)
        if (root := self.scopes.get(())) is not None:
            root.cancel_work(reason)
        if self.lane is not None:
            self.lane.cancel()

    async def _drive(self, root: Scope) -> None:
        outcome, started = None, False
        try:
            with self._source_scope:
                if not self.flow.waiting:
                    await self.flow.ready()
                if self.flow.stop_reason is None:
                    announce_start(root)
                    started = True
                    outcome = await self.plan.source(root)
        except get_cancelled_exc_class():
            self.abort()  # from outside the block; this task has nothing more to wait for
        except Paused as pause:  # a node streams this run, and must pause with it
            self._pause = pause
            outcome = Outcome("interrupted", pause.state, pause)  # its readers unwind too
        except BaseException as error:
            outcome = Outcome("failed", error=error)
        if not started and self.plan.discard is not None:
            try:
                await self.plan.discard()
            except Exception as error:
                outcome = Outcome("failed", error=error)
        outcome = outcome or Outcome("cancelled", error=self.flow.stop_reason)
        if outcome.status == "failed" and outcome.error is not None:
            self._record(outcome.error)
        root.close(outcome)


def _is_real(error: BaseException) -> bool:
    """False for what only says that something was stopped."""
    if isinstance(error, BaseExceptionGroup):
        return any(_is_real(part) for part in error.exceptions)
    stops = (RunAborted, GeneratorExit)
    return not isinstance(error, stops) and type(error).__name__ not in _CANCELLATIONS


# By name, as a sync caller has no event loop to ask.
_CANCELLATIONS = ("Cancelled", "CancelledError")
