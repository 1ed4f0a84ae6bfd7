"""Which runs a thread has had. They are kept in the saver, and so outlast the event log."""

import json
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


class RunRecords:
    """One log for each thread. A run is added at its end, and also when it is made to wait."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver

    async def add(self, owner: str | None, thread_id: str, run: RunRecord) -> None:
        async with changing(self._saver, stored_key("runs", owner, thread_id)) as claim:
            await claim.append(Record("", json.dumps(run._asdict())))

    async def of(self, owner: str | None, thread_id: str) -> dict[str, RunRecord]:
        """By their ids."""
        stored = await self._saver.read(stored_key("runs", owner, thread_id))
        runs = (RunRecord(**json.loads(record.body)) for record in stored)
        return {run.run_id: run for run in runs}

    async def delete(self, owner: str | None, thread_id: str) -> None:
        await self._saver.adelete_thread(stored_key("runs", owner, thread_id))
