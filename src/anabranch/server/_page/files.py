"""The page's static files. They hold no data, so they come before the check of credentials."""

from importlib.resources import files
from pathlib import PurePath

from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "cross-origin-opener-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class PageFiles:
    """Middleware that answers `/` and `/page/NAME`, so that the page can ask for a credential."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._routes = [
            _route(file.name, file.read_bytes(), kind)
            for file in files("anabranch.server._page").joinpath("static").iterdir()
            if (kind := _TYPES.get(PurePath(file.name).suffix))
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        routes = self._routes if scope.get("method") in ("GET", "HEAD") else ()
        asked = (route for route in routes if route.matches(scope)[0] is Match.FULL)
        await next(asked, self._app)(scope, receive, send)


def _route(name: str, content: bytes, kind: str) -> Route:
    async def respond(request: object) -> Response:
        return Response(content, headers=_HEADERS, media_type=kind)

    return Route("/" if name == "index.html" else f"/page/{name}", respond)
