"""Savers for a LangGraph graph, which stores only through LangGraph's own."""

import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from functools import partial
from importlib import import_module
from typing import Any

from anyio import to_thread
from langgraph.checkpoint.memory import InMemorySaver

from anabranch.cli._errors import UsageError


@contextmanager
def with_langgraph_saver(bridge: Any, db: str | None) -> Iterator[Any]:
    """A copy of the bridge whose graph stores in `db`, or else in memory."""
    with ExitStack() as stack:
        saver = InMemorySaver() if db is None else _sqlite_saver(db, stack)
        stored = copy(bridge)
        stored.graph = bridge.graph.copy({"checkpointer": saver})
        yield stored


def _sqlite_saver(db: str, stack: ExitStack) -> Any:
    try:
        sqlite = import_module("langgraph.checkpoint.sqlite")
    except ModuleNotFoundError as error:
        raise UsageError(
            "A LangGraph graph needs its own saver: pip install langgraph-checkpoint-sqlite"
        ) from error
    try:
        connection = stack.enter_context(closing(sqlite3.connect(db, check_same_thread=False)))
        names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    except sqlite3.Error as error:
        raise UsageError(f"--db {db} cannot be used: {error}.") from error
    if names and "checkpoints" not in names:
        raise UsageError(f"{db} is not LangGraph's database. Give this graph a file of its own.")
    # LangGraph's async saver is tied to the loop that made it, which under trio is not ours.
    saver = sqlite.SqliteSaver(connection)
    for name in ("get_tuple", "put", "put_writes", "get_delta_channel_history"):
        if hasattr(saver, name):
            setattr(saver, f"a{name}", partial(_in_thread, getattr(saver, name)))
    saver.alist = partial(_listed, saver.list)
    return saver


async def _listed(method: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    for item in await to_thread.run_sync(lambda: list(method(*args, **kwargs))):
        yield item


async def _in_thread(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return await to_thread.run_sync(partial(method, *args, **kwargs))
