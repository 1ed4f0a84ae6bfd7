"""What every event log promises. A new one joins by way of `make_log`."""

import tracemalloc
from contextlib import AsyncExitStack

import anyio
import pytest

from anabranch import ThreadBusy
from anabranch.server import FramesGone, InMemoryLog, RunInfo


@pytest.fixture
def make_log():
    """Takes `ttl` and `max_run_bytes`."""
    return InMemoryLog


def info(run_id="r", thread=None, logged=True):
    return RunInfo(run_id, thread, "ann", "graph", "langgraph", logged, 1.5)


def numbered(start, stop):
    return [f"data: {n}" for n in range(start, stop)]


async def read_all(log, after=0, run_id="r"):
    frames, last = [], False
    while not last:
        more, last, _ = await log.read(run_id, after + len(frames))
        frames += more
    return frames


async def record(log, run, frames=()):
    async with log.open(run) as writer:
        await writer.finish("success", frames)


@pytest.mark.parametrize("after", [0, 1, 9999, 10_000])
async def test_reads_strictly_after_the_cursor(make_log, after):
    await record(log := make_log(), info(), numbered(0, 10_000))
    assert await read_all(log, after) == numbered(after, 10_000)
    assert await log.get("r") == info()._replace(status="success")


async def test_readers_that_join_at_any_time_get_every_frame(make_log):
    log, results = make_log(), []

    async def read():
        results.append(await read_all(log))

    async with log.open(info()) as writer, anyio.create_task_group() as group:
        for n in range(20):
            group.start_soon(read)
            await writer.append([])
            await writer.append(numbered(n, n + 1))
            await anyio.lowlevel.checkpoint()
        await writer.finish("success", ["data: é\nevent: x"])
    assert results == [[*numbered(0, 20), "data: é\nevent: x"]] * 20


async def test_a_read_need_not_wait(make_log):
    async with (log := make_log()).open(info()):
        frames, last, _ = await log.read("r", 0, wait=False)
        assert (list(frames), last) == ([], False)


@pytest.mark.parametrize(("run_id", "after"), [("r", 0), ("r", 1001), ("r", -1), ("other", 0)])
async def test_a_cursor_outside_what_is_kept_is_an_error(make_log, run_id, after):
    async with (log := make_log(max_run_bytes=1000)).open(info()) as writer:
        for n in range(1000):
            await writer.append(numbered(n, n + 1))
        with pytest.raises(FramesGone):
            await log.read(run_id, after)
        assert list((await log.read("r", 998)).frames) == numbered(998, 1000)


async def test_a_frame_over_the_limit_can_still_be_read(make_log):
    await record(log := make_log(max_run_bytes=10), info(), ["x" * 2**19])
    assert await read_all(log) == ["x" * 2**19]


async def test_a_thread_has_one_run_at_a_time(make_log):
    async with (log := make_log()).open(info("a", "t")) as writer:
        with pytest.raises(ThreadBusy):
            await record(log, info("b", "t"))
        assert (await log.latest("t"), await log.get("b")) == (info("a", "t"), None)
        await writer.finish("interrupted", [])
        await record(log, info("c", "t"))
    assert (await log.latest("t")).run_id == "c"


async def test_an_id_is_not_used_twice(make_log):
    await record(log := make_log(), info(), ["data: 0"])
    with pytest.raises(ValueError, match="already has a run with the id 'r'"):
        await record(log, info(), ["data: 1"])
    assert await read_all(log) == ["data: 0"]


async def test_cancel_reaches_the_writer_and_wait_sees_the_end(make_log):
    async def obey():
        await writer.cancelled()
        await writer.finish("interrupted", [])

    log = make_log()
    async with log.open(info(logged=False)) as writer, anyio.create_task_group() as group:
        group.start_soon(obey)
        for run_id in ("unknown", "r"):
            await log.cancel(run_id)
            await log.wait(run_id)
        assert (await log.get("r")).status == "interrupted"


async def test_a_run_is_stopping_from_its_cancel_to_its_end(make_log):
    async with (log := make_log()).open(info(thread="t")) as writer:
        assert not (await log.latest("t")).stopping
        await log.cancel("r")
        assert (await log.latest("t")).stopping
        await writer.finish("interrupted", [])
        await log.cancel("r")
        assert not (await log.get("r")).stopping


async def test_a_run_left_unfinished_is_lost(make_log):
    async with (log := make_log()).open(info(thread="t")) as writer:
        await writer.append(["data: 0"])
    frames, last, lost = await log.read("r", 1)
    assert (list(frames), last, lost) == ([], True, True)
    assert (await log.latest("t")).status == "error"


async def test_only_ended_runs_expire(make_log):
    async with (log := make_log(ttl=0.01)).open(info("running")):
        await record(log, info(thread="t"), ["data: 0"])
        while await log.get("r"):
            await anyio.sleep(0.01)
        assert (await log.latest("t"), await log.get("running")) == (None, info("running"))
        with pytest.raises(FramesGone):
            await log.read("r", 0)


@pytest.mark.parametrize("limit", [{"max_runs": 2}, {"max_bytes": 2500}])
async def test_in_memory_the_oldest_ended_runs_make_room(limit):
    log = InMemoryLog(**limit)
    for run_id in "abcd":
        await record(log, info(run_id), ["x" * 1000])
    assert [run_id for run_id in "abcd" if await log.get(run_id)] == ["c", "d"]


async def test_in_memory_running_runs_share_the_limit():
    log = InMemoryLog(max_bytes=2**20)
    async with AsyncExitStack() as stack:
        writers = [await stack.enter_async_context(log.open(info(str(n)))) for n in range(20)]
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for n in range(500):
            for writer in writers:
                await writer.append([f"{n:1000}"])
        assert tracemalloc.get_traced_memory()[1] < 2 * 2**20


@pytest.mark.parametrize("name", ["ttl", "max_run_bytes", "max_bytes", "max_runs"])
def test_in_memory_limits_are_positive(name):
    with pytest.raises(ValueError, match=name):
        InMemoryLog(**{name: 0})
