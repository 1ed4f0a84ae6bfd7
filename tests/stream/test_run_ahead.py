"""`Limits(run_ahead=True)` lets a graph go on while its reader is busy."""

import threading

import anyio
import pytest
from support import chain

from anabranch import Limits, get_stream_writer

AHEAD = Limits(run_ahead=True)


async def speak(state):
    await get_stream_writer().send("word")


@pytest.mark.parametrize("run_ahead", [False, True])
async def test_later_steps_run_while_the_reader_is_busy(run_ahead):
    ran = []

    async def act(state):
        ran.append("act")

    graph = chain(speak=speak, act=act).compile()
    async with graph.stream_events({}, limits=Limits(run_ahead=run_ahead)) as run:
        words = aiter(run.custom)
        await anyio.wait_all_tasks_blocked()
        assert (words.statistics().current_buffer_used, ran) == (0, [])
        await anext(words)
        await anyio.wait_all_tasks_blocked()
        assert ran == (["act"] if run_ahead else [])


async def test_a_first_read_that_comes_before_the_run_has_had_a_turn():
    async with chain(a=speak, b=speak).compile().stream_events({}, limits=AHEAD) as run:
        await anext(aiter(run.lifecycle))
        await anyio.wait_all_tasks_blocked()
        assert run.status == "completed"


async def test_the_backlog_still_holds_the_graph_and_a_lone_reader_is_not_cut_off():
    sent = []

    async def flood(state):
        for number in range(1000):
            await get_stream_writer().send(number)
            sent.append(number)

    limits = Limits(run_ahead=True, read_ahead=10, max_backlog=100, stall_timeout=0)
    async with chain(flood=flood).compile().stream_events({}, limits=limits) as run:
        numbers = aiter(run.custom)
        await anext(numbers)
        await anyio.wait_all_tasks_blocked()
        assert 100 <= len(sent) < 200
        assert [number async for number in numbers] == list(range(1, 1000))


def test_a_sync_reader_gets_its_items_and_then_the_failure_itself():
    failing = threading.Event()

    def fail(state):
        failing.set()
        raise KeyError("late")

    with chain(speak=speak, fail=fail).compile().stream_events({}, limits=AHEAD) as run:
        words = iter(run.custom)
        assert next(words) == "word"
        assert failing.wait(10)
        with pytest.raises(KeyError, match="late"):
            next(words)
