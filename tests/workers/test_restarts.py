"""Real workers are drained and killed under load. No accepted run is lost, and no call repeated.

ANABRANCH_RESTARTS sets how many times, and ANABRANCH_RESTARTS_SEED the order of the faults.
"""

import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from threading import Event
from uuid import uuid4

import httpx
import pytest
from services import PostgresServer, RedisServer
from serving import sse_frames
from workers.cluster import WORKER_TIMEOUT, Worker, eventually
from workers.payer import WORDS

from anabranch.history import IN_DOUBT

RESTARTS = int(os.environ.get("ANABRANCH_RESTARTS", "3"))
SEED = int(os.environ.get("ANABRANCH_RESTARTS_SEED", "0"))
SERVE = ["anabranch", "serve", "payer:graph", "--port=0", f"--worker-timeout={WORKER_TIMEOUT}"]
UVICORN = ["uvicorn", "--factory", "payer:mounted", "--port=0"]


class Run:
    """A client's view of a run, over as many connections as that takes."""

    def __init__(self, thread):
        self.thread, self.text, self.path, self.frames = thread, uuid4().hex, None, []

    @property
    def ended(self):
        return bool(self.frames) and self.frames[-1][0] == "end"

    def start(self, worker, frames=1):
        body = {"assistant_id": "graph", "input": {"messages": [self.text]}}
        body |= {"stream_mode": ["messages-tuple", "lifecycle"], "stream_resumable": True}
        body |= {"multitask_strategy": "enqueue"}
        self._read(worker, "POST", f"{self.thread}/runs/stream", frames, json=body)
        return self

    def follow(self, worker):
        after = {"last-event-id": str(self.frames[-1][2] if self.frames else 0)}
        self._read(worker, "GET", f"{self.path}/stream", None, headers=after)

    def _read(self, worker, method, path, most, **options):
        with suppress(httpx.TransportError), worker.http.stream(method, path, **options) as reply:
            if reply.status_code == 503:  # it drains
                return
            assert reply.status_code == 200, reply.read()
            self.path = self.path or reply.headers["content-location"]
            for frame in sse_frames(reply):
                self.frames += [] if frame[0] == ":" else [frame]
                if len(self.frames) == most:
                    return

    def check_stream(self):
        """Gives how many replies were cut."""
        assert self.frames[-1][1]["status"] == "success", self.frames[-2:]
        numbers = [number for *_, number in self.frames]
        assert numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        stages = [data["event"] for event, data, _ in self.frames if event == "lifecycle"]
        assert stages == ["started", "completed"]
        texts, endings = Counter(), {}
        for chunk in (data[0] for event, data, _ in self.frames if event == "messages"):
            if chunk["type"] == "AIMessageChunk":
                texts[chunk["id"]] += len(chunk["content"])
                if chunk.get("chunk_position") == "last":
                    endings[chunk["id"]] = chunk.get("response_metadata", {}).get("finish_reason")
        assert texts.keys() == endings.keys()
        whole = [size for reply, size in texts.items() if endings[reply] != "error"]
        assert set(whole) == {len("".join(WORDS))}
        return len(texts) - len(whole)

    def check_thread(self, worker, payments):
        """Gives how many of its calls are in doubt."""
        messages = worker.http.get(f"{self.thread}/state").json()["values"]["messages"]
        [at] = [at for at, message in enumerate(messages) if message["content"] == self.text]
        turn = messages[at + 1 : at + 6]
        assert [message["type"] for message in turn] == ["ai", "tool", "ai", "tool", "ai"]
        for result in turn[1::2]:
            begun = payments[result["tool_call_id"]]
            assert (result["content"], begun) in {("Paid.", 1), (IN_DOUBT, 1), (IN_DOUBT, 0)}
        return sum(result["content"] == IN_DOUBT for result in turn[1::2])


def payments_in(folder):
    return Counter((folder / "payments").read_text().split())


