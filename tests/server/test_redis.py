"""`RedisLog` on a real server. Each log stands for a worker."""

import re
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

import anyio
import pytest
import redis
from server import test_log
from server.test_log import info, numbered, read_all, record
from services import RedisSentinel, RedisServer

from anabranch import ThreadBusy
from anabranch.server import FramesGone
from anabranch.server.redis import LogUnavailable, RedisLog, RunLost

globals().update(
    (name, test)
    for name, test in vars(test_log).items()
    if name.startswith("test_") and "in_memory" not in name
)

WORKER = """
import anyio, sys
from anabranch.server import RunInfo
from anabranch.server.redis import RedisLog, RunLost

async def main(log):
    async with log.open(RunInfo("r", "t", None, "graph", "langgraph", True, 1.5)) as writer:
        await writer.append(["data: 0"])
        print("running", flush=True)
        await writer.cancelled()
        try:
            await writer.finish("success", ["late"])
        except RunLost:
            print("lost")

with RedisLog(sys.argv[1], worker_timeout=0.5) as log:
    anyio.run(main, log)
"""


@pytest.fixture
def server(request, require, tmp_path):
    require(RedisServer.available(), "redis-server is not installed")
    with RedisServer(tmp_path, appendonly=getattr(request, "param", False)) as server:
        yield server


@pytest.fixture
def admin(server):
    with redis.Redis.from_url(server.url, decode_responses=True, protocol=2) as client:
        yield client


@pytest.fixture
def make_log(server):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(RedisLog(server.url, **options))
    assert not [thread for thread in threading.enumerate() if "redis" in thread.name]


async def until(condition):
    while not condition():
        await anyio.sleep(0.005)


async def settled(log):
    """Its readers have had Redis's answer, and wait for more."""
    await anyio.wait_all_tasks_blocked()
    await log.get("")
    await anyio.wait_all_tasks_blocked()


async def expect(error, function, *args):
    with pytest.raises(error):
        await function(*args)


async def test_another_worker_follows_many_runs_on_two_connections(make_log, admin):
    ours, theirs, results = make_log(), make_log(), []
    frames = [*numbered(0, 30), 'é \ud800 \0 "\\\n', "x" * 2**18]

    async def read(run_id):
        results.append(await read_all(theirs, run_id=run_id))

    async def write(run_id):
        async with ours.open(info(run_id)) as writer:
            for frame in frames:
                group.start_soon(read, run_id)
                await writer.append([frame])
            await writer.finish("success", [])

    async with anyio.create_task_group() as group:
        for run_id in ("a", "b \ud800", "c:*"):
            group.start_soon(write, run_id)
    assert results == [frames] * 3 * len(frames)
    assert len(admin.client_list()) <= 2 + 2 + 1


async def test_clients_that_keep_up_share_one_reader(make_log, admin):
    ours, theirs = make_log(), make_log()
    async with ours.open(info()) as writer, anyio.create_task_group() as group:
        for log in [ours, theirs] * 50:
            group.start_soon(read_all, log)
        await settled(theirs)
        admin.config_resetstat()
        for n in range(20):
            await writer.append(numbered(n, n + 1))
        assert "cmdstat_xrange" not in admin.info("commandstats")
        await writer.finish("success", [])


async def test_another_worker_sees_cancels_and_waits_for_a_run(make_log):
    ours, theirs = make_log(worker_timeout=1000), make_log(worker_timeout=1000)
    async with ours.open(info(thread="t")) as writer, anyio.create_task_group() as group:
        await expect(ThreadBusy, record, theirs, info("b", "t"))
        await expect(ValueError, record, theirs, info())
        assert await theirs.latest("t") == info(thread="t")
        assert await make_log(prefix="other:").get("r") is None
        group.start_soon(theirs.wait, "r")
        await settled(theirs)
        await theirs.cancel("r")
        await writer.cancelled()
        await writer.finish("interrupted", [])
    assert (await theirs.get("r")).status == "interrupted"


