"""What a store asks of its database, in SQL that is no one driver's.

    records (id, thread, path, base, body)      `id` grows; `path` compares byte by byte
    claims (thread, token, host, pid, expires)  one row for each thread that is held

`thread` is bytes, so that any str is a valid id. Many calls share a transaction, and a distant
database must not cost each of them a round trip. So:

- A write finds its thread locked and its claim read, in `db.claims`. It decides without asking the
  database anything, and its `db.change`s travel with the commit.
- A read is a generator. It yields a statement and is sent its rows, so that the statements of
  all the reads that are waiting travel together.

A "write" does no harm if it is committed twice.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

from anabranch._protocol.errors import CheckpointError
from anabranch.checkpoint._owners import Owner
from anabranch.checkpoint._saver import Record

type Access = Literal["read", "renew", "write", "durable"]
"""A power cut may undo a renewal or a "write" that was committed, but not a "durable" one."""
type Statement = tuple[str, *tuple[Any, ...]]
"""SQL that has a `?` for each value, and then the values."""
type Rows = Sequence[Any]
type Reading[T] = Generator[Statement, Rows, T]
type Claimant = tuple[bytes, Owner]
"""A thread, and someone who holds it or wants to."""


class Contended(Exception):
    """Another transaction has the thread locked. This one can go on with other work."""


class InDoubt(Exception):
    """A commit got no answer. To repeat a "durable" write could store it twice."""


@dataclass(slots=True)
class ClaimState:
    """A thread's claim, as the transaction has left it so far."""

    locked: bool
    """Whether this transaction may change the thread."""
    owner: Owner | None = None
    live: bool = False
    """Whether the owner's lease has time left."""
    intact: bool = True
    """False if a failover has kept the claim, and lost what its owner stored last."""
    appended: Record | None = None
    """The last record that this transaction has added."""

    def require_lock(self) -> None:
        if not self.locked:
            raise Contended("another connection has it locked")


class Database(ABC):
    """A driver's side of a store. One thread at a time uses it."""

    name: str
    """How errors refer to it."""
    now: str
    """SQL for the database's clock, in seconds."""
    next_thread = "SELECT thread FROM records WHERE thread >= ? ORDER BY thread LIMIT 1"
    at_paths = (
        "SELECT records.path, body FROM json_each(?) AS wanted CROSS JOIN records "
        "WHERE thread = ? AND records.path = wanted.value"
    )
    among = "item IN ({})"
    has_mark = "instr(marks, ?) > 0"
    name_order = "name"
    """With the two above, the catalog's SQL where drivers differ."""
    claims: dict[bytes, ClaimState]
    """What `lock` gave for the writes of this transaction."""

    @abstractmethod
    def transaction(self, access: Access) -> AbstractContextManager[None]:
        """Connects if need be."""

    @abstractmethod
    def lock(self, claimants: Sequence[Claimant]) -> dict[bytes, ClaimState]:
        """Keep other writers off these threads until the transaction ends, and read their claims.

        A thread stays unlocked if that would mean a wait, or if another owner's lease on it is
        live: a refusal neither waits for the holder nor holds it up.
        """

    @abstractmethod
    def execute(self, sql: str, *values: Any) -> Rows:
        """Run a statement now."""

    def execute_all(self, statements: Sequence[Statement]) -> list[Rows]:
        return [self.execute(*statement) for statement in statements]

    def change(self, sql: str, key: bytes, *values: Any) -> None:
        """Insert into, or delete from, the thread `key`, at the latest when committing."""
        self.execute(sql, key, *values)

    @abstractmethod
    def renew(self, held: Sequence[Claimant], lease: float) -> None:
        """Extend leases. It needs no lock, as it changes no thread's owner."""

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


def claim_query(db: Database) -> str:
    return f"SELECT token, host, pid, expires > {db.now} FROM claims WHERE thread = ?"


def standing_of(rows: Rows, locked: bool) -> ClaimState:
    """Reads the answer to `claim_query`."""
    return ClaimState(locked, Owner(*rows[0][:3]), bool(rows[0][3])) if rows else ClaimState(locked)


