"""The app's guards, called in process: the peers and hosts here are only ASGI fields."""

import json
import operator
from contextlib import asynccontextmanager
from typing import Annotated, TypedDict

import anyio
import chat_graphs
import httpx
import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph import graph as lg
from langgraph import types as lg_types
from pydantic import BaseModel
from serving import serving

import anabranch
from anabranch import redact
from anabranch.integrations.langgraph import from_langgraph
from anabranch.server import InMemoryLog, ServerLimits, create_app
from anabranch.server._formats.langgraph import MODES

JSON = {"content-type": "application/json"}
ENGINES = pytest.mark.parametrize("engine", ["ours", "bridged"])


class Input(TypedDict, total=False):
    text: str


class Output(TypedDict, total=False):
    text: str
    seen: dict


def build(engine="ours", transformers=None):
    ours = engine == "ours"
    module, ask = (anabranch, anabranch.interrupt) if ours else (lg, lg_types.interrupt)

    class In(TypedDict, total=False):
        text: str
        messages: Annotated[list, module.add_messages]

    class State(In, total=False):
        seen: dict
        private: str

    async def work(state, config):
        if state["text"] == "fail":
            raise RuntimeError("the password is hunter2")
        text = ask("Send sk-123?") if state["text"] == "ask" else state["text"]
        keys = ("identity", "thread_id", "model")
        seen = {key: config["configurable"].get(key) for key in keys}
        seen["limit"] = config["recursion_limit"]
        return {"text": f"{text} sk-123", "private": "hunter2", "seen": seen}

    builder = module.StateGraph(State, input_schema=In, output_schema=Output)
    builder.add_node("work", work)
    builder.add_edge(module.START, "work")
    if ours:
        return builder.compile(stream_transformers=transformers)
    return from_langgraph(builder.compile(), transformers)


def client(app, peer="127.0.0.1", **options):
    transport = httpx.ASGITransport(app, client=(peer, 1), raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://localhost", **options)


def run(http, text=None, thread="t", graph="g", headers=None, **body):
    body = {"assistant_id": graph, "input": text and {"text": text}, **body}
    path = f"/threads/{thread}/runs/stream" if thread else "/runs/stream"
    return http.post(path, json=body, headers=headers)


async def values(http, thread="t", headers=None):
    return (await http.get(f"/threads/{thread}/state", headers=headers)).json()["values"]


def by_header(request):
    return request.headers.get("x-user")


KEY = {"api_key": "k"}
PAGE = "https://page.example"


@pytest.mark.parametrize(
    ("options", "peer", "headers", "status"),
    [
        ({}, "127.0.0.1", {}, 200),
        ({}, "::ffff:127.0.0.1", {"host": "[::1]:80"}, 200),
        ({}, "192.0.2.1", {}, 403),
        ({}, "127.0.0.1", {"x-forwarded-for": "127.0.0.1, 192.0.2.1"}, 403),
        ({}, "127.0.0.1", {"forwarded": "for=192.0.2.1"}, 403),
        ({}, "127.0.0.1", {"host": "localhost.example"}, 400),
        ({"allowed_hosts": ["api.example"]}, "127.0.0.1", {"host": "API.example:8"}, 200),
        ({}, "127.0.0.1", {"origin": "http://localhost"}, 200),
        ({}, "127.0.0.1", {"origin": "http://localhost:3000"}, 403),
        ({}, "127.0.0.1", {"origin": "null"}, 403),
        (KEY, "127.0.0.1", {}, 401),
        (KEY, "192.0.2.1", {"x-api-key": b"\xe9"}, 401),
        (KEY, "192.0.2.1", {"x-api-key": "k"}, 200),
        (KEY, "192.0.2.1", {"authorization": "bearer k"}, 200),
        ({"authenticate": by_header}, "192.0.2.1", {"x-user": "ada"}, 200),
        ({"authenticate": by_header}, "127.0.0.1", {"x-user": ""}, 401),
        ({"authenticate": by_header, **KEY}, "127.0.0.1", {"x-user": "ada"}, 401),
        ({"authenticate": lambda request: True}, "127.0.0.1", {}, 500),
    ],
)
async def test_who_gets_in(options, peer, headers, status):
    async with client(create_app({}, **options), peer) as http:
        assert (await http.get("/info", headers=headers)).status_code == status


async def test_an_allowed_origin_gets_cors():
    app = create_app({"g": build()}, allowed_origins=[PAGE], **KEY)
    async with client(app, headers={"origin": PAGE}) as http:
        asked = await http.options("/threads", headers={"access-control-request-method": "POST"})
        ran = await run(http, "hi", headers={"x-api-key": "k"})
    assert (asked.status_code, asked.headers["access-control-allow-origin"]) == (200, PAGE)
    assert ran.headers["access-control-expose-headers"] == "Location, Content-Location"


@pytest.mark.parametrize(
    "options", [{"api_key": ""}, {"allowed_hosts": "a"}, {"allowed_origins": [PAGE + "/"]}]
)
def test_a_mistaken_guard_is_refused(options):
    with pytest.raises((TypeError, ValueError), match=r"API key|allowed"):
        create_app({}, **options)


@pytest.fixture(scope="module")
def small_server():
    with serving(create_app({}, limits=ServerLimits(max_body_bytes=100_000))) as url:
        yield url


@pytest.mark.parametrize(
    ("content", "headers", "status"),
    [
        ("{}", {"content-type": "text/plain"}, 415),
        ("{}", {}, 415),
        ("{", JSON, 400),
        ('{"a": NaN}', JSON, 400),
        ('{"a": "\\ud800"}', JSON, 400),
        ("[]", JSON, 422),
        ('{"a":' * 64 + "1" + "}" * 64, JSON, 200),
        ('{"a":' * 65 + "1" + "}" * 65, JSON, 422),
        ("[" * 100_000, JSON, 422),
        (" " * 100_001, JSON, 413),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bodies(small_server, content, headers, status):
    for sent in (content, iter([content.encode()])):  # with its length announced, and without
        reply = httpx.post(
            f"{small_server}/threads", content=sent, headers=headers, trust_env=False
        )
        assert reply.status_code == status


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"a": [[]] * 9}, 200),
        ({"a": [[]] * 10}, 422),
        ({"a": [[1, 2]] * 3, "b": 1}, 422),
        ({"arguments": json.dumps([0] * 9)}, 422),
    ],
)
async def test_the_values_in_a_body_are_counted(body, status):
    async with client(create_app({"g": build()}, limits=ServerLimits(max_values=10))) as http:
        reply = await http.post("/threads", json=body)
    assert reply.status_code == status
    assert ("more than 10 values" in reply.text) == (status == 422)


