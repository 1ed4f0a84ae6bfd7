"""What a store asks of its database, in SQL that is no one driver's.

    records (id, thread, path, base, body)      `id` grows; `path` compares byte by byte
    claims (thread, token, host, pid, expires)  one row for each thread that is held

`thread` is bytes, so that any str is a valid id. Each function runs in a transaction, and
locks a thread before it changes anything of it. A "write" does no harm if it is committed twice.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Literal

from anabranch._protocol.errors import CheckpointError
from anabranch.checkpoint._owners import Owner
from anabranch.checkpoint._saver import Record

Access = Literal["read", "write", "durable"]
"""A power cut may undo a "write" that was committed, but not a "durable" one."""


class Contended(Exception):
    """Another transaction has the thread locked. This one can go on with other work."""


class InDoubt(Exception):
    """A commit got no answer. To repeat a "durable" write could store it twice."""


class Database(ABC):
    """A driver's side of a store. One thread at a time uses it."""

    name: str
    """How errors refer to it."""
    now: str
    """SQL for the database's clock, in seconds."""
    next_thread = "SELECT thread FROM records WHERE thread >= ? ORDER BY thread LIMIT 1"

    @abstractmethod
    def transaction(self, access: Access) -> AbstractContextManager[None]:
        """Connects if need be."""

    @abstractmethod
    def lock(self, key: bytes) -> None:
        """Keep other writers off a thread until the transaction ends, or raise `Contended`."""

    @abstractmethod
    def execute(self, sql: str, *values: Any) -> Sequence[Any]:
        """Run a statement, which has a `?` for each value. Returns its rows."""

    @abstractmethod
    def is_passing(self, error: Exception) -> bool:
        """Whether `error` only means that the transaction should be tried again."""

    @abstractmethod
    def disconnect(self) -> None: ...


def newer_schema(name: str, found: int, known: int) -> CheckpointError:
    return CheckpointError(
        f"{name} has schema version {found}, and this anabranch reads up to {known}. "
        "Upgrade anabranch."
    )


def key_of(thread_id: str) -> bytes:
    return thread_id.encode(errors="surrogatepass")


def _is_free(db: Database, key: bytes, owner: Owner) -> bool:
    live = f"SELECT token, host, pid FROM claims WHERE thread = ? AND expires > {db.now}"
    return all(row == owner or Owner(*row).is_gone() for row in db.execute(live, key))


def take(db: Database, key: bytes, owner: Owner, lease: float) -> bool:
    if not _is_free(db, key, owner):  # a refusal neither waits for the holder nor holds it up
        return False
    db.lock(key)
    if not _is_free(db, key, owner):
        return False
    db.execute("DELETE FROM claims WHERE thread = ?", key)
    db.execute(f"INSERT INTO claims VALUES (?, ?, ?, ?, {db.now} + ?)", key, *owner, lease)
    return True


def renew(db: Database, held: Iterable[tuple[Owner, bytes]], lease: float) -> None:
    extend = f"UPDATE claims SET expires = {db.now} + ? WHERE thread = ? AND token = ?"
    for owner, key in held:
        with suppress(Contended):  # it ran out, and is being taken over
            db.lock(key)
            db.execute(extend, lease, key, owner.token)


def release(db: Database, key: bytes, owner: Owner) -> None:
    db.lock(key)
    db.execute("DELETE FROM claims WHERE thread = ? AND token = ?", key, owner.token)


def _holds(db: Database, key: bytes, owner: Owner) -> bool:
    db.lock(key)
    return bool(db.execute("SELECT 1 FROM claims WHERE thread = ? AND token = ?", key, owner.token))


def append(db: Database, key: bytes, owner: Owner, record: Record, prune: bool) -> bool:
    if not _holds(db, key, owner):
        return False
    path, body, base = record
    if prune:  # "}" is the character after "|"
        below = "DELETE FROM records WHERE thread = ? AND path >= ? AND path < ?"
        db.execute(below, key, path + "|", path + "}")
    insert = "INSERT INTO records (thread, path, base, body) VALUES (?, ?, ?, ?)"
    db.execute(insert, key, path, base, body)
    return True


def delete(db: Database, key: bytes, owner: Owner) -> bool:
    if held := _holds(db, key, owner):
        db.execute("DELETE FROM records WHERE thread = ?", key)
    return held


_RECORDS = "SELECT id, path, body, base FROM records WHERE thread = ?"
_LAST_BASE = (
    "SELECT id FROM records WHERE thread = ? AND path = '' AND base ORDER BY id DESC LIMIT 1"
)
_CURRENT = (
    f"{_RECORDS} AND path = '' AND id >= COALESCE(({_LAST_BASE}), 0) "
    f"UNION ALL {_RECORDS} AND path > ''"
)


def read(db: Database, key: bytes, history: bool) -> list[Record]:
    rows = db.execute(_RECORDS, key) if history else db.execute(_CURRENT, key, key, key)
    return [Record(path, body, bool(base)) for _, path, body, base in sorted(rows)]


def list_threads(db: Database, after: str | None, limit: int) -> list[str]:
    """One seek for each thread, however many records it has."""
    found: list[str] = []
    least = b"" if after is None else key_of(after) + b"\0"
    while len(found) < limit and (rows := db.execute(db.next_thread, least)):
        found.append(rows[0][0].decode(errors="surrogatepass"))
        least = rows[0][0] + b"\0"
    return found
