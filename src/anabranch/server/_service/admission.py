"""When a stream may begin: within the limits, in its thread's turn, and before any shutdown."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from anyio import CancelScope, Event, move_on_after
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from anabranch.server._limits import ServerLimits
from anabranch.server._log.interface import BUSY, EventLog, RunInfo
from anabranch.server._streaming.pump import Pump

_NEWS_OF_A_STOP = 0.25
"""Seconds. A Stop closes one connection, and the next message on another can overtake that."""


class Deferred(Response):
    """Takes its slot only as it is sent, so a response that is never sent holds none."""

    def __init__(self, respond: ASGIApp) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


class Admission:
    def __init__(self, log: EventLog, limits: ServerLimits) -> None:
        self.active: dict[str, Pump] = {}
        """This worker's runs, by their ids."""
        self._relays: set[CancelScope] = set()
        self._log = log
        self._limits = limits
        self._closed = False
        self._taken: Counter[str] = Counter()
        self._starting: dict[str, Event] = {}

    def shutdown(self) -> None:
        self._closed = True
        for pump in list(self.active.values()):
            pump.abort()
        for relay in list(self._relays):
            relay.cancel()

    def check_open(self) -> None:
        if self._closed:
            raise HTTPException(503, "The server is shutting down.")

    @contextmanager
    def run_slot(self, owner: str | None) -> Iterator[None]:
        self.check_open()
        limits = self._limits
        share = limits.max_runs if owner is None else limits.max_runs_per_identity
        with self._slot("runs", limits.max_runs), self._slot(f"runs of {owner}", share):
            yield

    @contextmanager
    def join_slot(self, run: RunInfo) -> Iterator[None]:
        """Another worker's run outlives a shutdown, so its stream is cut: clients reconnect."""
        with self._slot("joined streams", self._limits.max_joins), CancelScope() as relay:
            if run.status == "running" and run.run_id not in self.active:
                self.check_open()
                self._relays.add(relay)
            try:
                yield
            finally:
                self._relays.discard(relay)

    @contextmanager
    def _slot(self, kind: str, most: int) -> Iterator[None]:
        if self._taken[kind] >= most:
            raise HTTPException(429, f"Too many {kind}: the limit is {most}.", {"retry-after": "1"})
        self._taken[kind] += 1
        try:
            yield
        finally:
            self._taken[kind] -= 1
            if not self._taken[kind]:
                del self._taken[kind]

    @asynccontextmanager
    async def turn(self, thread: str | None, if_busy: str) -> AsyncIterator[Event]:
        """Wait until the thread is free. Set the event once the run has it, to let the next ask."""
        started = Event()
        if thread is None:
            yield started
            return
        while (ahead := self._starting.get(thread)) is not None and not ahead.is_set():
            if if_busy == "reject":
                raise busy()
            await ahead.wait()
        self._starting[thread] = started
        try:
            await self.wait_until_free(thread, if_busy)
            yield started
        finally:
            started.set()
            if self._starting.get(thread) is started:
                del self._starting[thread]

    async def wait_until_free(self, thread: str, if_busy: str) -> None:
        while (run := await self._log.latest(thread)) is not None and run.status == "running":
            if if_busy == "reject" and not await self._is_stopping(run):
                raise busy()
            if if_busy == "interrupt":
                await self._log.cancel(run.run_id)
            await self._log.wait(run.run_id)

    async def _is_stopping(self, run: RunInfo) -> bool:
        if run.stopping:
            return True
        with move_on_after(_NEWS_OF_A_STOP):
            await self._log.wait(run.run_id)
        now = await self._log.get(run.run_id)
        return now is not None and (now.stopping or now.status == "interrupted")


def busy() -> HTTPException:
    return HTTPException(409, BUSY)
