"""The index of threads, answers that are made a piece at a time, and retention."""

import json
import time

import anyio
import pytest
from server.test_safety import ENGINES, build, by_header, client, run
from server.test_threads import found

from anabranch import StreamTransformer
from anabranch.checkpoint import InMemorySaver, Record, SqliteSaver
from anabranch.server import Retention, create_app

ADA = {"x-user": "a/da"}


class Uncatalogued(InMemorySaver):
    catalog = None


@pytest.fixture(params=["memory", "sqlite", "no catalog"])
def saver(request, tmp_path):
    with SqliteSaver(tmp_path / "db") as lasting:
        yield {"memory": InMemorySaver(), "sqlite": lasting}.get(request.param, Uncatalogued())


async def store_as_version_0_1(saver, count):
    graph = build().with_checkpointer(saver)
    for n in range(count):
        fields = {
            "owner": "a/da",
            "thread_id": f"t{n}",
            "created_at": n,
            "metadata": {"odd": n % 2},
        }
        async with saver.claim(f"record/a%2Fda/t{n}") as claim:
            await claim.append(Record("", json.dumps({**fields, "graph": "g"}), base=True))
    await graph.ainvoke({"text": "ask"}, {"configurable": {"thread_id": "thread/a%2Fda/t1"}})


def served(saver, **options):
    app = create_app({"g": build()}, checkpointer=saver, authenticate=by_header, **options)
    return client(app, headers=ADA)


async def test_old_records_are_found(saver):
    await store_as_version_0_1(saver, 4)
    async with served(saver) as http:
        assert await found(http) == ["t3", "t2", "t1", "t0"]
        assert await found(http, metadata={"odd": 1}, sort_by="updated_at") == ["t1", "t3"]
        assert await found(http, status="interrupted") == ["t1"]
        assert await found(http, ids=["t2", "t0"], sort_order="asc", offset=1) == ["t2"]
        assert await found(http, {"x-user": "a"}, ids=["t0", "da/t0"]) == []
        await http.delete("/threads/t1")
        assert (await http.post("/threads/count", json={"metadata": {"odd": 1}})).json() == 1


async def test_indexing_that_was_cut_short_is_finished_and_then_not_repeated(tmp_path):
    class Watched(SqliteSaver):
        most = 50

        async def read(self, thread_id, **options):
            if thread_id.startswith("record/"):
                self.most -= 1
                assert self.most >= 0 or scope.cancel() is None
            return await super().read(thread_id, **options)

    with Watched(tmp_path / "db") as saver:
        await store_as_version_0_1(saver, 70)
        async with served(saver) as http:
            with anyio.CancelScope() as scope:
                await found(http)
        assert scope.cancelled_caught
        for most in (200, 2):
            saver.most = most
            async with served(saver) as http:
                assert await found(http, limit=2) == ["t69", "t68"]
                assert (await http.post("/threads/count", json={})).json() == 70
            assert saver.most >= 0


async def test_a_thread_that_a_dead_worker_left_busy_is_corrected():
    saver = InMemorySaver()
    async with served(saver) as http:
        await run(http, "ask")
        await saver.catalog.touch("record/a%2Fda/t", "busy", time.time())
        assert await found(http, status="interrupted") == ["t"]


async def test_a_search_by_values_sees_nothing_private():
    async with served(InMemorySaver()) as http:
        await run(http, "hi")
        assert await found(http, values={"text": "hi sk-123"}) == ["t"]
        assert await found(http, values={"private": "hunter2"}) == []


@ENGINES
async def test_a_long_history_is_made_only_as_its_client_reads(engine):
    made, sent = [], []

    class Count(StreamTransformer):
        def init(self):
            made.append(self)
            return {}

        def process(self, event):
            return True

    app = create_app({"g": build(engine)}, transformers=[Count])

    async def watched(scope, receive, send):
        async def note(message):
            sent.append(len(made))
            await send(message)

        await app(scope, receive, note)

    async with client(watched) as http:
        for _ in range(6):
            await run(http, "x" * 400_000)
        made.clear(), sent.clear()
        states = (await http.post("/threads/t/history", json={"limit": 100})).json()
    assert len({state["checkpoint"]["checkpoint_id"] for state in states}) == len(states) >= 12
    assert sent[0] < len(made) / 2


async def test_retention(saver):
    await store_as_version_0_1(saver, 3)
    graphs, options = {"g": build()}, {"checkpointer": saver, "authenticate": by_header}
    async with served(saver) as http:
        await run(http, "hi", "t2")
        await create_app(graphs, **options).sweep()
        assert len(await found(http)) == 3
        await create_app(graphs, **options, retention=Retention(threads=3600, runs=3600)).sweep()
        assert await found(http) == ["t2", "t1"]
        assert len((await http.get("/threads/t2/runs")).json()) == 1
        await create_app(graphs, **options, retention=Retention(runs=1e-6)).sweep()
        assert (await http.get("/threads/t2/runs")).json() == []
        await create_app(graphs, **options, retention=Retention(threads=1e-6)).sweep()
    assert set(await saver.alist_threads()) <= {"catalog/complete"}
