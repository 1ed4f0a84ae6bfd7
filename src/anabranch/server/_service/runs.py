"""Lists, awaits, stops and forgets the runs of a thread. The caller has checked who asks."""

from collections.abc import Sequence
from contextlib import suppress

from anabranch._wire.entries import EntryReader
from anabranch.server._errors import WORKER_LOST, Conflict, NotFound
from anabranch.server._formats.encoder import Ending
from anabranch.server._log.interface import FramesGone, RunInfo
from anabranch.server._privacy.tool_errors import FAILURE
from anabranch.server._runner.job import run_record
from anabranch.server._runner.run_records import RunRecord
from anabranch.server._runner.runner import Runner
from anabranch.server._runner.threads import ThreadRecord
from anabranch.server._service.search import ran_on
from anabranch.server._service.threads import ThreadService

NO_RUN = "There is no such run, or it has expired."


class Runs:
    def __init__(self, runner: Runner, threads: ThreadService) -> None:
        self.runner = runner
        self._setup = runner.setup
        self._log = runner.setup.log
        self._threads = threads

    async def of(self, thread: ThreadRecord) -> list[RunRecord]:
        """Newest first. The log knows best of those that have not ended."""
        latest = await self._log.latest(thread.key)
        runs, deleted = await self._setup.runs.read(thread.owner, thread.thread_id)
        for run in [run for run in runs.values() if run.status == "pending"]:
            now = await self._log.get(run.run_id)
            if now is not None or await self._setup.tickets.read(run.run_id) is None:
                runs[run.run_id] = run._replace(status=now.status if now else "error")
        if latest and ran_on(latest, thread) and latest.run_id not in runs.keys() | deleted:
            runs[latest.run_id] = await self._unrecorded(latest)
        return sorted(runs.values(), key=lambda run: run.created_at, reverse=True)

    async def get(self, run: RunInfo, thread_id: str | None) -> RunRecord:
        if thread_id is not None:
            runs, deleted = await self._setup.runs.read(run.owner, thread_id)
            if run.run_id in deleted:
                raise NotFound(NO_RUN)
            if run.run_id in runs:
                return runs[run.run_id]._replace(status=run.status)
        return await self._unrecorded(run)

    async def _unrecorded(self, run: RunInfo) -> RunRecord:
        progress = self.runner.progress_of(run.run_id)
        if progress is None and run.durable:
            progress = await self._setup.tickets.read(run.run_id)
        if progress is not None:
            return run_record(progress, run.status)
        times = run.created_at, run.created_at
        return RunRecord(run.run_id, run.graph, run.format, run.status, *times, {})

    async def ending(self, run: RunInfo, thread_id: str | None) -> Ending:
        """Wait for the run's end. Where its events are gone, the output is its thread's state."""
        reader, read, last = EntryReader(), 0, not run.logged
        with suppress(FramesGone):
            while not last:
                entries, last, lost = await self._log.read(run.run_id, read)
                read += len(entries)
                for item in reader.read(entries):
                    if isinstance(item, Ending):
                        return item
                if lost:
                    return Ending("failed", error=WORKER_LOST[0], message=WORKER_LOST[1])
        await self._log.wait(run.run_id)
        if (await self._log.get(run.run_id) or run).status == "error":
            return Ending("failed", error="Error", message=FAILURE)
        if thread_id is None:
            return Ending("failed", error="FramesGone", message="The run's output was not kept.")
        thread = await self._threads.record(run.owner, thread_id)
        state = await self._threads.shown(
            thread, (await self._threads.index.standing(thread)).state
        )
        return Ending("completed", state.values, state.interrupts)

    async def live(self, thread: ThreadRecord) -> list[RunRecord]:
        """The runs that have not ended, newest first."""
        return [r for r in await self.of(thread) if r.status in ("pending", "running")]

    async def roll_back(self, thread: ThreadRecord, run_ids: Sequence[str]) -> None:
        """Cancel the runs, put the thread back as it was before them, and forget them."""
        runs = {run.run_id: run for run in await self.of(thread)}
        live = [key for key, run in runs.items() if run.status in ("pending", "running")]
        if not set(run_ids).issubset(live):
            raise Conflict("A run that has ended cannot be rolled back.")
        if any(runs[key].status == "running" for key in run_ids) and len(live) > len(set(run_ids)):
            raise Conflict("Other runs wait for this thread. Cancel them first.")
        for run_id in (
            key for key in live if key in run_ids
        ):  # so that none that waits gets to start
            await self._log.cancel(run_id)
            await self._log.wait(run_id)
        ended = await self.of(thread)
        if starts := [run.started_at for run in ended if run.run_id in run_ids and run.started_at]:
            if any((r.started_at or 0) > min(starts) for r in ended if r.run_id not in run_ids):
                raise Conflict(
                    "The run was cancelled, but another began before it could be undone."
                )
            await self._threads.roll_back(thread, min(starts))
        await self._setup.runs.forget(thread.owner, thread.thread_id, run_ids)

    async def delete(self, run: RunInfo, thread_id: str) -> None:
        await self.get(run, thread_id)
        if run.is_live and await self._log.get(run.run_id):
            raise Conflict("This run has not ended. Cancel it first.")
        await self._setup.runs.forget(run.owner, thread_id, [run.run_id])
