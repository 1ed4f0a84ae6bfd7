"""Stored steps. On both sides, a step is committed before the next begins.

Both files use WAL with synchronous=FULL. Opening and closing them is not counted.
"""

import os
import sqlite3
import time
from contextlib import aclosing, asynccontextmanager, closing, nullcontext
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, TypedDict

import langgraph.checkpoint.memory
import langgraph.graph
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

import anabranch
from anabranch.checkpoint import InMemorySaver, SqliteSaver
from benchmarks.graphs import NO_LIMIT, loop, step
from benchmarks.harness import Workload

TITLE = "Checkpoints"
THEIRS, FLOOR = "LangGraph ainvoke", "a bare sqlite3 commit"
CONFIG = {**NO_LIMIT, "configurable": {"thread_id": "t"}}
OPTIONS = {anabranch: {}, langgraph.graph: {"durability": "sync"}}
REMOVE = {anabranch: anabranch.RemoveMessage, langgraph.graph: RemoveMessage}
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


def prose(length):
    return os.urandom(length // 2).hex()


def cpu_each(start, size):
    return (time.process_time() - start) * 1e6 / size


def agent(library, saver, window=None):
    """It answers in 1.5 KB, after a 50 KB tool result on every tenth turn."""
    turns = count(1)

    class Chat(TypedDict):
        messages: Annotated[list, library.add_messages]

    async def answer(state):
        old = state["messages"][:-window] if window else []
        return {"messages": [*(REMOVE[library](id=m.id) for m in old), *said(next(turns))]}

    builder = library.StateGraph(Chat).add_node("answer", answer).add_edge("__start__", "answer")
    return builder.compile(checkpointer=saver)


def said(turn):
    call = {"id": f"call-{turn}", "name": "search", "args": {}}
    searched = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": prose(50_000), "tool_call_id": call["id"]},
    ]
    return [*(searched if turn % 10 == 0 else []), {"role": "assistant", "content": prose(1500)}]


def question(**more):
    return {"role": "user", "content": prose(1000), **more}


async def talk(graph, library, turns, config=CONFIG):
    for _ in range(turns):
        state = await graph.ainvoke({"messages": [question()]}, config, **OPTIONS[library])
    return state


async def talk_streamed(graph, library, turns):
    """Reads the tokens of each reply. LangGraph streams none for these, so it is no peer here."""
    for _ in range(turns):
        text = ""
        async with graph.stream_events({"messages": [question()]}, CONFIG) as run:
            async for message in run.messages:
                text += "".join([token async for token in message.text])
        assert len(text) == 1500


def late_turns(library, store, earlier, talk=talk):
    """The earlier turns come in one input, as LangGraph would take minutes to play them."""

    async def contestant(size):
        async with store() as saver:
            graph = agent(library, saver)
            chat = [message for turn in range(earlier) for message in (question(), *said(turn))]
            await graph.ainvoke({"messages": chat}, CONFIG, **OPTIONS[library])
            await talk(graph, library, 2)
            start = time.process_time()
            await talk(graph, library, size)
            return size, cpu_each(start, size)

    return contestant


def stored_bytes(library, store, window):
    async def contestant(size):
        async with store() as saver:
            await talk(agent(library, saver, window), library, size)
            if library is anabranch:
                total = sum(len(record.body) for record in await saver.read("t", history=True))
            else:
                rows = await saver.conn.execute("SELECT sum(length(checkpoint)) FROM checkpoints")
                (total,) = await rows.fetchone()
            return size, total / size

    return contestant


def steps_beside(library, store, rows):
    class Rows(TypedDict):
        n: int
        rows: list

    async def contestant(size):
        marks = []

        async def count_down(state):
            marks.append(time.process_time())
            return {"n": state["n"] - 1}

        builder = library.StateGraph(Rows).add_node("a", count_down).add_edge("__start__", "a")
        builder.add_conditional_edges("a", lambda state: "a" if state["n"] else "__end__")
        given = {"n": size + 1, "rows": [{"id": n, "text": prose(530)} for n in range(rows)]}
        async with store() as saver:
            await builder.compile(checkpointer=saver).ainvoke(given, CONFIG, **OPTIONS[library])
        return len(marks) - 1, (marks[-1] - marks[0]) * 1e6 / size

    return contestant


def early_edit(library, store):
    """Find where the fifth question joined a chat of `size` turns, and ask another in its place."""

    async def joined_at(graph, message_id):
        if library is anabranch:
            return await graph.aget_state(await graph.afind_message(CONFIG, message_id))
        found = None
        async with aclosing(graph.aget_state_history(CONFIG)) as states:
            async for state in states:
                if all(message.id != message_id for message in state.values["messages"]):
                    return found
                found = state

    async def contestant(size):
        async with store() as saver:
            graph = agent(library, saver)
            edited = (await talk(graph, library, max(size, 5)))["messages"][8].id
            start = time.process_time()
            before = (await joined_at(graph, edited)).parent_config
            turn = {"messages": [question(id=edited)]}
            state = await graph.ainvoke(turn, before, **OPTIONS[library])
            assert state["messages"][8].id == edited
            return size, cpu_each(start, 1)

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
    Workload(
        "CPU of a turn after 200, in SQLite",
        10,
        late_turns(anabranch, our_file, 200),
        {
            THEIRS: late_turns(langgraph.graph, their_file, 200),
            "anabranch after 2,000": late_turns(anabranch, our_file, 2000),
        },
        measure="own",
        goals={THEIRS: 8},
    ),
    Workload(
        "CPU of a streamed turn after 200, in SQLite",
        10,
        late_turns(anabranch, our_file, 200, talk_streamed),
        {"anabranch after 2,000": late_turns(anabranch, our_file, 2000, talk_streamed)},
        measure="own",
    ),
    Workload(
        "Bytes stored for a turn, trimmed to 100 messages",
        200,
        stored_bytes(anabranch, our_file, 100),
        {
            THEIRS: stored_bytes(langgraph.graph, their_file, 100),
            "anabranch untrimmed": stored_bytes(anabranch, our_file, None),
        },
        measure="bytes",
        on_trio=False,
    ),
    Workload(
        "CPU of a step beside 11 MB that it does not write, in memory",
        100,
        steps_beside(anabranch, our_memory, 20_000),
        {
            THEIRS: steps_beside(langgraph.graph, their_memory, 20_000),
            "anabranch without it": steps_beside(anabranch, our_memory, 1),
        },
        measure="own",
    ),
    Workload(
        "CPU of editing an early message at 200 turns, in SQLite",
        200,
        early_edit(anabranch, our_file),
        {THEIRS: early_edit(langgraph.graph, their_file)},
        measure="own",
        on_trio=False,
    ),
]
