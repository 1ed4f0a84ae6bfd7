"""A store in PostgreSQL. Writers take a lock for each thread, so that only rivals meet."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from math import ceil
from time import monotonic, sleep
from typing import Any
from zlib import crc32

try:
    import psycopg
except ImportError as error:
    raise ImportError(
        "PostgresSaver needs psycopg. Install it with: pip install 'anabranch[postgres]'"
    ) from error

from anabranch.checkpoint import _postgres_sql as dialect
from anabranch.checkpoint._postgres_url import describe, read_url
from anabranch.checkpoint._sql import Access, Contended, Database, InDoubt, key_of, newer_schema
from anabranch.checkpoint._sql_saver import SqlSaver

_STALLED_AFTER = 2.0
"""How long a transaction may keep a rival waiting."""
_RECONNECT_AFTER = 0.1
_DAY = 86400
_SCHEMA_LOCK = b"\xff"  # no thread's key


class PostgresSaver(SqlSaver):
    """Keeps threads in the database at `url`. It connects, and makes its tables, on first use.

    A run's claim on its thread outlasts a frozen process by at most `lease` seconds. A read or
    a write waits up to `timeout` seconds for a server that has gone away.
    """

    def __init__(self, url: str, *, lease: float = 30.0, timeout: float = 10.0) -> None:
        super().__init__(_Postgres(read_url(url), lease, timeout), lease, timeout)


class _Connection(psycopg.Connection[Any]):
    """Gives up on a silent server. TCP's own timeouts miss one that is frozen."""

    patience: float

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        return super().wait(self._until_silent(gen), *args, **options)

    def _until_silent(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg sends in what the socket is ready for, or 0 after each interval of nothing."""
        heard = monotonic()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    heard = monotonic()
                elif monotonic() - heard > self.patience:
                    self.close()
                    raise psycopg.OperationalError(f"no answer for {self.patience:g} seconds")
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value


class _Unreachable(ConnectionError):
    """There is no connection, and the transaction has not been committed."""


class _Postgres(Database):
    now = "date_part('epoch', clock_timestamp())"
    next_thread = dialect.NEXT_THREAD

    def __init__(self, settings: dict[str, Any], lease: float, timeout: float) -> None:
        self.name = describe(settings)
        self._settings = settings
        self._patience = min(max(_STALLED_AFTER, timeout), _DAY)
        self._begin = dialect.begin(min(max(_STALLED_AFTER, lease), _DAY))
        self._connection: _Connection | None = None
        self._has_connected = False
        self._has_schema = False
        self._locked: set[bytes] = set()

    @contextmanager
    def transaction(self, access: Access) -> Iterator[None]:
        if not self._has_schema:
            with self._transaction("write"):
                self._set_up()
            self._has_schema = True
        with self._transaction(access):
            yield

    def execute(self, sql: str, *values: Any) -> Sequence[Any]:
        assert self._connection is not None  # `transaction` has connected
        encoded = [key_of(value) if isinstance(value, str) else value for value in values]
        cursor = self._connection.execute(dialect.translate(sql), encoded, binary=True)
        if cursor.rownumber is None:
            return []
        rows = cursor.fetchall()
        return rows if sql == self.next_thread else [tuple(map(_as_text, row)) for row in rows]

    def lock(self, key: bytes) -> None:
        """Never waits, so there is no deadlock, and the saver's other threads go on."""
        if key in self._locked:
            return
        number = crc32(key) >> 1
        if not self.execute(dialect.TRY_LOCK, number)[0][0]:
            # The server's idle limit misses a process that froze halfway through a statement.
            self.execute(dialect.END_STALLED_HOLDER, number, _STALLED_AFTER)
            raise Contended("another connection has it locked")
        self._locked.add(key)

    def is_passing(self, error: Exception) -> bool:
        if isinstance(error, _Unreachable):
            return self._has_connected  # until then, the likely cause is a wrong URL
        return isinstance(error, Contended | InDoubt | psycopg.errors.LockNotAvailable)

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    @contextmanager
    def _transaction(self, access: Access) -> Iterator[None]:
        connection = self._connection or self._connect()
        self._locked.clear()
        committing = False
        try:
            connection.execute(self._begin, prepare=False)
            yield
            committing = True
            connection.commit()
        except Exception as error:
            if not connection.closed:
                with suppress(psycopg.Error):
                    connection.rollback()
                raise
            self.disconnect()
            if committing and access == "durable":
                raise InDoubt(
                    f"the connection was lost in a commit, which may have been stored: {error}"
                ) from error
            raise _Unreachable(f"the connection was lost: {error}") from error

    def _connect(self) -> _Connection:
        defaults: dict[str, Any] = {
            "connect_timeout": ceil(self._patience),
            "fallback_application_name": "anabranch",
        }
        settings: dict[str, Any] = defaults | self._settings | {"client_encoding": "UTF8"}
        try:
            connection = _Connection.connect(
                autocommit=True, cursor_factory=psycopg.RawCursor, **settings
            )
        except psycopg.Error as error:
            reason = str(error)
        else:
            connection.patience = self._patience
            self._connection, self._has_connected = connection, True
            return connection
        sleep(_RECONNECT_AFTER)
        raise _Unreachable(reason)  # unchained: psycopg's error holds the password in `pgconn`

    def _set_up(self) -> None:
        assert self._connection is not None
        if not self.execute(dialect.HAS_SCHEMA):
            self.lock(_SCHEMA_LOCK)
            if not self.execute(dialect.HAS_SCHEMA):  # another worker may have been quicker
                self._connection.execute(dialect.SCHEMA, prepare=False)
        [(version,)] = self.execute("SELECT version FROM anabranch_schema")
        if version > dialect.VERSION:
            raise newer_schema(self.name, version, dialect.VERSION)


def _as_text(value: object) -> object:
    return value.decode(errors="surrogatepass") if isinstance(value, bytes) else value
