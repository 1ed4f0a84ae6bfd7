"""Asking a run to stop where it can be carried on with nothing repeated."""

from collections.abc import Callable


class RunControl:
    """Give one to `graph.with_control()`, to stop that copy's run at the end of a step.

    After `request_drain()`, the run finishes the step that it is in, stores it, and ends as
    `interrupted` with no questions. `None` as the input carries it on, in any process. A run with
    no checkpointer goes on to its end. Use a new control for each run.
    """

    def __init__(self) -> None:
        self.drain_requested = False
        self._stopped = self._at_breakpoint = False
        self._listeners: list[Callable[[], object]] = []

    def request_drain(self) -> None:
        """Safe to call from any thread, and from a signal handler."""
        self.drain_requested = True
        for listener in self._listeners:
            listener()

    @property
    def drained(self) -> bool:
        """Whether the run ended because of the request, so that `None` should carry it on."""
        return self._stopped and not self._at_breakpoint

    def on_drain(self, listener: Callable[[], object]) -> None:
        """For an engine: call `listener` when a drain is requested, or now if one has been."""
        self._listeners.append(listener)
        if self.drain_requested:
            listener()

    def mark_drained(self) -> None:
        """For an engine: it has stopped a run that had more to do."""
        self._stopped = True
