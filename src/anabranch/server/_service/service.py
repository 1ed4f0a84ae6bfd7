"""All that the routes of the three formats share. What a method raises becomes a response."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from time import time
from typing import Any

from anyio import move_on_after
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from anabranch import StateSnapshot
from anabranch._wire.entries import Opening
from anabranch.server._formats.encoder import Encoder
from anabranch.server._http.body import read_body
from anabranch.server._http.fields import Fields
from anabranch.server._http.guards import identity_of
from anabranch.server._log.interface import FramesGone, RunInfo
from anabranch.server._runner.runner import Runner
from anabranch.server._runner.shown import shown
from anabranch.server._runner.spec import RunSpec
from anabranch.server._runner.states import load_state, place
from anabranch.server._runner.threads import ThreadInfo, ThreadRecord, state_key
from anabranch.server._service.access import access_of
from anabranch.server._service.audience import Audience
from anabranch.server._service.configs import safe_config
from anabranch.server._service.runs import NO_RUN, Runs
from anabranch.server._service.search import ran_on
from anabranch.server._service.threads import ThreadService
from anabranch.server._streaming.joining import JoinResponse, LogFollower
from anabranch.server._streaming.starting import StartResponse

type MakeEncoder = Callable[[Mapping[str, Any]], Encoder]
"""From a run's `options`, which are empty if it was started in another format."""

_PATIENCE = 2
"""Seconds that a reader of the state waits for a stopping run to store what it had done."""


