"""A store that lasts as long as its process."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from heapq import nsmallest
from itertools import count

from anabranch.checkpoint._saver import Claim, Record, Saver, check_limit, claim_lost, thread_busy


class _Branch:
    """The numbered records at one path, and the paths below it."""

    __slots__ = ("below", "records")

    def __init__(self) -> None:
        self.records: list[tuple[int, Record]] = []
        self.below: dict[str, _Branch] = {}


class InMemorySaver(Saver):
    """Keeps threads in memory, in the same form as the other stores keep them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: dict[str, _Branch] = {}
        self._claims: dict[str, _MemoryClaim] = {}
        self._numbers = count()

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
        with self._lock:
            if (root := self._threads.get(thread_id)) is None:
                return []
            start = 0 if history else max(len(root.records) - 1, 0)
            while start and not root.records[start][1].base:
                start -= 1
            found, branches = root.records[start:], list(root.below.values())
            for branch in branches:
                found += branch.records
                branches += branch.below.values()
        return [record for _, record in sorted(found)]

    async def alist_threads(self, *, after: str | None = None, limit: int = 100) -> list[str]:
        check_limit(limit)
        with self._lock:
            return nsmallest(limit, (key for key in self._threads if after is None or key > after))

    async def adelete_thread(self, thread_id: str) -> None:
        async with self.claim(thread_id):
            with self._lock:
                self._threads.pop(thread_id, None)

    def _append(self, claim: _MemoryClaim, record: Record, prune: bool) -> None:
        thread_id = claim.thread_id
        with self._lock:
            if self._claims.get(thread_id) is not claim:
                raise claim_lost(thread_id)
            branch = self._threads.get(thread_id) or self._threads.setdefault(thread_id, _Branch())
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
