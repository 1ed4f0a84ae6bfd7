"""Memory is bounded, whatever readers do."""

from weakref import WeakSet

import anyio
import pytest
from support import chain, parallel

from anabranch import Limits, get_stream_writer


class Payload:
    pass


class Flood:
    """A node that counts what it has sent, and how much of that is still in memory."""

    def __init__(self, count):
        self.count = count
        self.sent = self.peak = 0
        self.alive = WeakSet()

    def make(self):
        payload = Payload()
        self.alive.add(payload)
        self.sent += 1
        self.peak = max(self.peak, len(self.alive))
        return payload

    async def node(self, state):
        while self.sent < self.count:
            await get_stream_writer().send(self.make())

    def plain_node(self, state):
        while self.sent < self.count:
            get_stream_writer()(self.make())

    def run(self, **limits):
        return chain(flood=self.node).compile().stream_events({}, limits=Limits(**limits))


@pytest.mark.parametrize("nodes", [1, 20])
@pytest.mark.parametrize("read_ahead", [50, Limits().read_ahead])
async def test_a_reader_that_took_one_item_holds_a_flood_to_read_ahead(nodes, read_ahead):
    flood = Flood(100_000)
    graph = parallel(**{f"n{n}": flood.node for n in range(nodes)}).compile()
    async with graph.stream_events({}, limits=Limits(read_ahead=read_ahead)) as run:
        reader = aiter(run.custom)
        await anext(reader)
        await anyio.wait_all_tasks_blocked()
        held_at = flood.sent
        assert held_at <= read_ahead + nodes
        for _ in range(held_at):  # one more than is ready
            await anext(reader)
        await anyio.wait_all_tasks_blocked()
        assert held_at < flood.sent <= 2 * (read_ahead + nodes)


async def test_a_thread_is_held_too():
    flood = Flood(3000)
    graph = chain(flood=flood.plain_node).compile()
    taken = ahead = 0
    async with graph.stream_events({}, limits=Limits(read_ahead=50)) as run:
        async for _ in run.custom:
            taken += 1
            ahead = max(ahead, flood.sent - taken)
            await anyio.lowlevel.checkpoint()
    assert taken == 3000
    assert ahead <= 110


async def test_unopened_projections_let_go_past_keep():
    flood = Flood(5000)
    async with flood.run(keep=100) as run:
        await run.output
        assert flood.peak <= 102
        assert not flood.alive


async def test_items_that_were_read_are_let_go():
    flood = Flood(5000)
    async with flood.run(keep=0, read_ahead=50) as run:
        assert sum([1 async for _ in run.custom]) == 5000
    assert flood.peak <= 55


async def test_a_stalled_reader_holds_about_max_backlog():
    flood = Flood(5000)
    async with flood.run(keep=0, max_backlog=100, stall_timeout=0) as run:
        _stalled = aiter(run.custom)
        await run.output
        assert flood.peak <= 130
        assert not flood.alive


async def test_a_reader_dropped_by_break_holds_nothing():
    flood = Flood(5000)
    async with flood.run(keep=0, read_ahead=10) as run:
        async for _ in run.custom:
            break
        await run.output
        assert flood.peak <= 260
        assert len(flood.alive) == 1  # the loop's variable


@pytest.mark.parametrize("ended", [False, True])
async def test_closing_a_reader_releases_its_backlog(ended):
    flood = Flood(2000)
    async with flood.run(keep=0) as run:
        reader = aiter(run.custom)
        await (run.output if ended else anext(reader))
        await anyio.wait_all_tasks_blocked()
        assert len(flood.alive) > 1000
        await reader.aclose()
        assert len(flood.alive) <= 1  # the one that the node is sending
