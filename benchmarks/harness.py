"""Runs the contestants of a workload in turns, and compares them round by round."""

import gc
import inspect
import statistics
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio

OURS, TRIO = "anabranch", "anabranch on trio"


@dataclass
class Workload:
    """A contestant takes `size` and returns how many items arrived, which must be `size`.

    Under the measure "own" it returns that count and its own figure, in microseconds, and
    under "bytes" likewise.
    """

    name: str
    size: int
    ours: Callable
    peers: dict[str, Callable]
    measure: str = "cpu"  # or "wall", "memory", "own", "bytes"
    goals: dict[str, float] = field(default_factory=dict)
    on_trio: bool | Callable = True
    """Whether `ours` also runs on trio, or another contestant that stands for that."""
    warm_up: bool = True
    """Whether each contestant first runs once at a small size. Some see to that themselves."""

    def contestants(self):
        yield OURS, self.ours, "asyncio"
        if callable(self.on_trio):
            yield TRIO, self.on_trio, "trio"
        elif self.on_trio and inspect.iscoroutinefunction(self.ours):
            yield TRIO, self.ours, "trio"
        for name, peer in self.peers.items():
            yield name, peer, "asyncio"


def peak_bytes():
    return tracemalloc.get_traced_memory()[1]


METERS = {
    "cpu": lambda: time.process_time() * 1e6,
    "wall": lambda: time.perf_counter() * 1e6,
    "memory": peak_bytes,
    "own": lambda: 0,
    "bytes": lambda: 0,
}


def measure(contestant, size, meter="cpu", backend="asyncio"):
    """One figure per item. Starting the event loop is not counted."""
    read = METERS[meter]

    async def timed():
        start = read()
        return await contestant(size), read() - start

    gc.collect()
    gc.freeze()  # so that nobody pays to collect the peers' modules
    if meter == "memory":
        tracemalloc.start()
    try:
        if inspect.iscoroutinefunction(contestant):
            result, spent = anyio.run(timed, backend=backend)
        else:
            start = read()
            result, spent = contestant(size), read() - start
    finally:
        tracemalloc.stop()
        gc.unfreeze()
    arrived, figure = result if meter in ("own", "bytes") else (result, spent / size)
    if arrived != size:
        raise AssertionError(f"{arrived} of {size} items arrived from {contestant}")
    return figure


def spread(values):
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def compare(workload, rounds):
    if workload.measure in ("memory", "bytes"):
        rounds = 1  # it hardly varies, and tracing is slow
    contestants = list(workload.contestants())
    figures = {name: [] for name, _, _ in contestants}
    for _, contestant, backend in contestants if workload.warm_up else ():
        measure(contestant, max(1, workload.size // 20), workload.measure, backend)
    for turn in range(rounds):
        for name, contestant, backend in contestants[:: -1 if turn % 2 else 1]:
            figures[name].append(measure(contestant, workload.size, workload.measure, backend))
    ratios = {
        peer: spread(
            [theirs / ours for theirs, ours in zip(figures[peer], figures[OURS], strict=True)]
        )
        for peer in workload.peers
    }
    return {
        "size": workload.size,
        "measure": workload.measure,
        "rounds": rounds,
        "figures": {name: statistics.median(values) for name, values in figures.items()},
        "ratios": ratios,
        "goals": workload.goals,
    }
