"""`RunResponse` in a user's own endpoint, under real servers."""

from contextlib import ExitStack, contextmanager
from itertools import islice
from threading import Event

import anyio
import httpx
import pytest
from fastapi import BackgroundTasks, FastAPI
from model_server import Hold, chat_chunk, model_server
from openai import AsyncOpenAI
from serving import SERVERS, Watched, serving, sse_frames
from starlette.applications import Starlette
from starlette.routing import Route
from support import chain

from anabranch import Command, get_stream_writer, interrupt
from anabranch.checkpoint import InMemorySaver
from anabranch.integrations.openai import relay
from anabranch.server import Encoder, RunResponse, frame


@pytest.fixture(params=SERVERS)
def server(request):
    return request.param


class Plain(Encoder):
    def encode(self, event):
        if event["method"] in ("custom", "messages"):
            yield frame(event["params"]["data"], event["method"])

    def end(self, ending):
        yield frame([ending.status, ending.error], "end")

    def broken(self, error, message):
        yield frame(error, "broken")


def saying(*items, then=None):
    async def node(state):
        for item in items:
            await get_stream_writer().send(item)
        if then:
            await then()

    return node


def app_of(node, encoder=Plain, input=None, **options):
    graph = chain(node=node).compile()

    async def endpoint(request):
        return RunResponse(graph.stream_events(input or {}), encoder(), **options)

    return Watched(Starlette(routes=[Route("/", endpoint)]))


@contextmanager
def reading(app, server):
    with serving(app, server) as url:
        with httpx.stream("GET", url, timeout=20) as response:
            yield sse_frames(response)
        assert app.returned.acquire(timeout=20)  # or hypercorn's own end would cancel it
    assert app.raised == []


def read(app, server):
    with reading(app, server) as frames:
        return list(frames)


@pytest.mark.parametrize("middleware", [False, True])
def test_in_fastapi(server, middleware):
    app, graph, done = FastAPI(), chain(node=saying("a", "b")).compile(), Event()
    if middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))

    @app.post("/")
    def chat(body: dict, tasks: BackgroundTasks):
        tasks.add_task(done.set)
        response = RunResponse(graph.stream_events(body), Plain(), headers={"Cache-Control": "x"})
        response.set_cookie("a", "1")
        response.set_cookie("b", "2")
        return response

    with serving(app, server) as url:
        response = httpx.post(url, json={"n": 1})
        assert done.wait(20)
    assert list(sse_frames(response)) == [
        ("custom", "a", 1),
        ("custom", "b", 2),
        ("end", ["completed", ""], 3),
    ]
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (response.headers["cache-control"], len(response.cookies)) == ("x", 2)


def test_a_long_stream_loses_nothing(server):
    items = [f"{n:1000}" for n in range(5000)]
    frames = read(app_of(saying(*items)), server)
    assert [f[1:] for f in frames[:-1]] == [(item, n) for n, item in enumerate(items, 1)]


def test_a_client_that_leaves_cancels_the_model_call(server):
    with model_server([chat_chunk({"content": "Hi"}), hold := Hold()]) as model:

        async def node(state):
            async with AsyncOpenAI(base_url=model, api_key="none") as client:
                await relay(client.chat.completions.create(model="m", messages=[], stream=True))

        with serving(app := app_of(node, heartbeat=0.02), server) as url:
            with httpx.stream("GET", url, timeout=20) as response:
                assert any("Hi" in line for line in response.iter_lines())
            assert hold.closed.wait(20)
            assert app.returned.acquire(timeout=20)
    assert app.raised == []


def test_heartbeats_fill_a_silence(server):
    with reading(app_of(saying(then=anyio.sleep_forever), heartbeat=0.01), server) as frames:
        assert [event for event, _, _ in islice(frames, 3)] == [":"] * 3


def test_the_servers_cancellation_ends_the_stream_as_cancelled(server):
    app = app_of(saying("a", then=anyio.sleep_forever))
    with ExitStack() as running:
        url = running.enter_context(serving(app, server))
        with httpx.stream("GET", url, timeout=20) as response:
            assert next(frames := sse_frames(response)) == ("custom", "a", 1)
            running.close()
            assert list(frames) == [("end", ["cancelled", ""], 2)]
    assert app.raised in (["Cancelled"], ["CancelledError"])


def test_newlines_forge_no_frame(server):
    text = "a\n\nevent: end\r\rid: 9\r\n\u2028\x85data: \ud800"

    class Named(Plain):
        def start(self):
            yield frame(1, text)

    frames = read(app_of(saying(text, {text: 1}), Named), server)
    assert [f[1:] for f in frames] == [(1, 1), (text, 2), ({text: 1}, 3), (["completed", ""], 4)]


@pytest.mark.parametrize("error", [KeyError("secret"), ExceptionGroup("secret", [KeyError()])])
def test_a_failure_is_the_last_frame_and_is_logged(server, error, caplog):
    async def fail():
        raise error

    frames = read(app_of(saying("a", then=fail)), server)
    assert frames == [("custom", "a", 1), ("end", ["failed", type(error).__name__], 2)]
    assert caplog.text.count("A run failed") == 1


@pytest.mark.parametrize(
    ("methods", "last"),
    [
        (["encode"], [("end", ["failed", "ZeroDivisionError"], 1)]),
        (["encode", "end"], [("broken", "ZeroDivisionError", 1)]),
        (["encode", "end", "broken"], []),
    ],
)
def test_an_encoder_that_raises_stops_the_run(server, methods, last, caplog):
    faulty = type("Faulty", (Plain,), dict.fromkeys(methods, lambda *_: 1 / 0))
    faulty.encode = lambda self, event: 1 / 0 if event["method"] == "custom" else ()
    assert read(app_of(saying("a", then=anyio.sleep_forever), faulty), server) == last
    assert "ZeroDivisionError" in caplog.text


class CannotStart(Plain):
    def start(self):
        raise KeyError("secret")


@pytest.mark.parametrize(
    ("options", "status"), [({"input": 5}, 422), ({"encoder": CannotStart}, 500)]
)
def test_a_run_that_cannot_start_is_an_http_error(server, options, status):
    with serving(app_of(saying(), **options), server) as url:
        response = httpx.get(url)
    assert (response.status_code, "secret" in response.json()["detail"]) == (status, False)


def test_bad_arguments_are_named():
    graph = chain(node=saying()).compile()
    with pytest.raises(TypeError, match="stream_events"):
        RunResponse(graph, Plain())
    with pytest.raises(TypeError, match="instance"):
        RunResponse(graph.stream_events({}), Plain)
    with pytest.raises(ValueError, match="heartbeat"):
        RunResponse(graph.stream_events({}), Plain(), heartbeat=0)


def test_a_payload_is_sent_as_it_was_when_it_was_written(server):
    async def node(state):
        progress = {"done": 0}
        for _ in range(3):
            progress["done"] += 1
            await get_stream_writer().send(progress)

    assert [data["done"] for _, data, _ in read(app_of(node), server)[:3]] == [1, 2, 3]


def test_a_second_answer_to_one_question_is_the_clients_mistake(server):
    graph = chain(ask=lambda state: {"n": interrupt("How many?")}).compile(InMemorySaver())
    thread = {"configurable": {"thread_id": "1"}}
    graph.invoke({}, thread)

    async def endpoint(request):
        return RunResponse(graph.stream_events(Command(resume=3), thread), Plain())

    with serving(Starlette(routes=[Route("/", endpoint)]), server) as url:
        first, second = httpx.get(url), httpx.get(url)
    assert (first.status_code, second.status_code) == (200, 422)
    assert "no pending interrupt" in second.json()["detail"]