def take(db: Database, key: bytes, owner: Owner, lease: float) -> bool:
    claim = db.claims[key]
    if claim.live and (holder := claim.owner) is not None and holder != owner:
        if not holder.is_gone():
            return False
        if not claim.locked:
            claim = db.claims[key] = db.lock([(key, holder)])[key]
            if claim.live and claim.owner != holder:  # a rival was quicker
                return False
    claim.require_lock()
    if claim.owner is not None:
        db.change("DELETE FROM claims WHERE thread = ?", key)
    db.change(f"INSERT INTO claims VALUES (?, ?, ?, ?, {db.now} + ?)", key, *owner, float(lease))
    db.claims[key] = ClaimState(locked=True, owner=owner, live=True)
    return True


def _holds(db: Database, key: bytes, owner: Owner) -> bool:
    if held := db.claims[key].owner == owner:
        db.claims[key].require_lock()
    return held


def release(db: Database, key: bytes, owner: Owner) -> None:
    if _holds(db, key, owner):
        db.change("DELETE FROM claims WHERE thread = ?", key)
        db.claims[key] = ClaimState(locked=True)


_ADD_ITEM = (
    "INSERT INTO records (thread, path, base, body) SELECT ?, ?, false, ? "
    "WHERE NOT EXISTS (SELECT 1 FROM records WHERE thread = ? AND path = ? LIMIT 1 OFFSET 0)"
)


def append(
    db: Database,
    key: bytes,
    owner: Owner,
    record: Record,
    prune: bool,
    items: Sequence[Record] = (),
) -> bool:
    if not _holds(db, key, owner):
        return False
    if not db.claims[key].intact:  # the next step would build on one that is missing
        raise CheckpointError(
            f"{db.name} has failed over to a server that lacks this run's latest steps. "
            "The thread can carry on from the last step that it has."
        )
    db.claims[key].appended = record
    for item in items:
        db.change(_ADD_ITEM, key, item.path, item.body, key, item.path)
    path, body, base = record
    if prune:  # "}" is the character after "|"
        below = "DELETE FROM records WHERE thread = ? AND path >= ? AND path < ?"
        db.change(below, key, path + "|", path + "}")
    insert = "INSERT INTO records (thread, path, base, body) VALUES (?, ?, ?, ?)"
    db.change(insert, key, path, bool(base), body)
    return True


def delete(db: Database, key: bytes, owner: Owner) -> bool:
    if held := _holds(db, key, owner):
        db.change("DELETE FROM records WHERE thread = ?", key)
    return held


_RECORDS = "SELECT id, path, body, base FROM records WHERE thread = ?"
_WITHIN = f"{_RECORDS} AND path >= '$'"  # the character after that of items
_LAST_BASE = (
    "SELECT id FROM records WHERE thread = ? AND path = '' AND base ORDER BY id DESC LIMIT 1"
)
_CURRENT = f"{_RECORDS} AND path = '' AND id >= COALESCE(({_LAST_BASE}), 0) UNION ALL {_WITHIN}"


def read(db: Database, key: bytes, history: bool) -> Reading[list[Record]]:
    rows = yield (_RECORDS, key) if history else (_CURRENT, key, key, key)
    return [record for _, record in _numbered(rows)]


_LAST_STEPS = f"{_RECORDS} AND path = '' AND id < ? ORDER BY id DESC LIMIT ?"
_LATEST = f"SELECT * FROM ({_LAST_STEPS}) AS steps UNION ALL {_WITHIN}"
_END = 2**63 - 1


def read_latest(db: Database, key: bytes, steps: int) -> Reading[list[Record]]:
    return [record for _, record in _numbered((yield _LATEST, key, _END, steps, key))]


def read_page(
    db: Database, key: bytes, before: int | None, limit: int
) -> Reading[list[tuple[int, Record]]]:
    return _numbered((yield _LAST_STEPS, key, _END if before is None else before, limit))


def read_items(db: Database, key: bytes, paths: Iterable[str]) -> Reading[list[Record]]:
    return [Record(*row) for row in (yield db.at_paths, json.dumps(sorted(paths)), key)]


def _numbered(rows: Iterable[Any]) -> list[tuple[int, Record]]:
    return [(at, Record(path, body, bool(base))) for at, path, body, base in sorted(rows)]


def list_threads(db: Database, after: str | None, limit: int) -> Reading[list[str]]:
    """One seek for each thread, however many records it has."""
    found: list[str] = []
    least = b"" if after is None else key_of(after) + b"\0"
    while len(found) < limit and (rows := (yield db.next_thread, least)):
        found.append(rows[0][0].decode(errors="surrogatepass"))
        least = rows[0][0] + b"\0"
    return found
