"""A thread that talks to a database, so that no event loop waits for a disk or a lock.

Jobs that are waiting together share a transaction. It takes a bounded number of them, from each
thread of the store in turn, so that a flood from one run holds up no other for long.
"""

import atexit
import os
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from time import monotonic, sleep
from typing import Any
from weakref import WeakSet

from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.waking import Signal, send
from anabranch.checkpoint._sql import Access, Contended, Database, InDoubt, Rows

BATCH = 256
_RETRY_AFTER = 0.002
_IDLE_FOR = 60.0


@dataclass(slots=True)
class Transaction:
    access: Access
    work: Callable[..., Any]
    """Takes the database, then `args`. It may be rolled back and run again."""
    args: tuple[Any, ...]
    """Those of a write start with its thread's key and its owner."""
    deadline: float
    """When to stop waiting for a lock or a server."""
    done: Signal | None = None
    result: Any = None
    error: Exception | None = None

    @property
    def thread(self) -> bytes | None:
        return self.args[0] if self.access in ("write", "durable") else None


class _Backlog:
    """Gives out each thread's jobs in order, and the threads in turn."""

    def __init__(self) -> None:
        self.threads: OrderedDict[bytes | None, deque[Transaction]] = OrderedDict()

    def add(self, job: Transaction) -> None:
        self.threads.setdefault(job.thread, deque()).append(job)

    def put_back(self, jobs: list[Transaction]) -> None:
        for job in reversed(jobs):
            self.threads.setdefault(job.thread, deque()).appendleft(job)

    def take(self, most: int | None = None) -> list[Transaction]:
        taken: list[Transaction] = []
        while self.threads and len(taken) != most:
            thread, jobs = self.threads.popitem(last=False)
            taken.append(jobs.popleft())
            if jobs:
                self.threads[thread] = jobs
        return taken


class Worker:
    """Runs jobs. Every so often it asks `renewals` for more, which go before all others."""

    def __init__(
        self,
        database: Database,
        renewals: Callable[[], Iterable[Transaction]] = tuple,
        every: float = _IDLE_FOR,
    ) -> None:
        self._database = database
        self._renewals = renewals
        self._every = min(every, _IDLE_FOR)
        self._closed = False
        self._reset()
        with _registering:
            _workers.add(self)

    def _reset(self) -> None:
        self._jobs: SimpleQueue[Transaction | None] = SimpleQueue()
        self._thread: Thread | None = None
        self._submitting = Lock()
        self._working = Lock()

    @property
    def is_busy(self) -> bool:
        return self._working.locked()

    def submit(self, *jobs: Transaction) -> None:
        """Starts the thread, if this is its first use."""
        with self._submitting:
            if self._closed:
                raise CheckpointError(f"The saver for {self._database.name} is closed.")
            if self._thread is None:
                thread = Thread(target=self._serve, name="anabranch saver", daemon=True)
                thread.start()
                self._thread = thread
            for job in jobs:
                self._jobs.put(job)

    def stop(self) -> None:
        """Have the thread finish the jobs that were submitted, and disconnect."""
        with self._submitting:
            self._closed = True
            self._jobs.put(None)

    def close(self) -> None:
        self.stop()
        if self._thread is not None:
            self._thread.join()

    def _serve(self) -> None:
        renewals, writes, reads = _Backlog(), _Backlog(), _Backlog()
        due, closing = monotonic() + self._every, False
        while (waiting := renewals.threads or writes.threads or reads.threads) or not closing:
            for job in self._collect(0 if waiting else due - monotonic()):
                if job is None:
                    closing = True
                else:
                    (reads if job.access == "read" else writes).add(job)
            if monotonic() >= due:
                due = monotonic() + self._every
                renewals.take()  # the new ones cover them
                renewals.put_back([*self._renewals()])
            with self._working:
                stuck = [self._run(backlog) for backlog in (renewals, writes, reads)]
            if any(stuck):
                sleep(_RETRY_AFTER)
        with self._working:
            self._database.disconnect()

    def _collect(self, patience: float) -> list[Transaction | None]:
        """All that is queued. None says to close."""
        with suppress(Empty):
            first = self._jobs.get(timeout=max(patience, 0))
            return [first, *(self._jobs.get() for _ in range(self._jobs.qsize()))]
        return []

    def _run(self, backlog: _Backlog) -> bool:
        """Try one batch. Returns whether any of it has to be tried again."""
        if not (jobs := backlog.take(BATCH)):
            return False
        self._commit(jobs)
        error = jobs[0].error
        if error and self._database.is_passing(error) and not isinstance(error, _OF_ONE_BATCH):
            # Or else each batch would wait out a silent server by itself.
            for job in backlog.take():
                job.error = error
                jobs.append(job)
        again, done = [], []
        for job in jobs:
            if self._should_retry(job):
                again.append(job)
            elif job.done is not None:
                done.append(job.done)
        backlog.put_back(again)
        send(done)
        return bool(again)

    def _commit(self, jobs: list[Transaction]) -> None:
        database, begun = self._database, False
        access = "durable" if any(job.access == "durable" for job in jobs) else jobs[0].access
        try:
            with database.transaction(access):
                begun = True
                (_read if access == "read" else _write)(database, jobs)
        except Exception as error:
            for job in jobs:
                job.error = error
                if begun and len(jobs) > 1 and not database.is_passing(error):
                    self._commit([job])  # one job's fault must not fail the others

    def _should_retry(self, job: Transaction) -> bool:
        if job.error is None or (isinstance(job.error, InDoubt) and job.access == "durable"):
            return False
        return self._database.is_passing(job.error) and monotonic() < job.deadline


_OF_ONE_BATCH = Contended | InDoubt
"""Errors that say nothing about the jobs that are still queued."""


def _write(database: Database, jobs: list[Transaction]) -> None:
    if claimants := [*dict.fromkeys(job.args[:2] for job in jobs if job.thread is not None)]:
        database.claims = database.lock(claimants)
    for job in jobs:
        try:
            job.result, job.error = job.work(database, *job.args), None
        except (Contended, CheckpointError) as error:  # raised before it changes anything
            job.error = error


def _read(database: Database, jobs: list[Transaction]) -> None:
    """Takes all the readings forward together, by one statement each at a time."""
    readings = [(job, job.work(database, *job.args)) for job in jobs]
    answers: Iterable[Rows | None] = [None] * len(jobs)
    while readings:
        unfinished, statements = [], []
        for (job, reading), rows in zip(readings, answers, strict=True):
            try:
                statements.append(reading.send(rows))
                unfinished.append((job, reading))
            except StopIteration as end:
                job.result, job.error = end.value, None
        readings = unfinished
        answers = database.execute_all(statements) if statements else ()


_workers: WeakSet[Worker] = WeakSet()
_forking: list[Worker] = []
_registering = Lock()


@atexit.register
def _close_all() -> None:
    with _registering:
        workers = list(_workers)
    for worker in workers:
        worker.close()


def _before_fork() -> None:
    """A connection must not cross: the child would count on locks that only its parent has."""
    _registering.acquire()
    for worker in list(_workers):
        worker._working.acquire()
        _forking.append(worker)
    for worker in _forking:  # only now, as some share a pool
        worker._database.disconnect()


def _after_fork(resume: Callable[[Worker], None]) -> None:
    while _forking:
        resume(_forking.pop())
    _registering.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(lambda worker: worker._working.release()),
        after_in_child=lambda: _after_fork(Worker._reset),
    )
