"""The stores, within one process."""

import asyncio
import gc
import os
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anyio
import pytest
from checkpoint.catalog_support import check_catalog
from checkpoint.saver_support import check_items_are_stored_once, logs, on, three_steps
from support import chain, parallel

from anabranch import CheckpointError, ThreadBusy
from anabranch.checkpoint import InMemorySaver, Record, SqliteSaver, check_saver

DONE = {"log": ["a", "b", "c"]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "threads.db"


@pytest.fixture(params=["memory", "sqlite"])
def saver(request, path):
    with SqliteSaver(path) as on_disk:
        yield on_disk if request.param == "sqlite" else InMemorySaver()


@pytest.fixture
def other(path):
    """Another program's connection to the file."""
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        yield connection


async def test_items_are_stored_once(saver):
    await check_items_are_stored_once(saver)


async def test_the_stores_conform(saver):
    await check_saver(saver)
    assert await saver.alist_threads() == []


async def test_the_kit_names_a_broken_promise():
    class Forgetful(InMemorySaver):
        async def read(self, thread_id, *, history=False):
            return await super().read(thread_id)

    with pytest.raises(AssertionError, match="reads from the last base"):
        await check_saver(Forgetful())


async def test_a_second_run_on_a_thread_is_refused(saver):
    holding, go_on = anyio.Event(), anyio.Event()

    async def wait():
        holding.set()
        await go_on.wait()

    graph = three_steps(saver)
    async with anyio.create_task_group() as group:
        group.start_soon(three_steps(saver, wait).ainvoke, {}, on("t"))
        await holding.wait()
        with pytest.raises(ThreadBusy, match="'t' is in use"):
            await graph.ainvoke({"log": ["intruder"]}, on("t"))
        assert await graph.ainvoke({}, on("another")) == DONE
        go_on.set()
    assert (await graph.aget_state(on("t"))).values == DONE


async def test_a_cancelled_run_keeps_its_steps_and_frees_its_thread(saver):
    async def cancel():
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await three_steps(saver, cancel).ainvoke({}, on("t"))
    assert await three_steps(saver).ainvoke(None, on("t")) == DONE


def test_native_cancellation_waits_for_an_append_and_the_release(path, other):
    async def write(saver, locked):
        async with saver.claim("t") as claim:
            other.execute("BEGIN IMMEDIATE")
            locked.set()
            await claim.append(Record("", "kept"))

    async def main(saver):
        task = asyncio.create_task(write(saver, locked := asyncio.Event()))
        await locked.wait()
        for _ in range(3):
            task.cancel()
            await anyio.wait_all_tasks_blocked()
        assert not task.done()
        other.rollback()
        while not task.done():
            task.cancel()
            await asyncio.sleep(0)
        assert task.cancelled()
        assert other.execute("SELECT * FROM claims").fetchall() == []
        assert await saver.read("t") == [Record("", "kept")]

    with SqliteSaver(path, timeout=30) as saver:
        asyncio.run(main(saver))


async def test_a_thread_is_deleted_by_the_number_that_named_it(saver):
    await three_steps(saver).ainvoke({}, on(17))
    await saver.adelete_thread(17)
    assert await saver.alist_threads() == []


async def test_deleting_a_thread_leaves_the_others(saver):
    graph = three_steps(saver)
    for thread in "abc":
        await graph.ainvoke({}, on(thread))
    await saver.adelete_thread("a")
    saver.delete_thread("b")  # as in a notebook, whose thread has a running loop
    assert await saver.alist_threads() == ["c"]
    assert (await graph.aget_state(on("a"))).values == {}
    assert await graph.ainvoke({}, on("a")) == DONE


def test_one_saver_serves_sync_code_and_both_backends_at_once(saver):
    graph = three_steps(saver)

    def run(n):
        if backend := [None, "asyncio", "trio"][n % 3]:
            return anyio.run(graph.ainvoke, {}, on(n), backend=backend)
        return graph.invoke({}, on(n))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, range(24))) == [DONE] * 24
    assert [graph.get_state(on(n)).values for n in range(24)] == [DONE] * 24


async def test_a_locked_file_fails_the_run_and_can_still_be_read(path, other):
    async def lock():
        other.execute("BEGIN IMMEDIATE")

    async with SqliteSaver(path, timeout=0.05) as saver:
        graph = three_steps(saver)
        for attempt in (three_steps(saver, lock), graph):  # in mid-run, then at the start
            with pytest.raises(CheckpointError, match=r"threads\.db: database is locked") as caught:
                await attempt.ainvoke({}, on("t"))
            assert isinstance(caught.value.__cause__, sqlite3.OperationalError)
        assert (await graph.aget_state(on("t"))).values == {"log": ["a"]}
        other.rollback()
        assert await graph.ainvoke(None, on("t")) == DONE


@pytest.fixture
def small_disk(monkeypatch):
    def connect(*args, real=sqlite3.connect, **options):
        connection = real(*args, **options)
        connection.execute("PRAGMA max_page_count = 20")
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect)


async def test_a_full_disk_fails_the_run_with_its_cause(path, small_disk):
    async with SqliteSaver(path) as saver:
        graph = chain(a=logs("a"), b=logs("b" * 200_000)).compile(checkpointer=saver)
        with pytest.raises(CheckpointError, match="disk is full"):
            await graph.ainvoke({}, on("t"))
        assert await three_steps(saver).ainvoke(None, on("t")) == DONE


