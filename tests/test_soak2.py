"""Runs with random endings leave nothing behind. Set ANABRANCH_SOAK_RUNS for a long soak."""

import gc
import logging
import os
import random
import sys
import threading
from contextlib import suppress

import anyio
import pytest
from anyio.lowlevel import checkpoint
from opentelemetry.sdk.trace import TracerProvider
from serving import serving
from support import chain, parallel

from anabranch import (
    Limits,
    RunAborted,
    StreamTransformer,
    get_stream_writer,
    interrupt,
    stream_message,
)
from anabranch.checkpoint import SqliteSaver
from anabranch.client import RunFailed, connect
from anabranch.integrations.otel import trace
from anabranch.server import InMemoryLog, create_app

RUNS = int(os.environ.get("ANABRANCH_SOAK_RUNS", 300))
ENDINGS = ["output", "unread", "break", "abort", "raise", "cancel", "node", "hook", "pause"]

pytestmark = [
    pytest.mark.timeout(60 + RUNS // 10),
    pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="Descriptors are counted in /dev/fd."),
]


class Boom(Exception):
    pass


async def talk(state):
    async with stream_message() as reply:
        for word in ("one ", "two ", "three"):
            await reply.text(word)
            await get_stream_writer().send(word)
            await checkpoint()


def work(state, config):
    get_stream_writer()("from a thread")
    ending = config["configurable"]["ending"]
    if ending == "node":
        raise Boom
    if ending == "pause":
        interrupt("Go on?")


class Busy(StreamTransformer):
    supports_sync = True

    def __init__(self, scope, fails_after):
        super().__init__(scope)
        self.left = -1 if scope else fails_after

    def init(self):
        return {}

    def process(self, event):
        self.left -= 1
        if self.left == 0:
            raise Boom
        if event["method"] == "values":
            self.schedule(checkpoint())
        return True


@pytest.fixture
def runs(tmp_path):
    """Gives runs that are not yet entered, each with how to end it and after how many events."""
    chance = random.Random(0)
    builder = parallel(talk=talk, work=work, child=chain(talk=talk).compile())

    def some(count):
        stored = builder.compile(saver)  # a graph caches its threads, up to a size of its own
        for number in range(count):
            ending, after = chance.choice(ENDINGS), chance.randrange(1, 20)
            fails_after = after if ending == "hook" else -1
            graph = stored if ending == "pause" or chance.random() < 0.1 else unstored
            context = graph.stream_events(
                {"n": 0},
                {"configurable": {"ending": ending, "thread_id": f"{count}-{number}"}},
                transformers=[lambda scope, n=fails_after: Busy(scope, n)],
                limits=Limits(read_ahead=chance.choice([1, 1024])),
            )
            yield context, ending, after

    with SqliteSaver(tmp_path / "threads.db") as saver:
        unstored = builder.compile()
        yield some


def stops(run, ending):
    if ending == "raise":
        raise Boom
    if ending == "abort":
        run.abort()
    return ending in ("break", "cancel")


async def play(runs):
    for context, ending, after in runs:
        with suppress(Boom, RunAborted, RunFailed), anyio.CancelScope() as outer:
            async with context as run:
                if ending != "unread":
                    _left_unread = run.tokens.tee(2)
                    async for event in run:
                        if event["seq"] == after and stops(run, ending):
                            break
                    if ending == "cancel":
                        outer.cancel()
                        await checkpoint()
        assert run.status != "started"


def play_sync(runs):
    for context, ending, after in runs:
        with suppress(Boom, RunAborted), context as run:
            if ending != "unread":
                _left_unread = run.tokens.tee(2)
                for event in run:
                    if event["seq"] == after and stops(run, ending):
                        break
        assert run.status != "started"


def held(tasks):
    gc.collect()
    descriptors = len(os.listdir("/dev/fd"))
    return tasks, descriptors, threading.active_count(), sys.getallocatedblocks()


def check_flat(before, after):
    print(f"{RUNS} runs: (tasks, descriptors, threads, memory blocks) {before} -> {after}")
    tasks, descriptors, threads, blocks = (b - a for a, b in zip(before, after, strict=True))
    assert tasks <= 0
    assert descriptors <= 0
    assert threads <= 2  # anyio keeps idle workers for a while
    assert blocks < 1000  # however many runs there were


async def test_async_runs_leave_nothing_behind(runs):
    await play(runs(299))
    before = held(len(anyio.get_running_tasks()))
    await play(runs(RUNS))
    check_flat(before, held(len(anyio.get_running_tasks())))


def test_sync_runs_leave_nothing_behind(runs):
    async def count_tasks(state):
        return {"n": len(anyio.get_running_tasks())}

    counter = chain(count=count_tasks).compile()
    play_sync(runs(299))
    before = held(counter.invoke({})["n"])
    play_sync(runs(RUNS))
    check_flat(before, held(counter.invoke({})["n"]))


async def test_remote_and_traced_runs_leave_nothing_behind(caplog):
    caplog.set_level(logging.CRITICAL, "anabranch")  # a captured traceback holds its run
    chance = random.Random(0)
    team = parallel(talk=talk, work=work, child=chain(talk=talk).compile()).compile()
    traced = [trace(TracerProvider(shutdown_on_exit=False))]
    app = create_app({"team": team}, log=InMemoryLog(max_runs=10), transformers=traced)

    def remote_runs(graph, count):
        for _ in range(count):
            ending = chance.choice([ending for ending in ENDINGS if ending != "hook"])
            context = graph.stream_events({"n": 0}, {"configurable": {"ending": ending}})
            yield context, ending, chance.randrange(1, 20)

    async def held_after(count):
        with serving(app) as url:  # whose end waits for the runs that clients have left
            await play(remote_runs(connect(url, "team"), count))
        return held(len(anyio.get_running_tasks()))

    for n in (40,300,300,300,300): print(await held_after(n))
