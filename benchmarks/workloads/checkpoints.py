"""Stored steps. On both sides, a step is committed before the next begins.

Both files use WAL with synchronous=FULL. Opening and closing them is not counted.
"""

import sqlite3
import time
from contextlib import asynccontextmanager, closing, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, TypedDict

import langgraph.checkpoint.memory
import langgraph.graph
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

import anabranch
from anabranch.checkpoint import InMemorySaver, SqliteSaver
from benchmarks.graphs import NO_LIMIT, loop, step
from benchmarks.harness import Workload

TITLE = "Checkpoints"
THEIRS, FLOOR = "LangGraph ainvoke", "a bare sqlite3 commit"
CONFIG = {**NO_LIMIT, "configurable": {"thread_id": "t"}}
OPTIONS = {anabranch: {}, langgraph.graph: {"durability": "sync"}}
TEXT = "word " * 40


@asynccontextmanager
async def our_file():
    with TemporaryDirectory() as folder:
        async with SqliteSaver(Path(folder, "db")) as saver:
            await saver.alist_threads()
            yield saver


@asynccontextmanager
async def their_file():
    with TemporaryDirectory() as folder:
        async with AsyncSqliteSaver.from_conn_string(str(Path(folder, "db"))) as saver:
            await saver.setup()  # turns WAL on
            await saver.conn.execute("PRAGMA synchronous = FULL")
            yield saver


def our_memory():
    return nullcontext(InMemorySaver())


def their_memory():
    return nullcontext(langgraph.checkpoint.memory.InMemorySaver())


def microseconds_each(start, size):
    return (time.perf_counter() - start) * 1e6 / size


def steps(library, store):
    async def contestant(size):
        async with store() as saver:
            graph = loop(library, step, checkpointer=saver)
            start = time.perf_counter()
            state = await graph.ainvoke({"n": 0, "size": size}, CONFIG, **OPTIONS[library])
            return state["n"], microseconds_each(start, size)

    return contestant


def bare_commits(size):
    """One row of a step's size, with no index, thread or event loop."""
    with (
        TemporaryDirectory() as folder,
        closing(sqlite3.connect(Path(folder, "db"), isolation_level=None)) as db,
    ):
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (x)")
        start = time.perf_counter()
        rows = sum(db.execute("INSERT INTO t VALUES (?)", [TEXT]).rowcount for _ in range(size))
        return rows, microseconds_each(start, size)


async def reply(state):
    return {"messages": [{"role": "assistant", "content": TEXT}]}


def chat(library, store):
    class Chat(TypedDict):
        messages: Annotated[list, library.add_messages]

    async def contestant(size):
        builder = library.StateGraph(Chat).add_node("reply", reply).add_edge("__start__", "reply")
        async with store() as saver:
            graph = builder.compile(checkpointer=saver)
            start = time.perf_counter()
            for _ in range(size):
                turn = {"messages": [{"role": "user", "content": TEXT}]}
                state = await graph.ainvoke(turn, CONFIG, **OPTIONS[library])
            return len(state["messages"]) // 2, microseconds_each(start, size)

    return contestant


WORKLOADS = [
    Workload(
        "Steps stored in memory",
        1000,
        steps(anabranch, our_memory),
        {THEIRS: steps(langgraph.graph, their_memory)},
        measure="own",
        goals={THEIRS: 3},
    ),
    Workload(
        "Steps stored in SQLite",
        1000,
        steps(anabranch, our_file),
        {THEIRS: steps(langgraph.graph, their_file), FLOOR: bare_commits},
        measure="own",
        goals={THEIRS: 3},
    ),
    Workload(
        "Turns of a chat stored in SQLite",
        100,
        chat(anabranch, our_file),
        {THEIRS: chat(langgraph.graph, their_file)},
        measure="own",
        goals={THEIRS: 3},
    ),
]
