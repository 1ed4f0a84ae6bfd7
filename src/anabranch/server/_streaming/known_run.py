"""The response of a run that the app knows of: it can be looked up, cancelled and joined.

A run lives in the ASGI call that started it, even after its client has left. So the app
needs no lifespan of its own, and can be mounted anywhere.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from anyio import Event, create_task_group, get_cancelled_exc_class
from starlette.exceptions import HTTPException

from anabranch import Run, RunContext, ThreadBusy
from anabranch.server._formats.encoder import Encoder, Ending
from anabranch.server._http.errors import logger
from anabranch.server._http.sse import EventStream, despite_cancellation
from anabranch.server._log.interface import RUN_STATUSES, EventLog, LogWriter, RunInfo
from anabranch.server._privacy.tool_errors import FAILURE
from anabranch.server._streaming.joining import Follower
from anabranch.server._streaming.pump import Pump
from anabranch.server._streaming.response import RunResponse


class Outrun(Exception):
    """Another worker took the thread first. Nothing has been run, encoded or sent."""


class KnownRunResponse(RunResponse):
    """A logged run writes only to the log, which its own client follows like any other."""

    def __init__(
        self,
        run: RunContext[Run[Any], Any],
        encoder: Encoder,
        info: RunInfo,
        log: EventLog,
        active: dict[str, Pump],
        *,
        cancel_on_disconnect: bool,
        headers: Mapping[str, str],
        heartbeat: float,
    ) -> None:
        super().__init__(run, encoder, headers=headers, heartbeat=heartbeat)
        self._encoder = encoder
        self._info = info
        self._log = log
        self._active = active
        self._cancel_on_disconnect = cancel_on_disconnect
        self._opened = False
        self._left = Event()

    def _refusal(self) -> HTTPException:
        if isinstance(self._pump.refusal, ThreadBusy) and not self._opened:
            raise Outrun
        return super()._refusal()

    def _on_leaving(self) -> None:
        if self._cancel_on_disconnect:
            self._pump.abort()
            self._left.set()

    async def _produce(self, stream: EventStream) -> None:
        follower = Follower(self._log, self._info.run_id, stream, self._encoder)
        self._active[self._info.run_id] = self._pump
        try:
            async with self._log.open(self._info) as writer:
                self._opened = True
                await self._run(stream, writer, follower)
        except Exception as raised:
            error = raised.exceptions[0] if isinstance(raised, ExceptionGroup) else raised
            self._pump.refusal = error
            if not isinstance(error, ThreadBusy):
                logger.exception("The event log failed")
            if stream.started:
                follower.break_off(type(error).__name__, FAILURE)
            stream.closed = True
        except get_cancelled_exc_class():
            if self._info.logged:
                await despite_cancellation(follower.follow)
            raise
        finally:
            del self._active[self._info.run_id]
        if self._info.logged:
            await follower.follow_through_shutdown()

    async def _run(self, stream: EventStream, writer: LogWriter, follower: Follower) -> None:
        logged, pump, following = self._info.logged, self._pump, False

        async def append(frames: list[str]) -> None:
            nonlocal following
            await writer.append(frames)
            if not following:  # not before, as the run could still be refused
                following = True
                group.start_soon(follower.follow)

        async def finish(ending: Ending, frames: list[str]) -> None:
            await writer.finish(RUN_STATUSES[ending.status], frames if logged else ())
            if not logged or self._refused(stream):
                await self._finish(stream, ending, frames)

        pump.on_abort = None if logged else stream.stop_holding_back
        async with create_task_group() as group:
            group.start_soon(self._obey_cancel, writer)
            group.start_soon(self._report_leaving)
            await pump.run(append if logged else stream.write, finish)
            group.cancel_scope.cancel()

    async def _obey_cancel(self, writer: LogWriter) -> None:
        await writer.cancelled()
        self._pump.abort()

    async def _report_leaving(self) -> None:
        """So that every worker knows the run is stopping, and has the next message wait for it."""
        await self._left.wait()
        with suppress(ConnectionError):  # the run stops all the same
            await self._log.cancel(self._info.run_id)
