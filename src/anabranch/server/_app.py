"""Puts the guards, the service and the routes of the three formats together."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from anabranch import AnabranchError
from anabranch.checkpoint import Saver
from anabranch.server._graphs import prepare
from anabranch.server._guards import LOOPBACK_HOSTS, Authenticate, guards, refuse
from anabranch.server._limits import ServerLimits
from anabranch.server._log import EventLog
from anabranch.server._memory_log import InMemoryLog
from anabranch.server._outage import is_outage, unavailable
from anabranch.server._service import Service
from anabranch.server._sse import logger
from anabranch.server.routes import ag_ui, ai_sdk, langgraph

_DEFAULT_LIMITS = ServerLimits()


class App(Starlette):
    """Made by `create_app`. It has no lifespan, so it can be mounted in any other app."""

    def shutdown(self) -> None:
        """Cancel every run, which ends its streams, and refuse new ones. Call it on the loop."""
        self.state.service.shutdown()


def create_app(
    graphs: Mapping[str, Any],
    *,
    checkpointer: Saver | None = None,
    log: EventLog | None = None,
    transformers: Sequence[Any] = (),
    api_key: str | None = None,
    authenticate: Authenticate | None = None,
    allowed_hosts: Collection[str] = LOOPBACK_HOSTS,
    allowed_origins: Collection[str] = (),
    limits: ServerLimits = _DEFAULT_LIMITS,
    heartbeat: float = 5.0,
) -> App:
    """An ASGI app that serves each graph under its name.

    Without `api_key` or `authenticate`, it answers only this machine.
    """
    if not heartbeat > 0:
        raise ValueError(f"heartbeat= takes a number of seconds above 0, not {heartbeat!r}.")
    served, saver = prepare(graphs, checkpointer, transformers)
    app = App(
        routes=[*langgraph.ROUTES, *ag_ui.ROUTES, *ai_sdk.ROUTES],
        middleware=guards(api_key, authenticate, allowed_hosts, allowed_origins),
        exception_handlers={HTTPException: _refused, AnabranchError: _ours, Exception: _failed},
    )
    log = InMemoryLog() if log is None else log
    app.state.service = Service(served, saver, log, limits, heartbeat)
    return app


async def _refused(request: Request, error: Any) -> Response:
    return refuse(error)


async def _ours(request: Request, error: Exception) -> Response:
    if not is_outage(error):
        raise error
    logger.error("A request found a store down: %s", error)
    return refuse(unavailable())


async def _failed(request: Request, error: Exception) -> Response:
    # Starlette raises the error again afterwards, for the server to log.
    if is_outage(error):
        return refuse(unavailable())
    return JSONResponse({"detail": "The request failed. See the server's log."}, 500)
