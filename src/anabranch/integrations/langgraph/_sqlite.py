"""Opens a file as LangGraph's SQLite checkpointer."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module
from typing import Any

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
        yield sqlite.SqliteSaver(file)