async def test_a_silent_run_outlives_the_timeout_and_then_every_key_expires(make_log, admin):
    log = make_log(worker_timeout=0.5, ttl=0.01)
    async with log.open(info(thread="t")) as writer:
        await writer.append(["data: 0"])
        first = int(admin.hget("anabranch:run:r", "deadline"))
        await until(lambda: int(admin.hget("anabranch:run:r", "deadline")) > first + 600)
        await log.cancel("r")
        await writer.finish("success", [])
    await until(lambda: not admin.keys())


async def test_redis_keeps_only_the_newest_frames(make_log, admin):
    async with make_log(max_run_bytes=10_000).open(info()) as writer:
        for n in range(300):
            await writer.append([f"{n:1000}"])
        assert 7 <= admin.xlen("anabranch:frames:r") <= 11


@pytest.mark.parametrize("entry", ["1-0", "2-0", "3-0", "3-1"])
async def test_a_missing_entry_is_never_skipped(make_log, admin, entry):
    async with (log := make_log()).open(info()) as writer:
        for n in range(3):
            await writer.append(numbered(n, n + 1))
        await writer.finish("success", [])
    admin.xdel("anabranch:frames:r", entry)
    await expect(FramesGone, read_all, log)


async def test_a_write_whose_answer_is_lost_is_not_doubled(make_log, monkeypatch):
    read_response = redis.Connection.read_response
    answers = []

    def lose_every_other(connection, *args, **options):
        answer = read_response(connection, *args, **options)
        if answer in ("[true]", '["opened"]'):
            answers.append(answer)
            if len(answers) % 2:
                connection.disconnect()
                raise redis.ConnectionError
        return answer

    await make_log().get("")  # loads the script
    monkeypatch.setattr(redis.Connection, "read_response", lose_every_other)
    async with make_log(worker_timeout=1000).open(info(thread="t")) as writer:
        await writer.append(numbered(0, 2))
        await writer.finish("success", numbered(2, 3))
    assert (await read_all(make_log()), len(answers)) == (numbered(0, 3), 6)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_worker_that_stops_loses_its_run(make_log, server, fault):
    log, command = make_log(worker_timeout=0.5), [sys.executable, "-c", WORKER, server.url]
    with ExitStack() as stack:
        worker = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(worker.kill)
        assert worker.stdout.readline() == "running\n"
        worker.send_signal(fault)
        assert await log.read("r", 1) == ([], True, True)
        async with log.open(info("next", "t")):
            worker.send_signal(signal.SIGCONT)
            assert worker.stdout.read() == ("lost\n" if fault == signal.SIGSTOP else "")
            assert await log.latest("t") == info("next", "t")
    assert ((await log.get("r")).status, await read_all(log)) == ("error", ["data: 0"])


async def test_redis_itself_refuses_a_write_past_the_deadline(make_log, admin):
    async with (log := make_log(worker_timeout=1000)).open(info()) as writer:
        admin.hset("anabranch:run:r", "deadline", 0)
        await expect(RunLost, writer.append, ["late"])
        await writer.cancelled()
    assert await log.read("r", 0) == ([], True, True)


@pytest.mark.parametrize("server", [True], indirect=True)
async def test_a_run_carries_on_if_redis_comes_back_with_its_data(make_log, server):
    ours, theirs, results = make_log(), make_log(), []

    async def read():
        results.append(await read_all(theirs, 1))

    async with ours.open(info()) as writer, anyio.create_task_group() as group:
        await writer.append(numbered(0, 1))
        group.start_soon(read)
        await settled(theirs)
        server.stop()
        group.start_soon(writer.finish, "success", numbered(1, 3))
        await expect(LogUnavailable, theirs.get, "r")
        server.start()
    assert results == [numbered(1, 3)]


@pytest.fixture
def nowhere():
    """A port that is ours, and refuses connections."""
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield taken.getsockname()[1]


