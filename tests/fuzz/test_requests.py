"""No request gets a 5xx, hangs, or spoils its thread. The app is called in process, over ASGI.

Seeded and quick. Set ANABRANCH_FUZZ_SECONDS to search afresh, for that long in all.
"""

import json
import operator
import os
import time
import tracemalloc
from copy import deepcopy
from functools import partial
from typing import Annotated, NamedTuple, TypedDict

import anyio
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langgraph import graph as lg
from langgraph import types as lg_types
from langgraph.store.memory import InMemoryStore

import anabranch
from anabranch.server import create_app

SECONDS = float(os.environ.get("ANABRANCH_FUZZ_SECONDS", 0))
SETUPS = [("ours", "asyncio"), ("ours", "trio"), ("bridged", "asyncio")]
MOST_BYTES, PATIENCE = 16 * 2**20, 20
HEADERS = {"host": "localhost", "content-type": "application/json"}


def build(module, ask):
    class Input(TypedDict, total=False):
        messages: Annotated[list, module.add_messages]
        notes: Annotated[list, operator.add]
        free: object

    class State(Input, total=False):
        private: str

    async def reply(state):
        return {"messages": [{"role": "ai", "content": "Hello."}]}

    async def confirm(state):
        return {"free": ask("Sure?")} if state.get("free") == "ask" else {}

    builder = module.StateGraph(State, input_schema=Input).add_node(reply).add_node(confirm)
    return builder.add_edge(module.START, "reply").add_edge("reply", "confirm").compile()


GRAPHS = {"ours": build(anabranch, anabranch.interrupt), "bridged": build(lg, lg_types.interrupt)}


class Request(NamedTuple):
    """In any part of it, `$RUN`, `$CHECKPOINT` and `$QUESTION` stand for those of thread `t`."""

    method: str
    path: str
    body: object = b""
    query: bytes = b""
    headers: tuple = ()


post, get = partial(Request, "POST"), partial(Request, "GET")


def run_with(thread="/threads/t", **body):
    return post(f"{thread}/runs/stream", {"assistant_id": "g", **body})


def ag_ui(*messages, thread="t", **body):
    return post("/ag-ui/g", {"threadId": thread, "runId": "r", "messages": [*messages], **body})


def ai_sdk(*messages, thread="t", **body):
    return post("/ai-sdk/g", {"id": thread, "messages": [*messages], **body})


def said(message_id):
    """A user's message in all three formats."""
    parts = [{"type": "text", "text": "Hi"}]
    return {"id": message_id, "role": "user", "content": "Hi", "parts": parts}


def called(arguments):
    call = {"id": "c", "function": {"name": "f", "arguments": arguments}}
    return {"id": "a", "role": "assistant", "toolCalls": [call], "subagentRunId": None}


def completions(arguments):
    """A run whose input has a call in the Chat Completions form."""
    message = {"role": "ai", "content": "", "tool_calls": called(arguments)["toolCalls"]}
    return run_with(input={"messages": [message]})


CONFIG = {
    "configurable": {"model": "small"},
    "metadata": {"a": 1},
    "tags": ["x"],
    "recursion_limit": 9,
    "max_concurrency": 2,
}
OPTIONS = {"resumable": True, "config": CONFIG}
VALUES = {"notes": ["n"], "free": {"a": [1]}}
CHAT = [
    {"role": "user", "id": "u", "name": "ada", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "ai", "content": "", "tool_calls": [{"id": "c", "name": "f", "args": {"a": 1}}]},
    {"role": "tool", "id": "o", "content": "x", "tool_call_id": "c", "status": "success"},
]
AT = {"checkpoint_id": "$CHECKPOINT", "checkpoint_ns": ""}
MODES = ["values", "updates", "messages-tuple", "tasks", "checkpoints", "debug", "lifecycle"]
RESULT = {"id": "o", "role": "tool", "toolCallId": "c", "content": [{"type": "text", "text": "x"}]}
TOOL = {"type": "tool-f", "toolCallId": "c", "input": {"a": 1}, "callProviderMetadata": {}}
APPROVAL = {"state": "approval-responded", "approval": {"id": "$QUESTION", "approved": True}}
TURN = [{"type": "step-start"}, {**TOOL, "state": "output-available", "output": [1]}]
RUN = {"assistant_id": "g", "input": VALUES, "config": CONFIG}
ITEM = {"namespace": ["n"], "key": "k"}

