"""Long answers that are made a piece at a time, so that they hold up no other request."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import thread_time

from anyio import sleep
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

_SLICE, _LONGEST_REST = 0.01, 0.05
_HELD_BACK = 2**20


class Pace:
    """Leaves about half of the event loop's time to others."""

    def __init__(self) -> None:
        self._since = thread_time()

    async def rest(self) -> None:
        if (worked := thread_time() - self._since) > _SLICE:
            await sleep(min(worked, _LONGEST_REST))
            self._since = thread_time()


class JsonList(Response):
    """An array of JSON texts. Each is made only once the client has taken those before it.

    A failure within the first megabyte gets its own status. A later one breaks the connection.
    """

    media_type = "application/json"

    def __init__(self, items: AsyncGenerator[str]) -> None:
        self.status_code, self.background = 200, None
        self.init_headers()
        self._items = items
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pace, request, unsent, comma = Pace(), Request(scope, receive), bytearray(b"["), b""
        async with aclosing(self._items) as items:
            async for item in items:
                unsent += comma + item.encode()
                comma = b","
                if len(unsent) > _HELD_BACK:
                    await self._send(send, bytes(unsent), more=True)
                    unsent.clear()
                    if await request.is_disconnected():
                        return
                await pace.rest()
        await self._send(send, bytes(unsent + b"]"), more=False)

    async def _send(self, send: Send, body: bytes, *, more: bool) -> None:
        if not self._started:
            self._started = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": body, "more_body": more})
