"""One run on this worker, from its acceptance to its end, or to its hand-over to another."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from time import time
from typing import Any, NamedTuple

from anyio import CancelScope, Event, create_task_group

from anabranch import CheckpointsTransformer, DebugTransformer, Limits, RunControl, ThreadBusy
from anabranch.server._errors import WORKER_LOST, Closing, Refused, logger
from anabranch.server._formats.encoder import Encoder, Ending
from anabranch.server._log.interface import RUN_STATUSES, FramesGone, LogWriter, RunInfo, RunStatus
from anabranch.server._logging import about_run
from anabranch.server._runner.attempts import AttemptWriter
from anabranch.server._runner.context import context_and_configurable
from anabranch.server._runner.inputs import prepare
from anabranch.server._runner.metrics import RunMeter
from anabranch.server._runner.pump import Pump, Write
from anabranch.server._runner.recovery import carried_on, mark, next_attempt
from anabranch.server._runner.run_records import RunRecord
from anabranch.server._runner.setup import Setup
from anabranch.server._runner.states import load_state, place, thread_status
from anabranch.server._runner.tickets import Progress, Ticket

_RAW_LOG_ONLY = Limits(keep=0)
_ON_REQUEST = {"checkpoints": CheckpointsTransformer, "debug": DebugTransformer}
_LOST = Ending("failed", error=WORKER_LOST[0], message=WORKER_LOST[1])


class Outlet(NamedTuple):
    """The one client of a run that is not logged."""

    encoder: Encoder
    write: Write
    finish: Callable[[list[str]], None]
    on_abort: Callable[[], None]


class Job:
    """Made by the runner, which holds the run's place in the log, and its ticket if it has one."""

    def __init__(
        self, setup: Setup, progress: Progress, writer: LogWriter, ticket: Ticket | None
    ) -> None:
        self.progress = progress
        self.began = Event()
        """Set once the run can no longer be refused, or has been."""
        self.refusal: BaseException | None = None
        self.in_request = True
        """Whether it lives in the request that started it, as against the app's lifespan."""
        self.accepted = self.ended = self.handed_over = False
        self._setup = setup
        self._writer = writer
        self._ticket = ticket
        self._graph = setup.graph(progress.spec.graph)
        self._control = RunControl()
        self._entries = AttemptWriter(self._control)
        self._pump: Pump | None = None
        self._waiting = CancelScope()
        self._cancelled = self._cut = self._completed = False
        self._left = Event()

    def abort(self) -> None:
        """Cancel the run for good."""
        self._cancelled = True
        self._stop()

    def leave(self) -> None:
        """Its client has left."""
        if not self.progress.spec.outlives_client:
            self.abort()
            self._left.set()

    def drain(self) -> None:
        """Hand the run over at the end of its step. One that is not durable goes on to its end."""
        if self._ticket is not None:
            self._control.request_drain()

    def cut(self) -> None:
        """Time is up: stop in mid-step, and leave a durable run as a crash would."""
        self._cut = True
        self._entries.is_cut = self._ticket is not None
        self._stop()

    def _stop(self) -> None:
        self._waiting.cancel()
        if self._pump is not None:
            self._pump.abort()

    async def run(self, outlet: Outlet | None = None, *, found: RunInfo | None = None) -> None:
        """`found` is the run as the log had it, if it has come from another worker.

        Raises only if a store fails, and then the run is left unfinished in the log.
        """
        spec = self.progress.spec
        active = self._setup.metrics.active.labels(spec.graph)
        with about_run(spec.graph, spec.thread_id, spec.run_id), active.track_inprogress():
            logger.info("Run taken over" if found else "Run accepted")
            await self._run(outlet, found)
            if self.handed_over:
                logger.info("Run handed over")

    async def _run(self, outlet: Outlet | None, found: RunInfo | None) -> None:
        failure = None
        async with create_task_group() as group:
            group.start_soon(self._obey_cancel)
            group.start_soon(self._report_leaving)
            if self.progress.spec.leased:
                group.start_soon(self._obey_lease)
            try:
                if await self._get_ready(found):
                    await self._attempt(outlet)
            except Exception as error:
                failure = error
            group.cancel_scope.cancel()
        if failure is not None:
            raise failure

    async def _obey_cancel(self) -> None:
        await self._writer.cancelled()
        self.abort()

    async def _obey_lease(self) -> None:
        await self._setup.leases.wait_for_expiry(self.progress.spec.run_id)
        logger.warning("Run cancelled, as its client has vanished")
        self.abort()

    async def _report_leaving(self) -> None:
        """So that every worker knows the run is stopping, and has the next message wait for it."""
        await self._left.wait()
        with suppress(ConnectionError):  # the run stops all the same
            await self._setup.log.cancel(self.progress.spec.run_id)

    async def _get_ready(self, found: RunInfo | None) -> bool:
        """Whether there is an attempt to make. If not, the run has ended or been handed over."""
        if self.progress.ending is not None:
            await self._end(*self.progress.ending)
            return False
        if self.progress.started_at is None:
            self.began.set()
            ending = await self._wait_for_turn(found is not None and found.status == "running")
        else:
            ending = await self._recover() if found else None
        if ending is not None:
            await self._end(RUN_STATUSES[ending.status], self._entries.end(ending))
        return not (self.ended or self.handed_over)

    async def _wait_for_turn(self, has_thread: bool) -> Ending | None:
        try:
            with self._waiting:
                if not has_thread:
                    await self._take_thread()
                spec, now = await prepare(self._setup, self.progress.spec)
                await self.note_attempt(spec=spec, started_at=now)
                return None
        except Closing:
            pass
        except Refused as error:
            return Ending("failed", error=type(error).__name__, message=str(error))
        if self._cancelled or self._ticket is None:
            return Ending("cancelled")
        await self._hand_over()
        return None

    async def _take_thread(self) -> None:
        admission, key = self._setup.admission, self.progress.spec.key or ""
        async with admission.turn(key, "enqueue"):
            while True:
                admission.check_open()
                with suppress(ThreadBusy):  # another worker was quicker
                    return await self._writer.begin()
                await admission.wait_until_free(key, "enqueue")

    async def _recover(self) -> Ending | None:
        log, run_id = self._setup.log, self.progress.spec.run_id
        await self._writer.append(await self._entries.pick_up(log, run_id))
        crashes = self.progress.crashes + (self.progress.before is not None)
        with self._waiting:
            spec = await next_attempt(self._setup, replace(self.progress, crashes=crashes))
            if spec is None:
                return _LOST
            await self.note_attempt(spec=spec, crashes=crashes)
            return None
        if self._cancelled:
            return Ending("cancelled")
        await self._hand_over()
        return None

    async def note_attempt(self, **changes: Any) -> None:
        """Store what a successor needs to tell how far the attempt that is about to begin came."""
        self.progress = replace(self.progress, **changes)
        await self._list_thread_as("busy")
        if self._ticket is not None:
            before = await mark(self._graph, self.progress.spec.key or "")
            await self._save(before=before)

    async def _save(self, **changes: Any) -> None:
        self.progress = replace(self.progress, **changes)
        if self._ticket is not None:
            await self._ticket.save(self.progress)

    async def _attempt(self, outlet: Outlet | None) -> None:
        encoder = self._entries if outlet is None else outlet.encoder
        setup = self._setup
        meter = RunMeter(setup.metrics, self.progress.spec.graph, self._graph.tool_names)
        pump = Pump(self._open_run(), encoder, show_errors=setup.show_errors, meter=meter)
        self._pump = pump
        pump.on_abort = outlet and outlet.on_abort
        if self._cancelled or self._cut:
            pump.abort()

        async def finish(ending: Ending) -> None:
            self._completed = ending.status == "completed"
            if not self.began.is_set():
                self.refusal = pump.refusal
            if outlet is not None:
                await self._end(RUN_STATUSES[ending.status], ())
                outlet.finish(pump.last_frames(ending))
            elif self._goes_on_elsewhere(ending):
                await self._writer.append(pump.unsent)
                if ending.status == "interrupted":
                    spec = carried_on(self.progress.spec)
                    self.progress = replace(self.progress, spec=spec, before=None)
                await self._hand_over()
            else:
                await self._end(RUN_STATUSES[ending.status], pump.last_frames(ending))

        await pump.run(self._log if outlet is None else outlet.write, finish)

    @asynccontextmanager
    async def _open_run(self) -> AsyncIterator[Any]:
        spec = self.progress.spec
        graph = self._graph if spec.key else self._graph.without_threads()
        graph = graph.with_breakpoints(*spec.breakpoints)
        where = place(spec.key or spec.run_id, spec.checkpoint_id)["configurable"]
        ours = {**where, "identity": spec.owner, "run_id": spec.run_id}
        context, configurable = await context_and_configurable(graph, spec, self._setup.context)
        config: Any = {**spec.config, "configurable": configurable | ours}
        asked = [made for mode, made in _ON_REQUEST.items() if mode in spec.modes]
        if self._ticket is not None:
            graph = graph.with_control(self._control)
        transformers = [*self._setup.transformers, *asked]
        async with graph.with_context(context).stream_events(
            spec.input, config, transformers=transformers, limits=_RAW_LOG_ONLY
        ) as run:
            yield run

    async def _log(self, entries: list[str]) -> None:
        await self._writer.append(entries)
        self.began.set()

    def _goes_on_elsewhere(self, ending: Ending) -> bool:
        if self._ticket is None or self._cancelled:
            return False
        if ending.status == "cancelled":
            return self._cut
        return ending.status == "interrupted" and self._control.drained and not ending.interrupts

    async def _hand_over(self) -> None:
        """The runner tells the log, once it has let go of the ticket."""
        log, entries = self._setup.log, list[str]()
        with suppress(FramesGone):
            while not log.shared and (
                more := (await log.read(self.progress.spec.run_id, len(entries), wait=False)).frames
            ):
                entries += more
        await self._save(entries=entries)
        self.handed_over = True

    async def _end(self, status: RunStatus, entries: Sequence[str]) -> None:
        await self._writer.append(())  # raises if the run has been taken from this worker
        await _noting(self._store_end(status, entries))
        self._setup.metrics.runs.labels(self.progress.spec.graph, status).inc()
        await self._writer.finish(status, entries)
        self.ended = True
        logger.info("Run ended: %s", status)
        if self.progress.spec.leased:
            await _noting(self._setup.leases.delete(self.progress.spec.run_id))

    async def _store_end(self, status: RunStatus, entries: Sequence[str]) -> None:
        if entries:
            await self._save(spec=carried_on(self.progress.spec), ending=(status, entries))
        await record(self._setup, self.progress, status)
        spec = self.progress.spec
        if spec.key and self.progress.started_at:
            state = None if self._completed else await load_state(self._graph, spec.key)
            await self._list_thread_as(thread_status(state, status) if state else "idle")

    async def _list_thread_as(self, status: str) -> None:
        if (spec := self.progress.spec).thread_id is not None:
            await self._setup.threads.touch(spec.owner, spec.thread_id, status, time())


async def record(setup: Setup, progress: Progress, status: RunStatus) -> None:
    if (spec := progress.spec).thread_id is not None:
        run = run_record(progress, status)._replace(updated_at=time())
        await setup.runs.add(spec.owner, spec.thread_id, run)


def run_record(progress: Progress, status: RunStatus) -> RunRecord:
    spec, times = progress.spec, (progress.created_at, progress.started_at)
    metadata = spec.config.get("metadata") or {}
    return RunRecord(spec.run_id, spec.graph, spec.format, status, *times, metadata, spec.if_busy)


async def _noting(storing: Awaitable[None]) -> None:
    """Clients hear of the end even if the saver is down."""
    try:
        await storing
    except Exception:
        logger.exception("The end of a run could not be stored")
