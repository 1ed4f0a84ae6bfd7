"""The stream of a whole thread: each of its runs in turn, until the client leaves.

A frame's id is `RUN:NUMBER`, so a client can come back in the middle of any run that is logged.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from anyio import CancelScope, sleep
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from anabranch._wire.entries import Opening
from anabranch.server._errors import NotFound
from anabranch.server._formats.encoder import Ending
from anabranch.server._formats.langgraph import LangGraphEncoder
from anabranch.server._formats.langgraph_json import wire_frame
from anabranch.server._http.sse import EventResponse, EventStream
from anabranch.server._log.interface import FramesGone
from anabranch.server._routes.langgraph_common import known_thread
from anabranch.server._routes.langgraph_specs import FORMAT
from anabranch.server._routes.langgraph_threads import state_json
from anabranch.server._runner.run_records import RunRecord
from anabranch.server._runner.threads import ThreadRecord
from anabranch.server._service.service import Service, service_of
from anabranch.server._streaming.joining import LogFollower

_MODES = ("run_modes", "lifecycle", "state_update")
_POLL = 0.2


async def watch(request: Request) -> Response:
    service, thread = service_of(request), await known_thread(request)
    modes = request.query_params.getlist("stream_mode") or ["run_modes"]
    if not set(modes).issubset(_MODES):
        raise HTTPException(422, f"`stream_mode` must be among: {', '.join(_MODES)}.")
    runs = {run.run_id: run for run in await service.runs.of(thread)}
    seen = {key for key, run in runs.items() if run.status not in ("pending", "running")}
    run_id, _, number = request.headers.get("last-event-id", "").partition(":")
    if run_id in ("-", "-1"):  # from the start
        seen = set()
    elif run_id:
        if run_id not in runs or not (number == "end" or (number.isdecimal() and len(number) < 19)):
            raise HTTPException(422, "Last-Event-ID is not the id of an event of this thread.")
        since = runs[run_id].started_at or 0
        seen = {key for key in seen if (runs[key].started_at or 0) < since}
        seen |= {run_id} if number == "end" else set()
    cursors = {run_id: int(number)} if number.isdecimal() else {}
    return _ThreadWatch(service, thread, modes, seen, cursors)


class _Endless(LangGraphEncoder):
    """A client takes `end` for the end of its stream."""

    def end(self, ending: Ending) -> Iterable[str]:
        return [*super().end(ending)][:-1]


class _OneRun:
    """The `FrameSink` of one run. Its end leaves the thread's stream open."""

    def __init__(self, stream: EventStream, run_id: str) -> None:
        self.last_id, self.closed = 0, False
        self.last_frames: Sequence[str] = ()
        self._stream = stream
        self._run_id = run_id

    async def write(self, frames: Sequence[str], *, last: bool = False) -> None:
        self.closed = last
        numbered = enumerate(frames, self.last_id + 1)
        await self._stream.write_text(
            "".join(f"{f}\nid: {self._run_id}:{n}\n\n" for n, f in numbered)
        )

    def break_off(self, frames: Iterable[str]) -> None:
        self.closed, self.last_frames = True, [*frames]


class _ThreadWatch(EventResponse):
    def __init__(
        self,
        service: Service,
        thread: ThreadRecord,
        modes: Collection[str],
        seen: set[str],
        cursors: Mapping[str, int],
    ) -> None:
        super().__init__({}, service.heartbeat)
        self._service = service
        self._log = service.setup.log
        self._thread = thread
        self._modes = modes
        self._seen = seen
        self._cursors = cursors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream, watching = EventStream(self, receive, send), CancelScope()
        stream.put(())  # the headers, even if the thread is idle

        async def produce() -> None:
            with watching, suppress(NotFound):  # the thread has been deleted
                await self._follow_runs(stream)
            stream.break_off(())

        with self._service.setup.admission.join_slot():
            await stream.serve(produce, watching.cancel)

    async def _follow_runs(self, stream: EventStream) -> None:
        thread = self._thread
        known: object = ()
        while not self._service.setup.admission.closed:
            if (latest := await self._log.latest(thread.key)) != known:
                known = latest
                now = await self._service.threads.record(thread.owner, thread.thread_id)
                if now.created_at != thread.created_at:  # its id is in use again
                    return
                runs = [r for r in await self._service.runs.of(now) if r.status != "pending"]
                for run in sorted(runs, key=lambda run: run.started_at or run.created_at):
                    if run.run_id not in self._seen:
                        self._seen.add(run.run_id)
                        await self._follow(stream, run)
            await sleep(_POLL)

    async def _follow(self, stream: EventStream, run: RunRecord) -> None:
        run_id, part = run.run_id, _OneRun(stream, run.run_id)
        if "lifecycle" in self._modes and run_id not in self._cursors:
            await stream.write_text(f"{_status(run_id, 'running')}\n\n")
        if "run_modes" in self._modes and (info := await self._log.get(run_id)) and info.logged:
            try:
                opening = (await self._log.read(run_id, 0)).frames
                ours = opening and run.format == FORMAT
                options = Opening.read(opening[0]).options if ours else {}
                encoder = _Endless(**options, run_id=run_id, thread_id=self._thread.thread_id)
                follower = LogFollower(self._log, run_id, encoder)
                await follower.skip_to(self._cursors.get(run_id, 0))
                await follower.follow(part)
            except FramesGone as error:
                part.break_off(
                    [wire_frame({"error": "FramesGone", "message": str(error)}, "error")]
                )
        await self._log.wait(run_id)
        frames = [*part.last_frames]
        if "state_update" in self._modes:
            frames.append(wire_frame({"state": await self._state()}, "state_update"))
        if "lifecycle" in self._modes:
            frames.append(_status(run_id, (await self._log.get(run_id) or run).status))
        frames.append(wire_frame({"run_id": run_id, "status": "run_done"}, "metadata"))
        await stream.write_text("\n\n".join(frames) + f"\nid: {run_id}:end\n\n")

    async def _state(self) -> dict[str, Any]:
        threads, thread_id = self._service.threads, self._thread.thread_id
        found = await threads.index.standing(await threads.record(self._thread.owner, thread_id))
        return state_json(await threads.shown(found.record, found.state), thread_id)


def _status(run_id: str, status: str) -> str:
    return wire_frame({"run_id": run_id, "status": status}, "run_status")


WATCH_ROUTES = [Route("/threads/{thread_id}/stream", watch)]
