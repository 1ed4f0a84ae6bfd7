"""Admits runs, gives each a task to live in, drains them, and takes over other workers' runs."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace

from anyio import CancelScope, Event, create_task_group, current_time, move_on_after, sleep
from anyio.abc import TaskGroup, TaskStatus

from anabranch import ThreadBusy
from anabranch._wire.entries import Opening
from anabranch.server._errors import Abandoned, Refused, is_outage, logger
from anabranch.server._log.interface import LogWriter, RunInfo, RunStatus
from anabranch.server._runner.inputs import admissible, prepare, record_thread
from anabranch.server._runner.job import Job, record
from anabranch.server._runner.recovery import next_attempt, restore_log
from anabranch.server._runner.setup import Setup
from anabranch.server._runner.spec import RunSpec
from anabranch.server._runner.tickets import Progress, Ticket

type HasLeft = Callable[[], Awaitable[bool]]

_POLL, _SCAN, _RARE_SCAN = 0.2, 2, 30
"""Seconds between looks at the log's queue, and at the saver's: seldom if the log is shared."""
_PATIENCE = 5
"""Seconds that runs get to let go of their threads, once the grace time is over."""


class Runner:
    def __init__(self, setup: Setup, grace: float) -> None:
        self.setup = setup
        self.drain_requested = False
        """A signal handler may set this."""
        self._grace = grace
        self._jobs: dict[str, Job] = {}
        self._taking: set[str] = set()
        self._lifespan: TaskGroup | None = None

    # Starting

    @asynccontextmanager
    async def admit(self, spec: RunSpec, has_left: HasLeft) -> AsyncIterator[Job]:
        """Accept a run, or raise `Refused`. The caller runs the job within the block."""
        setup = self.setup
        spec = admissible(setup.graph(spec.graph), spec)
        async with AsyncExitStack() as stack:
            stack.enter_context(setup.admission.run_slot(spec.owner))
            queues = spec.if_busy == "enqueue" and spec.logged and spec.outlives_client
            if queues and await setup.admission.is_busy(spec.key):
                progress = Progress(spec=spec, created_at=await record_thread(setup, spec))
                info = self._info(progress, "pending")
                writer = await stack.enter_async_context(setup.log.open(info))
            else:
                progress, writer = await self._take_turn(spec, has_left, stack)
            await writer.append([Opening(spec.options).entry()] if spec.logged else ())
            async with self._job(progress, writer, AsyncExitStack(), new=True) as job:
                yield job

    async def _take_turn(
        self, spec: RunSpec, has_left: HasLeft, stack: AsyncExitStack
    ) -> tuple[Progress, LogWriter]:
        admission = self.setup.admission
        async with admission.turn(spec.key, spec.if_busy):
            while True:
                if spec.if_busy != "reject" and not spec.outlives_client and await has_left():
                    raise Abandoned("The client left before the run's turn came.")
                ready, now = await prepare(self.setup, spec)
                admission.check_open()
                progress = Progress(spec=ready, created_at=now, started_at=now)
                with suppress(ThreadBusy):  # another worker was quicker
                    opening = self.setup.log.open(self._info(progress, "running"))
                    return progress, await stack.enter_async_context(opening)
                await admission.wait_until_free(spec.key or "", spec.if_busy)

    def _info(self, progress: Progress, status: RunStatus) -> RunInfo:
        spec = progress.spec
        naming = spec.run_id, spec.key, spec.owner, spec.graph, spec.format, spec.logged
        return RunInfo(*naming, progress.created_at, status, durable=self.setup.is_durable(spec))

    @asynccontextmanager
    async def _job(
        self,
        progress: Progress,
        writer: LogWriter,
        holding: AsyncExitStack,
        ticket: Ticket | None = None,
        *,
        new: bool = False,
    ) -> AsyncIterator[Job]:
        """`holding` has the claim on the ticket, which must end before the run is offered."""
        setup, run_id, job = self.setup, progress.spec.run_id, None
        try:
            try:
                if new and setup.is_durable(progress.spec):
                    ticket = await holding.enter_async_context(setup.tickets.hold(run_id))
                job = self._jobs[run_id] = Job(setup, progress, writer, ticket)
                if new:
                    await self._accept(job, ticket)
                if setup.admission.closed:
                    job.drain()
                yield job
            finally:
                self._jobs.pop(run_id, None)
                await holding.aclose()
        except Exception:
            if new and not (job and job.accepted):  # its client is told so, and may ask again
                with suppress(Exception):
                    await writer.finish("error", ())
            raise
        finally:
            with CancelScope(shield=True), _logging("A run could not be put away"):
                if job and job.handed_over:
                    await writer.hand_over()
                elif job and job.ended and ticket is not None:
                    await setup.tickets.delete(run_id)

    async def _accept(self, job: Job, ticket: Ticket | None) -> None:
        if job.progress.started_at is not None:
            await job.note_attempt()
        else:
            await record(self.setup, job.progress, "pending")
            if ticket is not None:
                await ticket.save(job.progress)
        job.accepted = True

    @asynccontextmanager
    async def start(self, spec: RunSpec, has_left: HasLeft) -> AsyncIterator[Job]:
        """Accept a logged run and start it, or raise `Refused`.

        A durable run lives in the app's lifespan, if it has one. Any other lives in this block,
        whose end waits for it.
        """
        if self._lifespan is not None and self.setup.is_durable(spec):
            job = await self._lifespan.start(self._host, spec, has_left)
            job.in_request = False
            yield job
            return
        failure = None
        async with create_task_group() as group:
            try:
                yield await group.start(self._host, spec, has_left)
            except Exception as error:  # which comes out as it is, in no group
                failure = error
        if failure is not None:
            raise failure

    async def _host(
        self, spec: RunSpec, has_left: HasLeft, *, task_status: TaskStatus[Job]
    ) -> None:
        job = None
        try:
            async with self.admit(spec, has_left) as job:
                task_status.started(job)
                await job.run()
        except Exception as error:
            if job is None:
                raise
            logger.exception("A run's store failed")
            if not job.began.is_set():
                job.refusal = error
        finally:
            if job is not None:
                job.began.set()

    # Stopping

    def is_ready(self) -> bool:
        return not (self.drain_requested or self.setup.admission.closed)

    def is_here(self, run_id: str) -> bool:
        return run_id in self._jobs

    def progress_of(self, run_id: str) -> Progress | None:
        """Of a run on this worker."""
        return self._jobs[run_id].progress if run_id in self._jobs else None

    def shutdown(self) -> None:
        """Cancel every run, and refuse new ones."""
        for job in list(self._jobs.values()):
            job.abort()
        self.setup.admission.close()
        self.setup.admission.cut_streams()

    async def drain(self) -> None:
        """Refuse new runs, and let those here end or move on within the grace time."""
        admission = self.setup.admission
        admission.close()
        for job in list(self._jobs.values()):
            job.drain()
        with move_on_after(self._grace):
            # Clients stay while they can, as some cannot reconnect. They follow their runs' moves.
            await admission.wait_until_idle(streams=self.setup.log.shared)
        for job in list(self._jobs.values()):
            job.cut()
        with move_on_after(_PATIENCE):
            await admission.wait_until_idle(streams=False)
        admission.cut_streams()

    # Taking over

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Take over runs that have no worker, from before the block begins. Drain at its end."""
        async with create_task_group() as group:
            self._lifespan = group
            await self._look_for_runs(group, scan=True)
            group.start_soon(self._keep_looking, group)
            try:
                yield
                await self.drain()
            finally:
                self._lifespan = None
                group.cancel_scope.cancel()
        self.drain_requested = self.setup.admission.closed = False  # an app can be served again

    async def _keep_looking(self, group: TaskGroup) -> None:
        scanned, interval = current_time(), _RARE_SCAN if self.setup.log.shared else _SCAN
        while not self.drain_requested:
            await sleep(_POLL)
            if scan := current_time() > scanned + interval:
                scanned = current_time()
            if not self.drain_requested:
                await self._look_for_runs(group, scan=scan)
        await self.drain()

    async def _look_for_runs(self, group: TaskGroup, *, scan: bool) -> None:
        """The log's queue offers the runs that it knows. The saver has those that it has lost."""
        setup = self.setup
        if not setup.lasting or setup.admission.closed:
            return
        try:
            run_ids = list(await setup.log.orphans(setup.admission.room))
            for run_id in await setup.tickets.run_ids() if scan else ():
                if not self.is_here(run_id):
                    run = await setup.log.get(run_id)
                    run_ids += [] if run and run.is_live else [run_id]
            for run_id in await self._in_order(run_ids):
                placed = Event()
                group.start_soon(self._take_over, run_id, placed)
                await placed.wait()
        except Exception as error:
            if not is_outage(error):  # requests and runs report that
                logger.exception("The queue of runs could not be read")

    async def _in_order(self, run_ids: Iterable[str]) -> list[str]:
        """Those that have their threads come first, then those that wait, oldest first."""
        ranks = {}
        for run_id in set(run_ids) - self._taking - self._jobs.keys():
            with _logging(f"The ticket of run {run_id} could not be read"):
                progress = await self.setup.tickets.read(run_id)
                ranks[run_id] = (not progress.started_at, progress.created_at) if progress else ()
        return sorted(ranks, key=ranks.__getitem__)

    async def _take_over(self, run_id: str, placed: Event) -> None:
        self._taking.add(run_id)
        try:
            # Another worker has it, or this one is full. Either way it is offered again.
            with (
                _logging(f"Run {run_id} could not be carried on"),
                suppress(ThreadBusy, Refused),
                self.setup.admission.run_slot(None),
            ):
                await self._carry_on(run_id, placed)
        finally:
            self._taking.remove(run_id)
            placed.set()

    async def _carry_on(self, run_id: str, placed: Event) -> None:
        setup = self.setup
        async with AsyncExitStack() as holding, AsyncExitStack() as logging:
            ticket = await holding.enter_async_context(setup.tickets.hold(run_id))
            progress, run = await setup.tickets.read(run_id), await setup.log.get(run_id)
            if progress is None or (run is not None and not run.is_live):
                await self._close_case(progress, run)
                await holding.aclose()
                return await setup.tickets.delete(run_id)
            setup.graph(progress.spec.graph)  # one that this worker lacks is left to another
            if run is not None:
                writer = await logging.enter_async_context(setup.log.reopen(run))
            else:
                run = self._info(progress, "running" if progress.started_at else "pending")
                writer = await logging.enter_async_context(setup.log.open(run))
                progress = await restore_log(setup, progress, writer, ticket)
            async with self._job(replace(progress, entries=()), writer, holding, ticket) as job:
                job.in_request = False
                if run.stopping:
                    job.abort()
                placed.set()
                await job.run(found=run)

    async def _close_case(self, progress: Progress | None, run: RunInfo | None) -> None:
        """For a run that has ended in the log, or whose worker died before it could accept it."""
        setup = self.setup
        if run is not None and run.is_live:
            async with setup.log.reopen(run) as writer:
                await writer.finish("error", ())
        elif run is not None and progress is not None:
            latest = await setup.log.latest(run.thread or "")
            if progress.ending is None and latest is not None and latest.run_id == run.run_id:
                await next_attempt(setup, replace(progress, crashes=setup.limits.max_attempts))
            if await setup.threads.get(run.owner, progress.spec.thread_id or ""):
                await record(setup, progress, run.status)


@contextmanager
def _logging(problem: str) -> Iterator[None]:
    """For work that nobody waits for, and that a later look at the queue makes up for."""
    try:
        yield
    except Exception:
        logger.exception(problem)
