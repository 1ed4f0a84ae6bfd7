import json

import anyio
import pytest
from server.test_safety import ENGINES, build, by_header, client, run, values

from anabranch.checkpoint import InMemorySaver, Record, SqliteSaver
from anabranch.server import create_app


async def found(http, headers=None, **body):
    reply = await http.post("/threads/search", json=body, headers=headers)
    return [thread["thread_id"] for thread in reply.json()]


@ENGINES
async def test_an_identity_owns_its_threads_and_runs(engine):
    app, bob = create_app({"g": build(engine)}, authenticate=by_header), {"x-user": "ada/t"}
    async with client(app, headers={"x-user": "ada"}) as http:
        paths = [
            (await run(http, "ada's", thread, stream_resumable=True)).headers["content-location"]
            for thread in ("t", None)
        ]
        assert await found(http, bob) == []
        assert (await http.get("/threads/t/state", headers=bob)).status_code == 404
        assert (await http.delete("/threads/t", headers=bob)).status_code == 404
        await run(http, "bob's", headers=bob)
        for path in paths:
            for method, end in [("GET", ""), ("GET", "/stream"), ("POST", "/cancel")]:
                assert (await http.request(method, path + end, headers=bob)).status_code == 404
                assert (await http.request(method, path + end)).is_success
        assert (await values(http))["text"] == "ada's sk-123"


@ENGINES
async def test_a_deleted_thread_leaves_nothing_to_its_successor(engine):
    async with client(create_app({"g": build(engine)})) as http:
        old = await run(http, "old", stream_resumable=True)
        await http.delete("/threads/t")
        await run(http, "ask")
        assert await values(http) == {"text": "ask"}
        assert (await http.get(old.headers["location"])).status_code == 404


async def test_threads_survive_a_restart(tmp_path):
    with SqliteSaver(tmp_path / "db") as saver:
        async with client(create_app({"g": build()}, checkpointer=saver)) as http:
            async with anyio.create_task_group() as group:
                body = {"thread_id": "t", "metadata": {"topic": "tea"}, "if_exists": "do_nothing"}
                for _ in range(3):
                    group.start_soon(lambda: http.post("/threads", json=body))
            await run(http, "ask")
            await run(http, "hi", "later")
    with SqliteSaver(tmp_path / "db") as saver:
        async with client(create_app({"g": build().with_checkpointer(saver)})) as http:
            assert await found(http) == ["later", "t"]
            assert await found(http, offset=1) == ["t"]
            assert await found(http, metadata={"topic": "tea", "graph_id": "g"}) == ["t"]
            await run(http, command={"resume": "yes"})
            assert (await values(http))["text"] == "yes sk-123"


@pytest.mark.parametrize(
    ("spoiled", "listed"),
    [("thread", {"good": "idle", "bad": "error"}), ("record", {"good": "idle"})],
)
async def test_an_unreadable_thread_does_not_fail_a_search(spoiled, listed, caplog):
    saver = InMemorySaver()
    async with client(create_app({"g": build()}, checkpointer=saver)) as http:
        for thread in ("good", "bad"):
            await run(http, "hi", thread)
        async with saver.claim(f"{spoiled}//bad") as claim:
            await claim.append(Record("", "{", base=True))
        threads = (await http.post("/threads/search", json={})).json()
        assert (await http.get("/threads/bad")).status_code == 500
    assert {thread["thread_id"]: thread["status"] for thread in threads} == listed
    assert "A search could not read" in caplog.text


async def test_a_thread_made_by_a_clock_that_is_ahead_has_its_runs():
    saver = InMemorySaver()
    async with client(create_app({"g": build()}, checkpointer=saver)) as http:
        await http.post("/threads", json={"thread_id": "t"})
        record = json.loads((await saver.read("record//t"))[0].body)
        record["created_at"] += 60
        async with saver.claim("record//t") as claim:
            await claim.append(Record("", json.dumps(record), base=True))
        assert (await http.get((await run(http, "hi")).headers["content-location"])).is_success


def test_a_bridged_graph_does_not_quietly_stay_in_memory(tmp_path):
    with SqliteSaver(tmp_path / "db") as saver, pytest.raises(ValueError, match="LangGraph's"):
        create_app({"g": build("bridged")}, checkpointer=saver)
