"""The thread that talks to a database, so that no event loop waits for a disk or a lock."""

import atexit
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from time import monotonic, sleep
from typing import Any
from weakref import WeakSet

from anabranch._protocol.errors import CheckpointError
from anabranch.checkpoint._sql import Access, Contended, Database, InDoubt

_RETRY_AFTER = 0.002


@dataclass(slots=True)
class Job:
    access: Access
    work: Callable[..., Any]
    """Takes the database, then `args`. It may be rolled back and run again."""
    args: tuple[Any, ...]
    deadline: float
    """When to stop waiting for a lock or a server."""
    on_done: Callable[[], object] = lambda: None
    result: Any = None
    error: Exception | None = None


class Worker:
    """Runs jobs, and every so often a chore. Writes that are waiting together share a commit."""

    def __init__(self, database: Database, chore: Callable[[], list[Job]], every: float) -> None:
        self._database = database
        self._chore = chore
        self._every = every
        self._closed = False
        self._reset()
        with _registering:
            _workers.add(self)

    def _reset(self) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._thread: Thread | None = None
        self._submitting = Lock()
        self._working = Lock()

    def submit(self, job: Job) -> None:
        with self._submitting:
            if self._closed:
                raise CheckpointError(f"The saver for {self._database.name} is closed.")
            if self._thread is None:
                thread = Thread(target=self._serve, name="anabranch saver", daemon=True)
                thread.start()
                self._thread = thread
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
        jobs: list[Job] = []
        due, closing = monotonic() + self._every, False
        while jobs or not closing:
            closing |= self._collect(jobs, 0 if jobs else due - monotonic())
            if monotonic() >= due:
                due = monotonic() + self._every
                jobs += self._chore()
            with self._working:
                jobs = self._run(jobs)
            if jobs:
                sleep(_RETRY_AFTER)
        with self._working:
            self._database.disconnect()

    def _collect(self, jobs: list[Job], patience: float) -> bool:
        """Add all that is queued to `jobs`. Returns whether the worker was told to close."""
        with suppress(Empty):
            job = self._jobs.get(timeout=max(patience, 0))
            while job is not None:
                jobs.append(job)
                if self._jobs.empty():
                    return False
                job = self._jobs.get()
            return True
        return False

    def _run(self, jobs: list[Job]) -> list[Job]:
        """Returns the jobs that are still waiting."""
        reads = [job for job in jobs if job.access == "read"]
        writes = [job for job in jobs if job.access != "read"]
        waiting = self._commit(writes) if writes else []
        return waiting + self._commit(reads) if reads else waiting

    def _commit(self, jobs: list[Job]) -> list[Job]:
        database, begun = self._database, False
        durable = any(job.access == "durable" for job in jobs)
        try:
            with database.transaction("durable" if durable else jobs[0].access):
                begun = True
                for job in jobs:
                    try:
                        job.result, job.error = job.work(database, *job.args), None
                    except Contended as error:
                        job.error = error
        except Exception as error:
            if begun and len(jobs) > 1 and not database.is_passing(error):
                # One job's fault must not fail the others.
                return [left for job in jobs for left in self._commit([job])]
            for job in jobs:
                job.error = error
        waiting = []
        for job in jobs:
            if self._should_retry(job):
                waiting.append(job)
            else:
                job.on_done()
        return waiting

    def _should_retry(self, job: Job) -> bool:
        if job.error is None or (isinstance(job.error, InDoubt) and job.access == "durable"):
            return False
        return self._database.is_passing(job.error) and monotonic() < job.deadline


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
