"""Cancelling a read cancels only that read."""

import asyncio

import anyio
import pytest
from support import chain, collect

from anabranch import Limits, get_stream_writer, stream_message

TIMED_OUT = object()


async def move_on_after(read):
    with anyio.move_on_after(0.001):
        return await read
    return TIMED_OUT


async def timeout(read):
    try:
        async with asyncio.timeout(0.001):
            return await read
    except TimeoutError:
        return TIMED_OUT


async def wait_for(read):
    try:
        return await asyncio.wait_for(read, 0.001)
    except TimeoutError:
        return TIMED_OUT


every_timeout = pytest.mark.parametrize(
    ("anyio_backend", "briefly"),
    [("trio", move_on_after), *(("asyncio", way) for way in (move_on_after, timeout, wait_for))],
)


def gated(go):
    async def node(state):
        async with stream_message() as reply:
            await go.wait()
            for piece in "abc":
                await get_stream_writer().send(piece)
                await reply.text(piece)
        return {"n": 1}

    return chain(node=node).compile()


@every_timeout
@pytest.mark.parametrize("how", ["projection", "reader", "batches", "interleave"])
async def test_a_timeout_on_one_read_loses_nothing(anyio_backend, briefly, how):
    go = anyio.Event()
    async with gated(go).stream_events({}) as run:
        reader = {
            "projection": lambda: run.custom,
            "reader": lambda: aiter(run.custom),
            "batches": lambda: run.custom.batches(),
            "interleave": lambda: run.interleave("custom"),
        }[how]()
        for _ in range(3):
            assert await briefly(reader.receive()) is TIMED_OUT
        go.set()
        expected = {"batches": [[*"abc"]], "interleave": [("custom", piece) for piece in "abc"]}
        assert await collect(reader) == expected.get(how, [*"abc"])
        assert (await run.output)["n"] == 1


@every_timeout
async def test_a_timeout_on_a_result_leaves_it_to_be_awaited_again(anyio_backend, briefly):
    go = anyio.Event()
    async with gated(go).stream_events({}) as run:
        message = await anext(run.messages)
        for result in (run.output, message.text, message.output):
            assert await briefly(result) is TIMED_OUT
        go.set()
        assert await message.text == "abc"
        assert (await run.output)["n"] == 1


@every_timeout
async def test_a_timeout_harms_no_other_reader(anyio_backend, briefly):
    go = anyio.Event()
    async with gated(go).stream_events({}) as run, anyio.create_task_group() as group:
        hasty, patient = run.custom.tee()
        other = group.create_task(collect(patient))
        assert await briefly(anext(hasty)) is TIMED_OUT
        go.set()
        assert await other == await collect(hasty) == [*"abc"]


@pytest.mark.parametrize("cancel_first", [False, True])
@pytest.mark.parametrize(
    ("anyio_backend", "native"), [("trio", False), ("asyncio", False), ("asyncio", True)]
)
async def test_a_cancellation_in_the_turn_of_the_item(anyio_backend, native, cancel_first):
    got, cancels = [], []

    async def node(state):
        writer = get_stream_writer()
        for n in range(20):
            await anyio.wait_all_tasks_blocked()
            if cancel_first:
                cancels[-1]()
            writer(n)
            cancels[-1]()

    async def read_one():
        with anyio.CancelScope() as scope:
            cancels.append(asyncio.current_task().cancel if native else scope.cancel)
            got.append(await anext(reader))

    async with chain(node=node).compile().stream_events({}, limits=Limits(max_backlog=8)) as run:
        reader = aiter(run.custom)
        while len(got) < 20:
            await (asyncio.wait([asyncio.create_task(read_one())]) if native else read_one())
        assert await collect(reader) == []
    assert got == list(range(20))


async def test_a_cancelled_read_is_no_longer_demand():
    go, ran = anyio.Event(), []

    async def first(state):
        await go.wait()

    async def second(state):
        ran.append("second")

    async with chain(first=first, second=second).compile().stream_events({}) as run:
        async with anyio.create_task_group() as group:
            group.start_soon(run.custom.receive)
            await anyio.wait_all_tasks_blocked()
            group.cancel_scope.cancel()
        go.set()
        await anyio.wait_all_tasks_blocked()
        assert ran == []
        await run.output
        assert ran == ["second"]
