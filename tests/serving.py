"""Runs an ASGI app on loopback, in a thread, under a real server."""

import json
import socket
import threading
from contextlib import contextmanager
from functools import partial

import trio
import uvicorn
from hypercorn.config import Config
from hypercorn.trio import serve

SERVERS = ["uvicorn", "hypercorn"]


@contextmanager
def serving(app, server="uvicorn", port=0):
    """Gives the base URL. hypercorn runs on trio."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        run, stop = {"uvicorn": _uvicorn, "hypercorn": _hypercorn}[server](app, listener)
        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            stop()
            thread.join()


def _uvicorn(app, listener):
    config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    return partial(server.run, [listener.dup()]), partial(setattr, server, "should_exit", True)


def _hypercorn(app, listener):
    stopping, config = threading.Event(), Config()
    config.bind = [f"fd://{listener.dup().detach()}"]
    config.graceful_timeout, config.errorlog = 1, None
    trigger = partial(trio.to_thread.run_sync, stopping.wait, abandon_on_cancel=True)
    return partial(trio.run, partial(serve, app, config, shutdown_trigger=trigger)), stopping.set


def sse_frames(response):
    """Each frame of an httpx response as (event, data, id). A heartbeat is (":", None, None)."""
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            assert name not in fields
            fields[name] = value
        elif fields.pop("", None):
            yield ":", None, None
        else:
            number = int(fields["id"]) if "id" in fields else None
            yield fields.get("event"), json.loads(fields["data"]), number
            fields = {}


class Watched:
    """Wraps an app, to keep what it raises and to tell when a request is over."""

    def __init__(self, app):
        self.app, self.raised, self.returned = app, [], threading.Semaphore(0)

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            await self.app(scope, receive, send)
        except BaseException as error:
            self.raised.append(type(error).__name__)
            raise
        finally:
            self.returned.release()