@ENGINES
async def test_bad_requests_change_nothing(engine):
    refused = [
        ({"input": {"private": "x"}}, 422),
        ({"input": {"text": "x", "messages": [{"role": "nobody"}]}}, 422),
        ({"input": {"text": "x", "messages": [5]}}, 422),
        ({"command": {"update": {"private": "x"}}}, 422),
        ({"command": {"goto": "work"}}, 422),
        ({"command": {"resume": {"0" * 32: 1}}}, 422),
        ({"text": "x", "config": {"recursion_limit": "9"}}, 422),
        ({"text": "x", "config": {"configurable": []}}, 422),
        ({"text": "x", "checkpoint_id": "none"}, 404),
        ({"text": "x", "graph": "none"}, 404),
        ({"text": "x", "graph": "other"}, 409),
        ({"thread": "new", "command": {"resume": 1}}, 422),
        ({"thread": None}, 422),
    ]
    async with client(create_app({"g": build(engine), "other": build()})) as http:
        await run(http, "ask")
        before = (await http.get("/threads/t/state")).json()
        for body, status in refused:
            assert (await run(http, **body)).status_code == status, body
        assert (await http.get("/threads/t/state")).json() == before
        assert (await http.get("/threads/new")).status_code == 404
        await run(http, command={"resume": "yes"})
        assert (await values(http))["text"] == "yes sk-123"
        assert (await run(http, command={"resume": "again"})).status_code == 409


@pytest.mark.parametrize("bad", [{"count": "x"}, {"items": 5}])
async def test_bad_values_do_not_spoil_a_bridged_thread(bad):
    class Model(BaseModel):
        count: int = 0
        items: Annotated[list, operator.add] = []

    graph = lg.StateGraph(Model).add_node("a", lambda state: {}).add_edge(lg.START, "a").compile()
    async with client(create_app({"g": graph})) as http:
        await run(http, input={"count": 1, "items": [1]})
        assert (await run(http, input=bad)).status_code == 422
        await run(http, input={"items": [2]})
        assert await values(http) == {"count": 1, "items": [1, 2]}


@ENGINES
@pytest.mark.parametrize(("asked", "limit"), [(5, 5), (10**9, 50), (None, 50)])
async def test_config_cannot_raise_limits_or_set_reserved_keys(engine, asked, limit):
    limits = ServerLimits(recursion_limit=50)
    app = create_app({"g": build(engine)}, authenticate=by_header, limits=limits)
    configurable = {"identity": "bob", "thread_id": "thread/bob/t", "model": "small"}
    async with client(app, headers={"x-user": "ada"}) as http:
        await run(http, "hi", config={"recursion_limit": asked, "configurable": configurable})
        seen = (await values(http))["seen"]
    assert seen == {
        "identity": "ada",
        "thread_id": "thread/ada/t",
        "model": "small",
        "limit": limit,
    }


