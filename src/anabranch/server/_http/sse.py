"""One client's connection: numbered frames, regular heartbeats, and notice when it leaves.

Only one task sends, and no run waits inside a send: hypercorn's cannot be cancelled.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

from anyio import (
    CancelScope,
    Event,
    Semaphore,
    create_task_group,
    current_time,
    get_cancelled_exc_class,
    move_on_after,
    sleep,
)
from starlette.responses import Response
from starlette.types import Receive, Send

from anabranch.server._errors import logger
from anabranch.server._limits import ServerLimits

HEARTBEAT = 5.0
GRACE = 2.0
"""Seconds that a client gets to take its last frames, once the server cancels the request."""

_MOST_UNSENT = 2**16
HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store, no-transform",
    "x-accel-buffering": "no",
    "x-content-type-options": "nosniff",
}


class EventResponse(Response):
    max_stall = ServerLimits.max_stall

    def __init__(self, headers: Mapping[str, str], heartbeat: float) -> None:
        if not heartbeat > 0:
            raise ValueError(f"heartbeat= takes a positive number of seconds, not {heartbeat!r}.")
        self.status_code = 200
        self.background = None
        self.heartbeat = heartbeat
        self.init_headers(HEADERS | {name.lower(): value for name, value in headers.items()})


class EventStream:
    def __init__(self, response: EventResponse, receive: Receive, send: Send) -> None:
        self._response = response
        self._receive = receive
        self._send = send
        self._unsent: list[str] = []
        self._unsent_size = 0
        self._headers_sent = False
        self._news = Semaphore(0, fast_acquire=True)
        self._room: Event | None = None
        self._holds_back = True
        self._produced = False
        self._sending = CancelScope(shield=True)
        self._sent = Event()
        self._on_leaving: Callable[[], None] = lambda: None
        self.last_id = 0
        self.started = False
        self.closed = False
        """Nothing more can be put: the last frame has been, or the client has left."""
        self.left = False

    def put(self, frames: Sequence[str], *, last: bool = False) -> None:
        numbered = enumerate(frames, self.last_id + 1)
        self.last_id += len(frames)
        self._put("".join([f"{frame}\nid: {n}\n\n" for n, frame in numbered]), last)

    def break_off(self, frames: Iterable[str]) -> None:
        """End with frames that are not the run's, and so have no ids."""
        self._put("".join(f"{frame}\n\n" for frame in frames), last=True)

    async def write(self, frames: Sequence[str], *, last: bool = False) -> None:
        """Put, then wait while the client is behind."""
        self.put(frames, last=last)
        await self._keep_pace()

    async def write_text(self, text: str) -> None:
        """`write`, for frames that have their ids and their blank lines already."""
        self._put(text)
        await self._keep_pace()

    async def _keep_pace(self) -> None:
        if self._unsent_size > _MOST_UNSENT and self._holds_back:
            self._room = Event()
            with move_on_after(self._response.max_stall) as stall:
                await self._room.wait()
            if stall.cancelled_caught:  # or it would hold its run, and so its thread, for good
                self._drop_client()

    def stop_holding_back(self) -> None:
        self._holds_back = False
        self._make_room()

    async def serve(
        self, produce: Callable[[], Awaitable[None]], on_leaving: Callable[[], None]
    ) -> None:
        """Send what `produce` puts. Its exception comes out as it is, in no group."""
        raised: BaseException | None = None
        self._on_leaving = on_leaving
        try:
            async with create_task_group() as group:
                group.start_soon(self._watch)
                group.start_soon(self._beat)
                group.start_soon(self._keep_sending)
                try:
                    try:
                        await produce()
                    finally:
                        self._produced = True
                        self._news.release()
                    await self._sent.wait()
                except BaseException as error:
                    raised = error
                    self._sending.deadline = current_time() + GRACE
                group.cancel_scope.cancel()
        finally:
            if self._unsent:  # asyncio cancels every task as it exits, the shielded sender too
                await despite_cancellation(self._flush)
        if raised is not None:
            raise raised

    def _put(self, text: str, last: bool = False) -> None:
        if not self.closed:
            if not self._unsent:
                self._news.release()
            self._unsent.append(text)
            self._unsent_size += len(text)
            self.started, self.closed = True, last

    def _make_room(self) -> None:
        if self._room is not None:
            self._room.set()
            self._room = None

    async def _keep_sending(self) -> None:
        try:
            with self._sending:
                while not self.left and (self._unsent or not self._produced):
                    await self._news.acquire()
                    await self._flush()
            if self.left:
                self._on_leaving()
        finally:
            self.stop_holding_back()
            self._sent.set()

    async def _flush(self) -> None:
        if not self._unsent:
            return
        body, more = "".join(self._unsent).encode(errors="replace"), not self.closed
        self._unsent, self._unsent_size = [], 0
        self._make_room()
        try:
            if not self._headers_sent:
                self._headers_sent = True
                status, headers = self._response.status_code, self._response.raw_headers
                start = {"type": "http.response.start", "status": status, "headers": headers}
                await self._send(start)
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
        except BaseException as error:
            self._lose_client()  # whatever came next would follow a gap
            if not isinstance(error, Exception):
                raise
            if not isinstance(error, OSError):  # which is how ASGI says that the client has left
                logger.exception("A stream could not be sent")

    def _lose_client(self) -> None:
        self.left = self.closed = True
        self._unsent, self._unsent_size = [], 0
        self._make_room()

    async def _beat(self) -> None:
        # Regular even while frames flow: clients learn the interval, and time out by it.
        while True:
            await sleep(self._response.heartbeat)
            if self._unsent_size <= _MOST_UNSENT:
                self._put(": heartbeat\n\n")

    async def _watch(self) -> None:
        try:
            while (await self._receive())["type"] != "http.disconnect":
                pass
        except Exception:  # from a middleware
            logger.exception("A request could not be read")
        if self._unsent or not self.closed:  # servers also say this when the response is complete
            self._drop_client()

    def _drop_client(self) -> None:
        self._lose_client()
        self._sending.cancel()
        self._on_leaving()


async def despite_cancellation(finish: Callable[[], Awaitable[None]]) -> None:
    """Give `finish` the grace period. A shield does not stop `Task.cancel()`, so it may restart."""
    with move_on_after(GRACE, shield=True) as scope:
        while True:
            try:
                return await finish()
            except get_cancelled_exc_class():
                if scope.cancel_called:
                    raise
