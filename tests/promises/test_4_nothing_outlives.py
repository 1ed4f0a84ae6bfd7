"""Promise 4: leaving the block cancels and joins all that the run started."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import anyio
import pytest
from support import chain, parallel

from anabranch import RunAborted, StreamTransformer, get_stream_writer, project, stream_message


def task_ids():
    return {task.id for task in anyio.get_running_tasks()}


async def hang(stopped, name):
    try:
        await anyio.sleep_forever()
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.lowlevel.checkpoint()  # cleanup that takes time must be joined too
        stopped.append(name)


def busy_run(stopped, awaits):
    """A model call two subgraphs down, a sibling node, and a task in each scope."""

    async def model(state):
        async with stream_message() as reply:
            await reply.text("Hel")
            await hang(stopped, "model")

    async def sibling(state):
        await hang(stopped, "sibling")

    class Background(StreamTransformer):
        def init(self):
            self.schedule(hang(stopped, f"task {len(self.scope)}"))
            return {}

        def process(self, event):
            return True

    class Awaiting(Background):
        async def aprocess(self, event):
            await anyio.lowlevel.checkpoint()
            return True

    middle = chain(inner=chain(model=model).compile()).compile()
    graph = parallel(middle=middle, sibling=sibling).compile()
    return graph.stream_events({}, transformers=[Awaiting if awaits else Background])


EVERYTHING = ["model", "sibling", "task 0", "task 1", "task 2"]
both_lanes = pytest.mark.parametrize("awaits", [False, True], ids=["process", "aprocess"])


@both_lanes
@pytest.mark.parametrize("way", ["break", "raise", "abort", "cancel"])
async def test_every_way_out_joins_everything(way, awaits):
    stopped, before = [], task_ids()
    with anyio.CancelScope() as outer:
        try:
            async with busy_run(stopped, awaits) as run:
                await anext(aiter(run.tokens))
                if way == "raise":
                    raise KeyError("mine")
                if way == "abort":
                    await run.abort()
                    assert sorted(stopped) == EVERYTHING
                if way == "cancel":
                    outer.cancel()
                    await run.output
        except KeyError:
            assert way == "raise"
    assert outer.cancelled_caught == (way == "cancel")
    assert sorted(stopped) == EVERYTHING
    assert run.status == "cancelled"
    assert task_ids() <= before


@both_lanes
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("times", [1, 4])
async def test_native_cancellation_joins_everything(anyio_backend, awaits, times):
    stopped, reading, before = [], anyio.Event(), asyncio.all_tasks()

    async def read():
        async with busy_run(stopped, awaits) as run:
            async for _ in run.tokens:
                reading.set()

    task = asyncio.create_task(read())
    await reading.wait()
    for _ in range(times):
        task.cancel()
        await asyncio.sleep(0)
    with pytest.raises(asyncio.CancelledError):
        await task
    assert sorted(stopped) == EVERYTHING
    assert asyncio.all_tasks() <= before


@both_lanes
@pytest.mark.parametrize("turns", range(12))
async def test_an_outer_cancellation_at_any_moment(turns, awaits):
    stopped, before = [], task_ids()

    async def cancel_later():
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(cancel_later)
        async with busy_run(stopped, awaits) as run:
            await run.output
    assert run.status == "cancelled"
    assert stopped.count("task 0") == 1
    assert task_ids() <= before


async def test_a_blocking_node_is_joined_and_its_next_emit_raises():
    go_on, seen = threading.Event(), []

    def node(state):
        writer = get_stream_writer()
        writer("first")
        go_on.wait()
        try:
            writer("second")
        except RunAborted:
            seen.append("refused")
            raise

    async with chain(node=node).compile().stream_events({}) as run:
        assert await anext(aiter(run.custom)) == "first"
        run.abort()
        go_on.set()
    assert seen == ["refused"]
    assert run.status == "cancelled"


async def test_a_stuck_aprocess_is_cancelled():
    stopped = []

    class Stuck(StreamTransformer):
        def init(self):
            return {}

        async def aprocess(self, event):
            await hang(stopped, "aprocess")

    async with chain(a=lambda s: {}).compile().stream_events({}, transformers=[Stuck]) as run:
        await anext(aiter(run.lifecycle))
    assert (stopped, run.status) == (["aprocess"], "cancelled")


async def test_a_source_is_closed():
    closed = []

    async def source():
        try:
            while True:
                yield {"type": "custom", "ns": (), "data": 1}
        finally:
            closed.append(True)

    async with project(source()) as run:
        await anext(aiter(run.custom))
    assert closed == [True]


async def test_a_subgraph_that_starts_after_the_abort_leaves_no_task():
    stopped = []

    class Background(StreamTransformer):
        def init(self):
            if self.scope:
                self.schedule(hang(stopped, "late"))
            return {}

        def process(self, event):
            return True

    async def source():
        run.abort()
        for status in ("started", "completed"):
            yield {"type": "lifecycle", "ns": ("late:1",), "data": {"event": status}}

    async with project(source(), [Background]) as run:
        with pytest.raises(RunAborted):
            await run.output
    assert stopped == ["late"]


async def test_a_graph_called_from_a_thread_pool_stops_before_its_next_step():
    release, ran = anyio.Event(), []

    async def first(state):
        await get_stream_writer().send("waiting")
        await release.wait()

    child = chain(first=first, second=ran.append).compile()

    def caller(state):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(copy_context().run, child.invoke, {}).result()

    async with chain(caller=caller).compile().stream_events({}) as run:
        handle = await anext(run.subgraphs)
        await anext(handle.custom)
        run.abort()
        release.set()
    assert (ran, handle.status, run.status) == ([], "cancelled", "cancelled")
