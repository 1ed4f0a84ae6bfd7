"""Real worker processes on real servers, seen over HTTP."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from services import PostgresServer, RedisServer
from workers.cluster import HYPERCORN, SERVE, WORKER_TIMEOUT, Stream, Thread, Worker, eventually

BOTH_SAVERS = pytest.mark.parametrize("saver", ["postgres", "sqlite"])
RESUMED = ["first on a", "slow on b", "last on b"]


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self._stack, self._workers = folder, stack, {}
        self.redis = stack.enter_context(RedisServer(folder))
        self.postgres = stack.enter_context(PostgresServer(folder))
        self.env = {
            "ANABRANCH_REDIS_URL": self.redis.url,
            "ANABRANCH_POSTGRES_URL": self.postgres.url,
        }

    def workers(self, *names, saver="postgres"):
        """Those that are not running start together, at first on an empty database."""
        apart = self.redis.url.removesuffix("/0") + "/1"  # as its workers have other threads
        env = self.env if saver == "postgres" else {"ANABRANCH_REDIS_URL": apart}
        for name in names:
            known = self._workers.get((name, saver))
            if known is None or known.process.poll() is not None:
                worker = Worker(name, self.folder, env, HYPERCORN if name == "trio" else SERVE)
                self._stack.callback(worker.close)
                self._workers[name, saver] = worker
        return [self._workers[name, saver].ready() for name in names]

    def check_no_password_in(self, text):
        assert self.redis.password not in text
        assert self.postgres.password not in text


@pytest.fixture(scope="module")
def cluster(require, tmp_path_factory):
    require(RedisServer.available(), "redis-server is not installed")
    require(PostgresServer.available(), "PostgreSQL is not installed")
    with ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("workers"), stack)


@pytest.fixture
def thread(cluster):
    thread = Thread(cluster.folder)
    yield thread
    thread.release()
    cluster.redis.start()
    cluster.postgres.start()
    for output in cluster.folder.glob("*.log"):
        cluster.check_no_password_in(output.read_text())


@BOTH_SAVERS
def test_workers_start_together_and_one_wins_a_thread(cluster, thread, saver):
    workers = cluster.workers("a", "b", saver=saver) * 3

    def ask(worker):
        request = worker.http.build_request(
            "POST",
            f"{thread.path}/runs/stream",
            json=thread.body(held=True, multitask_strategy="reject"),
        )
        return worker.http.send(request, stream=True)

    with ThreadPoolExecutor(len(workers)) as pool:
        winner, *others = sorted(pool.map(ask, workers), key=lambda reply: reply.status_code)
    for reply in others:
        reply.close()
    assert [reply.status_code for reply in (winner, *others)] == [200] + [409] * 5
    assert [worker.http.delete(thread.path).status_code for worker in workers[:2]] == [409, 409]
    thread.release()
    assert Stream(winner).ending() == "success"
    assert len(thread.steps(workers[0])) == 3


PAIRS = pytest.mark.parametrize("names", [("a", "b"), ("a", "trio"), ("trio", "a")], ids="-".join)


@PAIRS
def test_a_client_joins_and_reconnects_on_another_worker(cluster, thread, names):
    runner, other = cluster.workers(*names)
    with thread.started(runner) as start:
        seen = start.until_count(3).frames
    with thread.joined(other) as whole, thread.joined(other, after=seen[-1][2]) as rest:
        rest.until_count(6)
        thread.release()
        assert whole.ending() == rest.ending() == "success"
    assert seen + rest.frames == whole.frames


@PAIRS
def test_a_cancel_lands_on_another_worker(cluster, thread, names):
    runner, other = cluster.workers(*names)
    with thread.started(runner, stream_resumable=False) as stream:
        assert other.http.post(f"{thread.run}/cancel?wait=1").status_code == 204
        assert other.http.get(thread.run).json()["status"] == "interrupted"
        assert stream.ending() == "interrupted"
    assert Stream(thread.post(other, input=None)).ending() == "success"
    assert thread.steps(runner)[:2] == [f"first on {names[0]}", f"slow on {names[1]}"]


def test_a_worker_that_shuts_down_sends_the_clients_of_other_runs_elsewhere(cluster, thread):
    a, b = cluster.workers("a", "b")
    with thread.started(a) as own:
        with thread.joined(b) as joined:
            joined.until_count(2)
            b.process.terminate()
            with pytest.raises(httpx.RemoteProtocolError):  # any last frame would be untrue
                joined.until_count(None)
        assert b.process.wait() == 0
        assert "Traceback" not in b.output.read_text()
        thread.release()
        with thread.joined(a, joined.frames[-1][2]) as rest:
            assert own.ending() == rest.ending() == "success"
    assert joined.frames + rest.frames == own.frames


def test_a_run_takes_a_thread_from_another_worker(cluster, thread):
    a, b = cluster.workers("a", "b")
    with thread.started(a) as stream:
        taking = thread.post(b, input=None, multitask_strategy="interrupt")
        assert (stream.ending(), Stream(taking).ending()) == ("interrupted", "success")
    assert thread.steps(a) == RESUMED


def test_queued_runs_on_two_workers_all_get_their_turn(cluster, thread):
    workers = cluster.workers("a", "b")
    with thread.started(workers[0]) as first, ThreadPoolExecutor(6) as pool:
        queued = [pool.submit(thread.post, w, multitask_strategy="enqueue") for w in workers * 3]
        first.until_count(10)
        thread.release()
        assert [reply.result().status_code for reply in queued] == [200] * 6
    assert [step.split()[0] for step in thread.steps(workers[1])] == ["first", "slow", "last"] * 7


def test_a_run_that_is_not_resumable_is_told_of_its_loss(cluster, thread):
    [a] = cluster.workers("a")
    with thread.started(a, stream_resumable=False) as stream:
        cluster.redis.restart()
        assert stream.ending() == "RunLost"


def lose(thread, a, b, how):
    """`b` tells its client of the loss in time, and the thread is settled and free by then."""
    with thread.joined(b) as joined:
        joined.until_count(1)
        a.process.send_signal(how)
        since = time.monotonic()
        assert joined.ending() == "WorkerLost"
        assert time.monotonic() - since < 1.1 * WORKER_TIMEOUT + 1
    assert b.http.get(f"{thread.path}/state").json()["next"] == []
    assert Stream(thread.post(b)).ending() == "success"
    assert thread.steps(b) == ["first on a", "first on b", "slow on b", "last on b"]


@BOTH_SAVERS
def test_a_paused_worker_cannot_overwrite_its_successor(cluster, thread, saver):
    a, b = cluster.workers("a", "b", saver=saver)
    with thread.started(a) as stale:
        try:
            lose(thread, a, b, signal.SIGSTOP)
            history = thread.history(b)
            thread.release()
        finally:
            a.process.send_signal(signal.SIGCONT)
        assert stale.ending() not in ("success", "interrupted")
    assert thread.history(a) == thread.history(b) == history
    assert b.http.get(thread.run).json()["status"] == "error"
    assert b.http.get(thread.path).json()["status"] == "idle"
    assert Stream(thread.post(a)).ending() == "success"


@BOTH_SAVERS
def test_a_killed_workers_thread_goes_on_at_another(cluster, thread, saver):
    a, b = cluster.workers("a", "b", saver=saver)
    with thread.started(a):
        lose(thread, a, b, signal.SIGKILL)


@pytest.mark.parametrize("store", ["redis", "postgres"])
def test_a_store_restarts_in_mid_run(cluster, thread, store):
    a, b = cluster.workers("a", "b")
    with thread.started(a) as own, thread.joined(b) as joined:
        joined.until_count(2)
        getattr(cluster, store).restart()
        thread.release()
        endings = {own.ending(), joined.ending()}
    if store == "postgres":
        assert endings == {"success"}
    else:  # which has forgotten the run
        assert not endings & {"success", "interrupted"}
        eventually(lambda: thread.post(b, input=None).status_code == 200)
    assert [step.split()[0] for step in thread.steps(b)] == ["first", "slow", "last"]


def test_a_run_outlasts_a_restart_of_a_redis_that_keeps_its_data(cluster, thread, monkeypatch):
    a, b = cluster.workers("a", "b")
    monkeypatch.setattr(cluster.redis, "appendonly", True)
    cluster.redis.restart()
    with thread.started(a) as own, thread.joined(b) as joined:
        joined.until_count(2)
        cluster.redis.restart()
        joined.until_count(20)
        thread.release()
        assert own.ending() == joined.ending() == "success"
    assert own.frames == joined.frames


@pytest.mark.parametrize("store", ["redis", "postgres"])
def test_a_store_that_is_down_gives_503(cluster, thread, store):
    a, b = cluster.workers("a", "b")
    with thread.started(a) as own, ThreadPoolExecutor() as pool:
        getattr(cluster, store).kill()
        thread.release()
        asked = [
            pool.submit(Thread(cluster.folder).post, b),
            pool.submit(b.http.get, thread.run),
            pool.submit(b.http.post, "/threads/search", json={}),
        ]
        assert own.ending() not in ("success", "interrupted")
        for reply in (each.result() for each in asked):
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
            cluster.check_no_password_in(reply.text + str(own.frames))
    getattr(cluster, store).start()
    eventually(lambda: thread.post(b, input=None).status_code == 200)
    assert [step.split()[0] for step in thread.steps(a)] == ["first", "slow", "last"]


@pytest.mark.parametrize("store", ["redis", "postgres"])
def test_a_refused_password_is_one_line_without_it(cluster, thread, store):
    server = getattr(cluster, store)
    wrong = server.url.replace(server.password, server.password + "x")
    worker = Worker("refused", cluster.folder, {}, [*SERVE, f"--{store}", wrong])
    try:
        assert worker.process.wait(30) == 1
    finally:
        worker.close()
    [line] = worker.output.read_text().splitlines()
    assert str(server.port) in line
