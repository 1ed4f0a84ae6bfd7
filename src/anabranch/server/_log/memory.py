"""The event log of a single worker."""

from bisect import bisect
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from itertools import accumulate
from sys import getsizeof
from time import monotonic

from anyio import Event
from anyio.lowlevel import checkpoint

from anabranch import ThreadBusy
from anabranch.server._log.interface import (
    BUSY,
    EventLog,
    Frames,
    FramesGone,
    LogWriter,
    RunInfo,
    RunStatus,
    id_taken,
)

_FRAMES_PER_READ, _TEXT_PER_READ = 4096, 2**18


class RunLog:
    """The newest frames of one run."""

    def __init__(self, info: RunInfo, owner: InMemoryLog) -> None:
        self.info = info
        self.size = 0
        self.ended = Event()
        self.cancel_asked = Event()
        self._owner = owner
        self._lost = False
        self._frames: list[str] = []
        self._dropped = 0
        self._grown: Event | None = None

    async def append(self, frames: Sequence[str]) -> None:
        if not self.info.logged or not frames:
            return
        before = self.size
        if before > (allowed := self._owner._allowance()):  # first, so the newest can be read
            count = 0
            while self.size > allowed * 0.75:
                self.size -= getsizeof(self._frames[count])
                count += 1
            del self._frames[:count]
            self._dropped += count
        self._frames += frames
        self.size += sum(map(getsizeof, frames))
        self._owner._running_bytes += self.size - before
        self._wake()

    async def finish(self, status: RunStatus, frames: Sequence[str]) -> None:
        await self.append(frames)
        self.end(status)

    async def cancelled(self) -> None:
        await self.cancel_asked.wait()

    async def begin(self) -> None:
        self._owner._give_thread(self)
        self.info = self.info._replace(status="running")

    async def hand_over(self) -> None:
        self._owner._orphaned[self.info.run_id] = self

    def end(self, status: RunStatus, *, lost: bool = False) -> None:
        self.info, self._lost = self.info._replace(status=status, stopping=False), lost
        self.ended.set()
        self._wake()
        self._owner._retire(self)

    def _wake(self) -> None:
        if self._grown is not None:
            self._grown.set()
            self._grown = None

    async def read(self, after: int, wait: bool) -> Frames:
        caught_up = after == self._dropped + len(self._frames)
        if caught_up and wait and not self.ended.is_set():
            self._grown = self._grown or Event()
            await self._grown.wait()
        else:
            await checkpoint()
        start = after - self._dropped
        if not 0 <= start <= len(self._frames):
            raise FramesGone(f"The log of this run does not have the events after {after}.")
        frames = self._frames[start : start + _FRAMES_PER_READ]
        del frames[bisect(list(accumulate(map(len, frames))), _TEXT_PER_READ) + 1 :]
        last = self.ended.is_set() and start + len(frames) == len(self._frames)
        return Frames(frames, last, last and self._lost)


class InMemoryLog(EventLog):
    """An event log for one process. It is the default of `create_app`.

    Args:
        ttl: Seconds that a run is kept after its end. Its memory is freed at the log's next use.
        max_run_bytes: The most that one run keeps. Past it the run's oldest events go, so only
            clients that have kept up can go on.
        max_bytes: The most that ended runs keep together, past which the oldest expire. Running
            ones may keep as much again, and past that are cut to equal shares.
        max_runs: How many ended runs are kept.

    Raises:
        ValueError: A value is not above 0.
    """

    def __init__(
        self,
        *,
        ttl: float = 600,
        max_run_bytes: int = 32 * 2**20,
        max_bytes: int = 256 * 2**20,
        max_runs: int = 10_000,
    ) -> None:
        if not min(ttl, max_run_bytes, max_bytes, max_runs) > 0:
            raise ValueError("ttl, max_run_bytes, max_bytes and max_runs must be positive.")
        self._ttl = ttl
        self._max_run_bytes = min(max_run_bytes, max_bytes)
        self._max_bytes = max_bytes
        self._max_runs = max_runs
        self._runs: dict[str, RunLog] = {}
        self._latest: dict[str, RunLog] = {}
        self._ended: deque[tuple[float, RunLog]] = deque()
        self._ended_bytes = 0
        self._running_bytes = 0
        self._orphaned: dict[str, RunLog] = {}

    @asynccontextmanager
    async def open(self, run: RunInfo) -> AsyncIterator[LogWriter]:
        self._expire()
        if run.run_id in self._runs:
            raise id_taken(run)
        log = RunLog(run, self)
        if run.status != "pending":
            self._give_thread(log)
        self._runs[run.run_id] = log
        with self._writing(log):
            yield log

    async def orphans(self, limit: int) -> Sequence[str]:
        return list(self._orphaned)[:limit]

    @asynccontextmanager
    async def reopen(self, run: RunInfo) -> AsyncIterator[LogWriter]:
        if (log := self._orphaned.pop(run.run_id, None)) is None:
            raise ThreadBusy(BUSY)
        with self._writing(log):
            yield log

    @contextmanager
    def _writing(self, log: RunLog) -> Iterator[None]:
        try:
            yield
        finally:
            if not log.ended.is_set() and log.info.run_id not in self._orphaned:
                log.end("error", lost=True)

    def _give_thread(self, log: RunLog) -> None:
        if (thread := log.info.thread) is not None:
            if thread in self._latest and not self._latest[thread].ended.is_set():
                raise ThreadBusy(BUSY)
            self._latest[thread] = log

    async def get(self, run_id: str) -> RunInfo | None:
        self._expire()
        return self._runs[run_id].info if run_id in self._runs else None

    async def latest(self, thread: str) -> RunInfo | None:
        self._expire()
        return self._latest[thread].info if thread in self._latest else None

    async def read(self, run_id: str, after: int, *, wait: bool = True) -> Frames:
        self._expire()
        if run_id not in self._runs:
            raise FramesGone("The log of this run has expired.")
        return await self._runs[run_id].read(after, wait)

    async def cancel(self, run_id: str) -> None:
        if (log := self._runs.get(run_id)) and not log.ended.is_set():
            log.info = log.info._replace(stopping=True)
            log.cancel_asked.set()

    async def wait(self, run_id: str) -> None:
        if run_id in self._runs:
            await self._runs[run_id].ended.wait()

    def _allowance(self) -> int:
        """How many bytes a running run may keep."""
        if self._running_bytes <= self._max_bytes:
            return self._max_run_bytes
        return min(self._max_run_bytes, self._max_bytes // (len(self._runs) - len(self._ended)))

    def _retire(self, log: RunLog) -> None:
        self._running_bytes -= log.size
        self._ended_bytes += log.size
        self._ended.append((monotonic() + self._ttl, log))
        self._expire()

    def _expire(self) -> None:
        ended, now = self._ended, monotonic()
        while ended and (
            ended[0][0] <= now or self._ended_bytes > self._max_bytes or len(ended) > self._max_runs
        ):
            _, log = ended.popleft()
            self._ended_bytes -= log.size
            del self._runs[log.info.run_id]
            if log.info.thread is not None and self._latest.get(log.info.thread) is log:
                del self._latest[log.info.thread]
