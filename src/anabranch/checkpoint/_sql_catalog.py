"""A `Catalog` in SQL that is no one driver's.

    listings (item, name, shelf, kind, marks, status, created_at, updated_at)
    labels (mark, item)

An index entry has a bounded size, so ids, shelves, kinds and labels are stored as digests. A
label's is its `mark`, and a listing has all its marks as one text. A search by ids, a rare label or
a rare status starts from those. Any other walks `listings` in order, until its page is full.
"""

from base64 import urlsafe_b64encode
from collections.abc import Awaitable, Callable
from hashlib import blake2b
from typing import Any

from anabranch.checkpoint._catalog import Catalog, Listing, Search
from anabranch.checkpoint._sql import Database, Reading, Statement, key_of

_RARE = 2000
_MOST_LABELS = 16
"""To try for a rare one."""


def _digest(*parts: str) -> bytes:
    """It starts with a character that it has nowhere else, so that none is found across two."""
    return b" " + urlsafe_b64encode(blake2b(key_of(repr(parts)), digest_size=12).digest())


def enter(db: Database, listing: Listing) -> None:
    item, shelf = _digest(listing.thread_id), listing.shelf
    marks = [_digest(shelf, label) for label in listing.labels]
    names = key_of(listing.thread_id), _digest(shelf), _digest(listing.kind), b"".join(marks)
    times = float(listing.created_at), float(listing.updated_at)
    insert = "INSERT INTO listings VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
    db.change(insert, item, *names, key_of(listing.status), *times)
    for mark in marks:
        db.change("INSERT INTO labels (item, mark) VALUES (?, ?)", item, mark)


def remove(db: Database, thread_id: str) -> None:
    for table in ("listings", "labels"):
        db.change(f"DELETE FROM {table} WHERE item = ?", _digest(thread_id))


def _touch(db: Database, key: bytes, owner: object, item: bytes, status: bytes, at: float) -> None:
    db.claims[key].require_lock()
    update = "SET item = ?, status = ?, updated_at = ? WHERE item = ? AND updated_at <= ?"
    db.change(f"UPDATE listings {update}", item, status, at, item, at)


def _fitting(db: Database, search: Search) -> Reading[Statement]:
    """What follows `FROM`."""
    tests: list[str] = []
    values: list[Any] = []

    def require(test: str, *given: Any) -> None:
        tests.append(test)
        values.extend(given)

    def one_of(column: str, texts: Any) -> None:
        require(f"{column} IN ({', '.join('?' * len(texts)) or 'NULL'})", *map(_digest, texts))

    marks = [_digest(search.shelf or "", label) for label in search.labels]
    if search.thread_ids is not None:
        one_of("item", search.thread_ids)
    groups: list[Statement] = [("labels WHERE mark = ?", mark) for mark in marks[:_MOST_LABELS]]
    if search.status is not None and search.shelf is not None:
        status = _digest(search.shelf), key_of(search.status)
        groups.append(("listings WHERE shelf = ? AND status = ?", *status))
    for group, *given in () if tests else groups:
        some = f"FROM {group} LIMIT {_RARE}"
        if (yield f"SELECT count(*) FROM (SELECT 1 {some}) AS some_items", *given)[0][0] < _RARE:
            require(db.among.format(f"SELECT item {some}"), *given)
            break
    if search.shelf is not None:
        # No index has this expression, so the planner starts from the few items that are named.
        require("substr(shelf, 1) = ?" if tests else "shelf = ?", _digest(search.shelf))
    if search.kinds is not None:
        one_of("kind", search.kinds)
    if search.status is not None:
        require("status = ?", key_of(search.status))
    for mark in marks:
        require(db.has_mark, mark)
    return f"listings WHERE {' AND '.join(tests) or 'true'}", *values


def _find(db: Database, search: Search, limit: int, offset: int) -> Reading[list[str]]:
    source, *values = yield from _fitting(db, search)
    way = "DESC" if search.descending else "ASC"
    first = db.name_order if search.order == "thread_id" else search.order
    order = ", ".join(f"{column} {way}" for column in dict.fromkeys((first, "created_at")))
    values += limit, offset
    rows = yield f"SELECT name FROM {source} ORDER BY {order} LIMIT ? OFFSET ?", *values
    return [n if isinstance(n, str) else n.decode(errors="surrogatepass") for (n,) in rows]


def _count(db: Database, search: Search) -> Reading[int]:
    source, *values = yield from _fitting(db, search)
    return int((yield f"SELECT count(*) FROM {source}", *values)[0][0])


class SqlCatalog(Catalog):
    """`read` and `write` give work to the saver's workers."""

    def __init__(
        self, read: Callable[..., Awaitable[Any]], write: Callable[..., Awaitable[Any]]
    ) -> None:
        self._read = read
        self._write = write

    async def find(self, search: Search, limit: int, offset: int = 0) -> list[str]:
        found: list[str] = await self._read(_find, search, limit, offset)
        return found

    async def count(self, search: Search) -> int:
        count: int = await self._read(_count, search)
        return count

    async def touch(self, thread_id: str, status: str, updated_at: float) -> None:
        await self._write(thread_id, _touch, _digest(thread_id), key_of(status), float(updated_at))
