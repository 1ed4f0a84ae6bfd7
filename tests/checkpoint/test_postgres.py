"""`PostgresSaver` on a real server."""

import itertools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from uuid import uuid4

import anyio
import psycopg
import pytest
from checkpoint.catalog_support import check_catalog
from checkpoint.postgres_support import die_at_statement, freeze_in_step_b
from checkpoint.saver_support import (
    busy_graph,
    check_items_are_stored_once,
    child,
    on,
    start_or_resume,
    three_steps,
)
from services import PgBouncer, PostgresServer, PostgresStandby, Proxy

from anabranch import CheckpointError, ThreadBusy
from anabranch.checkpoint import InMemorySaver, PostgresSaver, Record, _postgres, check_saver

DONE = {"log": ["a", "b", "c"]}


@pytest.fixture(scope="module")
def server(require, tmp_path_factory):
    require(PostgresServer.available(), "PostgreSQL is not installed")
    with PostgresServer(tmp_path_factory.mktemp("postgres")) as server:
        yield server


def query(url, sql):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


@pytest.fixture
def url(server):
    """A blank schema, with defaults that would trip the saver if it relied on them."""
    server.start()
    schema = f"s{uuid4().hex}"
    query(server.url, f"CREATE SCHEMA {schema}")
    options = f"search_path%3D{schema}%20-cdefault_transaction_isolation%3Dserializable"
    return f"{server.url}?options=-c{options}"


async def test_it_conforms(url):
    async with PostgresSaver(url) as saver:
        await check_saver(saver)
        assert await saver.alist_threads() == []
        expected = await start_or_resume(busy_graph(InMemorySaver()), "t")
        await start_or_resume(busy_graph(saver), "t")
        assert (await busy_graph(saver).aget_state(on("t"))).values == expected


async def test_items_are_stored_once(url):
    async with PostgresSaver(url) as saver:
        await check_items_are_stored_once(saver)


def test_it_conforms_whatever_the_encoding_and_collation(server):
    options = "TEMPLATE template0 ENCODING LATIN1 LOCALE_PROVIDER icu ICU_LOCALE 'en'"
    query(server.url, f"CREATE DATABASE english {options}")
    with PostgresSaver(server.url + "?dbname=english") as saver:
        anyio.run(check_saver, saver)


async def test_long_paths_and_nul_are_kept_and_pruned(url):
    deep = "|" + os.urandom(5000).hex()
    kept, step = Record(deep + "\0|b", "\0"), Record(deep, "step")
    async with PostgresSaver(url) as saver, saver.claim("t") as claim:
        for record in (Record(deep + "|a", ""), kept, step):
            await claim.append(record, prune=True)
        assert await saver.read("t") == [kept, step]


def test_savers_that_start_together_make_one_schema_and_one_wins_each_thread(url):
    together = threading.Barrier(6, timeout=30)

    async def contend(saver, thread):
        together.wait()
        try:
            async with saver.claim(thread):
                together.wait()
                return True
        except ThreadBusy:
            together.wait()
            return False

    def work(_):
        with PostgresSaver(url) as saver:
            return [anyio.run(contend, saver, str(thread)) for thread in range(20)]

    with ThreadPoolExecutor(6) as pool:
        assert list(map(sum, zip(*pool.map(work, range(6)), strict=True))) == [1] * 20
    assert query(url, "SELECT * FROM anabranch_schema") == [(2,)]


def test_a_newer_schema_is_refused(url):
    with PostgresSaver(url) as saver:
        saver.delete_thread("t")
    query(url, "UPDATE anabranch_schema SET version = 3")
    with PostgresSaver(url) as saver, pytest.raises(CheckpointError, match=r"version 3.*Upgrade"):
        saver.delete_thread("t")


def test_a_kill_at_any_statement_of_the_schemas_upgrade_loses_nothing(server):
    def contents():
        return query(url, "SELECT * FROM anabranch_records ORDER BY id")

    server.start()
    query(server.url, "CREATE DATABASE released")
    url = f"{server.url}?dbname=released"
    query(url, (Path(__file__).parent / "fixtures" / "v1_release.sql").read_text())
    expected = contents()
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1"
    old_tables = query(url, tables)
    for number in itertools.count():  # each attempt starts on what the last one has left
        with child(die_at_statement, url, number) as (process, _):
            process.join()
            assert process.exitcode == -signal.SIGKILL and contents() == expected
        if query(url, "SELECT version FROM anabranch_schema") == [(2,)]:
            break
        assert query(url, tables) == old_tables
    assert expected and number > 9
    with PostgresSaver(url) as saver:
        assert "chat" in anyio.run(saver.alist_threads)
        anyio.run(check_catalog, saver)


