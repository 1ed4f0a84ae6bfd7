"""Memory is bounded, whatever readers do."""

from typing import TypedDict
from weakref import WeakSet

import anyio
import pytest
from support import chain, collect, parallel

from anabranch import (
    END,
    START,
    Limits,
    OpenedTooLate,
    StateGraph,
    get_stream_writer,
    stream_message,
)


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


class Docs(TypedDict):
    n: int
    docs: list


def repeating(node):
    builder = StateGraph(Docs).add_node("a", node).add_edge(START, "a")
    return builder.add_conditional_edges("a", lambda state: "a" if state["n"] else END).compile()


@pytest.mark.parametrize("depth", [0, 1, 2])
async def test_what_nobody_reads_counts_against_one_budget(depth):
    flood = Flood(0)

    async def fetch(state):
        doc = flood.make()
        doc.text = "x" * (100_000 + state["n"])
        async with stream_message() as reply:
            await reply.text("ok")
        return {"n": state["n"] - 1, "docs": [{"found": doc}]}

    node = fetch
    for _ in range(depth):
        node = chain(Docs, fetch=node).compile()
    limits = Limits(keep_bytes=2_000_000)
    async with repeating(node).stream_events({"n": 100}, limits=limits) as run:
        await run.output
        assert len(await collect(run.tokens)) == 100  # small projections are spared
        with pytest.raises(OpenedTooLate):
            aiter(run.values)
    assert 10 < flood.peak <= 22


async def test_a_kept_reply_counts_its_text():
    async def speak(state):
        async with stream_message() as reply:
            await reply.reasoning("x" * (100_000 + state["n"]))
        return {"n": state["n"] - 1}

    limits = Limits(keep_bytes=2_000_000)
    async with repeating(speak).stream_events({"n": 30}, limits=limits) as run:
        await run.output
        with pytest.raises(OpenedTooLate):
            aiter(run.messages)


async def test_what_snapshots_share_counts_once():
    async def count_down(state):
        return {"n": state["n"] - 1}

    state, limits = {"n": 100, "docs": ["x" * 1_000_000]}, Limits(keep_bytes=2_000_000)
    async with repeating(count_down).stream_events(state, limits=limits) as run:
        await run.output
        assert len(await collect(run.values)) == 101
