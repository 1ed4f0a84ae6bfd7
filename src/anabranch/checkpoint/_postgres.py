"""A store in PostgreSQL. Writers take a lock for each thread, so that only rivals meet."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from threading import Lock
from typing import Any, NamedTuple
from zlib import crc32

try:
    import psycopg

    from anabranch.checkpoint._postgres_link import Connection, NoPrimary, Pool, Query, exchange
except ImportError as error:
    raise ImportError(
        "PostgresSaver needs psycopg and its pool. Install them with: "
        "pip install 'anabranch[postgres]'"
    ) from error

from anabranch.checkpoint import _postgres_sql as dialect
from anabranch.checkpoint import _sql
from anabranch.checkpoint._owners import Owner
from anabranch.checkpoint._postgres_url import read_url
from anabranch.checkpoint._sql import (
    Access,
    Claimant,
    ClaimState,
    Contended,
    Database,
    InDoubt,
    Rows,
    Statement,
)
from anabranch.checkpoint._sql_saver import SqlSaver

_STALLED_AFTER = 2.0
"""How long a transaction may keep a rival waiting."""
_DAY = 86400
_SCHEMA_LOCK = b"\xff"  # no thread's key
_WRITERS = _READERS = 2
_BYTES_PER_STATEMENT = 2**23


class PostgresSaver(SqlSaver):
    """Keeps threads in PostgreSQL, which any number of machines can share.

    It needs the extra `anabranch[postgres]`. It connects, and makes its tables, on first use. Use
    it in a `with` or `async with` block, or call `close()`. Its errors name the host, port and
    database, and never the password.

    Args:
        url: A URL or a `key=value` string, as libpq reads them. In a URL, percent-encode any `@`,
            `/`, `?`, `%` or space inside a part.
        lease: The most seconds for which a frozen or dead process keeps its claim on a thread.
        timeout: The seconds that a read or a write waits for a server that has gone away.

    Raises:
        ValueError: `url` is malformed, or `lease` or `timeout` is out of range. The message repeats
            no part of `url`.
    """

    def __init__(self, url: str, *, lease: float = 30.0, timeout: float = 10.0) -> None:
        # In a closure, so that a dump of the saver's attributes shows no password.
        self._url: Callable[[], str] = lambda: url
        patience, idle_limit = (min(max(_STALLED_AFTER, span), _DAY) for span in (timeout, lease))
        size = 1 + _WRITERS + _READERS  # one each, so that no worker waits for another's
        pool, schema = Pool(read_url(url), size, patience), _Schema()
        renewer, *rest = (_Postgres(pool, schema, idle_limit) for _ in range(size))
        super().__init__(
            lease, timeout, writers=rest[:_WRITERS], readers=rest[_WRITERS:], renewer=renewer
        )

    @property
    def url(self) -> str:
        """The `url` as it was given, with any password."""
        return self._url()


@dataclass(slots=True)
class _Schema:
    ready: bool = False
    checking: Lock = field(default_factory=Lock)


class _Receipt(NamedTuple):
    """The last record that a claim has committed."""

    owner: Owner
    server: float
    path: str
    digest: bytes


@dataclass(slots=True)
class _Alike:
    """The sets of values that one statement is to be run with."""

    sql: str
    sets: list[list[Any]] = field(default_factory=list)
    size: int = 0

    def query(self) -> Query:
        return dialect.translate_for_each(self.sql), [*map(list, zip(*self.sets, strict=True))]


class _Changes:
    """Gathers changes into few statements, and keeps those of each thread in order."""

    def __init__(self) -> None:
        self.groups: list[_Alike] = []
        self._reached: dict[bytes, int] = {}

    def add(self, sql: str, key: bytes, values: list[Any]) -> None:
        for at in range(self._reached.get(key, 0), len(self.groups)):
            if self.groups[at].sql == sql and self.groups[at].size < _BYTES_PER_STATEMENT:
                break
        else:
            at = len(self.groups)
            self.groups.append(_Alike(sql))
        self._reached[key] = at
        self.groups[at].sets.append(values)
        self.groups[at].size += sum(len(value) for value in values if isinstance(value, bytes))


class _Postgres(Database):
    """A batch of writes takes two round trips: to begin and lock, and to change and commit.

    Reads and renewals hold no lock, so each of their trips is a whole transaction.
    """

    now = dialect.NOW
    next_thread = dialect.NEXT_THREAD
    at_paths = dialect.AT_PATHS
    among = "item = ANY (ARRAY ({}))"
    has_mark = "position(? IN marks) > 0"
    name_order = dialect.NAME_ORDER
    _connection: Connection

    def __init__(self, pool: Pool, schema: _Schema, idle_limit: float) -> None:
        self.name = pool.name
        self._pool = pool
        self._schema = schema
        self._begin = [(dialect.BEGIN, ()), _query(dialect.SETTINGS, round(idle_limit * 1000))]
        self._changes = _Changes()
        self._begun = self._writing = False
        self._server = 0.0
        """When the present transaction's server started, which tells it from another."""
        self._receipts: dict[bytes, _Receipt] = {}

    @contextmanager
    def transaction(self, access: Access) -> Iterator[None]:
        if not self._schema.ready:
            with self._transaction("write"), self._schema.checking:
                self._set_up()
        self.claims = {}
        with self._transaction(access):
            yield
        for key, claim in self.claims.items():
            if claim.owner is None:
                self._receipts.pop(key, None)
            elif (record := claim.appended) is not None:
                digest = sha256(_sql.key_of(record.body)).digest()
                self._receipts[key] = _Receipt(claim.owner, self._server, record.path, digest)

    def execute(self, sql: str, *values: Any) -> Rows:
        return self.execute_all([(sql, *values)])[0]

    def execute_all(self, statements: Sequence[Statement]) -> list[Rows]:
        answers = self._send([_query(*statement) for statement in statements])
        return [
            rows if statement[0] == self.next_thread else [*map(_as_text, rows)]
            for statement, rows in zip(statements, answers, strict=True)
        ]

    def change(self, sql: str, key: bytes, *values: Any) -> None:
        self._changes.add(sql, key, _as_bytes((key, *values)))

    def lock(self, claimants: Sequence[Claimant]) -> dict[bytes, ClaimState]:
        """Never waits, so there is no deadlock, and the saver's other threads go on."""
        keys = [*dict(claimants)]
        locks = [_as_bytes((_lock_number(key), key, owner.token)) for key, owner in claimants]
        tried, found = self._send(
            [
                _Alike(dialect.TRY_LOCK_UNLESS_HELD, locks).query(),
                _Alike(_sql.claim_query(self), [[key] for key in keys]).query(),
            ]
        )
        locked = {claimants[n - 1][0] for n, won in tried if won}
        self._end_stalled({claimants[n - 1][0] for n, _ in tried} - locked)
        claims = {keys[n - 1]: [_as_text(row)] for n, *row in found}
        standing = {key: _sql.standing_of(claims.get(key, ()), key in locked) for key in keys}
        self._check_receipts(standing)
        return standing

    def renew(self, held: Sequence[Claimant], lease: float) -> None:
        keys, tokens = [key for key, _ in held], [owner.token.encode() for _, owner in held]
        self.execute(dialect.RENEW, float(lease), keys, tokens)

    def is_passing(self, error: Exception) -> bool:
        if isinstance(error, NoPrimary):
            return self._pool.has_connected  # until then, the likely cause is a wrong URL
        return isinstance(error, Contended | InDoubt | psycopg.errors.LockNotAvailable)

    def disconnect(self) -> None:
        self._pool.close()

    def _check_receipts(self, claims: dict[bytes, ClaimState]) -> None:
        """A standby that lagged may have been promoted with a claim, and without its steps."""
        doubted = {
            key: receipt
            for key, claim in claims.items()
            if (receipt := self._receipts.get(key))
            and receipt.owner == claim.owner
            and receipt.server != self._server
        }
        queries = [_query(dialect.LAST_DIGEST, key, last.path) for key, last in doubted.items()]
        for key, rows in zip(doubted, self._send(queries) if queries else (), strict=True):
            claims[key].intact = rows == [(doubted[key].digest,)]

    def _end_stalled(self, keys: set[bytes]) -> None:
        """The server's idle limit misses a process that froze halfway through a statement."""
        if keys:
            end = dialect.END_STALLED_HOLDER
            self.execute_all([(end, _lock_number(key), _STALLED_AFTER) for key in keys])

    @contextmanager
    def _transaction(self, access: Access) -> Iterator[None]:
        self._begun, self._writing = False, access in ("write", "durable")
        self._changes, committing = _Changes(), False
        with self._pool.connection() as self._connection:
            try:
                yield
                if self._begun:
                    committing = True
                    self._send([], commit=True)
            except psycopg.errors.ReadOnlySqlTransaction as error:
                self._connection.close()  # the URL may lead to a new primary by now
                raise NoPrimary("the server is read-only") from error
            except Exception as error:
                if not self._connection.closed:
                    with suppress(psycopg.Error):
                        exchange(self._connection, [("ROLLBACK", ())], self._pool.patience)
                if not self._connection.closed:
                    raise
                if committing and access == "durable":
                    raise InDoubt(
                        f"the connection was lost in a commit, which may have been stored: {error}"
                    ) from error
                raise NoPrimary(f"the connection was lost: {error}") from error

    def _send(self, queries: list[Query], *, commit: bool = False) -> list[list[Any]]:
        """One round trip, which also carries all that has to come before `queries`."""
        beginning, commit = not self._begun, commit or not self._writing
        before: list[Query] = [*self._begin] if beginning else []
        before += [group.query() for group in self._changes.groups]
        after = [("COMMIT", ())] if commit else []
        self._begun, self._changes = not commit, _Changes()
        answers = exchange(self._connection, [*before, *queries, *after], self._pool.patience)
        if beginning:
            [(read_only, self._server, *_)] = answers[1]
            if read_only and self._pool.needs_primary:  # it has changed, or is behind a proxy
                raise psycopg.errors.ReadOnlySqlTransaction
        return answers[len(before) : len(before) + len(queries)]

    def _set_up(self) -> None:
        if self._schema.ready:  # another of this saver's workers was quicker
            return
        if (version := self._version()) < dialect.VERSION:
            if not self.execute(dialect.TRY_LOCK, _lock_number(_SCHEMA_LOCK))[0][0]:
                self._end_stalled({_SCHEMA_LOCK})
                raise Contended("another connection is making the tables")
            # Another process may have been quicker.
            for upgrade in dialect.UPGRADES[(version := self._version()) :]:
                self._send([(statement, ()) for statement in upgrade.split(";")])
        self._send([], commit=True)
        if version > dialect.VERSION:
            raise _sql.newer_schema(self.name, version, dialect.VERSION)
        self._schema.ready = True

    def _version(self) -> int:
        if not self.execute(dialect.HAS_SCHEMA):
            return 0
        return int(self.execute("SELECT version FROM anabranch_schema")[0][0])


def _lock_number(key: bytes) -> int:
    return crc32(key) >> 1


def _query(sql: str, *values: Any) -> Query:
    return dialect.translate(sql), _as_bytes(values)


def _as_bytes(values: Sequence[Any]) -> list[Any]:
    return [_sql.key_of(value) if isinstance(value, str) else value for value in values]


def _as_text(row: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(v.decode(errors="surrogatepass") if isinstance(v, bytes) else v for v in row)
