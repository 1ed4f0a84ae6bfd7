"""The event log: which runs there are, the events of those that can be joined, and who runs them.

To a log, a frame is any text. The runner gives it one for each event.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal, NamedTuple, Protocol

from anabranch import AnabranchError
from anabranch._wire.naming import BUSY as BUSY

type RunStatus = Literal["pending", "running", "success", "error", "interrupted"]
"""A run's status in LangGraph's words. A pause is a `success`, and a stop is `interrupted`."""

RUN_STATUSES: dict[str, RunStatus] = {
    "completed": "success",
    "interrupted": "success",
    "failed": "error",
    "cancelled": "interrupted",
}


class FramesGone(AnabranchError):
    """The log no longer has the frames that follow a cursor, or never had that cursor."""


class RunInfo(NamedTuple):
    """What an `EventLog` records about a run, beside its frames."""

    run_id: str
    """The run's id."""
    thread: str | None
    """The key of its thread, which includes the owner."""
    owner: str | None
    """The identity that began it, on a server that authenticates."""
    graph: str
    """The name under which its graph is served."""
    format: str
    """The name of the wire format in which it was begun."""
    logged: bool
    """Whether its frames are kept. If not, the log has only this record, and nobody can join."""
    created_at: float
    """When it was accepted, in seconds since the epoch."""
    status: RunStatus = "running"
    """Where it stands. A `pending` run waits for its thread."""
    stopping: bool = False
    """It still runs, but has been asked to cancel. The next run waits for it."""
    durable: bool = False
    """If its worker goes, it waits among the `orphans` for another."""

    @property
    def is_live(self) -> bool:
        """Whether it runs, or waits for its thread."""
        return self.status in ("pending", "running")


def id_taken(run: RunInfo) -> ValueError:
    return ValueError(f"The log already has a run with the id {run.run_id!r}.")


class Frames(NamedTuple):
    """What `EventLog.read` returns."""

    frames: Sequence[str]
    """The next frames, in order."""
    last: bool
    """Whether the run has ended, and no frame follows these."""
    lost: bool = False
    """With `last`: the run's worker went away without ending it."""


class LogWriter(Protocol):
    """How the worker that has a run writes it to an `EventLog`."""

    async def append(self, frames: Sequence[str]) -> None:
        """Add frames, numbered on from 1. No client can make this wait."""

    async def finish(self, status: RunStatus, frames: Sequence[str]) -> None:
        """Add the last frames and set the status, as one step."""

    async def cancelled(self) -> None:
        """Return once somebody asks to cancel the run, or this worker has lost it."""

    async def begin(self) -> None:
        """Make a `pending` run its thread's running one. Raises `ThreadBusy` if there is one."""

    async def hand_over(self) -> None:
        """Stop writing, and leave the run as it is among the `orphans`."""


class EventLog(ABC):
    """The base of an event log, which keeps runs' events so that clients can join and resume them.

    It also records which run each thread has, and carries requests to cancel. Subclass it to use a
    store other than memory or Redis. To a log, a *frame* is any text, and an *orphan* is a durable
    run that has no worker. While the store is down, raise a `ConnectionError`: clients get 503.
    """

    shared = False
    """Whether other processes have it too. If not, a hand-over stores its frames in the saver."""

    @abstractmethod
    def open(self, run: RunInfo) -> AbstractAsyncContextManager[LogWriter]:
        """Record a new run. Unless it is `pending`, raises `ThreadBusy` if its thread has one.

        An id in use is a `ValueError`. A run that is unfinished when the block ends is lost.
        """

    @abstractmethod
    async def orphans(self, limit: int) -> Sequence[str]:
        """The ids of durable runs that have no worker. One that nobody reopens is offered again."""

    @abstractmethod
    def reopen(self, run: RunInfo) -> AbstractAsyncContextManager[LogWriter]:
        """Write on after an orphan's last frame. Raises `ThreadBusy` if the run is no orphan."""

    @abstractmethod
    async def get(self, run_id: str) -> RunInfo | None:
        """The run with this id. None if it is unknown, or has expired."""

    @abstractmethod
    async def latest(self, thread: str) -> RunInfo | None:
        """The run that the thread with this key has now, or had last. None if there is none."""

    @abstractmethod
    async def read(self, run_id: str, after: int, *, wait: bool = True) -> Frames:
        """Some frames that follow number `after`, waiting for one unless the run has ended.

        Raises `FramesGone` rather than skip any.
        """

    @abstractmethod
    async def cancel(self, run_id: str) -> None:
        """Ask the run's worker to cancel it. Until it ends, the run is `stopping`."""

    @abstractmethod
    async def wait(self, run_id: str) -> None:
        """Return once the run has ended."""
