"""What node code can reach of the run around it."""

from collections.abc import Callable
from contextvars import ContextVar
from threading import Lock, get_ident
from typing import Any

from anyio import CapacityLimiter
from anyio.lowlevel import EventLoopToken, current_token

from anabranch._protocol.commands import Command
from anabranch._protocol.control import RunControl
from anabranch._protocol.errors import RunAborted
from anabranch._protocol.ids import new_id
from anabranch._protocol.interrupts import Ledger
from anabranch._protocol.place import Place
from anabranch._protocol.sink import Sink

# The thread machinery is a tenth of the import.
lazy from anabranch._emitting.calling_thread import CallingThread, Errand
lazy from anabranch._emitting.outbox import Outbox
lazy from anabranch._emitting.workers import run_in_thread

MAX_THREADS = 128
_outbox_lock = Lock()

shared_loop_threads: set[int] = set()
"""The thread of the loop that all sync callers share, once it runs. No user's code may block it."""

offered_thread: ContextVar[CallingThread | None] = ContextVar("anabranch_caller", default=None)
"""Set by `invoke`, for the graph that it starts."""


class GraphContext:
    """One call of one graph: the run itself, or a subgraph."""

    called_from: Place | None = None

    def __init__(
        self,
        sink: Sink,
        namespace: tuple[str, ...],
        config: Any,
        caller: TaskContext | None,
        dependencies: Any = None,
    ) -> None:
        self.id = new_id()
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
        self.tool_calls: dict[str, object] = {}
        """The calls in progress, by id."""
        self.control: RunControl | None = None
        """Unset in a graph that a node calls, as to stop it would make that node run again."""
        self.interrupt_before: frozenset[str] = frozenset()
        self.interrupt_after: frozenset[str] = frozenset()
        """The breakpoints of this call, which stand in for those that the graph has."""
        self.has_parent = False
        """Whether it is a subgraph that can hand off with `Command.PARENT`."""
        self.dependencies: Any = (
            caller.graph.dependencies if caller and dependencies is None else dependencies
        )
        """What the run was given as `context=`."""
        self.private_keys: frozenset[str] = frozenset()
        """State keys whose messages are not streamed."""
        self.calling_thread: CallingThread | None = (
            caller.graph.calling_thread if caller and caller.alone else None
        )
        if (offered := offered_thread.get()) is not None:
            offered_thread.set(None)  # this is a task of the run's own, so nobody else sees it
            self.calling_thread = offered
        self._limiter: CapacityLimiter | None = None

    def stop_reason(self) -> BaseException | None:
        if self.failure is not None:
            return self.failure
        if self.caller is not None and (inherited := self.caller.graph.stop_reason()) is not None:
            return inherited
        return self.sink.stop_reason

    def check_wanted(self) -> None:
        """Stop a subgraph that no cancellation reaches, as from a thread of the node's own."""
        if self.stop_reason() is not None:
            raise RunAborted("The node that called this graph is being stopped.")

    def cancellation(self) -> BaseException:
        """What to tell the readers of something that has just been cancelled."""
        reason = self.stop_reason()
        return RunAborted("This was cancelled before its end.") if reason is None else reason

    @property
    def limiter(self) -> CapacityLimiter:
        if self._limiter is None:
            # A graph called from a thread gets threads of its own, or it could starve.
            if self.caller is not None and not self.caller.threaded:
                self._limiter = self.caller.graph.limiter
            else:
                threads = max(MAX_THREADS, self.config.get("max_concurrency") or 0)
                self._limiter = CapacityLimiter(threads)
        return self._limiter


class TaskContext:
    """One run of one node."""

    calls = 0
    """Subgraphs that it has called."""
    stored_id: str | None = None
    """Its id in a stored thread, which stays the same when it runs again."""
    ledger: Ledger | None = None
    on_reply: Callable[[Any], None] | None = None
    """Is given each reply that the node begins to stream, from any thread."""
    attempt = 1
    """Which try this is, under a `RetryPolicy`."""
    threaded = False
    """Whether it holds one of the graph's threads."""
    alone = False
    """Whether nothing runs beside it in its step."""
    errand: Errand | None = None
    """Set while its code runs on the thread that called `invoke`."""

    def __init__(self, graph: GraphContext, node: str, step: int, position: int) -> None:
        self.graph = graph
        self.node = node
        self.step = step
        self.position = position
        self.ended = False
        self.outbox: Outbox | None = None
        self.handed_up: list[Command[Any]] = []
        """The commands that the graphs which it called have sent to their parent."""
        self.answers: dict[str, tuple[int, Any]] = {}
        """With no ledger: each finished tool call's answer, and the attempt that got it."""

    @property
    def id(self) -> str:
        return self.stored_id or f"{self.graph.id}-{self.step}-{self.position}"

    def on_loop(self) -> bool:
        return get_ident() == self.graph.loop_thread

    def emit(self, method: str, data: Any) -> bool:
        """Emit from any thread. True asks async code to `await demand(graph.sink)`."""
        graph = self.graph
        if get_ident() != graph.loop_thread:
            self._emit_from_thread(method, data)
            return False
        if self.outbox is not None:
            self.outbox.flush()
        return graph.sink.emit(method, data)

    def emit_ending(self, method: str, data: Any) -> None:
        """Emit from any thread, even if the node is being stopped: all that starts must end."""
        if self.on_loop():
            self.emit(method, data)
        elif method in self.graph.sink.modes:
            outbox = self.outbox or self._open_outbox()
            if not self.ended:
                outbox.post(method, data)

    def flush(self) -> None:
        """Emit what the node's threads have posted. Once it has ended, they can post no more."""
        if self.outbox is not None:
            self.outbox.close() if self.ended else self.outbox.flush()

    def check_running(self) -> None:
        """Raise in a thread whose node is over or being stopped."""
        if self.ended:
            raise RunAborted(f"Node {self.node!r} has ended, so it can emit nothing more.")
        outbox, errand = self.outbox or self._open_outbox(), self.errand
        if self.graph.stop_reason() is not None or (
            errand.cancelled if errand else outbox.cancelled()
        ):
            raise RunAborted(f"Node {self.node!r} is being stopped.")

    def _emit_from_thread(self, method: str, data: Any) -> None:
        """If this raises, the event was not emitted."""
        if method not in self.graph.sink.modes:
            return self.check_running()
        outbox = self.outbox or self._open_outbox()
        # Checked after the outbox exists, so a node that ends from here on closes it.
        self.check_running()
        if outbox.full:
            outbox.wait_for_room()
            self.check_running()
        if not outbox.post(method, data):
            self.check_running()

    def _open_outbox(self) -> Outbox:
        with _outbox_lock:
            if self.outbox is None:
                self.outbox = Outbox(self.graph.sink, self.graph.token)
            return self.outbox

    async def run_blocking[T](self, function: Callable[[], T]) -> T:
        """Run plain code in a thread. Cancelling waits for it, and its next emit raises."""
        thread = self.graph.calling_thread
        if self.alone and thread is not None and thread.errand is None:
            self.errand = Errand(function)
            try:
                result: T = await thread.run(self.errand)
                return result
            finally:
                self.errand = None
        self.threaded = True
        return await run_in_thread(function, self.graph.limiter)


current_task: ContextVar[TaskContext | None] = ContextVar("anabranch_task", default=None)


def require_task(caller: str) -> TaskContext:
    task = current_task.get()
    if task is None:
        raise RuntimeError(
            f"{caller} works only inside a node. For a thread of your own, "
            "call it in the node and pass the result along."
        )
    return task
