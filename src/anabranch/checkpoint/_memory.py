"""A store that lasts as long as its process."""

import threading
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Set
from contextlib import asynccontextmanager
from heapq import nsmallest
from itertools import count
from operator import itemgetter

from anabranch.checkpoint._catalog import MemoryCatalog
from anabranch.checkpoint._saver import (
    ITEM,
    Claim,
    ListedRecord,
    Record,
    Saver,
    check_limit,
    claim_lost,
    thread_busy,
)

type _Numbered = list[tuple[int, Record]]


def _last_base(steps: _Numbered) -> int:
    return next((at for at in reversed(range(len(steps))) if steps[at][1].base), 0)


class _Branch:
    """The numbered records at one path, and the paths below it. The root has the items too."""

    __slots__ = ("below", "items", "records")

    def __init__(self) -> None:
        self.records: _Numbered = []
        self.below: dict[str, _Branch] = {}
        self.items: dict[str, tuple[int, Record]] = {}


class InMemorySaver(Saver):
    """Keeps threads until the process ends, for tests and notebooks.

    It stores the same records as the other savers, so it refuses the same values.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: dict[str, _Branch] = {}
        self._claims: dict[str, _MemoryClaim] = {}
        self._numbers = count()
        self._catalog = MemoryCatalog()

    @property
    def catalog(self) -> MemoryCatalog:
        return self._catalog

    @asynccontextmanager
    async def claim(self, thread_id: str) -> AsyncIterator[Claim]:
        claim = _MemoryClaim(self, thread_id)
        if self._claims.setdefault(thread_id, claim) is not claim:
            raise thread_busy(thread_id)
        try:
            yield claim
        finally:
            del self._claims[thread_id]

    async def read(self, thread_id: str, *, history: bool = False) -> list[Record]:
        return self._read(thread_id, None if history else _last_base)

    async def read_latest(self, thread_id: str, steps: int) -> list[Record]:
        return self._read(thread_id, lambda _: -steps)

    async def read_page(
        self, thread_id: str, before: int | None, limit: int
    ) -> list[tuple[int, Record]]:
        with self._lock:
            steps = self._threads.get(thread_id, _Branch()).records
            end = len(steps) if before is None else bisect_left(steps, before, key=itemgetter(0))
            return steps[max(end - limit, 0) : end]

    async def read_items(self, thread_id: str, paths: Set[str]) -> list[Record]:
        with self._lock:
            items = self._threads.get(thread_id, _Branch()).items
            return [items[path][1] for path in paths if path in items]

    def _read(self, thread_id: str, start: Callable[[_Numbered], int] | None) -> list[Record]:
        """From the step that `start` chooses, or else everything."""
        with self._lock:
            if (root := self._threads.get(thread_id)) is None:
                return []
            steps, branches = root.records, list(root.below.values())
            found = steps[start(steps) :] if start else [*steps, *root.items.values()]
            for branch in branches:
                found += branch.records
                branches += branch.below.values()
        return [record for _, record in sorted(found)]

    async def alist_threads(self, *, after: str | None = None, limit: int = 100) -> list[str]:
        check_limit(limit)
        with self._lock:
            return nsmallest(limit, (key for key in self._threads if after is None or key > after))

    async def adelete_thread(self, thread_id: str) -> None:
        thread_id = str(thread_id)  # as a run stores a number or a UUID
        async with self.claim(thread_id):
            with self._lock:
                self._threads.pop(thread_id, None)
                self._catalog.remove(thread_id)

    def _append(self, claim: _MemoryClaim, record: Record, prune: bool) -> None:
        thread_id = claim.thread_id
        with self._lock:
            if self._claims.get(thread_id) is not claim:
                raise claim_lost(thread_id)
            if isinstance(record, ListedRecord):
                self._threads.pop(thread_id, None)
                self._catalog.put(record.listing)
                record = Record(*record)
            branch = self._threads.get(thread_id) or self._threads.setdefault(thread_id, _Branch())
            if record.path.startswith(ITEM):
                branch.items.setdefault(record.path, (next(self._numbers), record))
                return
            for name in record.path.split("|")[1:]:
                branch = branch.below.get(name) or branch.below.setdefault(name, _Branch())
            branch.records.append((next(self._numbers), record))
            if prune:
                branch.below.clear()


class _MemoryClaim:
    def __init__(self, saver: InMemorySaver, thread_id: str) -> None:
        self._saver = saver
        self.thread_id = thread_id

    async def append(self, record: Record, *, prune: bool = False) -> None:
        self._saver._append(self, record, prune)
