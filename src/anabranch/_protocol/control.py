"""Asking a run to stop where it can be carried on with nothing repeated."""

from collections.abc import Callable


class RunControl:
    """Stops a run at the end of a step, so that it can be carried on with nothing repeated.

    Give a new control to `graph.with_control()` for each run. After `request_drain()`, the run
    finishes the step that it is in, stores it, and ends as `interrupted` with no questions. `None`
    as the input carries it on, in any process. A run with no checkpointer goes on to its end.
    """

    def __init__(self) -> None:
        self.drain_requested = False
        """Whether `request_drain()` has been called."""
        self._stopped = self._at_breakpoint = False
        self._listeners: list[Callable[[], object]] = []

    def request_drain(self) -> None:
        """Ask the run to stop after its step. Any thread, or a signal handler, may call this."""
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
