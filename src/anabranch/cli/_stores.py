"""The savers and the event log that a command is asked for, each tried once before its use."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import anyio

from anabranch import CheckpointError, Graph
from anabranch.checkpoint import Saver, SqliteSaver
from anabranch.cli._errors import UsageError
lazy from anabranch.integrations.langgraph.project import stores as langgraph_stores

_DB = "anabranch.db"
_REDIS, _POSTGRES = "ANABRANCH_REDIS_URL", "ANABRANCH_POSTGRES_URL"
_LEASE_SHARE = 0.8
"""The log gives a worker up 0.9 of its timeout after it stops, at the soonest. By then its lease
has run out, so a client that hears of the loss can resume the thread at once."""


def add_store_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--db", metavar="FILE", help=f"keep threads in this SQLite file (default: {_DB})")
    add("--postgres", metavar="URL", help=f"keep threads in PostgreSQL (or set {_POSTGRES})")
    add("--redis", metavar="URL", help=f"share runs with other workers (or set {_REDIS})")
    add(
        "--worker-timeout",
        type=float,
        default=10,
        metavar="SECONDS",
        help="how long a worker may be silent before it loses its runs (default: 10)",
    )


class Stores:
    def __init__(self, args: Namespace, stack: ExitStack) -> None:
        self._db: str | None = args.db
        self._postgres = _url(args.postgres, "--postgres", _POSTGRES)
        self._redis = _url(args.redis, "--redis", _REDIS)
        self._timeout: float = args.worker_timeout
        self._stack = stack
        _check_file(self._db)
        if self._db and self._postgres:
            raise UsageError(f"Give --db, or else --postgres or {_POSTGRES}, but not both.")
        if not 1 <= self._timeout <= 3600:
            raise UsageError(f"--worker-timeout is 1 to 3600 seconds, not {self._timeout:g}.")

    def old_checkpointer(self, place: str) -> Any:
        """LangGraph's, in a SQLite file or at a PostgreSQL URL."""
        if "://" in place:
            return _entered(langgraph_stores.postgres_saver(place), self._stack)
        if not os.path.isfile(place):
            raise UsageError(f"There is no file {place}.")
        return self._stack.enter_context(langgraph_stores.sqlite_saver(place))

    def log(self) -> Any:
        if self._redis is None:
            return None
        from anabranch.server.redis import RedisLog

        log = self._stack.enter_context(RedisLog(self._redis, worker_timeout=self._timeout))
        anyio.run(log.get, "")
        return log

    def stored(self, graphs: dict[str, Graph[Any]]) -> tuple[dict[str, Any], Saver | None]:
        """Unless a store is named, a graph keeps a lasting saver of its own, which others share."""
        path = Path(self._db or _DB)
        stored, saver_is_brought = dict(graphs), False
        for name, graph in graphs.items():
            shares = graph.checkpointer is not None
            if graph.storage == "lasting" and not (self._db or (self._postgres and shares)):
                saver_is_brought |= shares
            elif (engine := graph.storage_format) is None:
                stored[name] = graph.with_checkpointer(None)
            elif self._postgres and engine == "LangGraph":
                stored[name] = graph.with_checkpointer(self._langgraph_saver)
            elif self._postgres:
                raise UsageError(
                    f"{name!r} is a {engine} graph, whose states --postgres cannot hold. "
                    f"Compile it with a checkpointer of {engine}'s that all workers share."
                )
            else:
                stored[name] = in_database(graph, _beside(path, engine.lower()), self._stack)
        return stored, None if saver_is_brought else self._saver(path)

    def store(self, graphs: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
        """A Store as lasting as the threads, unless no graph needs one or one is brought."""
        own = [
            graph.graph.store for graph in graphs.values() if graph.storage_format == "LangGraph"
        ]
        if not any(settings.values()) and (not own or any(own)):
            return None
        return open_store(settings, self._stack, db=self._db or _DB, postgres=self._postgres)

    @cached_property
    def _langgraph_saver(self) -> Any:
        return _entered(langgraph_stores.postgres_saver(self._postgres or ""), self._stack)

    def _saver(self, path: Path) -> Saver:
        saver: Saver
        lease = self._timeout * _LEASE_SHARE
        if self._postgres is None:
            saver = self._stack.enter_context(SqliteSaver(path, lease=lease))
        else:
            from anabranch.checkpoint import PostgresSaver

            postgres = PostgresSaver(self._postgres, lease=lease, timeout=self._timeout)
            saver = self._stack.enter_context(postgres)
        anyio.run(partial(saver.alist_threads, limit=1))
        return saver


def in_database(graph: Graph[Any], db: str, stack: ExitStack) -> Graph[Any]:
    """The graph, storing in the file `db` until `stack` closes."""
    _check_file(db)
    try:
        return stack.enter_context(graph.with_database(db))
    except CheckpointError as error:
        raise UsageError(f"--db: {error}") from error


def open_store(
    settings: Mapping[str, Any], stack: ExitStack, *, db: str | None, postgres: str | None = None
) -> Any:
    """LangGraph's Store: in PostgreSQL, beside the file `db`, or else in memory."""
    if postgres is not None:
        return _entered(langgraph_stores.postgres_store(postgres, settings), stack)
    if db is not None:
        return _entered(langgraph_stores.sqlite_store(db, settings), stack)
    return _entered(langgraph_stores.memory_store(settings), stack)


def _entered(opening: AbstractContextManager[Any], stack: ExitStack) -> Any:
    try:
        return stack.enter_context(opening)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # of a database's driver, or of a provider of embeddings
        raise CheckpointError(f"LangGraph's storage cannot be opened. {error}") from error


def _beside(db: Path, kind: str) -> str:
    return str(db.with_name(f"{db.stem}.{kind}{db.suffix}"))


def _check_file(db: str | None) -> None:
    if db in ("", ":memory:"):
        raise UsageError("--db takes the name of a file.")


def _url(given: str | None, option: str, variable: str) -> str | None:
    url = os.environ.get(variable) if given is None else given
    if url == "":  # a secret that failed to load must not leave this worker on its own
        raise UsageError(f"{variable if given is None else option} is empty. It takes a URL.")
    return url
