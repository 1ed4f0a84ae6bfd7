"""LangGraph's SQLite checkpointer, made to work from any event loop."""

import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from anyio import to_thread

from anabranch import CheckpointError


@contextmanager
def sqlite_saver(path: str) -> Iterator[Any]:
    try:
        sqlite = import_module("langgraph.checkpoint.sqlite")
    except ModuleNotFoundError as error:
        raise CheckpointError(
            "A LangGraph graph needs its own saver: pip install langgraph-checkpoint-sqlite"
        ) from error
    with ExitStack() as stack:
        try:
            file = stack.enter_context(closing(sqlite3.connect(path, check_same_thread=False)))
            names = {name for (name,) in file.execute("SELECT name FROM sqlite_master")}
        except sqlite3.Error as error:
            raise CheckpointError(f"{path} cannot be used: {error}.") from error
        if names and "checkpoints" not in names:
            raise CheckpointError(
                f"{path} is not LangGraph's database. Give this graph a file of its own."
            )
        # LangGraph's async saver is tied to the loop that made it, which under trio is not ours.
        saver = sqlite.SqliteSaver(file)
        for name in (
            "get_tuple",
            "put",
            "put_writes",
            "delete_thread",
            "get_delta_channel_history",
        ):
            if hasattr(saver, name):
                setattr(saver, f"a{name}", partial(_in_thread, getattr(saver, name)))
        saver.alist = partial(_listed, saver.list)
        yield saver


async def _listed(method: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    for item in await to_thread.run_sync(lambda: list(method(*args, **kwargs))):
        yield item


async def _in_thread(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return await to_thread.run_sync(partial(method, *args, **kwargs))
