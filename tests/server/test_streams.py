"""Runs that the app knows of: leaving, joining, stalling and shutting down, under real servers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from itertools import islice
from threading import Event

import anyio
import httpx
import pytest
from serving import SERVERS, Watched, serving, sse_frames
from starlette.applications import Starlette
from starlette.routing import Mount
from support import chain

from anabranch import get_stream_writer
from anabranch.server import InMemoryLog, create_app

either_kind = pytest.mark.parametrize("resumable", [False, True])


class Site:
    """Serves `count`, which halts after its first number, and `flood`, which never ends."""

    def __init__(self, server, stack):
        self.server, self.stack = server, stack
        self.go, self.stopped, self.held_back = Event(), Event(), Event()

    async def count(self, state):
        send = get_stream_writer().send
        try:
            for n in range(state["n"]):
                await send(f"{n:{self.width}}")
                await anyio.lowlevel.checkpoint()
                while not self.go.is_set():
                    await anyio.sleep(0.005)
        finally:
            self.stopped.set()

    async def flood(self, state):
        while True:
            with anyio.move_on_after(0.3) as waited:
                await get_stream_writer().send("x" * 10_000)
            if waited.cancelled_caught:
                self.held_back.set()

    def serve(self, width=1, mounted=False, **options):
        self.width = width
        graphs = {name: chain(node=getattr(self, name)).compile() for name in ("count", "flood")}
        app = create_app(graphs, **options)
        self.app = Watched(Starlette(routes=[Mount("/", app)]) if mounted else app)
        self.running = self.stack.enter_context(ExitStack())
        url = self.running.enter_context(serving(self.app, self.server))
        self.client = self.stack.enter_context(httpx.Client(base_url=url, timeout=20))

    def open(self, *request, **options):
        return self.stack.enter_context(self.client.stream(*request, **options))

    def start(self, resumable, n=3, graph="count"):
        body = {"assistant_id": graph, "input": {"n": n}, "stream_mode": "custom"}
        body |= {"stream_resumable": resumable, "multitask_strategy": "reject"}
        response = self.open("POST", "/threads/t/runs/stream", json=body)
        self.run = response.headers.get("content-location") or self.run
        return response

    def join(self, after=None):
        headers = {} if after is None else {"last-event-id": str(after)}
        return self.open("GET", f"{self.run}/stream", headers=headers)

    def status(self):
        return self.client.get(self.run).json()["status"]


@pytest.fixture(params=SERVERS)
def site(request):
    with ExitStack() as stack:
        yield (site := Site(request.param, stack))
    assert set(site.app.raised) <= {"Cancelled", "CancelledError"}


def events(response):
    return (frame for frame in sse_frames(response) if frame[0] != ":")


def check_whole(frames, n):
    assert [number for _, _, number in frames] == list(range(1, n + 3))
    assert [int(data) for _, data, _ in frames[1:-1]] == list(range(n))
    assert (frames[-1][0], frames[-1][1]["status"]) == ("end", "success")


def test_a_client_that_leaves_cancels_its_run(site):
    site.serve(heartbeat=0.02)  # hypercorn sees a client leave only when it writes
    response = site.start(resumable=False)
    assert list(islice(events(response), 2))[1] == ("custom", "0", 2)
    response.close()
    assert site.app.returned.acquire(timeout=20)
    assert (site.stopped.is_set(), site.status()) == (True, "interrupted")


def test_a_resumable_run_goes_on_alone(site):
    site.serve()
    site.start(resumable=True).close()
    assert site.status() == "running"
    site.go.set()
    assert site.stopped.wait(20)
    check_whole(list(events(site.join())), 3)


def test_many_clients_join_and_reconnect_with_no_gap_and_no_repeat(site):
    def read(per_connection):
        frames = []
        while not frames or frames[-1][0] != "end":
            response = site.join(frames[-1][2] if frames else None)
            frames += islice(events(response), per_connection)
            response.close()
        return frames

    site.serve()
    first = site.start(resumable=True, n=1000)
    with ThreadPoolExecutor(8) as pool:
        readers = pool.map(read, [100, 170, 333, 500, 1001, 1002, 2000])
        site.go.set()
        for frames in readers:
            check_whole(frames, 1000)
    check_whole(list(events(first)), 1000)


def test_an_old_cursor_gets_an_error(site):
    site.serve(log=InMemoryLog(max_run_bytes=2000))
    site.start(resumable=True, n=2000).close()
    site.go.set()
    assert site.stopped.wait(20)
    response = site.join(1)
    assert response.status_code == 410


def test_a_slow_client_delays_no_other(site):
    site.serve(width=20_000)
    slow = [site.start(resumable=True, n=1000), site.join()]
    site.go.set()
    for response in [site.join(), *slow]:
        check_whole(list(events(response)), 1000)


def test_a_stalled_client_holds_its_run_back_but_not_once_it_is_cancelled(site):
    site.serve()
    stalled = site.start(resumable=False, graph="flood")
    assert site.held_back.wait(20)
    site.client.post(f"{site.run}/cancel?wait=1", json={}).raise_for_status()
    assert site.status() == "interrupted"
    again = site.start(resumable=False, graph="flood")
    again.raise_for_status().close()
    frames = list(events(stalled))
    assert (frames[-1][1]["status"], frames[-1][2]) == ("interrupted", len(frames))


@either_kind
def test_a_busy_thread_refuses_a_second_run(site, resumable):
    site.serve()
    first = site.start(resumable)
    assert site.start(resumable).status_code == 409
    site.go.set()
    check_whole(list(events(first)), 3)


def test_a_joined_stream_has_heartbeats(site):
    site.serve(heartbeat=0.01)
    site.start(resumable=True)
    assert [event for event, _, _ in islice(sse_frames(site.join(1)), 5)].count(":") >= 4
    site.go.set()


@either_kind
@pytest.mark.parametrize("mounted", [False, True])
def test_shutdown_ends_each_stream_as_cancelled(site, resumable, mounted):
    site.serve(mounted=mounted)
    streams = [events(site.start(resumable)), *([events(site.join())] if resumable else [])]
    for stream in streams:
        assert list(islice(stream, 2))[1] == ("custom", "0", 2)
    site.running.close()
    for stream in streams:
        assert [(name, data["status"], n) for name, data, n in stream] == [
            ("end", "interrupted", 3)
        ]


def test_a_log_that_fails_ends_the_stream_with_an_error(site):
    class Failing(InMemoryLog):
        @asynccontextmanager
        async def open(self, run):
            async def finish(status, frames):
                raise ConnectionError("secret")

            async with super().open(run) as writer:
                writer.finish = finish
                yield writer

    site.serve(log=Failing())
    response = site.start(resumable=True)
    site.go.set()
    frames = list(events(response))
    assert (frames[-1][1]["status"], site.status()) == ("error", "error")
    assert "secret" not in str(frames)


def test_no_frame_follows_those_that_a_log_has_lost(site):
    class Failing(InMemoryLog):
        @asynccontextmanager
        async def open(self, run):
            async def append(frames):
                if not site.go.is_set() or "lost" in seen:
                    return await keep(frames)
                seen.append("lost")
                while not site.stopped.is_set():  # the node emits the rest meanwhile
                    await anyio.lowlevel.checkpoint()
                raise ConnectionError

            async with super().open(run) as writer:
                seen, keep, writer.append = [], writer.append, append
                yield writer

    site.serve(log=Failing())
    frames = events(site.start(resumable=True, n=200))
    assert [name for name, *_ in islice(frames, 2)] == ["metadata", "custom"]
    site.go.set()
    assert [name for name, *_ in frames] == ["error", "end"]
