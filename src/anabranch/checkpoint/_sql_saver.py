"""A saver on any SQL database. A claim is a lease, which each write checks as it commits."""

import os
import weakref
from collections.abc import AsyncIterator, Callable, Sequence, Set
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import batched
from math import inf
from time import monotonic
from typing import Any, Self, cast
from zlib import crc32

import anyio

from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.waking import Signal, wait_through_cancellation
from anabranch.checkpoint import _sql, _sql_catalog
from anabranch.checkpoint._catalog import Catalog
from anabranch.checkpoint._owners import Owner, in_use
from anabranch.checkpoint._saver import (
    ITEM,
    ListedRecord,
    Record,
    Saver,
    check_limit,
    claim_lost,
    thread_busy,
)
from anabranch.checkpoint._worker import BATCH, Transaction, Worker


class SqlSaver(Saver):
    """Gives each `Database` a worker. With no `readers` or `renewer`, the writers do that too."""

    def __init__(
        self,
        lease: float,
        timeout: float,
        *,
        writers: Sequence[_sql.Database],
        readers: Sequence[_sql.Database] = (),
        renewer: _sql.Database | None = None,
    ) -> None:
        if not 0 < lease < inf:
            raise ValueError(f"lease must be a number of seconds above 0, not {lease!r}.")
        if not timeout >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, not {timeout!r}.")
        self._name = writers[0].name
        self._lease = lease
        self._timeout = timeout
        self._held: dict[Owner, bytes] = {}
        # No worker has a reference to the saver, so dropping the saver closes them.
        renewals = partial(_renewals, self._held, lease)
        self._renewer = Worker(renewer or writers[0], renewals, lease / 3)
        self._writers = [*map(Worker, writers)] if renewer else [self._renewer]
        self._readers = [*map(Worker, readers)] or self._writers
        self._workers = {*self._writers, *self._readers, self._renewer}
        for worker in self._workers:
            weakref.finalize(self, worker.stop).atexit = False

    @property
    def catalog(self) -> Catalog:
        return _sql_catalog.SqlCatalog(self._read, self._write_unclaimed)

    @asynccontextmanager
    async def claim(self, thread_id: str) -> AsyncIterator[_Lease]:
        self._renewer.submit()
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
        return await self._read(_sql.read, _sql.key_of(thread_id), history)

    async def read_latest(self, thread_id: str, steps: int) -> list[Record]:
        return await self._read(_sql.read_latest, _sql.key_of(thread_id), steps)

    async def read_page(
        self, thread_id: str, before: int | None, limit: int
    ) -> list[tuple[int, Record]]:
        return await self._read(_sql.read_page, _sql.key_of(thread_id), before, limit)

    async def read_items(self, thread_id: str, paths: Set[str]) -> list[Record]:
        return await self._read(_sql.read_items, _sql.key_of(thread_id), paths)

    async def alist_threads(self, *, after: str | None = None, limit: int = 100) -> list[str]:
        check_limit(limit)
        return await self._read(_sql.list_threads, after, limit)

    async def adelete_thread(self, thread_id: str) -> None:
        thread_id = str(thread_id)  # as a run stores a number or a UUID
        async with self.claim(thread_id) as lease:
            if not await lease.write("durable", _replace, thread_id, None):
                raise claim_lost(thread_id)

    def close(self) -> None:
        """Finish the writes under way and disconnect. Any later use is an error."""
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.close()

    async def aclose(self) -> None:
        """`close`, for async code."""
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

    async def _read[T](self, work: Callable[..., _sql.Reading[T]], *args: Any) -> T:
        reader = min(self._readers, key=lambda worker: worker.is_busy)
        return cast(
            T, await self._do(reader, Transaction("read", work, args, monotonic() + self._timeout))
        )

    async def _write_unclaimed(self, thread_id: str, work: Callable[..., None], *args: Any) -> None:
        await _Lease(self, thread_id).write("write", work, *args)

    async def _do(self, worker: Worker, job: Transaction) -> Any:
        job.done, reading = Signal(), job.access == "read"
        worker.submit(job)
        await (job.done.event.wait() if reading else wait_through_cancellation(job.done.event))
        if (error := job.error) is None:
            return job.result
        if isinstance(error, CheckpointError):
            raise CheckpointError(*error.args) from error.__cause__  # jobs may share the one
        verb = "read" if reading else "write to"
        raise CheckpointError(f"Cannot {verb} {self._name}: {error}") from error


class _Lease:
    def __init__(self, saver: SqlSaver, thread_id: str) -> None:
        self.key = _sql.key_of(thread_id)
        self.owner = Owner.new()
        self.ended = False
        self._saver = saver
        self._thread_id = thread_id
        # Always the same for a thread, so that its writes keep their order.
        self._writer = saver._writers[crc32(self.key) % len(saver._writers)]
        self._failing = False
        self._doubt: CheckpointError | None = None
        self._items: dict[str, Record] = {}
        """Those that wait to share the next step's commit."""

    async def append(self, record: Record, *, prune: bool = False) -> None:
        if self._doubt is not None:  # the run no longer knows what its thread holds
            raise CheckpointError(*self._doubt.args) from self._doubt.__cause__
        if record.path.startswith(ITEM) and not self.ended:
            self._items.setdefault(record.path, record)
            return
        items = [] if record.path else [*self._items.values()]
        work: tuple[Any, ...] = _sql.append, record, prune, items
        if isinstance(record, ListedRecord):
            work = _replace, self._thread_id, record
        if self.ended or not await self.write("durable", *work):
            raise claim_lost(self._thread_id)
        for item in items:
            self._items.pop(item.path, None)

    async def write[T](self, access: _sql.Access, work: Callable[..., T], *args: Any) -> T:
        # A run that is failing on a lock does not wait all over again to tidy up.
        timeout = 0 if self._failing else self._saver._timeout
        try:
            job = Transaction(access, work, (self.key, self.owner, *args), monotonic() + timeout)
            result = cast(T, await self._saver._do(self._writer, job))
        except CheckpointError as error:
            self._failing = True
            if isinstance(error.__cause__, _sql.InDoubt):
                self._doubt = error
            raise
        self._failing = False
        return result


def _replace(
    db: _sql.Database, key: bytes, owner: Owner, thread_id: str, record: ListedRecord | None
) -> bool:
    """Put this in the place of all that a thread has, its listing included."""
    if not _sql.delete(db, key, owner):
        return False
    _sql_catalog.remove(db, thread_id)
    if record is not None:
        _sql.append(db, key, owner, record, prune=False)
        _sql_catalog.enter(db, record.listing)
    return True


def _renewals(held: dict[Owner, bytes], lease: float) -> list[Transaction]:
    """A forked child leaves its parent's claims alone."""
    mine = [(key, owner) for owner, key in held.copy().items() if owner.pid == os.getpid()]
    return [
        Transaction(
            "renew", lambda db, some: db.renew(some, lease), (some,), monotonic() + lease / 3
        )
        for some in batched(mine, BATCH, strict=False)
    ]
