"""Deletes old threads and the records of old runs, if the app is told to."""

from contextlib import suppress
from dataclasses import dataclass
from math import inf
from time import time

from anyio import sleep

from anabranch import ThreadBusy
from anabranch.checkpoint import Search
from anabranch.server._errors import Refused, logger
from anabranch.server._http.paced import Pace
from anabranch.server._runner.setup import Setup
from anabranch.server._runner.threads import keys_under, owner_and_id, passing_over
from anabranch.server._service.threads import ThreadService

_HOUR = 3600
_ENOUGH = 100
"""A sweep ends once this many of the oldest threads in a row have turned out to be in use."""


@dataclass(frozen=True, kw_only=True)
class Retention:
    """How many seconds a server keeps things for. `None`, the default, is for good.

    A busy thread is never deleted. The app's `lifespan` does the deleting, or else call `sweep`.

    ```python
    create_app(graphs, retention=Retention(threads=30 * 86400, runs=7 * 86400))
    ```

    Raises:
        ValueError: A value is neither `None` nor a number above 0.
    """

    threads: float | None = None
    """From a thread's last change. Its states and its runs' records go with it."""
    runs: float | None = None
    """From a run's end. Only its record goes, and not what it did to its thread."""

    def __post_init__(self) -> None:
        for name, age in vars(self).items():
            if age is not None and not (type(age) in (int, float) and 0 < age < inf):
                raise ValueError(f"Retention.{name} is seconds above 0, or None, not {age!r}.")


async def keep_house(setup: Setup, threads: ThreadService, retention: Retention) -> None:
    """For an app's lifespan: complete the catalog, and then sweep now and again."""
    ages = [age for age in vars(retention).values() if age]
    while True:
        try:
            if setup.lasting:
                await threads.index.complete()
            await sweep(setup, threads, retention)
        except Exception:
            logger.exception("The stored threads could not be indexed or swept")
        if not ages:
            return
        await sleep(min(_HOUR, max(min(ages) / 10, 1)))


async def sweep(setup: Setup, threads: ThreadService, retention: Retention) -> None:
    if retention.threads:
        await _sweep_threads(threads, time() - retention.threads)
    if retention.runs:
        await _sweep_runs(setup, time() - retention.runs)


async def _sweep_threads(threads: ThreadService, cutoff: float) -> None:
    """The catalog only suggests: each thread's own state decides."""
    old, recent, pace = [], 0, Pace()
    async for key in await threads.index.keys(Search(None, order="updated_at", descending=False)):
        found = await threads.index.look_up(key)
        if found is not None and found.updated_at < cutoff:
            old.append((found.record.owner, found.record.thread_id))
            recent = 0
        elif (recent := recent + 1) == _ENOUGH:
            break
        await pace.rest()
    for owner, thread_id in old:
        with (
            passing_over(thread_id),
            suppress(Refused),
        ):  # it is busy, or another worker was quicker
            await threads.delete(await threads.record(owner, thread_id), unused_since=cutoff)
        await pace.rest()


async def _sweep_runs(setup: Setup, cutoff: float) -> None:
    pace = Pace()
    async for key in keys_under(setup.saver, "runs/"):
        with passing_over(key), suppress(Refused, ThreadBusy):
            thread = owner_and_id(key)
            runs = (await setup.runs.of(*thread)).values()
            if old := [r.run_id for r in runs if r.status != "pending" and r.updated_at < cutoff]:
                await setup.runs.forget(*thread, old)
        await pace.rest()
