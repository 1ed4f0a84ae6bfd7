"""What node code can reach of the run around it."""

from collections.abc import Callable
from contextvars import ContextVar
from threading import get_ident
from typing import Any, TypeVar

from anyio import CapacityLimiter, from_thread, to_thread
from anyio.lowlevel import EventLoopToken, current_token

from anabranch._emitting.outbox import Outbox
from anabranch._protocol.errors import RunAborted
from anabranch._protocol.sink import Sink

T = TypeVar("T")

MAX_THREADS = 128
_NO_THREADS: set[int] = set()


class GraphContext:
    """One call of one graph: the run itself, or a subgraph."""

    def __init__(
        self, sink: Sink, namespace: tuple[str, ...], config: Any, caller: "TaskContext | None"
    ) -> None:
        self.sink = sink
        self.namespace = namespace
        self.config = config
        self.caller = caller
        self.loop_thread = get_ident()
        self.token: EventLoopToken = caller.graph.token if caller else current_token()
        self.failure: BaseException | None = None
        """Set when one task fails, as the reason why its siblings are cancelled."""
        self.shown: dict[str, bool] = caller.graph.shown if caller else {}
        """Ids of the run's messages. False while only a message's usage has been emitted."""
        self._limiter: CapacityLimiter | None = None

    def stop_reason(self) -> BaseException | None:
        if self.failure is not None:
            return self.failure
        inherited = self.caller.graph.stop_reason() if self.caller else None
        return self.sink.stop_reason if inherited is None else inherited

    def cancellation(self) -> BaseException:
        """What to tell the readers of something that has just been cancelled."""
        reason = self.stop_reason()
        return RunAborted("This was cancelled before its end.") if reason is None else reason

    @property
    def limiter(self) -> CapacityLimiter:
        if self._limiter is None:
            # A graph called from a thread gets threads of its own, or it could starve.
            if self.caller is not None and self.caller.threads is _NO_THREADS:
                self._limiter = self.caller.graph.limiter
            else:
                threads = max(MAX_THREADS, self.config.get("max_concurrency") or 0)
                self._limiter = CapacityLimiter(threads)
        return self._limiter


class TaskContext:
    """One run of one node."""

    calls = 0
    """Subgraphs that it has called."""
    threads = _NO_THREADS
    """The worker threads that run its code just now."""
    ended = False
    outbox: Outbox | None = None

    def __init__(self, graph: GraphContext, node: str, task_id: str, step: int) -> None:
        self.graph = graph
        self.node = node
        self.id = task_id
        self.step = step

    def on_loop(self) -> bool:
        return get_ident() == self.graph.loop_thread

    def emit(self, method: str, data: Any) -> bool:
        """Emit from any thread. True asks async code to `await graph.sink.ready()`."""
        graph = self.graph
        if get_ident() != graph.loop_thread:
            self._check_running()
            self._post(method, data, wait=True)
            return False
        if self.outbox is not None:
            self.outbox.flush()
        return graph.sink.emit(method, data)

    def _post(self, method: str, data: Any, *, wait: bool) -> None:
        if method in self.graph.sink.modes:
            if self.outbox is None:
                # Several threads may get here at once, and setdefault lets just one win.
                vars(self).setdefault("outbox", Outbox(self.graph.sink, self.graph.token))
            vars(self)["outbox"].post(method, data, wait=wait)

    def emit_ending(self, method: str, data: Any) -> None:
        """Emit from any thread, even if the node is being stopped: all that starts must end."""
        if self.on_loop():
            self.emit(method, data)
        else:
            self._post(method, data, wait=False)

    def flush(self) -> None:
        if self.outbox is not None:
            self.outbox.flush()

    def is_stopping(self) -> bool:
        if self.graph.stop_reason() is not None:
            return True
        try:
            from_thread.check_cancelled()
        except RuntimeError:  # not one of anyio's threads
            return False
        except self.graph.token.backend_class.cancelled_exception_class():
            return True
        return False

    def _check_running(self) -> None:
        if self.ended:
            raise RunAborted(f"Node {self.node!r} has ended, so it can emit nothing more.")
        if self.is_stopping():
            raise RunAborted(f"Node {self.node!r} is being stopped.")

    async def run_blocking(self, function: Callable[[], T]) -> T:
        """Run plain code in a thread. Cancelling waits for it, and its next emit raises."""
        if self.threads is _NO_THREADS:
            self.threads = set()
        return await to_thread.run_sync(self._in_thread, function, limiter=self.graph.limiter)

    def _in_thread(self, function: Callable[[], T]) -> T:
        self.threads.add(get_ident())
        try:
            return function()
        finally:
            self.threads.discard(get_ident())


current_task: ContextVar[TaskContext | None] = ContextVar("anabranch_task", default=None)


def require_task(caller: str) -> TaskContext:
    task = current_task.get()
    if task is None:
        raise RuntimeError(
            f"{caller} works only inside a node. For a thread of your own, "
            "call it in the node and pass the result along."
        )
    return task
