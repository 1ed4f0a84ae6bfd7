"""Flow control: demand, backlog and keep."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import anyio
import pytest
import trio.testing
from support import chain, collect

from anabranch import Limits, OpenedTooLate, ReaderLagged, get_stream_writer, project


def sending(payloads, sent=None, **limits):
    async def node(state):
        for payload in payloads:
            if sent is not None:
                sent.append(payload)
            await get_stream_writer().send(payload)

    return chain(node=node).compile().stream_events({}, limits=Limits(**limits))


def steps(ran):
    def step(name):
        async def node(state):
            ran.append(name)
            return {"log": [name]}

        return node

    return chain(**{name: step(name) for name in "abc"}).compile().stream_events({})


async def test_steps_run_only_on_demand():
    ran = []
    async with steps(ran) as run:
        updates = aiter(run.updates)
        for expected in ("", "a", "ab"):
            await anyio.wait_all_tasks_blocked()
            assert ran == [*expected]
            await anext(updates)


async def test_break_stops_the_graph_before_its_next_step():
    ran = []
    async with steps(ran) as run:
        async for _ in run.updates:
            break
    assert ran == ["a"]


@pytest.mark.parametrize("then", ["reads", "closes", "is dropped"])
async def test_the_source_waits_for_a_reader_past_max_backlog(then):
    sent = []
    async with sending(range(500), sent, max_backlog=40, stall_timeout=math.inf) as run:
        fast, slow = run.custom.tee()
        async with anyio.create_task_group() as group:
            everything = group.create_task(collect(fast))
            await anyio.wait_all_tasks_blocked()
            assert 40 < len(sent) <= 50
            if then == "reads":
                for n in range(500):
                    assert await anext(slow) == n
                    assert len(sent) - n <= 60
            elif then == "closes":
                await slow.aclose()
            else:
                del slow
            assert await everything == list(range(500))


async def test_a_stalled_branch_is_cut_off_and_the_run_goes_on():
    async with sending(range(500), max_backlog=40, stall_timeout=0.01) as run:
        fast, stalled = run.custom.tee()
        assert await collect(fast) == list(range(500))
        for _ in range(2):
            with pytest.raises(ReaderLagged, match="40 items behind"):
                await anext(stalled)
    assert run.status == "completed"


def test_stall_timeout_counts_from_the_last_item_taken():
    async def main():
        async with sending(range(100), max_backlog=8, stall_timeout=5) as run:
            got = []
            async with anyio.create_task_group() as group:
                group.start_soon(run.output)
                async for n in run.custom:
                    got.append(n)
                    await anyio.sleep(4)
            return got

    clock = trio.testing.MockClock(autojump_threshold=0)
    assert trio.run(main, clock=clock) == list(range(100))


async def test_a_lone_reader_may_pause_however_far_behind():
    async def burst(state):
        for n in range(100):
            get_stream_writer()(n)
        await get_stream_writer().send(100)

    limits = Limits(max_backlog=8, stall_timeout=0)
    async with chain(burst=burst).compile().stream_events({}, limits=limits) as run:
        reader = aiter(run.custom)
        assert await anext(reader) == 0
        await anyio.sleep(0.01)  # past stall_timeout
        assert await collect(reader) == list(range(1, 101))


async def test_keep_is_exact():
    async with sending(range(5), keep=5) as run:
        await run.output
        assert await collect(run.custom) == list(range(5))
    async with sending(range(6), keep=5) as run:
        await run.output
        for open_it in (run.custom.tee, run.custom.batches, lambda: run.interleave("custom")):
            with pytest.raises(OpenedTooLate, match="5 items"):
                open_it()


async def test_an_open_reader_is_not_held_to_keep():
    async with sending(range(50), keep=0, keep_bytes=0) as run:
        reader = aiter(run.custom)
        await run.output
        assert await collect(reader) == list(range(50))


@dataclass(slots=True)
class Slotted:
    text: str


SHAPES = {
    "text": lambda text: text,
    "bytes": str.encode,
    "dict": lambda text: {"text": text},
    "dict subclass": lambda text: OrderedDict(text=text),
    "update": lambda text: {"node": {"docs": [{"text": text}]}},
    "list": lambda text: [text],
    "tuple": lambda text: (text,),
    "object": lambda text: SimpleNamespace(text=text),
    "private field": lambda text: SimpleNamespace(_text=text),
    "slots": Slotted,
}


@pytest.mark.parametrize("shape", SHAPES)
async def test_keep_bytes(shape):
    items = [SHAPES[shape](letter * 100_000) for letter in "abcde"]
    async with sending(items[:4] * 3, keep_bytes=450_000) as run:  # what is shared counts once
        await run.output
        assert len(await collect(run.custom)) == 12
    async with sending(items, keep_bytes=450_000) as run:
        await run.output
        for late in (run.custom, run):
            with pytest.raises(OpenedTooLate, match="450000 bytes"):
                aiter(late)
        assert len(await collect(run.lifecycle)) == 2  # the largest go first


async def test_a_handle_does_not_weigh_as_much_as_its_siblings():
    async def parts():
        for n in range(1500):
            yield {"type": "custom", "ns": (f"child:{n}",), "data": n}

    async with project(parts()) as run:
        await run.output
        assert len(await collect(run.subgraphs)) == 1500


async def test_the_raw_log_keeps_less():
    async with sending(range(1001)) as run:
        await run.output
        assert len(await collect(run.custom)) == 1001
        with pytest.raises(OpenedTooLate, match=r"raw log.*1000 items"):
            aiter(run)


@pytest.mark.parametrize(
    ("keep", "events"), [(5, 5), (10_000, 1000), (50_000, 5000), (math.inf, math.inf)]
)
def test_keep_events_follows_keep(keep, events):
    assert Limits(keep=keep).keep_events == events


@pytest.mark.parametrize(
    ("name", "value"),
    [("read_ahead", 0), ("max_backlog", "9"), ("stall_timeout", math.nan), ("keep", -1)],
)
def test_a_bad_limit_is_named(name, value):
    with pytest.raises(ValueError, match=f"Limits.{name}"):
        Limits(**{name: value})
