"""A served run's context and Store, LangGraph's `Auth`, and adopted threads."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypedDict

import httpx
import langgraph.graph
import pytest
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver as TheirSqliteSaver
from langgraph.store.memory import InMemoryStore
from langgraph.types import interrupt
from langgraph_sdk import Auth, get_sync_client
from pydantic import BaseModel, Field
from services import PostgresServer
from serving import SERVERS, serving

import anabranch
from anabranch.checkpoint import PostgresSaver, SqliteSaver
from anabranch.integrations.langgraph.project.stores import postgres_saver
from anabranch.server import create_app

both_engines = pytest.mark.parametrize("engine", [anabranch, langgraph.graph], ids=["ours", "lg"])
both_servers = pytest.mark.parametrize("server", SERVERS)


class State(TypedDict, total=False):
    messages: list
    out: Any


@dataclass
class Context:
    model: str = "small"
    user: str = "nobody"
    token: str = ""


def tell(state, runtime):
    return {"out": [runtime.context.model, runtime.context.user, len(runtime.context.token)]}


def graph_of(node, engine=langgraph.graph, schema=Context, **options):
    builder = engine.StateGraph(State, context_schema=schema)
    return builder.add_node("node", node).add_edge("__start__", "node").compile(**options)


def by_header(request):
    return request.headers.get("authorization")


@contextmanager
def clients(app, server="uvicorn", users=("ada", "bob")):
    with (
        serving(app, server) as url,
        httpx.Client(base_url=url, headers={"authorization": users[0]}, trust_env=False) as first,
        httpx.Client(base_url=url, headers={"authorization": users[1]}, trust_env=False) as second,
    ):
        yield first, second


def run(http, thread="t", **body):
    body = {"assistant_id": "g", "input": {"out": None}, **body}
    return http.post(f"/threads/{thread}/runs/stream", json=body)


def out(http, thread="t", **body):
    run(http, thread, **body).raise_for_status()
    return http.get(f"/threads/{thread}/state").json()["values"]["out"]


@both_engines
@both_servers
def test_context_comes_from_the_schema_the_client_and_the_app(engine, server):
    fix = lambda identity: {"user": identity, "token": "sk-secret", "unused": 1}  # noqa: E731
    app = create_app({"g": graph_of(tell, engine)}, authenticate=by_header, context=fix)
    with clients(app, server) as (ada, _):
        assert out(ada) == ["small", "ada", 9]
        assert out(ada, context={"model": "big", "user": "bob", "odd": 1}) == ["big", "ada", 9]
        assert out(ada, config={"configurable": {"model": "m", "user": "bob"}}) == ["m", "ada", 9]
        modes = ["values", "updates", "debug", "checkpoints", "tasks"]
        assert "sk-secret" not in run(ada, stream_mode=modes).text
        hello = {"id": "1", "role": "user", "content": "Hi"}
        chat = {"threadId": "c", "runId": "r", "messages": [hello]}
        ada.post("/ag-ui/g", json={**chat, "forwardedProps": {"context": {"model": "chat"}}})
        assert ada.get("/threads/c/state").json()["values"]["out"] == ["chat", "ada", 9]


@both_engines
def test_a_context_that_does_not_fit_and_an_alias(engine):
    class Model(BaseModel):
        model: str = "small"
        user: str = Field("nobody", alias="userId")
        token: str = ""

    app = create_app({"g": graph_of(tell, engine, Model)}, context=lambda _: {"user": "fixed"})
    with clients(app) as (http, _):
        refusal = run(http, context={"model": 1})
        assert (refusal.status_code, "see model" in refusal.text) == (422, True)
        assert out(http, context={"userId": "bob"}) == ["small", "fixed", 0]


def test_the_context_that_a_graph_was_given_is_fixed():
    graph = graph_of(tell, anabranch)
    graphs = {"g": graph.with_context({"user": "app"}), "h": graph.with_context(Context("own"))}
    with clients(create_app(graphs)) as (http, _):
        context = {"model": "big", "user": "bob"}
        assert out(http, context=context) == ["big", "app", 0]
        assert out(http, "u", assistant_id="h", context=context) == ["own", "nobody", 0]


def test_a_queued_run_gets_what_the_app_fixes_and_it_is_not_stored(tmp_path):
    go = threading.Event()

    def wait_and_tell(state, runtime):
        assert go.wait(30)
        return tell(state, runtime)

    body = {"assistant_id": "g", "input": {"out": None}, "stream_resumable": True}
    queued = {**body, "multitask_strategy": "enqueue", "context": {"model": "second"}}
    with SqliteSaver(tmp_path / "db") as saver:
        graphs = {"g": graph_of(wait_and_tell, anabranch)}
        fix = lambda _: {"token": "sk-secret"}  # noqa: E731
        app = create_app(graphs, checkpointer=saver, context=fix, heartbeat=0.05)
        with (
            clients(app) as (http, _),
            http.stream("POST", "/threads/t/runs/stream", json=body),
            http.stream("POST", "/threads/t/runs/stream", json=queued) as second,
        ):
            stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
            go.set()
            assert '["second","nobody",9]' in second.read().decode()
    assert (b"second" in stored, b"sk-secret" in stored) == (True, False)


@both_servers
def test_every_store_method_of_the_sdk(server):
    def recall(state, runtime):
        return {"out": runtime.store.get(("notes", "a"), "k").value}

    with clients(create_app({"g": graph_of(recall)}), server) as (http, _):
        with get_sync_client(url=str(http.base_url), api_key=None) as client:
            store = client.store
            store.put_item(["notes", "a"], "k", {"n": 1})
            store.put_item(["notes", "b"], "k", {"n": 2}, index=False)
            assert out(http) == {"n": 1}
            item = store.get_item(["notes", "a"], "k", refresh_ttl=True)
            assert item.keys() == {"namespace", "key", "value", "created_at", "updated_at"}
            [found] = store.search_items(["notes"], filter={"n": 2})["items"]
            assert found["namespace"] == ["notes", "b"]
            assert store.list_namespaces(max_depth=1) == {"namespaces": [["notes"]]}
            assert store.list_namespaces(suffix=["b"]) == {"namespaces": [["notes", "b"]]}
            store.delete_item(["notes", "a"], "k")
            assert store.get_item(["notes", "a"], "k") is None
        item = {"namespace": ["a"], "key": "k", "value": {}}
        for wrong in [{"namespace": x} for x in ([], ["a.b"], [1], ["langgraph"])] + [{"ttl": 1}]:
            assert http.put("/store/items", json=item | wrong).status_code == 422
        assert http.post("/store/items/search", json={"limit": -1}).status_code == 422


def owner_auth():
    auth = Auth()

    @auth.authenticate
    async def authenticate(authorization, headers, path_params):
        if authorization == "stranger":
            raise Auth.exceptions.HTTPException(401, "Who are you?")
        assert headers[b"authorization"] != b"liar"
        return {"identity": authorization, "permissions": ["chat"], "seen": path_params}

    @auth.on
    async def own(ctx, value):
        value.setdefault("metadata", {})["owner"] = ctx.user.identity
        return {"owner": ctx.user.identity}

    return auth


@pytest.mark.parametrize("guard", [{"authenticate": by_header}, {"auth": owner_auth()}])
def test_an_end_user_reaches_only_their_own_items(guard):
    store = InMemoryStore()
    store.put(("memories", "bob"), "k", {"private": True})
    app = create_app({"g": graph_of(tell)}, store=store, **guard)
    with clients(app, users=("a.da@x", "*")) as (ada, other):
        item = {"namespace": ["memories", "bob"], "key": "k"}
        assert ada.put("/store/items", json={**item, "value": {"n": 1}}).status_code == 204
        assert other.post("/store/namespaces", json={"prefix": ["*"]}).json()["namespaces"] == []
        assert other.get("/store/items?namespace=memories.bob&key=k").json() is None
        assert other.post("/store/items/search", json={}).json() == {"items": []}
        other.request("DELETE", "/store/items", json=item)
        [found] = ada.post("/store/items/search", json={}).json()["items"]
        assert (found["namespace"], found["value"]) == (["memories", "bob"], {"n": 1})
        listed = ada.post("/store/namespaces", json={"max_depth": 1}).json()
        assert listed == {"namespaces": [["memories"]]}
    assert store.get(("memories", "bob"), "k").value == {"private": True}
    assert store.get(("end-user", "a%2Eda@x", "memories", "bob"), "k").value == {"n": 1}


def test_a_store_handler_decides_what_is_reached():
    auth, store = owner_auth(), InMemoryStore()

    @auth.on.store
    async def own_memories(ctx, value):
        return value["namespace"][:2] == ("memories", ctx.user.identity)

    store.put(("memories", "bob"), "k", {"n": 1})
    with clients(create_app({"g": graph_of(tell)}, store=store, auth=auth)) as (ada, bob):
        assert bob.get("/store/items?namespace=memories.bob&key=k").json()["value"] == {"n": 1}
        assert ada.get("/store/items?namespace=memories.bob&key=k").status_code == 403
        assert ada.post("/store/items/search", json={}).status_code == 403


@both_servers
def test_an_auth_lets_users_in_and_nodes_see_them(server):
    def who(state, config, runtime):
        user = config["configurable"]["langgraph_auth_user"]
        return {"out": [runtime.server_info.user.identity, user["permissions"], user.seen]}

    with clients(create_app({"g": graph_of(who)}, auth=owner_auth()), server) as (ada, bob):
        for name in ("stranger", "liar", ""):
            assert ada.get("/info", headers={"authorization": name}).status_code == 401
        posing = {"configurable": {"langgraph_auth_user": {"identity": "bob"}}}
        assert out(ada, config=posing) == ["ada", ["chat"], {"thread_id": "t"}]
        assert ada.post("/threads", json={}).json()["metadata"] == {"owner": "ada"}
        assert len(ada.post("/threads/search", json={}).json()) == 2
        assert bob.post("/threads/search", json={}).json() == []
        assert bob.get("/threads/t").status_code == 404


def test_handlers_judge_every_route_of_a_thread():
    auth, open_to = Auth(), ["red"]
    auth.authenticate(lambda authorization: authorization)

    @auth.on
    async def deny(ctx, value):
        return False

    @auth.on.threads
    async def by_team(ctx, value):
        return {"teams": {"$contains": open_to[0]}}

    @auth.on.threads.delete
    async def never(ctx, value):
        raise Auth.exceptions.HTTPException(403, "Threads are kept.")

    hello = {"id": "1", "role": "user", "content": "Hi", "parts": [{"type": "text", "text": "Hi"}]}
    with clients(create_app({"g": graph_of(tell)}, auth=auth)) as (ada, _):
        ada.post("/threads", json={"thread_id": "t", "metadata": {"teams": ["red"]}})
        assert out(ada) == ["small", "nobody", 0]
        assert ada.delete("/threads/t").json() == {"detail": "Threads are kept."}
        assert run(ada, "of-no-team").status_code == 403
        assert ada.post("/store/namespaces", json={}).status_code == 403
        assert len(ada.post("/threads/search", json={}).json()) == 1
        open_to[0] = "blue"
        assert ada.post("/threads/search", json={}).json() == []
        assert ada.post("/threads", json={"thread_id": "t"}).status_code == 409
        replies = [
            run(ada),
            *(ada.get(f"/threads/t{rest}") for rest in ("", "/state")),
            ada.post("/threads/t/history", json={}),
            ada.post("/ai-sdk/g", json={"id": "t", "messages": [hello]}),
            ada.post("/ag-ui/g", json={"threadId": "t", "runId": "r", "messages": [hello]}),
        ]
        assert [reply.json() for reply in replies] == [{"detail": "There is no such thread."}] * 6


def test_an_auth_that_cannot_be_enforced_is_refused():
    odd = Auth()
    odd.authenticate(lambda session: "ada")
    for auth, problem in [(Auth(), "no @auth.authenticate"), (odd, "'session'"), (print, "not a")]:
        with pytest.raises(ValueError, match=problem):
            create_app({"g": graph_of(tell)}, auth=auth)


@pytest.mark.anyio
async def test_adopted_threads_keep_their_history_and_a_subgraphs_question():
    def build(saver):
        return graph_of(graph_of(lambda state: {"out": interrupt("Sure?")}), checkpointer=saver)

    with TheirSqliteSaver.from_conn_string(":memory:") as old:
        for user in ("ada", "bob"):
            thread = {"configurable": {"thread_id": f"of-{user}", "user": user}}
            build(old).invoke({"messages": [user]}, thread)
        steps = len(list(build(old).get_state_history(thread)))
        app = create_app({"g": build(InMemorySaver())}, authenticate=by_header)
        for expected in (2, 0):
            assert await app.adopt_threads("g", old, owner=lambda _, m: m["user"]) == expected
    transport = httpx.ASGITransport(app)
    options = {"base_url": "http://localhost", "headers": {"authorization": "bob"}}
    async with httpx.AsyncClient(transport=transport, **options) as bob:
        [found] = (await bob.post("/threads/search", json={})).json()
        assert (found["thread_id"], found["status"]) == ("of-bob", "interrupted")
        assert len((await bob.post("/threads/of-bob/history", json={})).json()) == steps
        resumed = await run(bob, "of-bob", input=None, command={"resume": "yes"})
        assert json.dumps({"messages": ["bob"], "out": "yes"}, separators=",:") in resumed.text


def count_visits(state, runtime):
    seen = runtime.store.get(("visits",), "count")
    runtime.store.put(("visits",), "count", {"n": (n := seen.value["n"] + 1 if seen else 1)})
    return {"out": n}


def visit(graph, **options):
    with serving(create_app({"g": graph}, **options)) as url, get_sync_client(url=url) as client:
        out = client.runs.wait(None, "g", input={"messages": []})["out"]
        assert client.store.get_item(["visits"], "count")["value"] == {"n": out}
    return out


@pytest.mark.parametrize("ours_too", [False, True])
def test_the_default_store_lasts_as_the_threads_do(tmp_path, ours_too):
    for count in (1, 2):
        with (
            TheirSqliteSaver.from_conn_string(str(tmp_path / "states.db")) as theirs,
            SqliteSaver(tmp_path / "threads.db") as ours,
        ):
            graph = graph_of(count_visits, checkpointer=theirs)
            assert visit(graph, checkpointer=ours if ours_too else None) == count
    [file] = tmp_path.glob("*.store.db")
    assert file.name == ("threads.store.db" if ours_too else "states.store.db")


def test_the_default_store_is_in_the_threads_postgres(tmp_path, require):
    require(PostgresServer.available(), "PostgreSQL is not installed")
    with PostgresServer(tmp_path) as server:
        for count in (1, 2):
            with postgres_saver(server.url) as theirs, PostgresSaver(server.url) as ours:
                graph = graph_of(count_visits, checkpointer=theirs)
                assert visit(graph, checkpointer=ours) == count


def test_threads_in_memory_have_a_store_in_memory():
    with TheirSqliteSaver.from_conn_string(":memory:") as theirs:
        assert [visit(graph_of(count_visits, checkpointer=s)) for s in (theirs, None)] == [1, 1]


def test_a_store_that_would_not_last_is_not_given():
    class Elsewhere(BaseCheckpointSaver):
        pass

    store = create_app({"g": graph_of(count_visits, checkpointer=Elsewhere())}).state.store
    with pytest.raises(anabranch.CheckpointError, match="as store="):
        store.put(("visits",), "count", {})
