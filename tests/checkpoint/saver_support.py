"""Graphs for the tests of the stores, and what their child processes run."""

import itertools
import multiprocessing
import operator
import os
import signal
import sqlite3
from contextlib import contextmanager
from typing import Annotated, TypedDict

import anyio
from support import chain

from anabranch import (
    END,
    START,
    CheckpointError,
    Message,
    Overwrite,
    Send,
    StateGraph,
    add_messages,
)
from anabranch.checkpoint import InMemorySaver, Saver, SqliteSaver

ROUNDS = 4


def on(thread):
    return {"configurable": {"thread_id": thread}, "recursion_limit": 1000}


@contextmanager
def child(job, *args):
    context = multiprocessing.get_context("forkserver")
    stores = ["anabranch.checkpoint._sqlite", "anabranch._engine.store", "psycopg"]
    backends = ["anyio._backends._asyncio", "anyio._backends._trio"]
    context.set_forkserver_preload(["pytest", *stores, *backends])
    ours, theirs = context.Pipe()
    process = context.Process(target=job, args=(theirs, *args))
    with ours:
        with theirs:
            process.start()
        try:
            yield process, ours
        finally:
            process.kill()
            process.join()
            process.close()


class FourMethods(Saver):
    """A saver with only the methods that are required."""

    def __init__(self, store=None):
        self._store = store or InMemorySaver()

    def claim(self, thread_id):
        return self._store.claim(thread_id)

    async def read(self, thread_id, *, history=False):
        return await self._store.read(thread_id, history=history)

    async def alist_threads(self, *, after=None, limit=100):
        return await self._store.alist_threads(after=after, limit=limit)

    async def adelete_thread(self, thread_id):
        await self._store.adelete_thread(thread_id)


def logs(*entries):
    async def node(state):
        return {"log": list(entries)}

    return node


def three_steps(saver, middle=None):
    """Logs "a", "b" and "c", and calls `middle` in the second step."""

    async def b(state):
        if middle:
            await middle()
        return {"log": ["b"]}

    return chain(a=logs("a"), b=b, c=logs("c")).compile(checkpointer=saver)


class Rounds(TypedDict, total=False):
    round: int
    sent: Annotated[list, operator.add]
    messages: Annotated[list, add_messages]


class Inner(TypedDict, total=False):
    round: int
    messages: Annotated[list, add_messages]


def busy_graph(saver, report=lambda round: None):
    """Rounds of parallel tasks, Sends and a subgraph, which meet at a join."""

    def says(name):
        async def node(state):
            report(state["round"])
            key = f"{name} {state['round']}"
            return {"messages": [{"role": "assistant", "content": key * 20, "id": key}]}

        return node

    async def work(state):
        report(state["round"])
        return {"sent": [(state["round"], state["part"])]}

    def scatter(state):
        return [Send("work", {"round": state["round"], "part": part}) for part in range(2)]

    builder = StateGraph(Rounds).add_node("work", work)
    builder.add_node("inner", chain(Inner, x=says("x"), y=says("y")).compile())
    builder.add_node("meet", lambda state: {"round": state["round"] + 1})
    for name in ("open", "left", "further"):
        builder.add_node(name, says(name))
    builder.add_edge(START, "open").add_edge("open", "left").add_edge("open", "inner")
    builder.add_edge("left", "further").add_edge(["further", "inner", "work"], "meet")
    builder.add_conditional_edges("open", scatter)
    builder.add_conditional_edges("meet", lambda state: "open" if state["round"] < ROUNDS else END)
    return builder.compile(checkpointer=saver)


async def start_or_resume(graph, thread):
    begun = (await graph.aget_state(on(thread))).values
    return await graph.ainvoke(None if begun else {"round": 0}, on(thread))


def run_until_killed(pipe, path, thread, backend):
    anyio.run(start_or_resume, busy_graph(SqliteSaver(path), pipe.send), thread, backend=backend)
    pipe.send(None)
    pipe.recv()


def hold(pipe, path, lease):
    """Wait in mid-run until told to go on, and report how the run ended."""

    async def wait():
        pipe.send("holding")
        pipe.recv()

    with SqliteSaver(path, lease=lease) as saver:
        try:
            pipe.send(three_steps(saver, wait).invoke({}, on("t")))
        except CheckpointError as error:
            pipe.send(error)


def run_when_told(pipe, path, thread):
    pipe.send("ready")
    pipe.recv()
    with SqliteSaver(path, timeout=30) as saver:
        pipe.send(three_steps(saver).invoke({}, on(thread)))


def run_out_of_room(pipe, path, size):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    try:
        anyio.run(start_or_resume, busy_graph(SqliteSaver(path)), "t")
    except Exception as error:
        pipe.send(error)


def die_at_statement(pipe, path, number):
    """Opens a file, and is killed just before SQLite runs its statement of this number."""
    connect, counter = sqlite3.connect, itertools.count()

    def traced(*args, **options):
        connection = connect(*args, **options)
        connection.set_trace_callback(
            lambda _: next(counter) == number and os.kill(os.getpid(), signal.SIGKILL)
        )
        return connection

    sqlite3.connect = traced
    with SqliteSaver(path) as saver:
        anyio.run(saver.alist_threads)


async def check_items_are_stored_once(saver):
    """Whatever becomes of a message or a large value, and whichever process sees to it."""

    class State(TypedDict):
        messages: Annotated[list, add_messages]
        notes: list
        text: str

    def graph():
        return chain(State, keep=lambda state: None).compile(saver)

    message, large = Message("human", "<short>"), "<large>" + "." * 300
    first = await graph().aupdate_state(on("t"), {"messages": [message], "text": large})
    for turn in range(60):
        chat = Overwrite([message] * (turn % 3 > 0))
        await graph().aupdate_state(on("t"), {"messages": chat, "notes": [turn, large]})
    await graph().acopy_thread("t", "copy")
    await graph().ainvoke({"notes": []}, first)
    records = await saver.read("t", history=True)
    assert sum(record.base for record in records) > 2
    assert [sum(mark in r.body for r in records) for mark in ("<short>", "<large>")] == [1, 1]
    kept = {"messages": [message], "text": large}
    assert (await graph().aget_state(on("t"))).values == {**kept, "notes": []}
    await saver.adelete_thread("t")
    assert await saver.read("t", history=True) == []
    assert (await graph().aget_state(on("copy"))).values == {**kept, "notes": [59, large]}
