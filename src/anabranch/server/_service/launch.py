"""Takes a run from a client's request to its response."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import time
from typing import Any, NamedTuple

from anyio import Event
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from anabranch import Command, Graph, Limits
from anabranch.server._formats.encoder import Encoder
from anabranch.server._http.fields import Fields
from anabranch.server._limits import ServerLimits
from anabranch.server._log.interface import EventLog, RunInfo
from anabranch.server._service.admission import Admission, Deferred
from anabranch.server._service.inputs import (
    carries_on,
    check_input,
    check_values,
    fit_to_state,
    safe_config,
)
from anabranch.server._service.records import ThreadRecords, state_key
from anabranch.server._service.resent import speaks_for_the_graph, without_resent
from anabranch.server._service.states import load_state, place
from anabranch.server._streaming.known_run import KnownRunResponse, Outrun

_RAW_LOG_ONLY = Limits(keep=0)


class Launch(NamedTuple):
    """A run that a client asks for."""

    graph: str
    thread_id: str | None
    input: Mapping[str, Any] | Command[Any] | None
    run_id: str
    encoder: Encoder
    format: str
    config: Fields
    """As the client sent it."""
    checkpoint_id: str | None = None
    transformers: Sequence[Any] = ()
    resumable: bool = False
    cancel_on_disconnect: bool = True
    if_busy: str = "reject"
    """Or `interrupt`, or `enqueue`."""
    headers: Mapping[str, str] | None = None
    created_at: float = 0
    """Set once the run has its turn."""


class Launcher(NamedTuple):
    transformers: Sequence[Any]
    threads: ThreadRecords
    log: EventLog
    admission: Admission
    limits: ServerLimits
    heartbeat: float

    def response(self, graph: Graph[Any], owner: str | None, launch: Launch) -> Response:
        check_input(graph, launch.input)
        config = safe_config(launch.config, graph, self.limits)
        key = None if launch.thread_id is None else state_key(owner, launch.thread_id)
        where = place(key or launch.run_id, launch.checkpoint_id)["configurable"]
        config["configurable"].update(where, identity=owner, run_id=launch.run_id)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with self.admission.run_slot(owner):
                async with self.admission.turn(key, launch.if_busy) as started:
                    while True:
                        with suppress(Outrun):
                            return await attempt(scope, *_telling(started, receive, send))
                        await self.admission.wait_until_free(key or "", launch.if_busy)

        async def attempt(scope: Scope, receive: Receive, send: Send) -> None:
            may_have_waited = launch.if_busy != "reject" and launch.cancel_on_disconnect
            if may_have_waited and await Request(scope, receive).is_disconnected():
                raise HTTPException(408, "The client left before the run's turn came.")
            ready = await self._prepare(graph, owner, key, launch)
            self.admission.check_open()
            await self._stream(graph, owner, key, ready, config)(scope, receive, send)

        return Deferred(respond)

    async def _prepare(
        self, graph: Graph[Any], owner: str | None, key: str | None, launch: Launch
    ) -> Launch:
        """Check the request against what is stored, and only then record the thread."""
        given, state, earliest = launch.input, None, 0.0
        if key is not None and launch.thread_id is not None:
            known = await self.threads.get(owner, launch.thread_id)
            _check_graph(known and known.graph, launch)
            resends = graph.storage != "none" and speaks_for_the_graph(given)
            if carries_on(given) or launch.checkpoint_id or resends:
                state = await load_state(graph, key, launch.checkpoint_id)
            if resends and isinstance(given, Mapping):
                last = await self.log.latest(key)
                given = without_resent(given, state, last is not None and last.status != "success")
        elif launch.checkpoint_id:
            raise HTTPException(422, "A run with no thread has no checkpoint to start from.")
        if graph.storage != "none" and carries_on(given):
            any_pause = graph.keeps_old_pauses and bool(launch.checkpoint_id)
            given = fit_to_state(given, state, any_pause=any_pause)
        await check_values(graph, given, key and place(key, launch.checkpoint_id))
        if launch.thread_id is not None:
            record = await self.threads.ensure(owner, launch.thread_id, {}, launch.graph)
            _check_graph(record.graph, launch)
            earliest = record.created_at  # by another worker's clock, which may be ahead
        return launch._replace(input=given, created_at=max(time(), earliest))

    def _stream(
        self, graph: Graph[Any], owner: str | None, key: str | None, launch: Launch, config: Any
    ) -> Response:
        run = (graph if key else graph.without_threads()).stream_events(
            launch.input,
            config,
            transformers=[*self.transformers, *launch.transformers],
            limits=_RAW_LOG_ONLY,
        )
        return KnownRunResponse(
            run,
            launch.encoder,
            RunInfo(
                launch.run_id,
                key,
                owner,
                launch.graph,
                launch.format,
                launch.resumable,
                launch.created_at,
            ),
            self.log,
            self.admission.active,
            cancel_on_disconnect=launch.cancel_on_disconnect,
            headers=launch.headers or {},
            heartbeat=self.heartbeat,
        )


def _telling(started: Event, receive: Receive, send: Send) -> tuple[Receive, Send]:
    """A run has its thread by the time that it answers, or hears that its client has left."""

    async def receive_and_tell() -> Message:
        message = await receive()
        started.set()
        return message

    async def send_and_tell(message: Message) -> None:
        started.set()
        await send(message)

    return receive_and_tell, send_and_tell


def _check_graph(bound: Any, launch: Launch) -> None:
    # Another graph could show keys that this one keeps private.
    if bound not in (None, launch.graph):
        raise HTTPException(409, f"This thread belongs to the graph {bound!r}.")
