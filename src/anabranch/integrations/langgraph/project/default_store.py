"""The Store of an app that was given none: one that lasts as long as its threads."""

import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from threading import Lock
from typing import Any, NoReturn

from anyio import to_thread
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.store.base import BaseStore, Op
from langgraph.store.memory import InMemoryStore

from anabranch import CheckpointError, checkpoint
from anabranch.integrations.langgraph.project.stores import postgres_store, sqlite_store


def default_store(checkpointers: Collection[Any], records: checkpoint.Saver) -> BaseStore:
    """For graphs with these of LangGraph's checkpointers, whose threads are listed in `records`."""
    lasting = [saver for saver in checkpointers if not _is_in_memory(saver)]
    if not lasting:
        return InMemoryStore()
    if url := getattr(records, "url", None):  # to name `PostgresSaver` would need its extra
        return LastingStore(partial(postgres_store, url, {}))
    if file := next(filter(None, map(_file_of, [records, *lasting])), None):
        return LastingStore(partial(sqlite_store, file, {}))
    return LastingStore(_nowhere)


class LastingStore(BaseStore):
    """One of LangGraph's, opened at its first use, so an app that uses none makes no tables."""

    supports_ttl = True

    def __init__(self, opening: Callable[[], AbstractContextManager[BaseStore]]) -> None:
        self._opening = opening
        self._store: BaseStore | None = None
        self._lock, self._stack = Lock(), ExitStack()
        weakref.finalize(self, self._stack.close)  # with its app, which need not have a lifespan

    def batch(self, ops: Iterable[Op]) -> list[Any]:
        with self._lock:
            if self._store is None:
                self._store = self._stack.enter_context(self._opening())
            store = self._store
        return store.batch(ops)

    async def abatch(self, ops: Iterable[Op]) -> list[Any]:
        return await to_thread.run_sync(self.batch, ops)


def _is_in_memory(saver: Any) -> bool:
    return isinstance(saver, InMemorySaver) or _file_of(saver) == ""


def _file_of(saver: Any) -> str | None:
    """None for a saver of another kind, and empty for a SQLite database in memory."""
    if isinstance(saver, checkpoint.SqliteSaver):
        return saver.path
    if not isinstance(saver, SqliteSaver):
        return None
    with saver.lock:
        [(file,)] = saver.conn.execute("SELECT file FROM pragma_database_list WHERE name = 'main'")
    return str(file)


def _nowhere() -> NoReturn:
    raise CheckpointError(
        "This app's threads last, but it knows no place for a Store that does. Give create_app() "
        "one of LangGraph's as store=, or a SqliteSaver or PostgresSaver as checkpointer=."
    )
