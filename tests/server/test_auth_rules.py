"""Which handler of a LangGraph `Auth` judges each route, and those that act on many things."""

import anyio
import pytest
from langgraph_sdk import Auth
from server.test_context_and_store import clients, graph_of, tell

import anabranch
from anabranch.server import create_app

RUN = {"assistant_id": "g", "input": {"out": None}}
QUESTIONS = {
    "threads.create": ["POST /threads"],
    "threads.search": ["POST /threads/search", "POST /threads/count"],
    "threads.read": [
        *(f"GET /threads/t{rest}" for rest in ("", "/state", "/state/c", "/stream", "/runs")),
        *(f"POST /threads/t/{rest}" for rest in ("history", "state/checkpoint", "copy")),
        *(f"GET {at}/runs/r{x}" for at in ("", "/threads/t") for x in ("", "/stream", "/join")),
        "GET /ai-sdk/g/t/stream",
        "GET /ag-ui/g/t/stream",
        "POST /ag-ui/g/t/stream",
    ],
    "threads.update": [
        "PATCH /threads/t",
        "POST /threads/t/state",
        *(f"POST {at}/cancel" for at in ("/threads/t/runs/r", "/runs/r", "/runs")),
        *(f"POST /{format}/g/t/cancel" for format in ("ag-ui", "ai-sdk")),
    ],
    "threads.delete": ["DELETE /threads/t", "DELETE /threads/t/runs/r", "POST /threads/prune"],
    "threads.create_run": [
        *(f"POST {at}/runs{x}" for at in ("", "/threads/t") for x in ("", "/stream", "/wait")),
        *(f"POST {path}" for path in ("/runs/batch", "/ag-ui/g", "/ai-sdk/g")),
    ],
    "assistants.search": ["POST /assistants/search", "POST /assistants/count"],
    "assistants.read": [
        *(
            f"GET /assistants/g{x}"
            for x in ("", "/graph", "/schemas", "/subgraphs", "/subgraphs/a")
        ),
        "POST /assistants/g/versions",
    ],
    "store.put": ["PUT /store/items"],
    "store.get": ["GET /store/items?namespace=a&key=k"],
    "store.delete": ["DELETE /store/items"],
    "store.search": ["POST /store/items/search"],
    "store.list_namespaces": ["POST /store/namespaces"],
}


def judged_by(handler, graph=None, **options):
    auth = Auth()
    auth.authenticate(lambda authorization: authorization)
    auth.on(handler)
    return clients(create_app({"g": graph or graph_of(tell)}, auth=auth, **options))


def test_each_route_asks_its_handler_and_obeys_a_refusal():
    refusing = []

    async def refuse(ctx, value):
        if refusing:
            raise Auth.exceptions.HTTPException(403, f"{ctx.resource}.{ctx.action}")

    body = {**RUN, "thread_id": "t", "thread_ids": ["t"], "run_ids": ["r"]}
    body |= {"namespace": ["a"], "key": "k", "value": {}}
    with judged_by(refuse, trusted=["ada"]) as (ada, _):
        ada.post("/threads", json={"thread_id": "t"}).raise_for_status()
        refusing.append(True)
        for question, calls in QUESTIONS.items():
            for call in calls:
                reply = ada.request(*call.split(), json=[body] if "batch" in call else body)
                assert (call, reply.status_code, reply.json()["detail"]) == (call, 403, question)
        for path in ("/runs/crons", "/threads/t/runs/crons", "/threads/t/commands", "/assistants"):
            assert "not supported" in ada.post(path, json={}).json()["detail"]


@pytest.mark.parametrize(("filter", "count"), [({"created_by": "system"}, 1), ({"owner": "a"}, 0)])
def test_a_filter_hides_assistants(filter, count):
    async def narrow(ctx, value):
        return filter

    with judged_by(narrow, trusted=["ada"]) as (ada, bob):
        assert len(bob.post("/assistants/search", json={}).json()) == count
        assert bob.post("/assistants/count", json={}).json() == count
        for call in QUESTIONS["assistants.read"]:
            assert ada.request(*call.split(), json={}).status_code == (200 if count else 404)
        assert bob.get("/assistants/g/schemas").status_code == (403 if count else 404)


def test_a_batch_a_cancel_and_a_prune_are_judged_thread_by_thread():
    team = ["red"]

    async def by_team(ctx, value):
        if value["thread_id"] == "kept" and ctx.action in ("delete", "create_run"):
            return False
        value["metadata"]["team"] = team[0]
        return {"team": team[0]}

    async def wait(state):
        await anyio.sleep_forever()

    with judged_by(by_team, graph_of(wait, anabranch), grace=0) as (ada, _):

        def batch(*threads):
            return ada.post("/runs/batch", json=[{**RUN, "thread_id": id} for id in threads])

        def status(run):
            return ada.get(f"/threads/{run['thread_id']}/runs/{run['run_id']}").json()["status"]

        [red] = batch("red").json()
        team[0] = "blue"
        ada.post("/threads", json={"thread_id": "kept"})
        assert (batch("new", "red").status_code, batch("new", "kept").status_code) == (404, 403)
        assert ada.get("/threads/new").status_code == 404
        [blue] = batch("blue").json()
        assert ada.get("/threads/blue").json()["metadata"]["team"] == "blue"

        hidden = {"thread_id": "red", "run_ids": [red["run_id"]]}
        assert ada.post("/runs/cancel", json=hidden).status_code == 404
        assert ada.post("/runs/cancel", json={"status": "all"}).status_code == 204
        ada.get(f"/threads/blue/runs/{blue['run_id']}/join")
        assert status(blue) == "interrupted"

        assert ada.post("/threads/prune", json={"thread_ids": ["blue", "kept"]}).status_code == 403
        pruned = ada.post("/threads/prune", json={"thread_ids": ["blue", "red"]})
        assert pruned.json() == {"pruned_count": 1}
        team[0] = "red"
        assert status(red) == "running"
