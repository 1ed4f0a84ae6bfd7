"""`GET /ok`, for a load balancer or an orchestrator. It needs no credentials and no known host."""

from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send


class Health:
    """Answers ahead of the guards. It touches no store, whose outage would unready every worker."""

    def __init__(self, app: ASGIApp, is_ready: Callable[[], bool]) -> None:
        self._app = app
        self._is_ready = is_ready
        self._route = Route("/ok", self._ok)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = self._route.matches(scope)[0] is Match.FULL
        await (self._route if asked else self._app)(scope, receive, send)

    async def _ok(self, request: Request) -> Response:
        ok = "live" in request.query_params or self._is_ready()
        return JSONResponse({"ok": ok}, 200 if ok else 503)