OURS, KEY = "/anabranch/v1", {"key": "k" * 32}
WANTED = b"modes=messages,updates,tasks,checkpoints,debug&held=0,1"

WITH_BODIES = [
    run_with(input={"messages": CHAT, **VALUES}, stream_mode=MODES),
    run_with("/threads/new", input={"messages": CHAT}, stream_mode=MODES),
    run_with("", input=VALUES, config=CONFIG, metadata={"b": 2}, stream_subgraphs=True),
    run_with(input=VALUES, config=CONFIG, checkpoint=AT, stream_resumable=True),
    run_with(command={"resume": "yes", "update": VALUES, "goto": "__end__"}),
    run_with(command={"resume": {"$QUESTION": [1]}}, checkpoint_id="$CHECKPOINT"),
    run_with(command={"update": {"messages": CHAT}}),
    completions('{"a": 1}'),
    run_with(multitask_strategy="enqueue", on_disconnect="continue", if_not_exists="reject"),
    post("/threads", {"thread_id": "new", "metadata": {"a": 1}, "if_exists": "raise"}),
    post("/threads/search", {"metadata": {"graph_id": "g"}, "limit": 5, "offset": 0}),
    post("/threads/t/history", {"limit": 5, "before": {"configurable": AT}}),
    post("/threads/t/state/checkpoint", {"checkpoint": AT}),
    ag_ui(said("m"), called('{"a": 1}'), RESULT, thread="new", state=VALUES, tools=[{"name": "f"}]),
    ag_ui(said("m"), said("n"), state=VALUES, forwardedProps=OPTIONS),
    ag_ui(said("m"), resume=[{"interruptId": "$QUESTION", "status": "resolved", "payload": 1}]),
    ai_sdk(said("m"), {"id": "a", "role": "assistant", "parts": TURN}, said("n"), thread="new"),
    ai_sdk(said("m"), trigger="regenerate-message", state=VALUES, **OPTIONS),
    ai_sdk(said("m"), {"id": "a", "role": "assistant", "parts": [TOOL | APPROVAL]}),
    ai_sdk(said("m"), resume={"$QUESTION": "yes"}),
    *(
        post(path, RUN)
        for path in ("/runs", "/runs/wait", "/threads/t/runs", "/threads/t/runs/wait")
    ),
    post("/runs/batch", [RUN]),
    post(f"{OURS}/runs/stream", {**RUN, **KEY, "stream_mode": MODES}, WANTED),
    post(f"{OURS}/threads/t/runs/stream", {**RUN, **KEY, "input": {"messages": CHAT}}, WANTED),
    post(f"{OURS}/threads", {"thread_id": "new", "metadata": {"graph_id": "g"}}),
    post(f"{OURS}/threads/t/state", {"values": {"messages": CHAT}, "as_node": "reply", **AT}),
    post(f"{OURS}/threads/t/history", {"limit": 5, "before": "$CHECKPOINT", **AT}),
    post("/threads/count", {"metadata": {"graph_id": "g"}, "status": "idle"}),
    post("/threads/prune", {"thread_ids": ["t"], "strategy": "delete"}),
    post("/threads/t/state", {"values": VALUES, "as_node": "reply", "checkpoint": AT}),
    Request("PATCH", "/threads/t", {"metadata": {"a": 2}}),
    post("/assistants/search", {"graph_id": "g", "limit": 5, "offset": 0}),
    post("/assistants/count", {"graph_id": "g"}),
    post("/assistants/g/versions", {"limit": 5}),
    Request("PUT", "/store/items", {**ITEM, "value": {"a": [1]}}),
    Request("DELETE", "/store/items", ITEM),
    post("/store/items/search", {"namespace_prefix": ["n"], "filter": {"a": 1}, "limit": 5}),
    post("/store/namespaces", {"prefix": ["n"], "suffix": ["n"], "max_depth": 2, "limit": 5}),
]
WITHOUT_BODIES = [
    get("/info"),
    get("/metrics"),
    *(get(f"{OURS}/assistants/g/{part}") for part in ("keys", "outline", "description", "mermaid")),
    get(f"{OURS}/threads/t/state", query=b"subgraphs=true&held=0"),
    get(f"{OURS}/threads/t/runs/latest"),
    get(f"{OURS}/threads/t/runs/$RUN/stream", query=WANTED),
    *(post(f"{OURS}/threads/t/runs/$RUN/{action}") for action in ("renew", "cancel")),
    Request("DELETE", f"{OURS}/threads/t"),
    get("/threads/t"),
    Request("DELETE", "/threads/t"),
    get("/threads/t/state"),
    get("/threads/t/state/$CHECKPOINT"),
    get("/threads/t/runs/$RUN"),
    get("/threads/t/runs/$RUN/stream", query=b"cancel_on_disconnect=0"),
    post("/threads/t/runs/$RUN/cancel", query=b"wait=1&action=interrupt"),
    get("/ai-sdk/g/t/stream"),
    post("/ai-sdk/g/t/cancel"),
    post("/ag-ui/g/t/cancel"),
    get("/threads/t/runs"),
    get("/threads/t/runs/$RUN/join"),
    Request("DELETE", "/threads/t/runs/$RUN"),
    post("/threads/t/copy"),
    *(get(f"/assistants/g{part}") for part in ("", "/graph", "/schemas", "/subgraphs")),
    get("/assistants/g/subgraphs/reply"),
    get("/store/items", query=b"namespace=n&key=k"),
]
OTHERS = [get("/runs/$RUN"), get("/runs/$RUN/stream"), post("/runs/$RUN/cancel")]
OTHERS += [get("/runs/$RUN/join"), get("/threads/none/stream"), Request("DELETE", "/assistants/g")]
OTHERS += map(post, ["/runs/crons", "/threads/t/runs/crons", "/assistants", "/assistants/g/latest"])
OTHERS += map(post, ["/threads/t/commands", "/threads/t/stream/events"])
OTHERS += [post("/runs/cancel", {"thread_id": "t", "run_ids": ["$RUN"]})]
OTHERS += [get(f"{OURS}/runs/$RUN"), get(f"{OURS}/runs/$RUN/stream")]
OTHERS += [post(f"{OURS}/runs/$RUN/renew"), post(f"{OURS}/runs/$RUN/cancel")]
JOINS = [get(f"{path}/stream") for path in ("/threads/t/runs/$RUN", "/ag-ui/g/t", "/ai-sdk/g/t")]
FIRST_RUNS = {
    "langgraph": run_with(
        input={"messages": [CHAT[0] | {"id": "m"}], "free": "ask"}, stream_resumable=True
    ),
    "ag-ui": ag_ui(said("m"), state={"free": "ask"}, forwardedProps=OPTIONS),
    "ai-sdk": ai_sdk(said("m"), state={"free": "ask"}, **OPTIONS),
}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