@pytest.fixture
def start(tmp_path):
    def start(command, env=frozendict()):
        worker = Worker("worker", tmp_path, env, command)
        stack.callback(worker.close)
        return worker

    with ExitStack() as stack:
        yield start


@pytest.mark.timeout(60 + 60 * RESTARTS)
def test_rolling_restarts_and_kills_under_load(require, tmp_path, start):
    require(RedisServer.available(), "redis-server is not installed")
    require(PostgresServer.available(), "PostgreSQL is not installed")
    accepted, done = [], Event()

    def chat():
        while not done.is_set():
            thread = f"/threads/{uuid4()}"
            runs = [Run(thread).start(random.choice(workers)) for _ in range(2)]  # one is queued
            runs = [run for run in runs if run.path]
            accepted.extend(runs)
            for run in runs:
                while not run.ended:
                    run.follow(random.choice(workers))
                    time.sleep(0 if run.ended else 0.05)
            time.sleep(0 if runs else 0.05)

    faults = [signal.SIGKILL if n % 3 == 0 else signal.SIGTERM for n in range(RESTARTS)]
    (chance := random.Random(SEED)).shuffle(faults)
    with RedisServer(tmp_path) as redis, PostgresServer(tmp_path) as postgres:
        env = {"ANABRANCH_REDIS_URL": redis.url, "ANABRANCH_POSTGRES_URL": postgres.url}
        *workers, spare = [start(SERVE, env) for _ in range(3)]
        for worker in workers:
            worker.ready()
        with ThreadPoolExecutor(8) as pool:
            chats = [pool.submit(chat) for _ in range(8)]
            try:
                eventually(lambda: len(accepted) >= 8)
                for fault in faults:
                    at = chance.randrange(2)
                    old, workers[at], spare = workers[at], spare.ready(), start(SERVE, env)
                    old.process.send_signal(fault)
                    assert old.process.wait(120) == (0 if fault == signal.SIGTERM else -fault)
                    # Attempts are limited, so the runs of one crash end before the next.
                    struck = list(accepted) if fault == signal.SIGKILL else []
                    eventually(lambda struck=struck: all(run.ended for run in struck))
                    count = len(accepted)
                    eventually(lambda count=count: len(accepted) > count)
            finally:
                done.set()
            for each in chats:
                each.result(60)
        payments = payments_in(tmp_path)
        assert set(payments.values()) == {1}
        cut = sum(run.check_stream() for run in accepted)
        in_doubt = sum(run.check_thread(workers[0], payments) for run in accepted)
    print(f"{RESTARTS} faults, {len(accepted)} runs, {cut} replies cut, {in_doubt} calls in doubt")


@pytest.mark.parametrize("command", [SERVE, UVICORN], ids=["serve", "mounted"])
def test_with_sqlite_alone_a_drained_run_goes_on_after_a_restart(tmp_path, start, command):
    old = start(command).ready()
    runs = [Run("/threads/t").start(old, frames) for frames in (3, 1)]
    old.process.terminate()
    old.process.wait(120)
    assert len(payments_in(tmp_path) if (tmp_path / "payments").exists() else ()) < 4
    new = start(command).ready()
    for run in runs:
        run.follow(new)
    for run in runs:
        assert (run.check_stream(), run.check_thread(new, payments_in(tmp_path))) == (0, 0)
    assert "Traceback" not in old.output.read_text() + new.output.read_text()


def test_with_sqlite_alone_a_crashed_run_goes_on_under_new_numbers(tmp_path, start):
    old = start(SERVE).ready()
    runs = [Run("/threads/t").start(old, frames) for frames in (3, 1)]
    old.process.kill()
    old.process.wait(120)
    new = start(SERVE).ready()
    assert new.http.get(f"{runs[0].path}/stream", headers={"last-event-id": "3"}).status_code == 410
    runs[0].frames.clear()
    for run in runs:
        run.follow(new)
    for run in runs:
        run.check_stream()
        run.check_thread(new, payments_in(tmp_path))
