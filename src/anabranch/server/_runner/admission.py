"""When a run or a stream may begin: within the limits, in its thread's turn, and not too late."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from anyio import CancelScope, Event, Semaphore, move_on_after

from anabranch.server._errors import Closing, Conflict, TooMany
from anabranch.server._limits import ServerLimits
from anabranch.server._log.interface import BUSY, EventLog, RunInfo

_NEWS_OF_A_STOP = 0.25
"""Seconds. A Stop closes one connection, and the next message on another can overtake that."""
_RUNS = "runs"


class Admission:
    def __init__(self, log: EventLog, limits: ServerLimits) -> None:
        self.closed = False
        self._log = log
        self._limits = limits
        self._taken: Counter[str] = Counter()
        self._lines: dict[str, Semaphore] = {}
        self._in_line: Counter[str] = Counter()
        self._waits: set[CancelScope] = set()
        self._streams: set[CancelScope] = set()
        self._freed: Event | None = None

    @property
    def room(self) -> int:
        """How many more runs this worker may have."""
        return 0 if self.closed else self._limits.max_runs - self._taken[_RUNS]

    def close(self) -> None:
        """Refuse new runs, and those that still wait for their threads."""
        self.closed = True
        for wait in list(self._waits):
            wait.cancel()

    def check_open(self) -> None:
        if self.closed:
            raise Closing("The server is shutting down.")

    def cut_streams(self) -> None:
        """Their runs go on elsewhere, or have ended. Their clients can reconnect."""
        for stream in list(self._streams):
            stream.cancel()

    async def wait_until_idle(self, *, streams: bool) -> None:
        while self._taken[_RUNS] or (streams and self._streams):
            self._freed = self._freed or Event()
            await self._freed.wait()

    @contextmanager
    def run_slot(self, owner: str | None) -> Iterator[None]:
        self.check_open()
        limits = self._limits
        share = limits.max_runs if owner is None else limits.max_runs_per_identity
        with self._slot(_RUNS, limits.max_runs), self._slot(f"runs of {owner}", share):
            yield

    @contextmanager
    def join_slot(self) -> Iterator[None]:
        with self._slot("joined streams", self._limits.max_joins), self.stream():
            yield

    @contextmanager
    def stream(self) -> Iterator[None]:
        """Around a stream from the log, so that `cut_streams` can end it."""
        with CancelScope() as scope:
            self._streams.add(scope)
            try:
                yield
            finally:
                self._streams.remove(scope)
                self._tell_freed()

    @contextmanager
    def _slot(self, kind: str, most: int) -> Iterator[None]:
        if self._taken[kind] >= most:
            raise TooMany(f"Too many {kind}: the limit is {most}.")
        self._taken[kind] += 1
        try:
            yield
        finally:
            self._taken[kind] -= 1
            if not self._taken[kind]:
                del self._taken[kind]
            self._tell_freed()

    def _tell_freed(self) -> None:
        if self._freed is not None:
            self._freed.set()
            self._freed = None

    async def is_busy(self, thread: str | None) -> bool:
        if thread is None or thread in self._lines:
            return thread is not None
        run = await self._log.latest(thread)
        return run is not None and run.status == "running" and not run.stopping

    @asynccontextmanager
    async def turn(self, thread: str | None, if_busy: str) -> AsyncIterator[None]:
        """Wait, first come first served, until the thread is free. Take it within the block."""
        if thread is None:
            yield
            return
        if thread in self._lines and if_busy == "reject":
            raise Conflict(BUSY)
        line = self._lines.setdefault(thread, Semaphore(1, fast_acquire=True))
        self._in_line[thread] += 1
        try:
            with self._until_closed():
                await line.acquire()
            try:
                await self.wait_until_free(thread, if_busy)
                yield
            finally:
                line.release()
        finally:
            self._in_line[thread] -= 1
            if not self._in_line[thread]:
                del self._in_line[thread], self._lines[thread]

    async def wait_until_free(self, thread: str, if_busy: str) -> None:
        while (run := await self._log.latest(thread)) is not None and run.status == "running":
            if if_busy == "reject" and not await self._is_stopping(run):
                raise Conflict(BUSY)
            if if_busy == "interrupt":
                await self._log.cancel(run.run_id)
            self.check_open()
            with self._until_closed():
                await self._log.wait(run.run_id)

    @contextmanager
    def _until_closed(self) -> Iterator[None]:
        with CancelScope() as scope:
            self._waits.add(scope)
            try:
                yield
            finally:
                self._waits.remove(scope)
        if scope.cancelled_caught:
            self.check_open()

    async def _is_stopping(self, run: RunInfo) -> bool:
        if run.stopping:
            return True
        with move_on_after(_NEWS_OF_A_STOP):
            await self._log.wait(run.run_id)
        now = await self._log.get(run.run_id)
        return now is not None and (now.stopping or now.status == "interrupted")
