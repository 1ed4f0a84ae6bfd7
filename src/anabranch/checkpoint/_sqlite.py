"""A store in one SQLite file: schema version 1."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from anabranch._protocol.errors import CheckpointError
from anabranch.checkpoint._sql import (
    Access,
    Claimant,
    Database,
    Standing,
    claim_query,
    newer_schema,
    standing_of,
)
from anabranch.checkpoint._sql_saver import SqlSaver

_VERSION = 1
_APPLICATION = int.from_bytes(b"anab")
_SCHEMA = (
    "CREATE TABLE records (id INTEGER PRIMARY KEY, thread BLOB NOT NULL, path TEXT NOT NULL, "
    "base INTEGER NOT NULL, body TEXT NOT NULL)",
    "CREATE INDEX records_by_path ON records (thread, path)",
    "CREATE TABLE claims (thread BLOB PRIMARY KEY, token TEXT NOT NULL, host TEXT NOT NULL, "
    "pid INTEGER NOT NULL, expires REAL NOT NULL) WITHOUT ROWID",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {_VERSION}",
)
_IDENTITY = (
    "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
    "FROM pragma_application_id, pragma_user_version"
)


class SqliteSaver(SqlSaver):
    """Keeps threads in the file at `path`, which is opened, or made, on first use.

    A run's claim on its thread outlasts a frozen process by at most `lease` seconds. A read or
    a write waits up to `timeout` seconds for a locked file.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, lease: float = 30.0, timeout: float = 5.0
    ) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("SqliteSaver needs a file. To keep nothing, use InMemorySaver().")
        super().__init__(lease, timeout, writers=[_SqliteFile(os.path.abspath(path))])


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

    def lock(self, claimants: Sequence[Claimant]) -> dict[bytes, Standing]:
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
            blank = self._is_blank(connection)  # before anything is changed
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA journal_mode = WAL")
            if blank:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    if self._is_blank(connection):  # another process may have been quicker
                        for statement in _SCHEMA:
                            connection.execute(statement)
        except BaseException:
            connection.close()
            raise
        self._connection, self._syncing = connection, True
        return connection

    def _is_blank(self, connection: sqlite3.Connection) -> bool:
        """Raises unless the file is blank, or is one that this version can use."""
        [(application, version, tables)] = connection.execute(_IDENTITY)
        if not (application or version or tables):
            return True
        if application != _APPLICATION:
            raise CheckpointError(
                f"{self.name} is another program's database. Give SqliteSaver a file of its own."
            )
        if version > _VERSION:
            raise newer_schema(self.name, version, _VERSION)
        return False
