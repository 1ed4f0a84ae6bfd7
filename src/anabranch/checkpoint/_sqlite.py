"""A store in one SQLite file: schema version 2."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from anabranch._protocol.errors import CheckpointError
from anabranch.checkpoint._sql import (
    Access,
    Claimant,
    ClaimState,
    Database,
    claim_query,
    newer_schema,
    standing_of,
)
from anabranch.checkpoint._sql_saver import SqlSaver

_VERSION = 2
_APPLICATION = int.from_bytes(b"anab")
_VERSION_1 = (
    "CREATE TABLE records (id INTEGER PRIMARY KEY, thread BLOB NOT NULL, path TEXT NOT NULL, "
    "base INTEGER NOT NULL, body TEXT NOT NULL)",
    "CREATE INDEX records_by_path ON records (thread, path)",
    "CREATE TABLE claims (thread BLOB PRIMARY KEY, token TEXT NOT NULL, host TEXT NOT NULL, "
    "pid INTEGER NOT NULL, expires REAL NOT NULL) WITHOUT ROWID",
    f"PRAGMA application_id = {_APPLICATION}",
)
_VERSION_2 = (
    "CREATE TABLE listings (item BLOB NOT NULL UNIQUE, name BLOB NOT NULL, shelf BLOB NOT NULL, "
    "kind BLOB NOT NULL, marks BLOB NOT NULL, status BLOB NOT NULL, created_at REAL NOT NULL, "
    "updated_at REAL NOT NULL)",
    # Each has all that a search tests, so that a long walk looks nothing up.
    "CREATE INDEX listings_by_name ON listings (shelf, name, created_at, status, kind, marks)",
    "CREATE INDEX listings_by_status ON listings (shelf, status, created_at, kind, marks)",
    "CREATE INDEX listings_by_creation ON listings (shelf, created_at, status, kind, marks)",
    "CREATE INDEX listings_by_update ON listings "
    "(shelf, updated_at, created_at, status, kind, marks)",
    "CREATE TABLE labels (mark BLOB, item BLOB, PRIMARY KEY (mark, item)) WITHOUT ROWID",
    "CREATE INDEX labels_by_item ON labels (item)",
)
_UPGRADES = _VERSION_1, _VERSION_2
_IDENTITY = (
    "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
    "FROM pragma_application_id, pragma_user_version"
)


class SqliteSaver(SqlSaver):
    """Keeps threads in one SQLite file, which any number of processes on a machine can share.

    Use it in a `with` or `async with` block, or call `close()`. Dropping the saver, or leaving the
    program, closes the file too.

    Args:
        path: The file, which is opened or made on first use. Its folder must exist, on a local
            disk: SQLite's write-ahead log does not work over a network.
        lease: The most seconds for which a frozen process keeps its claim on a thread.
        timeout: The seconds that a read or a write waits for a locked file.

    Raises:
        ValueError: `path` is empty or `":memory:"`, or `lease` or `timeout` is out of range.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, lease: float = 30.0, timeout: float = 5.0
    ) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("SqliteSaver needs a file. To keep nothing, use InMemorySaver().")
        self.path = os.path.abspath(path)
        """The file's absolute path."""
        super().__init__(lease, timeout, writers=[_SqliteFile(self.path)])


class _SqliteFile(Database):
    now = "(julianday('now') - 2440587.5) * 86400"

    def __init__(self, path: str) -> None:
        self.name = path
        self._connection: sqlite3.Connection | None = None
        self._syncing = True

    @contextmanager
    def transaction(self, access: Access) -> Iterator[None]:
        connection = self._connection or self._connect()
        if access != "read" and self._syncing != (access == "durable"):
            # Under WAL, NORMAL leaves out the fsync of a commit, and cannot damage the file.
            connection.execute(f"PRAGMA synchronous = {'NORMAL' if self._syncing else 'FULL'}")
            self._syncing = not self._syncing
        with connection:
            connection.execute("BEGIN" if access == "read" else "BEGIN IMMEDIATE")
            yield

    def execute(self, sql: str, *values: Any) -> Sequence[Any]:
        assert self._connection is not None  # `transaction` has connected
        return self._connection.execute(sql, values).fetchall()

    def lock(self, claimants: Sequence[Claimant]) -> dict[bytes, ClaimState]:
        """BEGIN IMMEDIATE has locked them all."""
        query = claim_query(self)
        return {key: standing_of(self.execute(query, key), locked=True) for key in dict(claimants)}

    def renew(self, held: Sequence[Claimant], lease: float) -> None:
        extend = f"UPDATE claims SET expires = {self.now} + ? WHERE thread = ? AND token = ?"
        for key, owner in held:
            self.execute(extend, lease, key, owner.token)

    def is_passing(self, error: Exception) -> bool:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _connect(self) -> sqlite3.Connection:
        # The worker does the waiting for locks, so that reads go on meanwhile.
        connection = sqlite3.connect(
            self.name, timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            version = self._version(connection)  # before anything is changed
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA journal_mode = WAL")
            if version < _VERSION:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    # Another process may have been quicker.
                    for upgrade in _UPGRADES[self._version(connection) :]:
                        for statement in upgrade:
                            connection.execute(statement)
                    connection.execute(f"PRAGMA user_version = {_VERSION}")
        except BaseException:
            connection.close()
            raise
        self._connection, self._syncing = connection, True
        return connection

    def _version(self, connection: sqlite3.Connection) -> int:
        """0 for a blank file. Raises for one that this version cannot use."""
        [(application, version, tables)] = connection.execute(_IDENTITY)
        if not (application or version or tables):
            return 0
        if application != _APPLICATION:
            raise CheckpointError(
                f"{self.name} is another program's database. Give SqliteSaver a file of its own."
            )
        if version > _VERSION:
            raise newer_schema(self.name, version, _VERSION)
        return int(version)
