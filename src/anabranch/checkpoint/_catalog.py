"""An index of stored threads, by which a server finds them without reading each one.

A thread is entered by a `ListedRecord`, in the transaction that stores the record, and leaves when
it is deleted. So no crash can put the two out of step. A saver with no catalog sees a plain record.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from heapq import nlargest, nsmallest
from operator import attrgetter
from threading import Lock
from typing import Literal, NamedTuple


class Listing(NamedTuple):
    """What a `Catalog` knows of one thread."""

    thread_id: str
    shelf: str
    """The threads that are searched together have the same, such as their owner's name."""
    kind: str
    labels: frozenset[str]
    status: str
    created_at: float
    updated_at: float


class Search(NamedTuple):
    """Which threads to find in a `Catalog`. A field that is None leaves none out."""

    shelf: str | None
    kinds: Collection[str] | None = None
    labels: Collection[str] = ()
    """A thread must have all of these."""
    status: str | None = None
    thread_ids: Collection[str] | None = None
    order: Literal["thread_id", "status", "created_at", "updated_at"] = "created_at"
    descending: bool = True


class Catalog(ABC):
    """A saver's index. The server searches a saver that has none by reading every thread."""

    @abstractmethod
    async def find(self, search: Search, limit: int, offset: int = 0) -> list[str]:
        """The ids of one page of the threads that fit, in an order that is the same each time."""

    @abstractmethod
    async def count(self, search: Search) -> int:
        """How many threads fit."""

    @abstractmethod
    async def touch(self, thread_id: str, status: str, updated_at: float) -> None:
        """Set a listed thread's status and time, unless it has a later time already."""


class MemoryCatalog(Catalog):
    """A `Catalog` for one process."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._listings: dict[str, Listing] = {}
        self._having: dict[tuple[str, ...], dict[str, Listing]] = {}
        """The listings with each trait, in the order that they came in, which is quick to sort."""

    def put(self, listing: Listing) -> None:
        """Enter a thread, or replace its listing."""
        with self._lock:
            self._replace(self._listings.get(listing.thread_id), listing)

    def remove(self, thread_id: str) -> None:
        with self._lock:
            self._replace(self._listings.get(thread_id), None)

    async def touch(self, thread_id: str, status: str, updated_at: float) -> None:
        with self._lock:
            if (old := self._listings.get(thread_id)) and old.updated_at <= updated_at:
                self._replace(old, old._replace(status=status, updated_at=updated_at))

    async def find(self, search: Search, limit: int, offset: int = 0) -> list[str]:
        found, key = self._fitting(search), attrgetter(search.order)
        # Starting at the likely end keeps the heap from changing at each item.
        if search.descending:
            page = nlargest(offset + limit, reversed(found), key)
        else:
            page = nsmallest(offset + limit, found, key)
        return [listing.thread_id for listing in page[offset:]]

    async def count(self, search: Search) -> int:
        return len(self._fitting(search))

    def _fitting(self, search: Search) -> list[Listing]:
        shelf, kinds, status, ids = search.shelf, search.kinds, search.status, search.thread_ids
        labels = frozenset(search.labels)
        with self._lock:
            among: Iterable[Listing] = self._listings.values()
            if ids is not None:
                among = filter(None, map(self._listings.get, dict.fromkeys(ids)))
                among = (each for each in among if shelf in (None, each.shelf))
            elif shelf is not None:
                traits = _traits(shelf, labels)[::-1]
                rarest = min(traits, key=lambda trait: len(self._having.get(trait, ())))
                among, labels = self._having.get(rarest, {}).values(), labels - {*rarest[1:]}
            found = list(among)
        if status is not None:
            found = [each for each in found if each.status == status]
        if labels:
            found = [each for each in found if labels <= each.labels]
        if kinds is None or set(map(attrgetter("kind"), found)).issubset(kinds):
            return found
        return [each for each in found if each.kind in kinds]

    def _replace(self, old: Listing | None, new: Listing | None) -> None:
        traits = _traits(new.shelf, new.labels) if new else []
        if old is not None:
            for trait in set(_traits(old.shelf, old.labels)).difference(traits):
                del self._having[trait][old.thread_id]
                if not self._having[trait]:
                    del self._having[trait]
            if new is None:
                del self._listings[old.thread_id]
        if new is not None:
            self._listings[new.thread_id] = new
            for trait in traits:
                self._having.setdefault(trait, {})[new.thread_id] = new


def _traits(shelf: str, labels: Iterable[str]) -> list[tuple[str, ...]]:
    return [(shelf,), *((shelf, label) for label in labels)]
