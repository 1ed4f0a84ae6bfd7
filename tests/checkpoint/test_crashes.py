"""Real processes on one file: killed, frozen, racing and out of room."""

import itertools
import os
import random
import shutil
import signal
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import anyio
import pytest
from checkpoint import saver_support as jobs
from checkpoint.saver_support import ROUNDS, busy_graph, child, on, start_or_resume, three_steps

from anabranch import CheckpointError, ThreadBusy
from anabranch.checkpoint import InMemorySaver, SqliteSaver

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")
DONE = {"log": ["a", "b", "c"]}

KILLS = int(os.environ.get("ANABRANCH_KILLS", 30))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "threads.db"


def unbroken():
    reports = []
    return busy_graph(InMemorySaver(), reports.append).invoke({"round": 0}, on("t")), len(reports)


@pytest.mark.timeout(180)
def test_a_thread_killed_at_random_ends_as_an_unbroken_one(path):
    expected, nodes = unbroken()
    assert expected["round"] == ROUNDS
    chance, thread, kills = random.Random(5), 0, 0
    while kills < KILLS:
        backend, reached = chance.choice(["asyncio", "trio"]), 0
        with child(jobs.run_until_killed, path, str(thread), backend) as (_, pipe):
            for _ in range(chance.randint(1, nodes)):
                if (reached := pipe.recv()) is None:
                    break
            time.sleep(chance.random() / 500)  # so as to land inside commits too
        with SqliteSaver(path) as saver:
            graph = busy_graph(saver)
            state = graph.get_state(on(thread))
            assert state.values["round"] >= (ROUNDS if reached is None else reached)
            kills += bool(state.next)
            if (
                not state.next or kills == KILLS or chance.random() < 0.5
            ):  # else kill its resumption
                assert anyio.run(start_or_resume, graph, str(thread)) == expected
                thread += 1
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_kill_at_any_statement_of_the_schemas_upgrade_loses_nothing(tmp_path):
    async def contents(path):
        async with SqliteSaver(path) as saver:
            return {id: await saver.read(id, history=True) for id in await saver.alist_threads()}

    released = Path(__file__).parent / "fixtures" / "v1_release.sqlite"
    expected = anyio.run(contents, shutil.copy(released, tmp_path / "whole.db"))
    for number in itertools.count():
        path = shutil.copy(released, tmp_path / f"{number}.db")
        with child(jobs.die_at_statement, path, number) as (process, _):
            process.join()
            killed = process.exitcode == -signal.SIGKILL
        assert anyio.run(contents, path) == expected
        if not killed:
            break
    assert expected and number > 8


def test_a_second_process_is_refused_and_the_first_finishes(path):
    with SqliteSaver(path) as saver, child(jobs.hold, path, 30) as (_, pipe):
        pipe.recv()
        with pytest.raises(ThreadBusy, match="'t' is in use"):
            three_steps(saver).invoke({}, on("t"))
        with pytest.raises(ThreadBusy):
            saver.delete_thread("t")
        pipe.send("go")
        assert pipe.recv() == DONE == three_steps(saver).get_state(on("t")).values


@pytest.mark.parametrize("delete", [False, True])
def test_a_frozen_owner_loses_its_lease_and_cannot_write(path, delete):
    with SqliteSaver(path, timeout=0.1) as saver, child(jobs.hold, path, 0.2) as (process, pipe):
        graph = three_steps(saver)
        pipe.recv()
        with closing(sqlite3.connect(path)) as connection:  # lest it freeze in mid-renewal
            connection.execute("BEGIN IMMEDIATE")
            os.kill(process.pid, signal.SIGSTOP)
            time.sleep(0.25)
        saver.delete_thread("t") if delete else graph.invoke(None, on("t"))
        history = list(graph.get_state_history(on("t")))
        os.kill(process.pid, signal.SIGCONT)
        pipe.send("go")
        error = pipe.recv()
        assert isinstance(error, ThreadBusy) and "no longer holds" in str(error)
        assert list(graph.get_state_history(on("t"))) == history
        assert graph.get_state(on("t")).values == ({} if delete else DONE)


def test_a_run_that_idles_past_its_lease_keeps_its_claim(path):
    with SqliteSaver(path) as saver, child(jobs.hold, path, 1) as (_, pipe):
        pipe.recv()  # the child now blocks its event loop
        time.sleep(1.5)
        with pytest.raises(ThreadBusy):
            three_steps(saver).invoke(None, on("t"))
        pipe.send("go")
        assert pipe.recv() == DONE


def test_processes_can_make_one_file_together(path):
    run = jobs.run_when_told
    with child(run, path, "1") as a, child(run, path, "2") as b, child(run, path, "3") as c:
        pipes = [pipe for _, pipe in (a, b, c)]
        assert [pipe.recv() for pipe in pipes] == ["ready"] * 3
        for pipe in pipes:
            pipe.send("go")
        assert [pipe.recv() for pipe in pipes] == [DONE] * 3


@pytest.mark.parametrize("size", [100_000, 150_000, 200_000])
def test_a_file_that_cannot_grow_fails_the_run_and_loses_nothing(path, size):
    with child(jobs.run_out_of_room, path, size) as (_, pipe):
        error = pipe.recv()
    errors = getattr(error, "exceptions", [error])  # parallel tasks can each meet the fault
    assert all(isinstance(error, CheckpointError) and "disk" in str(error) for error in errors)
    with SqliteSaver(path) as saver:
        assert busy_graph(saver).invoke(None, on("t")) == unbroken()[0]