DEEP_TEXT = '{"a":' * 500 + "1" + "}" * 500
WORDS = ["", "\0", "\ud800", "a\n\ndata: x", "é\u2028", "x" * 5000, "-1", "9" * 30, "%", "a/b"]
WORDS += ["__end__", "__interrupt__", "__proto__", "breakpoint", "remove", "tool", "error", "c~1"]
WORDS += ["$QUESTION", "$CHECKPOINT", "0" * 32, "m", "t", "__remove_all__", "private", "messages"]
WORDS += ["__overwrite__", '{"a": 99999999999999999999}']
WORDS += ['{"a": NaN}', '{"a": "\\ud800"}', DEEP_TEXT, "[" * 5000]
NUMBERS = [0, -1, 1, 1.5, 2**63, 2**64, -(2**64), 10**400, 1e308, float("nan"), float("inf")]
SHAPES = [None, True, False, [], {}, [[]], [None], {"a": {}}, nested(55), nested(300)]
NOT_JSON = [b"\xff", b"\xed\xa0\x80", b"\0", b"\xef\xbb\xbf", b"9" * 5000, b"1e999", b"[" * 50_000]
HEADER_NAMES = ["last-event-id", "content-type", "content-length", "host", "origin", "forwarded"]
HEADER_NAMES += ["x-forwarded-for", "x-real-ip", "authorization", "x-api-key", "content-encoding"]