@ENGINES
@pytest.mark.parametrize("given_to", ["graph", "app"])
@pytest.mark.parametrize("text", ["hi", "ask", "fail"])
async def test_no_endpoint_shows_secrets(engine, given_to, text):
    filters = {given_to: [redact(r"sk-\d+")]}
    graph = build(engine, filters.get("graph"))
    modes = ["values", "updates", "tasks", "checkpoints", "debug"]
    async with client(create_app({"g": graph}, transformers=filters.get("app", ()))) as http:
        replies = [
            await run(http, text, stream_mode=modes),
            await http.get("/threads/t"),
            await http.get("/threads/t/state"),
            await http.post("/threads/t/history", json={}),
            await http.post("/threads/search", json={}),
        ]
    for reply in replies:
        assert reply.status_code == 200
        assert "hunter2" not in reply.text
        assert "sk-123" not in reply.text
        assert text == "fail" or "[REDACTED]" in reply.text


CRASH = {
    "/threads/t/runs/stream": {
        "assistant_id": "g",
        "input": {"messages": ["crash"]},
        "stream_mode": list(MODES),
        "stream_subgraphs": True,
    },
    "/ag-ui/g": {
        "threadId": "t",
        "runId": "r",
        "messages": [{"id": "m", "role": "user", "content": "crash"}],
    },
    "/ai-sdk/g": {
        "id": "t",
        "messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "crash"}]}],
    },
}


@ENGINES
@pytest.mark.parametrize("path", CRASH)
async def test_only_the_model_sees_a_tools_exception(engine, path):
    graph = getattr(chat_graphs, engine)()
    async with client(create_app({"g": graph})) as http:
        replies = [
            await http.post(path, json=CRASH[path]),
            await http.get("/threads/t/state"),
            await http.post("/threads/t/history", json={}),
            await http.post("/threads/search", json={}),
        ]
    for reply in replies:
        assert "It failed on the server" in reply.text
        assert "secret" not in reply.text
    stored = await graph.aget_state({"configurable": {"thread_id": "thread//t"}})
    assert "secret" in stored.values["messages"][2].text


@pytest.mark.parametrize("path", CRASH)
async def test_an_error_that_a_tool_returns_is_shown(path):
    def refund():
        """Declines."""
        return anabranch.Message("tool", "Too late for a refund.", status="error")

    asked = anabranch.Message("ai", tool_calls=[{"id": "c", "name": "refund", "args": {}}])
    builder = anabranch.StateGraph(anabranch.MessagesState).add_node(anabranch.ToolNode([refund]))
    builder.add_node("model", lambda _: {"messages": [asked]}).add_edge("model", "tools")
    async with client(
        create_app({"g": builder.add_edge(anabranch.START, "model").compile()})
    ) as http:
        for reply in (await http.post(path, json=CRASH[path]), await http.get("/threads/t/state")):
            assert "Too late for a refund." in reply.text
            assert "It failed on the server" not in reply.text


@pytest.mark.parametrize("path", CRASH)
async def test_a_tools_exception_is_hidden_wherever_its_message_is(path):
    class State(anabranch.MessagesState):
        kept: dict

    class Loose(BaseModel, extra="allow"):
        pass

    fields = {"content": "secret", "tool_call_id": "c", "status": "error"}
    failed = [
        anabranch.Message("tool", **fields),
        ToolMessage(**fields),
        {"role": "tool", **fields},
    ]

    noted = anabranch.Message("ai", metadata={"after": failed})

    def ask(state):
        anabranch.get_stream_writer()([*failed, Loose(undeclared=failed), noted])
        anabranch.interrupt({"after": failed})

    builder = anabranch.StateGraph(State).add_node("keep", lambda _: {"kept": {"a": failed[::2]}})
    builder.add_node(ask).add_edge(anabranch.START, "keep").add_edge("keep", "ask")
    async with client(create_app({"g": builder.compile()})) as http:
        for reply in (await http.post(path, json=CRASH[path]), await http.get("/threads/t")):
            assert "after" in reply.text
            assert "secret" not in reply.text


