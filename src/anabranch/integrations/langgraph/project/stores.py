"""Opens LangGraph's own Store and checkpointer classes, and calls a Store from either backend.

The sync classes are used, as the async ones are tied to the loop that made them. `settings` is the
`store` of a `langgraph.json`, with an optional `index` and `ttl`.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any

from anyio import to_thread
from anyio.from_thread import start_blocking_portal
from langgraph.store.base import BaseStore, Op
from langgraph.store.memory import InMemoryStore
from langgraph.store.sqlite import SqliteStore
lazy from langgraph.checkpoint.postgres import PostgresSaver
lazy from langgraph.store.postgres import PostgresStore
lazy from psycopg import connect
lazy from psycopg.rows import dict_row
lazy from psycopg_pool import ConnectionPool

from anabranch.integrations.langgraph._loop import call
from anabranch.integrations.langgraph._sqlite import sqlite_saver as sqlite_saver

_SETUP_LOCK = int.from_bytes(b"anab.lg")
"""The key of the advisory lock under which one worker at a time makes LangGraph's tables."""


async def call_store(store: BaseStore, method: str, *arguments: Any, **options: Any) -> Any:
    """Await the method's async form, or for a store that has none, run it in a thread."""
    try:
        return await call(partial(getattr(store, f"a{method}"), *arguments, **options))
    except NotImplementedError:
        return await to_thread.run_sync(partial(getattr(store, method), *arguments, **options))


class _SqliteStore(SqliteStore):
    async def abatch(self, ops: Iterable[Op]) -> list[Any]:
        return await to_thread.run_sync(self.batch, ops)


@contextmanager
def memory_store(settings: Mapping[str, Any]) -> Iterator[BaseStore]:
    with ExitStack() as stack:
        yield InMemoryStore(index=_index(settings, stack))


@contextmanager
def sqlite_store(db: str, settings: Mapping[str, Any]) -> Iterator[BaseStore]:
    """In a file beside `db`, which has the threads."""
    path = str(Path(db).with_stem(f"{Path(db).stem}.store"))
    with ExitStack() as stack:
        if index := _index(settings, stack):
            index["text_fields"] = index.get("fields")  # SqliteStore's name for them
        opening = _SqliteStore.from_conn_string(path, index=index, ttl=settings.get("ttl"))
        store = stack.enter_context(opening)
        store.setup()
        yield _swept(store, stack)


@contextmanager
def postgres_store(url: str, settings: Mapping[str, Any]) -> Iterator[BaseStore]:
    with ExitStack() as stack:
        pool = stack.enter_context(_pool(url))
        store = PostgresStore(pool, index=_index(settings, stack), ttl=settings.get("ttl"))
        _set_up(store, url)
        yield _swept(store, stack)


@contextmanager
def postgres_saver(url: str) -> Iterator[Any]:
    with _pool(url) as pool:
        _set_up(saver := PostgresSaver(pool), url)
        yield saver


def _pool(url: str) -> Any:
    connect(url).close()  # a pool would retry a wrong URL for minutes, and only log why
    options = {"autocommit": True, "prepare_threshold": None, "row_factory": dict_row}
    check = ConnectionPool.check_connection  # so that a restart of the database fails no run
    return ConnectionPool(url, kwargs=options, min_size=1, max_size=4, check=check, open=False)


def _set_up(storage: Any, url: str) -> None:
    with connect(url, autocommit=True) as connection:
        # By polling: `CREATE INDEX CONCURRENTLY` would wait for any statement that waits.
        while connection.execute("SELECT pg_try_advisory_lock(%s)", [_SETUP_LOCK]).fetchone() != (
            True,
        ):
            time.sleep(0.1)
        storage.setup()
        connection.execute("SELECT pg_advisory_unlock(%s)", [_SETUP_LOCK])


def _index(settings: Mapping[str, Any], stack: ExitStack) -> Any:
    index = dict(settings.get("index") or {})
    if iscoroutinefunction(embed := index.get("embed")):  # a sync store cannot await it
        index["embed"] = partial(stack.enter_context(start_blocking_portal()).call, embed)
    return index or None


def _swept(store: Any, stack: ExitStack) -> Any:
    """Items expire only while a sweeper runs, and any put may give a `ttl`."""
    store.ttl_config = store.ttl_config or {"refresh_on_read": True}
    store.start_ttl_sweeper()
    stack.callback(store.stop_ttl_sweeper)
    return store
