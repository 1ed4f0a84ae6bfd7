"""Worker processes on shared stores, and a client's view of their runs."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from uuid import uuid4

import httpx
from serving import sse_frames

WORKER_TIMEOUT = 2
SERVE = ["anabranch", "serve", "agents:graph", "--port=0", "--grace=1"]
SERVE += [f"--worker-timeout={WORKER_TIMEOUT}"]
HYPERCORN = ["hypercorn", "agents:app()", "-k", "trio", "--workers=0", "--bind=127.0.0.1:0"]


def eventually(check):
    """For what another process does in its own time."""
    deadline = time.monotonic() + 120
    while not (result := check()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


class Worker:
    def __init__(self, name, folder, env, command=SERVE):
        self.output = folder / f"{name}-{uuid4()}.log"
        paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = {**os.environ, **env, "WORKER": name, "PYTHONPATH": os.pathsep.join(paths)}
        with self.output.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *command], cwd=folder, env=env, stdout=output, stderr=output
            )
        self.http = httpx.Client(trust_env=False, timeout=20)

    def ready(self):
        def address():
            assert self.process.poll() is None, self.output.read_text()
            return re.search(r"(?:Serving graph at|[Rr]unning on) (\S+)\s", self.output.read_text())

        self.http.base_url = eventually(address)[1]
        return self

    def close(self):
        self.process.kill()
        self.process.wait()
        self.http.close()


class Thread:
    """Its run counts aloud until `release()`."""

    def __init__(self, folder):
        self.path = f"/threads/{uuid4()}"
        self._gate = folder / str(uuid4())
        self.run = None

    def release(self):
        self._gate.touch()

    def body(self, *, held=False, **fields):
        config = {"configurable": {"gate": str(self._gate)} if held else {}}
        body = {"assistant_id": "graph", "stream_mode": "custom", "stream_resumable": True}
        return {**body, "input": {"steps": []}, "config": config, **fields}

    @contextmanager
    def started(self, worker, **fields):
        body = self.body(held=True, **fields)
        with worker.http.stream("POST", f"{self.path}/runs/stream", json=body) as reply:
            assert reply.status_code == 200, reply.read()
            self.run = reply.headers["content-location"]
            yield Stream(reply).until_count(1)

    @contextmanager
    def joined(self, worker, after=0):
        headers = {"last-event-id": str(after)}
        with worker.http.stream("GET", f"{self.run}/stream", headers=headers) as reply:
            assert reply.status_code == 200, reply.read()
            yield Stream(reply)

    def post(self, worker, **fields):
        return worker.http.post(f"{self.path}/runs/stream", json=self.body(**fields))

    def steps(self, worker):
        return worker.http.get(f"{self.path}/state").json()["values"]["steps"]

    def history(self, worker):
        return worker.http.post(f"{self.path}/history", json={}).json()


class Stream:
    def __init__(self, reply):
        self.frames = []
        self._coming = (frame for frame in sse_frames(reply) if frame[0] != ":")

    def until_count(self, number):
        while not self.frames or self.frames[-1][:2] != ("custom", number):
            self.frames.append(next(self._coming))
        return self

    def ending(self):
        """Reads the rest. Gives the error's name if there is one, or else the status."""
        self.frames += self._coming
        counted = [data for event, data, _ in self.frames if event == "custom"]
        ids = [number for *_, number in self.frames if number is not None]
        for numbers in (counted, ids):
            assert [b - a for a, b in pairwise(numbers)] == [1] * (len(numbers) - 1)
        (before, error, _), (event, end, _) = self.frames[-2:]
        assert event == "end"
        return error["error"] if before == "error" else end["status"]
