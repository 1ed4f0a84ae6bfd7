"""The contract between a source and whatever consumes it."""

from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any, NamedTuple, Protocol

from anabranch._protocol.events import Cause, Namespace, Status


class ScopeInfo(NamedTuple):
    """What a source says of a graph when it starts."""

    namespace: Namespace = ()
    graph_name: str | None = None
    cause: Cause | None = None
    output_keys: Collection[str] | None = None
    transformers: tuple[Any, ...] = ()
    started_at: int | None = None
    """For a run that has its own times, as a recorded one has."""
    agent_name: str | None = None
    """Set for a subgraph that is a subagent."""


class Outcome(NamedTuple):
    """How a graph ended. A cancelled one has, as its error, the reason it was stopped."""

    status: Status
    output: Any = None
    error: BaseException | None = None
    interrupts: tuple[Any, ...] = ()


class Sink(Protocol):
    """Takes the events of one graph. Every call is made on the event loop's thread."""

    @property
    def modes(self) -> Collection[str]:
        """The stream modes worth producing."""

    @property
    def stop_reason(self) -> BaseException | None:
        """Why the consumer has stopped the source, if it has."""

    @property
    def credit(self) -> int:
        """How many more events may be emitted before `emit` returns True."""

    def emit(self, method: str, data: Any, interrupts: tuple[Any, ...] | None = None) -> bool:
        """Take an event. True asks the producer to `await ready()` before it goes on."""

    def ready(self) -> Awaitable[None]:
        """Wait for demand. Always a checkpoint."""

    def open(self, info: ScopeInfo) -> Sink:
        """Announce a subgraph. The source must close the sink that it gets."""

    def close(self, outcome: Outcome) -> None: ...

    def spawn(self, chore: Coroutine[Any, Any, None]) -> None:
        """Run a short task that the consumer joins before it ends."""


type Source = Callable[[Sink], Awaitable[Outcome]]