class Service:
    """A route finds it with `service_of(request)`. The request carries the caller's identity."""

    def __init__(self, runner: Runner, heartbeat: float) -> None:
        setup = self.setup = runner.setup
        self.created_at = time()
        self.audience = Audience()
        self.threads = ThreadService(setup)
        self.runs = Runs(runner, self.threads)
        self.graph_names = list(setup.graphs)
        self.limits = setup.limits
        self._runner = runner
        self.heartbeat = heartbeat
        self._graph = setup.graph
        self._transformers = setup.transformers
        self._log = setup.log
        self._threads = setup.threads
        self._runs = setup.runs
        self._admission = setup.admission

    async def body(self, request: Request) -> Fields:
        """The JSON object in the request, within the limits of size and nesting."""
        return await read_body(request, self.limits)

    def input_keys(self, graph: str) -> Collection[str] | None:
        """404 for an unknown graph."""
        return self._graph(graph).input_keys

    def reduced_keys(self, graph: str) -> Collection[str]:
        return self._graph(graph).reduced_keys

    async def thread(self, request: Request, thread_id: str) -> ThreadInfo | None:
        record = await self._threads.get(identity_of(request), thread_id)
        return None if record is None else record.info

    async def state(
        self,
        request: Request,
        thread_id: str,
        checkpoint_id: str | None = None,
        *,
        subgraphs: bool = False,
    ) -> StateSnapshot:
        """As the client may see it: output keys only, filtered, with no error text."""
        record = await self.threads.record(identity_of(request), thread_id)
        if record.graph is None:
            return StateSnapshot({}, (), place(thread_id))
        graph = self._graph(record.graph)
        if checkpoint_id is None:
            await self.let_stop(record)
        state = await load_state(graph, record.key, checkpoint_id, subgraphs=subgraphs)
        return await shown(graph, self._transformers, state, thread_id)

    async def find_message(
        self, request: Request, thread_id: str, message_id: str, at: str | None = None
    ) -> str | None:
        """The id of the checkpoint at which a message joined the thread, if it is stored."""
        record = await self.threads.record(identity_of(request), thread_id)
        if record.graph is None:
            return None
        found = await self._graph(record.graph).afind_message(place(record.key, at), message_id)
        return found["configurable"].get("checkpoint_id")

    async def wait_until_free(self, request: Request, thread_id: str) -> None:
        """Waits for a run that is stopping. 409 for any other."""
        await self._admission.wait_until_free(state_key(identity_of(request), thread_id), "reject")

    def config(self, graph: str, given: Fields) -> dict[str, Any]:
        """What a run may have of the config that a client sent."""
        return safe_config(given, self._graph(graph), self.limits)

    def caller(self, request: Request, options: Fields) -> dict[str, Any]:
        """The fields of a `RunSpec` that say who asks for it, and with what context."""
        access = access_of(request)
        return {
            "owner": identity_of(request),
            "context": options.object("context").values,
            "user": access.user and dict(access.user),
            "thread_metadata": access.thread_metadata,
        }

    def start(
        self, spec: RunSpec, encoder: Encoder, headers: Mapping[str, str] = frozendict()
    ) -> Response:
        """Sending the response checks the run, creates its thread if need be, and starts it."""
        if spec.thread_id is not None and spec.owner in self.audience:
            spec = replace(spec, logged=True)
        return StartResponse(self._runner, spec, encoder, headers, self.heartbeat)

    async def run(self, request: Request, thread_id: str | None, run_id: str) -> RunInfo:
        """From the log, or else from its thread's records, in which case it is not `logged`."""
        run, owner = await self._log.get(run_id), identity_of(request)
        record = None if thread_id is None else await self._threads.get(owner, thread_id)
        if run is None and record is not None:
            run = await self._recorded_run(record, run_id)
        if run and run.owner == owner and (ran_on(run, record) or run.thread is thread_id is None):
            return run
        raise HTTPException(404, NO_RUN)

    async def has_had_run(self, request: Request, thread_id: str | None, run_id: str) -> bool:
        """Whether the id is taken, in the log or among the thread's records."""
        if await self._log.get(run_id) is not None:
            return True
        return thread_id is not None and run_id in await self._runs.of(
            identity_of(request), thread_id
        )

    async def latest_run(self, request: Request, thread_id: str) -> RunInfo | None:
        record = await self._threads.get(identity_of(request), thread_id)
        run = None if record is None else await self._log.latest(record.key)
        return run if run is not None and ran_on(run, record) else None

    async def join(
        self, request: Request, run: RunInfo, format: str, make_encoder: MakeEncoder
    ) -> Response:
        """From `Last-Event-ID`, or else from the start."""
        if not run.logged:
            raise HTTPException(409, "This run is not resumable, or its events have expired.")
        cursor = request.headers.get("last-event-id") or "0"
        if not re.fullmatch(r"-1|[0-9]{1,18}", cursor):  # LangGraph's clients start with -1
            raise HTTPException(422, "Last-Event-ID is not the id of an event.")
        if run.is_live and not self._runner.is_here(run.run_id):
            self._admission.check_open()
        try:
            entries = (await self._log.read(run.run_id, 0)).frames
            options = Opening.read(entries[0]).options if entries and run.format == format else {}
            follower = LogFollower(self._log, run.run_id, make_encoder(options))
            await follower.skip_to(max(int(cursor), 0))
        except FramesGone as error:
            raise HTTPException(410, str(error)) from None
        return JoinResponse(follower, self._admission, self.heartbeat)

    async def cancel(self, run: RunInfo, *, wait: bool) -> None:
        await self._log.cancel(run.run_id)
        if wait:
            await self._log.wait(run.run_id)

    async def _recorded_run(self, thread: ThreadRecord, run_id: str) -> RunInfo | None:
        if (run := (await self._runs.of(thread.owner, thread.thread_id)).get(run_id)) is None:
            return None
        naming = run_id, thread.key, thread.owner, run.graph, run.format
        return RunInfo(*naming, logged=False, created_at=run.created_at, status=run.status)

    async def let_stop(self, record: ThreadRecord) -> None:
        # States stay readable while the log is down.
        with move_on_after(_PATIENCE), suppress(ConnectionError):
            if (run := await self._log.latest(record.key)) and run.stopping:
                await self._log.wait(run.run_id)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
