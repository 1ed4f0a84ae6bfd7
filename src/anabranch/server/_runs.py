"""The responses of runs that the app knows of: they can be looked up, cancelled and joined.

A run lives in the ASGI call that started it, even after its client has left. So the app
needs no lifespan of its own, and can be mounted anywhere.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from anyio import CancelScope, create_task_group, get_cancelled_exc_class
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from anabranch import Run, RunContext, ThreadBusy
from anabranch.server._log import RUN_STATUSES, EventLog, FramesGone, LogWriter, RunInfo
from anabranch.server._privacy import FAILURE
from anabranch.server._pump import Pump, broken
from anabranch.server._response import RunResponse
from anabranch.server._sse import EventResponse, EventStream, despite_cancellation, logger
from anabranch.server.formats._base import Encoder, Ending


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
        active: set[Pump],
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

    def _refusal(self) -> Response:
        if isinstance(self._pump.refusal, ThreadBusy) and not self._opened:
            raise Outrun
        return super()._refusal()

    def _on_leaving(self) -> None:
        if self._cancel_on_disconnect:
            self._pump.abort()

    async def _produce(self, stream: EventStream) -> None:
        follower = Follower(self._log, self._info.run_id, stream, self._encoder)
        self._active.add(self._pump)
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
            self._active.discard(self._pump)
        if self._info.logged:
            await follower.follow_through_shutdown()

    async def _run(self, stream: EventStream, writer: LogWriter, follower: "Follower") -> None:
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
            await pump.run(append if logged else stream.write, finish)
            group.cancel_scope.cancel()

    async def _obey_cancel(self, writer: LogWriter) -> None:
        await writer.cancelled()
        self._pump.abort()


class JoinResponse(EventResponse):
    """The frames of a logged run that follow number `after`."""

    def __init__(
        self, log: EventLog, run_id: str, after: int, encoder: Encoder, heartbeat: float
    ) -> None:
        super().__init__(encoder.headers, heartbeat)
        self._follower = partial(Follower, log, run_id, encoder=encoder)
        self._after = after

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream, following = EventStream(self, receive, send), CancelScope()
        stream.last_id = self._after
        stream.put(())  # the headers, even if the run is silent

        async def follow() -> None:
            with following:
                await self._follower(stream).follow_through_shutdown()

        await stream.serve(follow, following.cancel)


class Follower:
    """Copies a run's log to one client. The stream holds the cursor, so this can stop and go on."""

    def __init__(self, log: EventLog, run_id: str, stream: EventStream, encoder: Encoder) -> None:
        self._log = log
        self._run_id = run_id
        self._stream = stream
        self._encoder = encoder

    async def follow(self) -> None:
        stream = self._stream
        try:
            while not stream.closed:
                frames, last, lost = await self._log.read(self._run_id, stream.last_id)
                await stream.write(frames, last=last and not lost)
                if lost:
                    self.break_off("WorkerLost", "The server that ran this went away.")
        except FramesGone as error:
            self.break_off("FramesGone", str(error))
        except Exception as error:
            logger.exception("The event log failed")
            self.break_off(type(error).__name__, FAILURE)

    async def follow_through_shutdown(self) -> None:
        """A run on this server ends in the grace period. For any other, the client reconnects."""
        try:
            await self.follow()
        except get_cancelled_exc_class():
            await despite_cancellation(self.follow)
            raise

    def break_off(self, error: str, message: str) -> None:
        self._stream.break_off(broken(self._encoder, error, message))
