"""Runs the app under uvicorn, until SIGINT cancels its runs or SIGTERM drains them."""

import gc
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ipaddress import ip_address
from types import FrameType

import uvicorn

from anabranch.cli._errors import UsageError, say
from anabranch.server import App

_YOUNG_OBJECTS = 10_000
_PATIENCE = 10
"""Seconds that a shutdown waits for runs to stop and for clients to take their last frames."""


def is_local(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if not 0 <= port < 2**16:
        raise UsageError(f"--port is 0 to 65535, not {port}.")
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}, port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # no token waits for the next
    return listener


def serve_until_signal(
    make_app: Callable[[], Awaitable[App]], listener: socket.socket, greeting: str
) -> None:
    """The app is made on the loop that serves it, which its graphs' clients may be tied to."""

    class Server(uvicorn.Server):
        stopped_by: int | None = None

        async def serve(self, sockets: list[socket.socket] | None = None) -> None:
            self.app = self.config.app = await make_app()
            await super().serve(sockets)

        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            self.stopped_by = self.stopped_by or sig
            super().handle_exit(sig, frame)

        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            say(greeting)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # First, while it still listens: uvicorn waits for the open streams to end.
            if self.stopped_by == signal.SIGTERM:
                logging.getLogger("uvicorn.error").addFilter(_is_not_about_a_cut_stream)
                await self.app.drain()
            else:
                self.app.shutdown()
            await super().shutdown(sockets)

    config = uvicorn.Config(
        "", ws="none", lifespan="on", log_level="warning", timeout_graceful_shutdown=_PATIENCE
    )
    # A thousand open streams hold half a million objects, which full collections keep walking.
    gc.set_threshold(_YOUNG_OBJECTS)
    # uvicorn raises the signal again once it has stopped, and the savers are still to be closed.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            Server(config).run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous)


def _is_not_about_a_cut_stream(record: logging.LogRecord) -> bool:
    """A drain cuts streams on purpose: a client would take one that ended whole for a run's end."""
    return record.msg != "ASGI callable returned without completing response."
