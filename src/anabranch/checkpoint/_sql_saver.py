"""A saver on any SQL database. A claim is a lease, which each write checks as it commits."""

import os
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Self, cast

import anyio

from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.waking import wait_through_cancellation, waker
from anabranch.checkpoint import _sql
from anabranch.checkpoint._owners import Owner, in_use
from anabranch.checkpoint._saver import Record, Saver, check_limit, claim_lost, thread_busy
from anabranch.checkpoint._worker import Job, Worker


class SqlSaver(Saver):
    def __init__(self, database: _sql.Database, lease: float, timeout: float) -> None:
        if not 0 < lease < inf:
            raise ValueError(f"lease must be a number of seconds above 0, not {lease!r}.")
        if not timeout >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, not {timeout!r}.")
        self._name = database.name
        self._lease = lease
        self._timeout = timeout
        self._held: dict[Owner, bytes] = {}
        # The worker has no reference to the saver, so dropping the saver closes it.
        self._worker = Worker(database, partial(_renewal, self._held, lease), min(lease / 3, 60))
        weakref.finalize(self, self._worker.stop).atexit = False

    @asynccontextmanager
    async def claim(self, thread_id: str) -> AsyncIterator[_Lease]:
        lease = _Lease(self, thread_id)
        in_use.add(lease.owner.token)
        self._held[lease.owner] = lease.key
        refused = False
        try:
            if refused := not await lease.write("write", _sql.take, self._lease):
                raise thread_busy(thread_id)
            yield lease
        finally:
            lease.ended = True
            del self._held[lease.owner]
            in_use.discard(lease.owner.token)
            if not refused:
                with suppress(CheckpointError):  # nothing is lost, and the lease will run out
                    await lease.write("write", _sql.release)

    async def read(self, thread_id: str, *, history: bool = False) -> list[Record]:
        return await self._do("read", self._timeout, _sql.read, _sql.key_of(thread_id), history)

    async def alist_threads(self, *, after: str | None = None, limit: int = 100) -> list[str]:
        check_limit(limit)
        return await self._do("read", self._timeout, _sql.list_threads, after, limit)

    async def adelete_thread(self, thread_id: str) -> None:
        async with self.claim(thread_id) as lease:
            if not await lease.write("durable", _sql.delete):
                raise claim_lost(thread_id)

    def close(self) -> None:
        """Finish the writes under way and disconnect. Any later use is an error."""
        self._worker.close()

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _do[T](
        self, access: _sql.Access, timeout: float, work: Callable[..., T], *args: Any
    ) -> T:
        done = anyio.Event()
        job = Job(access, work, args, monotonic() + timeout, waker(done))
        self._worker.submit(job)
        await (done.wait() if access == "read" else wait_through_cancellation(done))
        if (error := job.error) is None:
            return cast(T, job.result)
        if isinstance(error, CheckpointError):
            raise CheckpointError(*error.args) from error.__cause__  # jobs may share the one
        verb = "read" if access == "read" else "write to"
        raise CheckpointError(f"Cannot {verb} {self._name}: {error}") from error


class _Lease:
    def __init__(self, saver: SqlSaver, thread_id: str) -> None:
        self.key = _sql.key_of(thread_id)
        self.owner = Owner.new()
        self.ended = False
        self._saver = saver
        self._thread_id = thread_id
        self._failing = False
        self._doubt: CheckpointError | None = None

    async def append(self, record: Record, *, prune: bool = False) -> None:
        if self._doubt is not None:  # the run no longer knows what its thread holds
            raise CheckpointError(*self._doubt.args) from self._doubt.__cause__
        if self.ended or not await self.write("durable", _sql.append, record, prune):
            raise claim_lost(self._thread_id)

    async def write[T](self, access: _sql.Access, work: Callable[..., T], *args: Any) -> T:
        # A run that is failing on a lock does not wait all over again to tidy up.
        timeout = 0 if self._failing else self._saver._timeout
        try:
            result = await self._saver._do(access, timeout, work, self.key, self.owner, *args)
        except CheckpointError as error:
            self._failing = True
            if isinstance(error.__cause__, _sql.InDoubt):
                self._doubt = error
            raise
        self._failing = False
        return result


def _renewal(held: dict[Owner, bytes], lease: float) -> list[Job]:
    """A forked child leaves its parent's claims alone."""
    mine = [(owner, key) for owner, key in held.copy().items() if owner.pid == os.getpid()]
    return [Job("write", _sql.renew, (mine, lease), monotonic() + lease / 3)] if mine else []