@contextmanager
def frozen_owner(*args):
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=freeze_in_step_b, args=(theirs, *args))
    process.start()
    theirs.close()
    try:
        assert pipe.recv() == "freezing"
        os.waitpid(process.pid, os.WUNTRACED)
        yield process, pipe
    finally:
        process.kill()
        process.join()
        pipe.close()


@pytest.mark.parametrize(
    ("moment", "message"), [("BEGIN", "no longer holds"), ("COMMIT", "lost in a commit")]
)
def test_a_paused_owner_blocks_nobody_and_cannot_overwrite_its_successor(url, moment, message):
    with frozen_owner(url, moment, 600) as (process, pipe), PostgresSaver(url) as saver:
        graph = three_steps(saver)
        assert graph.invoke({}, on("another")) == DONE
        with pytest.raises(ThreadBusy):
            graph.invoke(None, on("t"))
        query(url, "UPDATE anabranch_claims SET expires = expires - 600")
        assert graph.invoke(None, on("t")) == DONE
        stored = query(url, "SELECT * FROM anabranch_records ORDER BY id")
        os.kill(process.pid, signal.SIGCONT)
        assert message in str(pipe.recv())
        assert query(url, "SELECT * FROM anabranch_records ORDER BY id") == stored


def test_the_thread_of_a_killed_owner_resumes(url):
    with frozen_owner(url, "COMMIT", 600):
        pass
    with PostgresSaver(url) as saver:
        assert three_steps(saver).invoke(None, on("t")) == DONE


async def test_a_thread_that_waits_for_its_lock_holds_up_no_other(url):
    async with PostgresSaver(url) as saver, saver.claim("t") as claim:
        with psycopg.connect(url) as rival:
            key = zlib.crc32(b"t") >> 1
            rival.execute(f"SELECT pg_advisory_lock({int.from_bytes(b'anab')}, {key})")
            rival.commit()
            async with anyio.create_task_group() as group:
                group.start_soon(claim.append, Record("", "late"))
                assert await three_steps(saver).ainvoke({}, on("another")) == DONE
                assert await saver.read("t") == []
                rival.close()
        assert await saver.read("t") == [Record("", "late")]


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


def through(proxy, url):
    return url.replace(f":{proxy.target}/", f":{proxy.port}/")


async def test_a_commit_that_gets_no_answer_is_not_stored_twice(url, proxy):
    async with PostgresSaver(through(proxy, url)) as saver:
        await saver.read("t")
        proxy.cut_after = b"INSERT"  # taking a claim is safe to repeat
        async with saver.claim("t") as claim:
            assert proxy.cut_after is None
            proxy.cut_after = b"INSERT"
            for _ in range(2):
                with pytest.raises(CheckpointError, match="may have been stored"):
                    await claim.append(Record("", "once"))
        assert await saver.read("t") == [Record("", "once")]
        await saver.adelete_thread("t")


async def test_calls_that_wait_together_share_round_trips(url, proxy):
    async def run(thread):
        assert await graph.ainvoke({}, on(thread)) == DONE

    async with PostgresSaver(through(proxy, url), lease=600) as saver:
        graph = three_steps(saver)
        await run("first")
        proxy.round_trips = 0
        await run("alone")
        alone, proxy.round_trips, proxy.delay = proxy.round_trips, 0, 0.002
        assert alone == 1 + 2 * 6  # a read; the claim, four steps and the release
        async with anyio.create_task_group() as group:
            for thread in range(100):
                group.start_soon(run, thread)
        assert proxy.round_trips < 100 * alone / 3


async def test_changes_that_share_a_commit_keep_their_order(url, proxy):
    paths = ["|0", "|a|1", "|a", "|a|2", "|b|1", "|b"]
    saver = PostgresSaver(through(proxy, url))
    async with saver, saver.claim("t") as one, saver.claim("u") as two:
        async with anyio.create_task_group() as group:
            proxy.delay = 0.05  # so that the later ones gather
            for path in paths:
                for claim in (one, two):
                    group.start_soon(partial(claim.append, Record(path, ""), prune=len(path) == 2))
                await anyio.wait_all_tasks_blocked()
        proxy.delay = 0
        for thread in "tu":
            assert [path for path, *_ in await saver.read(thread)] == ["|0", "|a", "|a|2", "|b"]


