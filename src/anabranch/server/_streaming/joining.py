"""Streams a logged run from the log, on whichever worker the client has reached."""

from functools import partial

from anyio import CancelScope, get_cancelled_exc_class
from starlette.types import Receive, Scope, Send

from anabranch.server._formats.encoder import Encoder
from anabranch.server._http.errors import logger
from anabranch.server._http.sse import EventResponse, EventStream, despite_cancellation
from anabranch.server._log.interface import EventLog, FramesGone
from anabranch.server._privacy.tool_errors import FAILURE
from anabranch.server._streaming.pump import broken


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