@asynccontextmanager
async def held(**options):
    """An app whose run on thread `t` waits for `release`."""
    entered, release, answered, replies = anyio.Event(), anyio.Event(), anyio.Event(), []

    async def hold(state):
        if state["text"] == "hold":
            entered.set()
            await release.wait()
        return {"text": state["text"] + " done"}

    async def first():
        replies.append(await run(http, "hold", stream_resumable=True))
        answered.set()

    async def reply():
        await answered.wait()
        return replies[0]

    graph = anabranch.StateGraph(Input).add_node(hold).add_edge(anabranch.START, "hold").compile()
    app = create_app({"g": graph}, **options)
    async with client(app, headers={"x-user": "ada"}) as http, anyio.create_task_group() as group:
        group.start_soon(first)
        await entered.wait()
        yield app, http, release, reply
        release.set()


@pytest.mark.parametrize(("limit", "for_bob"), [("max_runs", 429), ("max_runs_per_identity", 200)])
async def test_runs_at_once_are_limited(limit, for_bob):
    async def authenticate(request):
        return by_header(request)

    options = {"limits": ServerLimits(**{limit: 1}), "authenticate": authenticate}
    async with held(**options) as (_, http, release, reply):
        assert (await run(http, "x", "u")).status_code == 429
        assert (await run(http, "x", headers={"x-user": "bob"})).status_code == for_bob
        release.set()
        await reply()
        assert (await run(http, "x", "u")).status_code == 200


async def test_joins_at_once_are_limited():
    log, statuses = InMemoryLog(), []

    async def join():
        run_id = (await log.latest("thread//t")).run_id
        statuses.append((await http.get(f"/threads/t/runs/{run_id}/stream")).status_code)

    async with held(log=log, limits=ServerLimits(max_joins=1)) as (_, http, release, _):
        async with anyio.create_task_group() as group:
            group.start_soon(join)
            await anyio.wait_all_tasks_blocked()
            await join()
            release.set()
        await join()
    assert statuses == [429, 200, 200]


@pytest.mark.parametrize("path", ["/threads/search", "/threads/t/history"])
async def test_a_page_is_limited(path):
    async with client(create_app({"g": build()}, limits=ServerLimits(max_page=2))) as http:
        for thread in "tuv":
            await run(http, "hi", thread)
        assert len((await http.post(path, json={"limit": 2})).json()) == 2
        assert len((await http.post(path, json={})).json()) == 2
        for limit in (3, -1):
            assert (await http.post(path, json={"limit": limit})).status_code == 422


async def test_a_busy_thread_rejects_queues_or_is_interrupted():
    statuses = []

    async def queued(text):
        statuses.append((await run(http, text)).status_code)

    async with held() as (_, http, release, _), anyio.create_task_group() as group:
        assert (await run(http, "x", multitask_strategy="reject")).status_code == 409
        assert (await http.delete("/threads/t")).status_code == 409
        for text in "abc":
            group.start_soon(queued, text)
            await anyio.wait_all_tasks_blocked()
        release.set()
    assert statuses == [200] * 3
    async with held() as (_, http, _, _):
        await run(http, "x", multitask_strategy="interrupt")
        assert await values(http) == {"text": "x done"}


async def test_shutdown_cancels_runs_and_refuses_new_ones():
    async with held() as (app, http, _, reply):
        app.shutdown()
        assert (await run(http, "x", "u")).status_code == 503
        ended = await http.get((await reply()).headers["content-location"])
    assert json.loads(ended.text)["status"] == "interrupted"


@ENGINES
async def test_a_private_key_beside_an_input_is_left_out(engine):
    async with client(create_app({"g": build(engine)})) as http:
        sent = {"text": "x", "private": "forged", "context": {}}
        stream = await run(http, input=sent, stream_mode=["values", "debug"])
        assert (await values(http))["text"] == "x sk-123"
    assert "forged" not in stream.text


@ENGINES
@pytest.mark.parametrize("logged", [False, True])
async def test_filters_reach_langchains_fields_in_every_mode(engine, logged):
    def reply(state):
        kept = {"additional_kwargs": {"key": "sk-123"}, "response_metadata": {"key": "sk-123"}}
        result = ToolMessage("t", tool_call_id="c", artifact={"key": "sk-123"})
        return {"messages": [AIMessage("a", **kept), result]}

    module = anabranch if engine == "ours" else lg
    builder = module.StateGraph(module.MessagesState).add_node(reply).add_edge("__start__", "reply")
    app = create_app({"g": builder.compile()}, transformers=[redact(r"sk-\w+")])
    async with client(app) as http:
        options = {"stream_mode": MODES, "stream_resumable": logged}
        stream = await run(http, input={"messages": ["hi"]}, **options)
        history = await http.post("/threads/t/history")
    for text in (stream.text, history.text):
        assert "sk-123" not in text
        assert '"artifact":{"key":"[REDACTED]"}' in text