async def test_reads_and_renewals_go_on_while_a_write_is_stuck(url, monkeypatch):
    stuck, go_on = threading.Event(), threading.Event()

    def exchange(connection, queries, patience, real=_postgres.exchange):
        if queries[0][0].startswith("INSERT INTO anabranch_records"):  # with the thread locked
            stuck.set()
            go_on.wait()
        return real(connection, queries, patience)

    monkeypatch.setattr(_postgres, "exchange", exchange)
    async with PostgresSaver(url, lease=0.15) as saver, saver.claim("t") as claim:
        async with anyio.create_task_group() as group:
            group.start_soon(claim.append, Record("", "late"))
            await anyio.to_thread.run_sync(stuck.wait)
            try:
                assert await saver.read("t") == []
                expiries = set()
                while len(expiries) < 3:
                    expiries.update(query(url, "SELECT expires FROM anabranch_claims"))
                    await anyio.sleep(0.02)
            finally:
                go_on.set()
        assert await saver.read("t") == [Record("", "late")]


def test_no_run_fails_behind_pgbouncer(require, server, tmp_path):
    def run(thread):
        return three_steps(saver).invoke({}, on(thread))

    server.start()
    require(PgBouncer.available(), "PgBouncer is not installed")
    with PgBouncer(tmp_path, server) as pooler:
        with PostgresSaver(pooler.url, lease=0.3) as saver, ThreadPoolExecutor(8) as pool:
            assert list(pool.map(run, range(40))) == [DONE] * 40
        left = "SELECT current_setting('lock_timeout'), count(*) FROM pg_prepared_statements"
        assert query(pooler.url, left) == query(pooler.url, left) == [("0", 0)]


def catch_up(standby, primary):
    [(written,)] = query(primary.url, "SELECT pg_current_wal_flush_lsn()")
    while not query(standby.url, f"SELECT pg_last_wal_replay_lsn() >= '{written}'")[0][0]:
        time.sleep(0.01)


def test_a_run_does_not_build_on_a_step_that_a_failover_has_lost(server, url, proxy, tmp_path):
    async def write(saver, standby):
        async with saver.claim("t") as claim:
            await claim.append(Record("", "copied"))
            catch_up(standby, server)
            with PostgresSaver(on_standby + "&target_session_attrs=any") as reader:
                assert await reader.read("t") == [Record("", "copied")]
            query(standby.url, "SELECT pg_promote()")
            await claim.append(Record("", "lost"))
            proxy.target, proxy.cut_after = standby.port, b"BEGIN"
            for _ in range(2):
                with pytest.raises(CheckpointError, match="lacks this run's latest steps"):
                    await claim.append(Record("", "next"))
        async with saver.claim("t") as claim:
            await claim.append(Record("", "again"))
        assert await saver.read("t") == [Record("", "copied"), Record("", "again")]

    with PostgresStandby(tmp_path, server) as standby, PostgresSaver(through(proxy, url)) as saver:
        on_standby = url.replace(f":{server.port}/", f":{standby.port}/")
        anyio.run(write, saver, standby)


def test_runs_follow_a_failover(server, url, proxy, tmp_path):
    """The old primary stays up, read-only. One saver lists both hosts; the other's name moves."""

    def fail_over():
        catch_up(standby, server)
        query(url, "ALTER SYSTEM SET default_transaction_read_only = on")
        query(url, "SELECT pg_reload_conf()")
        query(standby.url, "SELECT pg_promote(false)")
        proxy.target = standby.port

    async def wait():
        await anyio.to_thread.run_sync(together.wait)

    together = threading.Barrier(2, fail_over, timeout=20)
    with PostgresStandby(tmp_path, server) as standby, ThreadPoolExecutor() as pool:
        urls = [through(proxy, url), url.replace("@", f"@127.0.0.1:{standby.port},")]

        def run(thread):
            with PostgresSaver(urls[thread], timeout=60) as saver:
                graph = three_steps(saver, wait)
                return graph.invoke({}, on(thread)), graph.get_state(on(thread)).values

        try:
            assert list(pool.map(run, range(2))) == [(DONE, DONE)] * 2
        finally:
            query(url, "ALTER SYSTEM RESET default_transaction_read_only")
            query(url, "SELECT pg_reload_conf()")
        with PostgresSaver(url.replace(f":{server.port}/", f":{standby.port}/")) as saver:
            assert [three_steps(saver).get_state(on(n)).values for n in range(2)] == [DONE] * 2


