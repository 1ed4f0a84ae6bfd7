"""Puts the guards, the service and the routes of the three formats together."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from starlette.applications import Starlette

from anabranch.checkpoint import Saver
from anabranch.server._http.errors import HANDLERS
from anabranch.server._http.guards import LOOPBACK_HOSTS, Authenticate, guards
from anabranch.server._limits import ServerLimits
from anabranch.server._log.interface import EventLog
from anabranch.server._log.memory import InMemoryLog
from anabranch.server._routes import ag_ui, ai_sdk, langgraph
from anabranch.server._service.graphs import prepare
from anabranch.server._service.service import Service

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
    served, saver = prepare(graphs, checkpointer)
    app = App(
        routes=[*langgraph.ROUTES, *ag_ui.ROUTES, *ai_sdk.ROUTES],
        middleware=guards(api_key, authenticate, allowed_hosts, allowed_origins),
        exception_handlers=HANDLERS,
    )
    log = InMemoryLog() if log is None else log
    app.state.service = Service(served, transformers, saver, log, limits, heartbeat)
    return app