words = st.sampled_from(WORDS) | st.text(max_size=5)
values = st.recursive(
    words | st.sampled_from(NUMBERS) | st.sampled_from(SHAPES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=3,
)
raw = st.one_of(
    words.map(lambda word: word.encode(errors="surrogatepass")),
    st.sampled_from(NOT_JSON),
    st.integers(-2, 20).map(b"%d".__mod__),
    st.binary(max_size=5),
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@st.composite
def changed_fields(draw):
    request = draw(st.sampled_from(WITH_BODIES))
    body = deepcopy(request.body)
    spots = list(places(body))
    for index in draw(st.lists(st.integers(0, len(spots) - 1), min_size=1, max_size=2)):
        parent, key = spots[index]
        how = draw(st.sampled_from(["replace", "replace", "replace", "remove", "add"]))
        if how == "remove" and isinstance(parent, dict):
            parent.pop(key, None)
        else:
            parent[draw(words) if how == "add" and isinstance(parent, dict) else key] = draw(values)
    return request._replace(body=body)


@st.composite
def changed_bytes(draw):
    request = draw(st.sampled_from(WITH_BODIES))
    body = json.dumps(request.body).encode()
    start = draw(st.integers(0, len(body)))
    rest = draw(st.sampled_from([body[start:], body[start + 1 :], b""]))
    return request._replace(body=body[:start] + draw(raw) + rest)


@st.composite
def changed_envelope(draw):
    request = draw(st.sampled_from(WITHOUT_BODIES + OTHERS + JOINS + WITH_BODIES))
    part = draw(st.sampled_from(["path", "query", "header", "method"]))
    if part == "path":
        segments = request.path.split("/")
        # As servers decode it.
        segments[draw(st.integers(1, len(segments) - 1))] = draw(raw).decode(errors="replace")
        return request._replace(path="/".join(segments))
    if part == "query":
        name = draw(st.sampled_from([b"", b"wait=", b"action=", b"cancel_on_disconnect="]))
        return request._replace(query=name + draw(raw))
    if part == "header":
        return request._replace(headers=((draw(st.sampled_from(HEADER_NAMES)), draw(raw)),))
    return request._replace(method=draw(st.sampled_from(["GET", "HEAD", "POST", "PUT", "DELETE"])))


changed_cursor = st.builds(
    lambda join, cursor: join._replace(headers=(("last-event-id", cursor),)),
    st.sampled_from(JOINS),
    raw,
)
KINDS = [changed_fields()] * 5 + [changed_bytes(), changed_envelope(), changed_envelope()]
requests = st.sampled_from([*KINDS, changed_cursor]).flatmap(lambda kind: kind)


class Client:
    def __init__(self, engine):
        self.app, self.names = create_app({"g": GRAPHS[engine]}, store=InMemoryStore()), {}

    async def begin(self, format="langgraph"):
        """Leaves thread `t` with a logged run, waiting for an answer."""
        status, headers, _ = await self.send(FIRST_RUNS[format])
        assert status == 200
        state = await self.json(get("/threads/t/state"))
        self.names = {
            "$RUN": headers.get(b"content-location", b"none").decode().rpartition("/")[2],
            "$CHECKPOINT": state["checkpoint"]["checkpoint_id"],
            "$QUESTION": state["interrupts"][0]["id"],
        }
        return state

    async def json(self, request):
        status, _, text = await self.send(request)
        assert status == 200, text
        return json.loads(text)

    async def send(self, request):
        path, body, sent = request.path, request.body, []
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        for name, value in self.names.items():
            path, body = path.replace(name, value), body.replace(name.encode(), value.encode())
        headers = {name: value.encode() for name, value in HEADERS.items()} | dict(request.headers)
        scope = {
            "type": "http",
            "http_version": "1.1",
            "method": request.method,
            "path": path,
            "query_string": request.query,
            "headers": [(name.encode(), value) for name, value in headers.items()],
            "client": ("127.0.0.1", 1),
        }
        unread = [{"type": "http.request", "body": body}]

        async def receive():
            return unread.pop() if unread else await anyio.sleep_forever()

        async def send(message):
            sent.append(message)

        with anyio.fail_after(PATIENCE):
            await self.app(scope, receive, send)
        assert not sent[-1].get("more_body")
        text = b"".join(message["body"] for message in sent[1:]).decode()
        return sent[0]["status"], dict(sent[0]["headers"]), text


async def check(engine, request, first="langgraph", expected=range(200, 500)):
    client = Client(engine)
    before = await client.begin(first)
    tracemalloc.start()
    try:
        status, _, text = await client.send(request)
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()
    assert status in expected, text
    if status >= 400:
        assert 0 < len(json.loads(text)["detail"]) < 400
        assert await client.json(get("/threads/t/state")) == before
    # These graphs fail only when they run out of steps.
    assert "GraphRecursionError" in text or not has_failed(text), text[-500:]
    if status < 400 and request.method in ("POST", "DELETE"):
        for thread in await client.json(post("/threads/search")):
            await check_usable(client, thread)


def has_failed(stream):
    return any(
        mark in stream for mark in ("event: error", '"RUN_ERROR"', '{"type":"error","errorText"')
    )


async def check_usable(client, thread):
    assert thread["status"] in ("idle", "interrupted")
    thread_id = thread["thread_id"]
    status, _, text = await client.send(ag_ui(said("next"), thread=thread_id, state={"free": 0}))
    assert (status, '"outcome":{"type":"success"}' in text) == (200, True), text[-500:]
    if "/" not in thread_id:
        assert await client.json(post(f"/threads/{thread_id}/history", {"limit": 20}))


@pytest.mark.timeout(SECONDS + 300)
@pytest.mark.parametrize(("engine", "backend"), SETUPS)
def test_any_request_is_served_or_refused(engine, backend):
    played = 0

    @settings(
        max_examples=200 if SECONDS else 50,
        derandomize=not SECONDS,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(requests)
    def search(request):
        nonlocal played
        played += 1
        first = next((name for name in FIRST_RUNS if name in request.path), "langgraph")
        anyio.run(check, engine, request, first, backend=backend)

    deadline = time.monotonic() + SECONDS / len(SETUPS)
    search()
    while time.monotonic() < deadline:
        search()
    print(f"{engine} on {backend}: {played} cases")


def test_the_search_reaches_every_route():
    asked = WITH_BODIES + WITHOUT_BODIES + OTHERS + JOINS
    for route in create_app({}).routes:
        assert any(r.method in route.methods and route.path_regex.match(r.path) for r in asked)


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_search_starts_from_valid_requests(engine):
    for request in WITH_BODIES + WITHOUT_BODIES:
        await (client := Client(engine)).begin()
        assert (await client.send(request))[0] in (200, 204), request


@pytest.mark.parametrize("engine", GRAPHS)
@pytest.mark.parametrize(
    "bad",
    [
        run_with(command={"resum": True}),
        run_with(command={"update": {}}),
        run_with(command={"resume": 1, "goto": ""}),
        run_with(input={"messages": {"__overwrite__": 5}}),
        run_with(input={"notes": {"__overwrite__": 5}}),
        run_with(input={"notes": {"type": "__overwrite__", "value": 5}}),
        completions(DEEP_TEXT),
        ag_ui(said("m"), called(DEEP_TEXT), thread="new"),
        ai_sdk(said("m"), resume={"x" * 5000: 1}),
    ],
)
def test_known_bad_requests_are_refused(engine, bad):
    anyio.run(check, engine, bad, "langgraph", (409, 422))


@pytest.mark.parametrize(("engine", "status"), [("ours", 200), ("bridged", 422)])
@pytest.mark.parametrize(
    "giant",
    [
        run_with(input={"free": 2**64}),
        run_with(command={"resume": 2**64}),
        completions(json.dumps({"a": 2**64})),
        ag_ui(said("m"), state={"free": 2**64}, thread="new"),
    ],
)
def test_a_giant_number_is_stored_or_refused(engine, status, giant):
    anyio.run(check, engine, giant, "langgraph", [status])


@pytest.mark.parametrize("odd", [{"tool_call_id": [1]}, {"tool_calls": [{"id": [1]}]}])
def test_an_odd_message_does_not_spoil_its_thread_for_a_chat_client(odd):
    anyio.run(check, "ours", run_with(input={"messages": [CHAT[1] | odd]}))
