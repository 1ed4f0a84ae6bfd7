"""No order of reading deadlocks, even at the tightest limits."""

import random
from functools import partial

import anyio
import pytest
from support import chain, collect, parallel

from anabranch import Limits, ReaderLagged, get_stream_writer, stream_message

ITEMS = list(range(40))
IMPATIENT = Limits(read_ahead=1, max_backlog=4, stall_timeout=0)


async def flood(state):
    for n in ITEMS:
        await get_stream_writer().send(n)
    return {"log": ["done"]}


def flood_from_a_thread(state):
    for n in ITEMS:
        get_stream_writer()(n)
    return {"log": ["done"]}


@pytest.mark.parametrize("node", [flood, flood_from_a_thread])
async def test_an_open_reader_that_is_never_read_cannot_block_the_output(node):
    async with chain(node=node).compile().stream_events({}, limits=IMPATIENT) as run:
        idle = aiter(run.custom)
        assert await run.output == {"log": ["done"]}
        with pytest.raises(ReaderLagged, match="max_backlog"):
            await anext(idle)


def test_nor_can_it_on_a_sync_run():
    with chain(node=flood).compile().stream_events({}, limits=IMPATIENT) as run:
        idle = iter(run.custom)
        assert run.output == {"log": ["done"]}
        with pytest.raises(ReaderLagged):
            next(idle)


async def test_the_output_can_be_awaited_in_the_middle_of_a_message():
    async def speak(state):
        async with stream_message() as reply:
            for piece in "abc":
                await reply.text(piece)
        return {"n": 1}

    pieces = []
    async with chain(speak=speak).compile().stream_events({}, limits=IMPATIENT) as run:
        async for message in run.messages:
            async for piece in message.text:
                pieces.append((piece, (await run.output)["n"]))
    assert pieces == [("a", 1), ("b", 1), ("c", 1)]


async def test_a_subgraph_can_be_read_while_it_waits_for_its_unread_sibling():
    sibling_done = anyio.Event()

    async def waits(state):
        await sibling_done.wait()
        await flood(state)

    async def signals(state):
        await flood(state)
        sibling_done.set()

    graph = parallel(a=chain(waits=waits).compile(), b=chain(signals=signals).compile()).compile()
    async with graph.stream_events({}, limits=Limits(read_ahead=1)) as run:
        children = [await run.subgraphs.receive() for _ in range(2)]
        for child in sorted(children, key=lambda child: child.graph_name):
            assert await collect(child.custom) == ITEMS


@pytest.mark.parametrize("seed", range(15))
async def test_random_orders_of_single_reads_all_finish(seed):
    rng = random.Random(seed)
    graph = chain(a=flood, b=flood_from_a_thread).compile()
    limits = Limits(read_ahead=rng.choice([1, 3, 1024]))

    async def read_in_turns(readers):
        while readers:
            reader = rng.choice(readers)
            try:
                got[reader].append(await anext(reader))
            except StopAsyncIteration:
                readers.remove(reader)

    async with graph.stream_events({}, limits=limits) as run:
        branches, updates, log = run.custom.tee(4), aiter(run.updates), aiter(run)
        got = {reader: [] for reader in (*branches, updates, log)}
        readers, cut = rng.sample(list(got), len(got)), rng.randrange(len(got))
        async with anyio.create_task_group() as group:
            for share in (readers[:cut], readers[cut:]):
                group.start_soon(partial(read_in_turns, share))
    assert [got[branch] for branch in branches] == [ITEMS * 2] * 4
    assert got[updates] == [{name: {"log": ["done"]}} for name in "ab"]
    assert [e["params"]["data"] for e in got[log] if e["method"] == "custom"] == ITEMS * 2
