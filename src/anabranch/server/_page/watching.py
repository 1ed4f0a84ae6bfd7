"""The stream that a page follows one thread by, even before the thread exists.

Beside the frames of `encoder`, it has:

    ["hello", {heartbeat}]
    ["thread", {graph, failed, run, next, questions}]   after its state. Null for no thread.
    ["refused", text]                           the thread cannot be shown
    ["run", {id, live, logged}]                         that run's frames follow, from its start

There is no cursor. A page that comes back is told the stored state and the latest run again.
"""

from collections.abc import Iterable, Sequence

from anyio import CancelScope, current_time, sleep
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from anabranch.server._errors import Refused
from anabranch.server._formats.encoder import frame
from anabranch.server._http.guards import identity_of
from anabranch.server._http.sse import EventResponse, EventStream
from anabranch.server._log.interface import RunInfo
from anabranch.server._page.encoder import PageEncoder, StateChanges
from anabranch.server._page.questions import questions_of
from anabranch.server._runner.threads import state_key
from anabranch.server._service.access import access_of
from anabranch.server._service.search import ran_on
from anabranch.server._service.service import service_of
from anabranch.server._streaming.joining import LogFollower

_POLL, _WHILE_RUNNING, _WHILE_IDLE = 0.1, 0.5, 5
"""Seconds between looks for a new run, and between looks at the stored state."""


class _Part:
    """The `FrameSink` of one run. Its end leaves the thread's stream open."""

    def __init__(self, stream: EventStream) -> None:
        self.last_id, self.closed = 0, False
        self._stream = stream

    async def write(self, frames: Sequence[str], *, last: bool = False) -> None:
        self.closed = last
        await self._stream.write(frames)

    def break_off(self, frames: Iterable[str]) -> None:
        self.closed = True
        self._stream.put([*frames])


class Watch(EventResponse):
    def __init__(self, request: Request) -> None:
        service = self._service = service_of(request)
        super().__init__({}, service.heartbeat)
        self._owner, self._access = identity_of(request), access_of(request)
        self._thread_id: str = request.path_params["thread_id"]
        self._key = state_key(self._owner, self._thread_id)
        self._states = StateChanges()
        self._told = ""
        self._followed: str | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream, watching = EventStream(self, receive, send), CancelScope()
        stream.put([frame(["hello", {"heartbeat": self.heartbeat}])])

        async def produce() -> None:
            try:
                # A shutdown cancels the slot's block, and the response must still end whole.
                with watching, self._service.setup.admission.join_slot():
                    await self._keep_looking(stream)
            except Refused as error:  # as when the thread's graph is no longer served
                stream.put([frame(["refused", str(error)])])
            stream.break_off(())

        await stream.serve(produce, watching.cancel)

    async def _keep_looking(self, stream: EventStream) -> None:
        setup = self._service.setup
        known, due = None, current_time()
        while not setup.admission.closed:
            self._service.audience.note(self._owner)
            latest = await setup.log.latest(self._key)
            if latest == known and current_time() < due:
                await sleep(_POLL)
                continue
            known, run = latest, await self._tell_of_thread(stream, latest)
            due = current_time() + (_WHILE_RUNNING if run and run.is_live else _WHILE_IDLE)
            if run and run.run_id != self._followed:
                await self._follow(stream, run)

    async def _tell_of_thread(self, stream: EventStream, run: RunInfo | None) -> RunInfo | None:
        """Gives `run` if it is one of the thread that the caller may see."""
        threads = self._service.threads
        record = await self._service.setup.threads.get(self._owner, self._thread_id)
        frames, thread = [], None
        # The thread may be younger than the request, and so not have been judged with it.
        if record is None or not self._access.allows(record.info.metadata):
            run = None
        else:
            run = run if run and ran_on(run, record) else None
            standing = await threads.index.standing(record)
            state = await threads.shown(record, standing.state)
            frames = self._states.frames(state.values)
            running = run.run_id if run and run.is_live else None
            # A LangGraph thread has this status after a Stop too.
            runs = await self._service.runs.of(record) if standing.status == "error" else []
            thread = {
                "graph": record.graph,
                "failed": bool(runs) and runs[0].status == "error",
                "run": running,
                "next": state.next,
                "questions": [] if running or standing.status == "busy" else questions_of(state),
            }
        told, self._told = self._told, frame(["thread", thread])
        if frames or told != self._told:
            await stream.write([*frames, self._told])
        return run

    async def _follow(self, stream: EventStream, run: RunInfo) -> None:
        self._followed = run.run_id
        about = {"id": run.run_id, "live": run.is_live, "logged": run.logged}
        await stream.write([frame(["run", about])])
        if run.logged:
            encoder = PageEncoder(self._states if run.is_live else None)
            follower = LogFollower(self._service.setup.log, run.run_id, encoder)
            await follower.follow(_Part(stream))