async def test_a_flood_of_writes_holds_up_no_other_thread(path, other):
    async with SqliteSaver(path, timeout=60) as saver, saver.claim("t") as t, saver.claim("u") as u:
        other.execute("BEGIN IMMEDIATE")
        async with anyio.create_task_group() as group:
            for claim, count in ((t, 1000), (u, 1)):
                for _ in range(count):
                    group.start_soon(claim.append, Record("|a", ""))
                await anyio.wait_all_tasks_blocked()
            other.rollback()
    [(place,)] = other.execute("SELECT id FROM records WHERE thread = ?", [b"u"])
    assert place < 300


async def test_a_write_that_fails_spares_those_that_share_its_commit(path, other, small_disk):
    async def too_big():
        with pytest.raises(CheckpointError, match="disk is full"):
            await claim.append(Record("|big", "x" * 200_000))

    async with SqliteSaver(path) as saver, saver.claim("t") as claim:
        other.execute("BEGIN IMMEDIATE")
        async with anyio.create_task_group() as group:
            group.start_soon(claim.append, Record("|a", ""))
            group.start_soon(too_big)
            group.start_soon(claim.append, Record("|b", ""))
            await anyio.wait_all_tasks_blocked()
            other.rollback()
        assert sorted(await saver.read("t")) == [Record("|a", ""), Record("|b", "")]


def test_steps_are_committed_with_a_full_sync_under_wal(path, monkeypatch):
    settings = []

    class Watched(sqlite3.Connection):
        def execute(self, sql, *values):
            if sql.startswith("INSERT INTO records"):
                settings.extend(
                    super().execute("SELECT * FROM pragma_journal_mode, pragma_synchronous")
                )
            return super().execute(sql, *values)

    real = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: real(*a, **k, factory=Watched))
    with SqliteSaver(path) as saver:
        for thread in "ab":
            three_steps(saver).invoke({}, on(thread))
    assert set(settings) == {("wal", 2)}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "not a database"),
        ("CREATE TABLE records (x)", "another program's database"),
        ("PRAGMA application_id = 7", "another program's database"),
        ("PRAGMA application_id = 0x616e6162; PRAGMA user_version = 3", "version 3.*Upgrade"),
    ],
)
def test_a_file_that_is_not_ours_is_refused_and_left_alone(path, other, script, message):
    other.executescript(script) if script else path.write_text("Dear diary, " * 100)
    before = path.read_bytes()
    with SqliteSaver(path) as saver, pytest.raises(CheckpointError, match=message):
        three_steps(saver).invoke({}, on("t"))
    assert path.read_bytes() == before


def test_a_missing_folder_is_named(tmp_path):
    with SqliteSaver(tmp_path / "no" / "x.db") as saver:
        with pytest.raises(CheckpointError, match=r"x\.db: unable to open"):
            saver.delete_thread("t")
        (tmp_path / "no").mkdir()
        assert three_steps(saver).invoke({}, on("t")) == DONE


@pytest.mark.parametrize(
    "bad", [{"path": ":memory:"}, {"path": ""}, {"lease": 0}, {"timeout": float("nan")}]
)
def test_bad_arguments_are_refused(path, bad):
    with pytest.raises(ValueError, match=r"InMemorySaver|lease|timeout"):
        SqliteSaver(**{"path": path, **bad})


async def test_a_closed_saver_says_so(path):
    async with SqliteSaver(path) as saver:
        with pytest.raises(CheckpointError, match="is closed"):
            await three_steps(saver, saver.aclose).ainvoke({}, on("t"))
    assert os.listdir(path.parent) == [path.name]
    async with SqliteSaver(path) as saver:
        assert await three_steps(saver).ainvoke(None, on("t")) == DONE


def test_a_saver_that_is_dropped_ends_its_thread(path):
    before = set(threading.enumerate())
    anyio.run(three_steps(SqliteSaver(path)).ainvoke, {}, on("t"))
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert os.listdir(path.parent) == [path.name]


UNCLOSED = """
import anyio, os, warnings
from anabranch.checkpoint import SqliteSaver, check_saver
saver = SqliteSaver("threads.db")
anyio.run(check_saver, saver)
if hasattr(os, "fork"):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    anyio.run(check_saver, saver) if child == 0 else os.wait()
    saver.delete_thread("t")
"""


def test_a_saver_that_is_never_closed_survives_a_fork_and_exits_cleanly(tmp_path):
    command = [sys.executable, "-X", "dev", "-W", "error", "-c", UNCLOSED]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr, os.listdir(tmp_path)) == (0, "", ["threads.db"])


async def test_a_fault_that_meets_parallel_tasks_is_one_error(path, other):
    async def lock(state):
        if not other.in_transaction:
            other.execute("BEGIN IMMEDIATE")

    async with SqliteSaver(path, timeout=0.05) as saver:
        with pytest.raises(CheckpointError, match="database is locked"):
            await parallel(a=lock, b=lock, c=lock).compile(saver).ainvoke({}, on("t"))


@pytest.mark.parametrize("rare", [2000, 1])
async def test_the_catalog(saver, rare, monkeypatch):
    monkeypatch.setattr("anabranch.checkpoint._sql_catalog._RARE", rare)
    monkeypatch.setattr("anabranch.checkpoint._catalog._FEW", rare)
    await check_catalog(saver)
