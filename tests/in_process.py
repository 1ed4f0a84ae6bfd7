"""Serves an ASGI app to an httpx2 client on the test's own event loop, with streaming bodies."""

import math
from contextlib import asynccontextmanager
from contextvars import copy_context
from urllib.parse import unquote

import anyio
import httpx2

URL = "http://127.0.0.1"


class Transport(httpx2.AsyncBaseTransport):
    """Set `app` to reach another worker, and `meddle(request, chunk)` to edit what comes back."""

    def __init__(self, app, group):
        self.app, self.group = app, group
        self.context = copy_context()  # so that a server is no part of the node that calls it
        self.meddle = lambda request, chunk: chunk
        self.requests, self.sent, self.received = [], 0, 0

    async def handle_async_request(self, request):
        self.requests.append(request)
        self.sent += len(request.content) + len(request.url.raw_path)
        body = Body(self, request)
        self.context.run(self.group.start_soon, body.serve, self.app)
        try:
            start = await body.messages.receive()
            self.meddle(request, b"")
        except BaseException:
            await body.aclose()
            raise
        return httpx2.Response(start["status"], headers=start["headers"], stream=body)


class Body(httpx2.AsyncByteStream):
    def __init__(self, transport, request):
        self.transport, self.request = transport, request
        self.outbox, self.messages = anyio.create_memory_object_stream(math.inf)
        self.left, self.whole = anyio.Event(), False

    async def serve(self, app):
        request, unread = self.request, [{"type": "http.request", "body": self.request.content}]
        path, _, query = request.url.raw_path.partition(b"?")
        scope = {
            "type": "http",
            "http_version": "1.1",
            "method": request.method,
            "client": ("127.0.0.1", 1),
            "path": unquote(path),
            "raw_path": path,
            "query_string": query,
            "scheme": "http",
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
        }

        async def receive():
            if unread:
                return unread.pop()
            await self.left.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            if not self.left.is_set():
                self.outbox.send_nowait(message)

        # As on another machine, nothing that cancels the client reaches it.
        with self.outbox, anyio.CancelScope(shield=True):
            await app(scope, receive, send)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.whole:
            raise StopAsyncIteration
        try:
            message = await self.messages.receive()
        except anyio.EndOfStream:
            raise httpx2.RemoteProtocolError("The server closed the connection.") from None
        self.whole = not message.get("more_body")
        self.transport.received += len(message["body"])
        return self.transport.meddle(self.request, message["body"])

    async def aclose(self):
        self.left.set()
        self.messages.close()


@asynccontextmanager
async def in_process(app):
    """Gives a client and its transport. The block's end waits for every request's end."""
    failure = None
    try:
        async with anyio.create_task_group() as group:
            transport = Transport(app, group)
            try:
                yield httpx2.AsyncClient(transport=transport, trust_env=False), transport
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                failure = error
    finally:
        if failure is not None:  # as it is: in no group, and in place of a cancellation
            raise failure
