"""Broken connections, lost answers, drains, vanished clients, and joining."""

import socket
from itertools import count

import anyio
import httpx2
import pytest
from client.remote_support import ECHO, HI, Gated, T, echo, served, texts
from in_process import URL, in_process
from support import chain, collect

from anabranch import MessagesState, RunAborted, stream_message
from anabranch.checkpoint import SqliteSaver
from anabranch.client import Refused, Unreachable, connect
from anabranch.server import InMemoryLog, ServerLimits, create_app


def is_start(request):
    return request.method == "POST" and request.url.path.endswith("/stream")


async def test_a_stream_that_breaks_again_and_again_has_no_gap_or_repeat():
    words = [f"é{n} " for n in range(150)]

    async def speak(state):
        async with stream_message() as reply:
            for word in words:
                await reply.text(word)
        return {"messages": [reply.message]}

    class Fragile(httpx2.AsyncByteStream):
        """Breaks after some bytes, in mid-frame or in mid-character."""

        def __init__(self, body):
            self.body, self.chunks, self.room = body, aiter(body), next(sizes)

        def __aiter__(self):
            return self

        async def __anext__(self):
            if self.room < 0:
                raise httpx2.ReadError("reset")
            chunk, room = await anext(self.chunks), self.room
            self.room -= len(chunk)
            return chunk[:room]

        async def aclose(self):
            await self.chunks.aclose()
            await self.body.aclose()

    async def make_fragile(response):
        response.stream = Fragile(response.stream)

    sizes, long = count(1501, 3), {"messages": ["An earlier turn. " * 30]}
    async with served(chain(MessagesState, speak=speak).compile()) as reach:
        await (remote := reach()).ainvoke(long, T)  # so that the second turn builds on it
        reach.http.event_hooks["response"] = [make_fragile]
        async with remote.stream_events(HI, T) as run:
            assert await texts(run) == words
        reach.http.event_hooks["response"] = []
        assert await run.output == (await reach().aget_state(T)).values
        assert sum(map(is_start, reach.wire.requests)) == 2 < len(reach.wire.requests) - 4


@pytest.mark.parametrize("config", [T, None])
async def test_a_lost_answer_to_the_start_starts_nothing_twice(config):
    def lose(request, chunk):
        if is_start(request):
            raise httpx2.ReadError("reset")
        gated.go.set()
        return chunk

    async with served((gated := Gated()).graph) as reach:
        reach.wire.meddle = lose
        async with reach().stream_events(HI, config) as run:
            assert await texts(run) == ["a", "b"]
        reach.wire.meddle = lambda _, chunk: chunk
        again = await reach.http.send(reach.wire.requests[0])  # as a proxy might
    assert (gated.starts, again.status_code) == (1, 409)


@pytest.mark.parametrize("loss", [httpx2.ReadTimeout(""), 502, 503])
async def test_a_start_that_may_have_arrived_is_not_sent_again(loss):
    def answer(request):
        starts.append(is_start(request))
        if is_start(request) and isinstance(loss, Exception):
            raise loss
        return httpx2.Response(loss if is_start(request) else 404, json={"detail": "No."})

    starts, http = [], httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    with pytest.raises(Unreachable, match="not sent again"):
        await connect(URL, "g", http_client=http, reconnect_for=0.05).ainvoke(HI)
    assert sum(starts) == 1


async def test_a_closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(Unreachable, match=f"{url} cannot be reached"):
            await connect(url, "g").ainvoke(HI)