@pytest.mark.parametrize("end", ["stop", "kill"])
async def test_a_run_carries_on_through_a_restart(server, url, end):
    async def restart():
        getattr(server, end)()
        group.start_soon(anyio.to_thread.run_sync, server.start)

    async with PostgresSaver(url, timeout=60) as saver, anyio.create_task_group() as group:
        assert await three_steps(saver, restart).ainvoke({}, on("t")) == DONE
        assert (await three_steps(saver).aget_state(on("t"))).values == DONE


async def test_a_server_that_stays_away_fails_the_run_which_resumes_later(server, url):
    async def stop():
        server.stop()

    async with PostgresSaver(url, timeout=0.2) as saver:
        with pytest.raises(CheckpointError, match=r"write to PostgreSQL \(host=127") as caught:
            await three_steps(saver, stop).ainvoke({}, on("t"))
        assert server.password not in everything_in(caught.value)
        server.start()
        assert await three_steps(saver).ainvoke(None, on("t")) == DONE


def test_a_frozen_server_fails_the_run_which_resumes_later(url):
    frozen = []

    async def freeze():
        ours = "SELECT pid FROM pg_stat_activity WHERE application_name = 'frozen'"
        for (pid,) in query(url, ours):
            frozen.append(pid)
            os.kill(pid, signal.SIGSTOP)

    with PostgresSaver(url + "&application_name=frozen", timeout=1) as saver:
        try:
            with pytest.raises(CheckpointError, match="no answer for 2 seconds"):
                three_steps(saver, freeze).invoke({}, on("t"))
        finally:
            for pid in frozen:
                os.kill(pid, signal.SIGCONT)
        assert three_steps(saver).invoke(None, on("t")) == DONE


def everything_in(error):
    if error is None:
        return ""
    login = getattr(getattr(error, "pgconn", None), "password", "")
    chain = everything_in(error.__cause__) + everything_in(error.__context__)
    return f"{error} {error!r} {vars(error)} {login} {chain}"


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://postgres:s3cret@127.0.0.1:{}/postgres",
        "postgres://127.0.0.1:{}/postgres?user=postgres&password=s3cret",
        "host=127.0.0.1 port={} user=postgres password='s3cret @/'",
    ],
)
def test_a_wrong_password_is_reported_and_not_shown(server, url, form, caplog):
    caplog.set_level(logging.DEBUG, "psycopg")
    saver = PostgresSaver(form.format(server.port), timeout=600)
    with saver, pytest.raises(CheckpointError, match="authentication failed") as caught:
        saver.delete_thread("t")
    assert "s3cret" not in f"{everything_in(caught.value)} {saver!r} {vars(saver)} {caplog.text}"


@pytest.mark.parametrize(
    "bad",
    [
        "",
        None,
        b"postgresql://u:s3cret@127.0.0.1",
        "postgresql+psycopg://u:s3cret@127.0.0.1/db",
        "postgresql://u:s3cret%zz@127.0.0.1/db",
        "postgresql://u:s3cret%ff@127.0.0.1/db",
        "postgresql://u:s3cret\ud800@127.0.0.1/db",
        "postgresql://u:s3cret\0@127.0.0.1/db",
        "postgresql://u:a@s3cret@127.0.0.1/db",
        "postgresql://u:1/s3cret@127.0.0.1/db",
        "postgresql://u:s3cret/db",
        "postgresql://u:s3cret@[::1/db",
        "postgresql://127.0.0.1?password=s3cret@x",
        "postgresql://127.0.0.1/db&password=s3cret",
        "host=127.0.0.1 password=a s3cret",
        "host=127.0.0.1;password=s3cret",
        "host= password=s3cret",
        "dbname=postgresql://u:s3cret@127.0.0.1",
    ],
    ids=ascii,
)
def test_a_malformed_url_is_refused_and_not_shown(bad):
    with pytest.raises(ValueError, match="cannot read its URL") as caught:
        PostgresSaver(bad)
    assert "s3cret" not in everything_in(caught.value)


def test_the_missing_extra_is_named():
    code = "import sys; sys.modules['psycopg'] = None; from anabranch.checkpoint import *; "
    code += "print('fine'); from anabranch.checkpoint import PostgresSaver"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, "pip install 'anabranch[postgres]'" in done.stderr) == ("fine\n", True)


@pytest.mark.parametrize("rare", [2000, 1])
async def test_the_catalog(url, rare, monkeypatch):
    monkeypatch.setattr("anabranch.checkpoint._sql_catalog._RARE", rare)
    async with PostgresSaver(url) as saver:
        await check_catalog(saver)