async def write_across(fault, ours, theirs):
    """Two frames meet `fault`, while another worker follows the run."""
    results = []

    async def read():
        results.append(await read_all(theirs))

    async with ours.open(info(thread="t")) as writer, anyio.create_task_group() as group:
        await writer.append(numbered(0, 1))
        group.start_soon(read)
        await settled(theirs)
        await settled(theirs)
        async with fault:
            group.start_soon(writer.finish, "success", numbered(1, 3))
    assert results == [numbered(0, 3)]
    assert (await theirs.get("r")).status == "success"


@pytest.mark.parametrize("refusal", ["READONLY", "NOREPLICAS"])
async def test_a_run_carries_on_if_redis_refuses_writes_for_a_while(
    make_log, admin, nowhere, refusal
):
    def refusals():
        return admin.info("errorstats").get(f"errorstat_{refusal}", {"count": 0})["count"]

    @asynccontextmanager
    async def refusing():
        if refusal == "READONLY":
            admin.replicaof("127.0.0.1", nowhere)
        else:
            admin.config_set("min-replicas-to-write", 1)
        yield
        await until(lambda: refusals() > 3)
        await expect(LogUnavailable, record, ours, info("new"))
        admin.replicaof("NO", "ONE")
        admin.config_set("min-replicas-to-write", 0)

    await write_across(refusing(), ours := make_log(), make_log())


async def test_a_run_ends_if_redis_stays_read_only(make_log, admin, nowhere):
    async with make_log(worker_timeout=0.5).open(info()) as writer:
        admin.replicaof("127.0.0.1", nowhere)
        await expect(RunLost, writer.append, ["data: 0"])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # the log's own threads do all of it
async def test_a_run_carries_on_through_a_failover_by_sentinel(server, admin, nowhere, tmp_path):
    def replicated():
        return admin.set("mark", 1) and admin.wait(1, 50) == 1

    @asynccontextmanager
    async def crash():
        await until(replicated)
        server.kill()
        yield

    with ExitStack() as stack:
        admin.config_set("repl-diskless-sync", "no")
        stack.enter_context(RedisServer(tmp_path, primary=server))
        await until(lambda: admin.info("replication")["connected_slaves"])
        sentinel = stack.enter_context(RedisSentinel(tmp_path, server))
        await until(lambda: "+slave" in sentinel.log.read_text())
        hosts = f"127.0.0.1:{nowhere},127.0.0.1:{sentinel.port}"
        url = f"redis+sentinel://:{server.password}@{hosts}/agents/1?sentinel_password="
        with RedisLog(url + "SECRET") as log, pytest.raises(LogUnavailable, match=hosts) as caught:
            await log.get("r")
        assert not {"SECRET", server.password} & set(re.findall(r"\w+", shown(caught.value)))
        logs = [RedisLog(url + sentinel.password, worker_timeout=30) for _ in range(2)]
        await write_across(crash(), *map(stack.enter_context, logs))


@pytest.mark.parametrize("writing", [False, True])
@pytest.mark.parametrize("snapshot", [False, True])
async def test_a_run_fails_if_redis_comes_back_with_less(
    make_log, server, admin, snapshot, writing
):
    ours, theirs = make_log(worker_timeout=2), make_log(worker_timeout=2)
    async with ours.open(info(thread="t")) as writer, anyio.create_task_group() as group:
        await writer.append(numbered(0, 1))
        if snapshot:
            admin.save()
        await writer.append(numbered(1, 2))
        group.start_soon(expect, FramesGone, theirs.read, "r", 2)
        await settled(theirs)
        server.kill()
        server.start()
        if not writing:
            await writer.cancelled()
        await expect(RunLost, writer.append, numbered(2, 3))
        assert await ours.read("r", 2) == ([], True, True)
    await record(ours, info("next", "t"), ["data: 0"])
    assert await read_all(theirs, run_id="next") == ["data: 0"]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_nothing_hangs_while_redis_is_away(make_log, server, fault):
    ours, theirs = make_log(worker_timeout=0.5), make_log(worker_timeout=0.5)
    async with ours.open(info()) as writer, anyio.create_task_group() as group:
        group.start_soon(expect, LogUnavailable, theirs.read, "r", 0)
        group.start_soon(expect, LogUnavailable, theirs.wait, "r")
        await settled(theirs)
        server.process.send_signal(fault)
        group.start_soon(expect, RunLost, writer.append, ["data: 0"])
        group.start_soon(expect, LogUnavailable, record, theirs, info("b"))
        for call in (theirs.get, theirs.latest, theirs.cancel):
            group.start_soon(expect, LogUnavailable, call, "r")
        await writer.cancelled()
    server.kill()
    server.start()
    await record(ours, info("next"), ["data: 0"])
    assert await read_all(theirs, run_id="next") == ["data: 0"]