async def test_a_start_that_a_closing_worker_refuses_goes_to_another():
    (closing := create_app({"g": ECHO})).shutdown()
    async with in_process(closing) as (http, wire):
        other = create_app({"g": ECHO})
        wire.meddle = lambda _, chunk: setattr(wire, "app", other) or chunk
        assert len((await connect(URL, "g", http_client=http).ainvoke(HI, T))["messages"]) == 2


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_it_follows_a_drain_to_another_worker(anyio_backend, tmp_path):
    gated = Gated()
    graphs = {"g": chain(MessagesState, first=gated.speak, second=echo).compile()}
    with SqliteSaver(tmp_path / "db") as saver:
        old, new = (create_app(graphs, checkpointer=saver) for _ in range(2))

        async def deploy():
            async with anyio.create_task_group() as group:
                group.start_soon(old.drain)
                await anyio.lowlevel.checkpoint()
                gated.go.set()
            wire.app = new
            async with new.lifespan():
                await done.wait()

        done = anyio.Event()
        async with in_process(old) as (http, wire), anyio.create_task_group() as workers:
            async with connect(URL, "g", http_client=http).stream_events(HI, T) as run:
                first, tokens = await anext(run.tokens), aiter(run.tokens)
                workers.start_soon(deploy)
                heard = [first.text, *(token.text for token in await collect(tokens))]
            done.set()
    assert heard == ["a", "b", "You said: ", "ab"] and gated.starts == 1
    assert [event["event"] for event in await collect(run.lifecycle)] == ["started", "completed"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_only_the_run_of_a_client_that_has_vanished_is_cancelled(anyio_backend):
    kept, lost = Gated(), Gated()
    app = create_app({"kept": kept.graph, "lost": lost.graph}, limits=ServerLimits(max_absence=1))
    async with (
        in_process(app) as (http, _),
        connect(URL, "kept", http_client=http).stream_events(HI, T) as run,
    ):
        await anext(run.tokens)
        body = {"assistant_id": "lost", "key": "k" * 32, "input": HI}
        async with http.stream("POST", f"{URL}/anabranch/v1/threads/u/runs/stream", json=body):
            pass
        await lost.ended.wait()
        kept.go.set()
        assert (await run.output)["messages"][-1].text == "ab"
        lost.go.set()
        assert await connect(URL, "lost", http_client=http).ainvoke(
            HI, {"configurable": {"thread_id": "u"}}
        )
    assert not [
        key for key in await app.state.service.setup.saver.alist_threads() if "lease" in key
    ]


async def test_events_that_the_server_has_let_go_are_an_error():
    def break_once(request, chunk):
        if is_start(request) and b'"b"' in chunk:
            raise httpx2.ReadError("reset")
        return chunk

    async with served((gated := Gated()).graph, log=InMemoryLog(max_run_bytes=2000)) as reach:
        reach.wire.meddle = break_once
        async with reach().stream_events({"messages": ["x" * 1200]}, T) as run:
            await anext(run.tokens)
            gated.go.set()
            with pytest.raises(Unreachable, match="Events of this run are lost"):
                await run.output


STARTS = {
    "/threads/t/runs": {"assistant_id": "g", "input": HI},
    "/ai-sdk/g": {
        "id": "t",
        "resumable": True,
        "messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}],
    },
}


@pytest.mark.parametrize("path", STARTS)
async def test_joining_a_run_of_another_format(path):
    async with (
        served((gated := Gated()).graph) as reach,
        reach.http.stream("POST", URL + path, json=STARTS[path]),
    ):
        found = await reach().ajoin("t")
        async with found.stream_events() as run:
            await anext(run.tokens)
        with pytest.raises(RunAborted):
            await run.output
        assert found.live and not gated.ended.is_set()
        gated.go.set()
        async with (await reach().ajoin("t", found.id)).stream_events() as run:
            assert await texts(run) == ["a", "b"]
            assert len((await run.output)["messages"]) == 2
        times = [event["params"]["timestamp"] for event in await collect(run)]
        assert times == sorted(times)


async def test_what_cannot_be_joined_says_why():
    async with served(ECHO, log=InMemoryLog()) as reach:
        with pytest.raises(Refused, match="has had no run"):
            await reach().ajoin("t")
        await reach.http.post(f"{URL}/threads/t/runs/stream", json=STARTS["/threads/t/runs"])
        with pytest.raises(Refused, match="not resumable"):
            async with (await reach().ajoin("t")).stream_events() as run:
                await run.output
