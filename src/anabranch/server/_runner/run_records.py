"""Which runs a thread has had. They are kept in the saver, and so outlast the event log."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from anabranch.checkpoint import Record, Saver
from anabranch.server._log.interface import RunStatus
from anabranch.server._runner.threads import changing, stored_key


class RunRecord(NamedTuple):
    run_id: str
    graph: str
    format: str
    status: RunStatus
    created_at: float
    started_at: float | None
    """None if it has not had its turn on the thread."""
    metadata: dict[str, Any]
    if_busy: str = "reject"
    updated_at: float = 0


class RunRecords:
    """One log for each thread. A run is added at its end, and also when it is made to wait.

    A run's records are at `|RUN|`. An empty one at `|RUN` prunes them, and says it was deleted.
    """

    def __init__(self, saver: Saver) -> None:
        self._saver = saver

    async def add(self, owner: str | None, thread_id: str, run: RunRecord) -> None:
        async with changing(self._saver, stored_key("runs", owner, thread_id)) as claim:
            await claim.append(Record(f"|{run.run_id}|", json.dumps(run._asdict())))

    async def of(self, owner: str | None, thread_id: str) -> dict[str, RunRecord]:
        """By their ids."""
        return (await self.read(owner, thread_id))[0]

    async def read(
        self, owner: str | None, thread_id: str
    ) -> tuple[dict[str, RunRecord], set[str]]:
        """The runs by their ids, and the ids of deleted ones, which the log may still have."""
        stored = await self._saver.read(stored_key("runs", owner, thread_id))
        runs = (RunRecord(**json.loads(record.body)) for record in stored if record.body)
        return {run.run_id: run for run in runs}, {r.path[1:] for r in stored if not r.body}

    async def forget(self, owner: str | None, thread_id: str, run_ids: Iterable[str]) -> None:
        async with changing(self._saver, stored_key("runs", owner, thread_id)) as claim:
            for run_id in run_ids:
                await claim.append(Record(f"|{run_id}", ""), prune=True)

    async def delete(self, owner: str | None, thread_id: str) -> None:
        await self._saver.adelete_thread(stored_key("runs", owner, thread_id))
