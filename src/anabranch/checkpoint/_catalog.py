"""An index of stored threads, by which a server finds them without reading each one.

A thread is entered by a `ListedRecord`, in the transaction that stores the record, and leaves when
it is deleted. So no crash can put the two out of step. A saver with no catalog sees a plain record.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections.abc import Collection, Iterable
from itertools import islice
from operator import attrgetter
from threading import Lock
from typing import Literal, NamedTuple

_FEW = 10_000
"""So many listings are sorted for a search. Of more, the first are picked from a sorted shelf."""
_ORDERS = {
    order: attrgetter(order, "created_at", "thread_id")
    for order in ("thread_id", "status", "created_at", "updated_at")
}

type _Trait = tuple[str, ...]
"""A shelf, and then perhaps the name of a field and a value that it has."""


class Listing(NamedTuple):
    """What a `Catalog` knows of one thread."""

    thread_id: str
    """The thread's id in the saver."""
    shelf: str
    """The group of threads that are searched together, such as their owner's name."""
    kind: str
    """What sort of thread it is. A search can ask for any of several kinds."""
    labels: frozenset[str]
    """Texts by which a search can find it."""
    status: str
    """Its status, such as `idle` or `busy`."""
    created_at: float
    """When it was made, in Unix time."""
    updated_at: float
    """When it last changed, in Unix time."""


class Search(NamedTuple):
    """Which threads to find in a `Catalog`. A field that is None leaves none out."""

    shelf: str | None
    """The group of threads to search."""
    kinds: Collection[str] | None = None
    """A thread must be of one of these kinds."""
    labels: Collection[str] = ()
    """A thread must have all of these."""
    status: str | None = None
    """A thread must have this status."""
    thread_ids: Collection[str] | None = None
    """A thread must have one of these ids."""
    order: Literal["thread_id", "status", "created_at", "updated_at"] = "created_at"
    """The field to sort by."""
    descending: bool = True
    """Whether the greatest comes first."""


class Catalog(ABC):
    """A saver's index of threads. Without one, a server searches by reading every thread.

    A thread enters it with a `ListedRecord`, and leaves it when the thread is deleted.
    """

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
    """A `Catalog` for one process. Its saver calls `put` and `remove` to keep it up to date."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._listings: dict[str, Listing] = {}
        self._having: dict[_Trait, dict[str, Listing]] = {}
        self._sorted: dict[str, dict[str, list[Listing]]] = {}
        """Each shelf, in each order."""

    def put(self, listing: Listing) -> None:
        """Enter a thread, or replace its listing."""
        with self._lock:
            self._replace(self._listings.get(listing.thread_id), listing)

    def remove(self, thread_id: str) -> None:
        """Take a thread out, if it is listed."""
        with self._lock:
            self._replace(self._listings.get(thread_id), None)

    async def touch(self, thread_id: str, status: str, updated_at: float) -> None:
        with self._lock:
            if (old := self._listings.get(thread_id)) and old.updated_at <= updated_at:
                self._replace(old, old._replace(status=status, updated_at=updated_at))

    async def find(self, search: Search, limit: int, offset: int = 0) -> list[str]:
        with self._lock:
            among, rest = self._narrowed(search)
            if search.shelf is None or search.thread_ids is not None or len(among) <= _FEW:
                ordered = sorted(among, key=_ORDERS[search.order])
            else:
                ordered, rest = self._sorted[search.shelf][search.order], search
            found = _fitting(reversed(ordered) if search.descending else ordered, rest)
            return [each.thread_id for each in islice(found, offset, offset + limit)]

    async def count(self, search: Search) -> int:
        with self._lock:
            return len([*_fitting(*self._narrowed(search))])

    def _narrowed(self, search: Search) -> tuple[Collection[Listing], Search]:
        """The fewest listings that the answer is among, and what is left to ask of them."""
        if search.thread_ids is not None:
            named = filter(None, map(self._listings.get, set(search.thread_ids)))
            among = [each for each in named if search.shelf in (None, each.shelf)]
            return among, search
        if (shelf := search.shelf) is None:
            return self._listings.values(), search

        def size(trait: _Trait) -> int:
            return len(self._having.get(trait, ()))

        if sum(size((shelf, "kind", kind)) for kind in {*(search.kinds or ())}) == size((shelf,)):
            search = search._replace(kinds=None)
        traits: list[_Trait] = [(shelf, "label", label) for label in search.labels]
        traits += [] if search.status is None else [(shelf, "status", search.status)]
        rarest = min(traits, key=size, default=(shelf,))
        rest = search._replace(
            labels=[label for label in search.labels if rarest[1:] != ("label", label)],
            status=None if rarest[1:2] == ("status",) else search.status,
        )
        return self._having.get(rarest, {}).values(), rest

    def _replace(self, old: Listing | None, new: Listing | None) -> None:
        if old is not None:
            del self._listings[old.thread_id]
            for order, listings in self._sorted[old.shelf].items():
                del listings[bisect_left(listings, _ORDERS[order](old), key=_ORDERS[order])]
            for trait in _traits(old):
                del self._having[trait][old.thread_id]
                if not self._having[trait]:
                    del self._having[trait]
            if (old.shelf,) not in self._having:
                del self._sorted[old.shelf]
        if new is not None:
            self._listings[new.thread_id] = new
            for order, key in _ORDERS.items():
                insort(self._sorted.setdefault(new.shelf, {}).setdefault(order, []), new, key=key)
            for trait in _traits(new):
                self._having.setdefault(trait, {})[new.thread_id] = new


def _traits(listing: Listing) -> list[_Trait]:
    fields = [(), ("kind", listing.kind), ("status", listing.status)]
    return [(listing.shelf, *rest) for rest in (*fields, *(("label", x) for x in listing.labels))]


def _fitting(listings: Iterable[Listing], search: Search) -> Iterable[Listing]:
    kinds, status, labels = search.kinds, search.status, frozenset(search.labels)
    if labels:
        listings = (each for each in listings if labels <= each.labels)
    if status is not None:
        listings = (each for each in listings if each.status == status)
    return listings if kinds is None else (each for each in listings if each.kind in kinds)