async def test_a_full_redis_is_a_clear_failure(make_log, admin):
    async with (log := make_log()).open(info()) as writer:
        admin.config_set("maxmemory", 1)
        with pytest.raises(RunLost, match="maxmemory"):
            await writer.append(["data: 0"])
    admin.config_set("maxmemory", 0)
    await record(log, info("next"))


async def test_closing_ends_runs_and_readers(make_log):
    ours, theirs = make_log(), make_log()
    async with AsyncExitStack() as stack:
        writer = await stack.enter_async_context(ours.open(info()))
        async with anyio.create_task_group() as group:
            group.start_soon(expect, LogUnavailable, theirs.read, "r", 0)
            await settled(theirs)
            theirs.close()
        ours.close()
        await writer.cancelled()
        await expect(LogUnavailable, ours.get, "r")
        assert (await make_log().get("r")).status == "error"


def shown(error):
    assert (error.__cause__, error.__context__) == (None, None)
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    "url",
    [
        "redis://:SECRET/x@127.0.0.1",
        "redis://SECRET:12/3@127.0.0.1",
        "redis://SECRET?x@127.0.0.1",
        "redis://SECRET#x@127.0.0.1",
        "redis://:[SECRET]@127.0.0.1",
        "redis://:SECRET\u2100@127.0.0.1",
        "redis://user:SECRET",
        "redis://127.0.0.1/SECRET",
        "redis://127.0.0.1?password=a&SECRET=b",
        "http://:SECRET@127.0.0.1",
        ":SECRET@127.0.0.1",
        "redis+sentinel://:SECRET@127.0.0.1",
        "redis+sentinel://:SECRET@127.0.0.1,/agents",
        "redis+sentinel://user:SECRET/agents",
        "redis+sentinel://SECRET:1/x@127.0.0.1/agents",
        "redis+sentinel://SECRET:1/x?y@127.0.0.1/agents",
        "redis+sentinel://127.0.0.1/agents/SECRET",
        "redis+sentinel://127.0.0.1/agents?SECRET=b",
    ],
)
def test_a_malformed_url_is_refused_unquoted(url):
    with pytest.raises(ValueError, match="malformed") as caught:
        RedisLog(url)
    assert "SECRET" not in shown(caught.value)


@pytest.mark.parametrize("down", [False, True])
async def test_a_failure_to_connect_shows_no_password(server, caplog, down):
    caplog.set_level("DEBUG")
    if down:
        server.stop()
    with RedisLog(server.url.replace(server.password, "SECRET")) as log:
        with pytest.raises(LogUnavailable, match=f"127.0.0.1:{server.port}") as caught:
            await log.get("r")
        assert "SECRET" not in shown(caught.value) + repr(log) + caplog.text


@pytest.mark.parametrize("value", [0, float("inf"), float("nan")])
@pytest.mark.parametrize("name", ["ttl", "max_run_bytes", "worker_timeout"])
def test_limits_are_positive_and_finite(name, value):
    with pytest.raises(ValueError, match=name):
        RedisLog("redis://127.0.0.1", **{name: value})
