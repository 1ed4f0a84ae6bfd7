"""The writer, on the loop, in a node's thread and in a thread of the user's own."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import anyio
import pytest
from support import chain, collect, parallel

from anabranch import Limits, RunAborted, get_stream_writer, stream_message

LIMITS = Limits(read_ahead=16)


def on_loop(items):
    async def node(state):
        for item in items:
            await get_stream_writer().send(item)

    return node


def in_node_thread(items):
    def node(state):
        for item in items:
            get_stream_writer()(item)

    return node


def in_foreign_thread(items):
    def node(state, writer):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: [writer(item) for item in items]).result()

    return node


def in_another_loop(items):
    def node(state):
        with anyio.from_thread.start_blocking_portal() as portal:
            portal.call(anyio.to_thread.run_sync, in_node_thread(items), state)

    return node


anywhere = pytest.mark.parametrize(
    "writing", [on_loop, in_node_thread, in_foreign_thread, in_another_loop]
)


@anywhere
async def test_items_arrive_in_order_before_the_update(writing):
    graph = chain(node=writing(range(500))).compile()
    async with graph.stream({}, stream_mode=["custom", "updates"], limits=LIMITS) as chunks:
        assert [data for _, data in await collect(chunks)] == [*range(500), {"node": None}]


@anywhere
async def test_a_slow_reader_holds_the_writer_and_leaving_stops_it(writing):
    numbers = count()
    async with chain(node=writing(numbers)).compile().stream_events({}, limits=LIMITS) as run:
        assert await anext(aiter(run.custom)) == 0
        await anyio.wait_all_tasks_blocked()
    assert next(numbers) <= 3 * LIMITS.read_ahead
    assert run.status == "cancelled"


@anywhere
async def test_a_failing_sibling_stops_the_writer_and_is_the_only_error(writing):
    go = anyio.Event()

    async def bad(state):
        await go.wait()
        raise ValueError("boom")

    graph = parallel(node=writing(count()), bad=bad).compile()
    async with graph.stream_events({}, limits=LIMITS) as run:
        await anext(aiter(run.custom))
        await anyio.wait_all_tasks_blocked()
        go.set()
        with pytest.raises(ValueError, match="boom"):
            await run.output


async def test_each_of_many_threads_keeps_its_order():
    def node(state, writer):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: [writer((name, i)) for i in range(300)], "abcd"))

    async with chain(node=node).compile().stream_events({}, limits=LIMITS) as run:
        items = await collect(run.custom)
    for name in "abcd":
        assert [i for who, i in items if who == name] == list(range(300))


async def test_order_holds_between_the_loop_and_a_thread():
    async def node(state, writer):
        for i in range(0, 60, 3):
            writer(i)
            await anyio.to_thread.run_sync(lambda i=i: (writer(i + 1), writer(i + 2)))

    async with chain(node=node).compile().stream_events({}) as run:
        assert await collect(run.custom) == list(range(60))


async def test_an_item_arrives_while_its_thread_blocks():
    seen = threading.Semaphore(0)

    def node(state, writer):
        for i in range(20):
            writer(i)
            assert seen.acquire(timeout=20)

    async with chain(node=node).compile().stream_events({}) as run:
        async for _ in run.custom:
            seen.release()
    assert run.status == "completed"


def until_stopped(emit, started, ends):
    try:
        started()
        while True:
            emit("x")
    except RunAborted:
        ends.append("raised")
        raise


@pytest.mark.parametrize("how", ["writer", "reply", "hidden reply"])
async def test_a_blocking_node_is_joined_and_its_next_emit_raises(how):
    ends = []

    def node(state, writer):
        with stream_message(hidden=how == "hidden reply") as reply:
            until_stopped(writer if how == "writer" else reply.text, lambda: writer(0), ends)

    async with chain(node=node).compile().stream_events({}) as run:
        await anext(aiter(run.custom))
    assert (ends, run.status) == (["raised"], "cancelled")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_native_cancellation_stops_and_joins_a_blocking_node(anyio_backend):
    ends = []

    def node(state, writer):
        until_stopped(writer, lambda: anyio.from_thread.run_sync(task.cancel), ends)

    task = asyncio.ensure_future(chain(node=node).compile().ainvoke({}))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert ends == ["raised"]


@pytest.mark.parametrize("limits", [LIMITS, None])
async def test_a_thread_that_outlives_its_node_is_refused_and_loses_nothing(limits):
    accepted, ends, go = [], [], anyio.Event()

    async def node(state, writer):
        def emit(item):
            writer(item)
            accepted.append(item)

        pool.submit(until_stopped, emit, int, ends)
        await go.wait()
        raise ValueError("boom")

    pool = ThreadPoolExecutor(1)
    async with chain(node=node).compile().stream_events({}, limits=limits) as run:
        reader = aiter(run.custom)
        items = [await anext(reader)]
        go.set()
        await anyio.to_thread.run_sync(pool.shutdown)
        with pytest.raises(ValueError, match="boom"):
            async for item in reader:
                items.append(item)
    assert (items, ends) == (accepted, ["raised"])


@pytest.mark.parametrize("function", [get_stream_writer, stream_message])
def test_outside_a_node(function):
    with pytest.raises(RuntimeError, match=rf"{function.__name__}\(\) works only inside a node"):
        function()
