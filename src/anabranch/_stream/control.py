"""How a run is stopped, and what it failed with.

No task in the run's group raises. Each hands its failure here, where the first one stops all the
rest. Readers get the failure as the end of their streams, and the block raises it if none of them
saw it. That is why a lone exception is never wrapped in a group.
"""

from collections.abc import Callable
from contextvars import copy_context

from anyio import CancelScope, get_cancelled_exc_class

from anabranch._protocol.errors import RunAborted, as_one
from anabranch._stream.channel import current_owner
from anabranch._stream.flow import Flow
from anabranch._stream.setbacks import Setbacks


class Control:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.context = copy_context()
        """For the run's own tasks, which are no part of the node whose event started them."""
        # A run that starts inside a transformer's hook is no part of that transformer.
        self.context.run(current_owner.set, None)
        self.source_scope = CancelScope()
        self.on_stop: list[Callable[[BaseException], object]] = []
        self.setbacks = Setbacks()
        self.ended = False
        self.failure: BaseException | None = None
        self._failures: list[BaseException] = []
        self._stops = (RunAborted, GeneratorExit, get_cancelled_exc_class())

    def abort(self, discard: bool = False) -> None:
        if discard:
            self.flow.discard()
        if not self.ended:
            self._stop(RunAborted("The run was stopped before its end, so this is not final."))

    def fail(self, error: BaseException) -> None:
        self.record(error)
        self._stop(error)

    def record(self, error: BaseException) -> None:
        if not any(error is known for known in self._failures):
            # A step can report, in its group, an error that is known already.
            parts = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
            self._failures = [known for known in self._failures if known not in parts] + [error]
            self.failure = as_one(self._failures)

    def _stop(self, reason: BaseException) -> None:
        if self.flow.stop_reason is None:
            self.source_scope.cancel()  # first, or a producer that the gate frees would go on
            self.flow.stop(reason)
            for stop in self.on_stop:
                stop(reason)

    def unseen(self, raised: BaseException | None) -> BaseException | None:
        """The failure, unless a reader got it or the block has `raised` it."""
        seen = any(self.failure is error for error in (raised, *self.flow.errors_seen))
        return None if seen else self.failure

    def is_real(self, error: BaseException) -> bool:
        """False for what only says that something was stopped."""
        if isinstance(error, BaseExceptionGroup):
            return any(self.is_real(part) for part in error.exceptions)
        return not isinstance(error, self._stops)
