"""One stream of custom events to many readers, each in a task of its own."""

from functools import partial

import anyio.itertools
import asyncstdlib
from langgraph.stream import CustomTransformer

from benchmarks.graphs import OUR_EVENTS, THEIR_EVENTS, count_each, loop_turn
from benchmarks.harness import Workload
from benchmarks.workloads import V3

TITLE = "Fan-out with `tee()`"
STDLIB, ANYIO = "asyncstdlib.tee", "anyio.itertools.tee"
BRANCHES = (1, 8, 64, 256)


async def ours(size, n, paced, graph=OUR_EVENTS):
    async with graph.stream_events({"size": size, "paced": paced}) as run:
        return await count_each(run.custom.tee(n))


async def ours_in_batches(size, n):
    async def count_batches(branch):
        return sum([len(batch) async for batch in branch.batches()])

    async with OUR_EVENTS.stream_events({"size": size}) as run:
        return await count_each(run.custom.tee(n), count_batches)


async def v3(size, n, paced):
    state = {"size": size, "paced": paced}
    run = await THEIR_EVENTS.astream_events(state, version="v3", transformers=[CustomTransformer])
    return await count_each(run.custom.atee(n))


async def numbers(size, paced):
    turn = loop_turn()
    for n in range(size):
        yield n
        if paced:
            await turn()


async def stdlib(size, n, paced):
    # It needs a lock only if its source can suspend, so the burst goes without.
    lock = anyio.Lock(fast_acquire=True) if paced else None
    async with asyncstdlib.tee(numbers(size, paced), n, lock=lock) as branches:
        return await count_each(branches)


async def anyio_tee(size, n, paced):
    return await count_each(anyio.itertools.tee(numbers(size, paced), n))


GOALS = {
    (8, False): {V3: 12},
    (64, False): {V3: 20, STDLIB: 0.7},
    (8, True): {V3: 1.8, STDLIB: 1.2},
    (64, True): {V3: 1.7, STDLIB: 1.5},
}


def name_of(n, paced):
    return f"`tee({n})`, {'paced' if paced else 'burst'}"


def fan_out(n, paced):
    size = {1: 20_000, 8: 20_000, 64: 5_000, 256: 2_000}[n] // (4 if paced else 1)
    peers = {V3: v3, STDLIB: stdlib, ANYIO: anyio_tee}
    peers = {peer: partial(function, n=n, paced=paced) for peer, function in peers.items()}
    contestant = partial(ours, n=n, paced=paced)
    return Workload(name_of(n, paced), size, contestant, peers, goals=GOALS.get((n, paced), {}))


def in_batches(n):
    peers = {STDLIB: partial(stdlib, n=n, paced=False)}
    name = f"`tee({n})`, burst, read with `batches()`"
    return Workload(name, 20_000, partial(ours_in_batches, n=n), peers, goals={STDLIB: 3})


WORKLOADS = [
    *(fan_out(n, paced) for paced in (False, True) for n in BRANCHES),
    in_batches(8),
    in_batches(64),
]
