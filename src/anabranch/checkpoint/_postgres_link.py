"""How statements reach PostgreSQL: through a pool of connections, and many to a round trip."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import ceil, inf
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector
from threading import Lock
from time import monotonic
from typing import Any, Self

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from anabranch.checkpoint._postgres_url import describe

type Connection = psycopg.Connection[Any]
type Query = tuple[str, Sequence[Any]]
"""PostgreSQL's own SQL, and the values for `$1` and so on."""

_RECONNECT_AFTER = 0.1
_NAME = "anabranch saver"

# The pool would warn of every failed attempt to connect. The saver raises the one that matters.
logging.getLogger("psycopg.pool").addFilter(
    lambda record: record.levelno != logging.WARNING or _NAME not in (record.threadName or "")
)


class NoPrimary(ConnectionError):
    """There is no connection to a primary, and the transaction has not been committed."""


class Pool:
    """Up to `size` connections, each made when it is first needed. It reopens after `close`."""

    def __init__(self, settings: dict[str, Any], size: int, patience: float) -> None:
        defaults = {
            "connect_timeout": ceil(patience),
            "fallback_application_name": "anabranch",
            "target_session_attrs": "read-write",  # a standby may lack a thread's last steps
        }
        self._settings = defaults | settings | {"client_encoding": "UTF8"}
        self.name = describe(settings)
        self.patience = patience
        self.needs_primary = self._settings["target_session_attrs"] in ("read-write", "primary")
        self.has_connected = False
        self._size = size
        self._pool: ConnectionPool[Any] | None = None
        self._changing = Lock()
        self._refusal = -inf, ""
        """When an attempt to connect last failed, and why."""

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """If it comes back closed, the others go too: they lead to the same server."""
        pool, connection = self._borrow()
        try:
            yield connection
        finally:
            if connection.closed:
                pool.drain()
            pool.putconn(connection)

    def close(self) -> None:
        with self._changing:
            pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def _borrow(self) -> tuple[ConnectionPool[Any], Connection]:
        """The pool connects in the background, and does not tell who waits that it has failed."""
        asked = monotonic()
        while self._refusal[0] < asked:
            with self._changing:
                pool = self._pool = self._pool or self._open()
            with suppress(PoolTimeout, PoolClosed):
                return pool, pool.getconn(_RECONNECT_AFTER)
        raise NoPrimary(self._refusal[1])  # not psycopg's error, which holds the password

    def _open(self) -> ConnectionPool[Any]:
        owner = self

        class Reporting(psycopg.Connection[Any]):
            @classmethod
            def connect(cls, *args: Any, **settings: Any) -> Self:
                try:
                    connection = super().connect(*args, **settings)
                except Exception as error:
                    owner._refusal = monotonic(), str(error)
                    raise
                owner.has_connected = True
                return connection

        return ConnectionPool(
            connection_class=Reporting,
            kwargs=self._settings,
            min_size=0,
            max_size=self._size,
            reconnect_timeout=0,  # its back-off would outlast a restart
            num_workers=1,
            name=_NAME,
            open=True,
        )


def exchange(connection: Connection, queries: Sequence[Query], patience: float) -> list[list[Any]]:
    """Run queries in one round trip, and return the rows of each. An error skips the rest.

    Nothing is prepared by name, so a pooler may give each transaction another server. This uses
    libpq's pipeline, because psycopg's ends with a Flush, for which a pooler reserves a server.
    """
    pgconn, adapter = connection.pgconn, Transformer(connection)
    try:
        pgconn.enter_pipeline_mode()
        for sql, values in queries:
            dumped = adapter.dump_sequence(values, [PyFormat.BINARY] * len(values))
            pgconn.send_query_params(
                sql.encode(), dumped, adapter.types, adapter.formats, Format.BINARY
            )
        pgconn.pipeline_sync()
        results = [*_results(pgconn, patience)]
        pgconn.exit_pipeline_mode()
    except BaseException:
        connection.close()  # halfway through, it is of no more use
        raise
    answers = []
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)
        adapter.set_pgresult(result, format=Format.BINARY)
        answers.append(adapter.load_rows(0, result.ntuples, tuple))
    return answers


def _results(pgconn: PGconn, patience: float) -> Iterator[PGresult]:
    """Gives up on a silent server. TCP's own timeouts miss one that is frozen."""
    with DefaultSelector() as selector:
        selector.register(socket := pgconn.socket, EVENT_READ)
        unsent = True
        while pgconn.status == psycopg.pq.ConnStatus.OK:
            if (unsent := unsent and bool(pgconn.flush())) or pgconn.is_busy():
                selector.modify(socket, EVENT_READ | EVENT_WRITE if unsent else EVENT_READ)
                if not selector.select(patience):
                    raise psycopg.OperationalError(f"no answer for {patience:g} seconds")
                pgconn.consume_input()
            elif (result := pgconn.get_result()) is not None:
                if result.status == ExecStatus.PIPELINE_SYNC:
                    return
                yield result
    raise psycopg.OperationalError(pgconn.get_error_message())
