"""Who gets in: the checks of peer, host, origin and credentials that precede every route."""

from collections.abc import Awaitable, Callable, Collection
from functools import partial
from hmac import compare_digest
from ipaddress import ip_address
from re import fullmatch

from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from anabranch.server._hooks import call_hook
from anabranch.server._http.errors import refuse

Authenticate = Callable[[Request], Awaitable[str | None] | str | None]

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
"""The names of this machine, and the default of `allowed_hosts`. Add your own to them."""

_IDENTITY = "anabranch.identity"
_HOST = r"(\[[0-9a-f:.]+\]|[\w.-]+)"


def guards(
    api_key: str | None,
    authenticate: Authenticate | None,
    hosts: Collection[str],
    origins: Collection[str],
) -> list[Middleware]:
    """Outermost first. CORS precedes the credentials, as a preflight request has none."""
    if api_key is not None and not fullmatch(r"[!-~]+", api_key):
        raise ValueError("An API key is one or more printable ASCII characters, with no spaces.")
    hosts = _allowed(hosts, _HOST, "host", "example.com, with no port")
    origins = _allowed(origins, rf"[a-z-]+://{_HOST}(:\d+)?", "origin", "https://example.com")
    local_only = api_key is None and authenticate is None
    cors = Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_credentials="*" not in origins,
        expose_headers=["Location", "Content-Location"],
    )
    return [
        Middleware(_Guard, partial(_check_source, local_only, hosts, origins)),
        *([cors] if origins else []),
        Middleware(_Guard, partial(_check_caller, api_key, authenticate)),
    ]


def identity_of(request: Request) -> str | None:
    """None if the app has no `authenticate` hook."""
    identity: str | None = request.scope[_IDENTITY]
    return identity


def _is_loopback(address: str) -> bool:
    try:
        parsed = ip_address(address.strip())
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


class _Guard:
    def __init__(self, app: ASGIApp, check: Callable[[Request], Awaitable[None]]) -> None:
        self._app = app
        self._check = check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                await self._check(Request(scope))
            except HTTPException as error:
                return await refuse(error)(scope, receive, send)
        await self._app(scope, receive, send)


def _allowed(given: Collection[str], pattern: str, kind: str, example: str) -> list[str]:
    if isinstance(given, str):
        raise TypeError(f"allowed_{kind}s= takes a list, such as [{given!r}].")
    for item in given:
        if item != "*" and not fullmatch(pattern, item.lower()):
            raise ValueError(f"An allowed {kind} is * or looks like {example}, not {item!r}.")
    return [item.lower() for item in given]


async def _check_source(
    local_only: bool, hosts: Collection[str], origins: Collection[str], request: Request
) -> None:
    if local_only and not _is_local(request):
        raise HTTPException(
            403, "With no API key or authentication hook, this server answers only its own machine."
        )
    host = request.headers.get("host", "").lower()
    name = fullmatch(rf"{_HOST}(:\d+)?", host)
    if name is None or not (name[1] in hosts or "*" in hosts):
        raise HTTPException(400, "This Host is not allowed. See allowed_hosts, or --allow-host.")
    origin = request.headers.get("origin")
    if origin not in (None, f"http://{host}", f"https://{host}", *origins) and "*" not in origins:
        raise HTTPException(
            403, "This origin is not allowed. See allowed_origins, or --allow-origin."
        )


def _is_local(request: Request) -> bool:
    """A proxy on this machine is a loopback peer, but says whom it speaks for."""
    if request.client is None or "forwarded" in request.headers:
        return False
    lists = [*request.headers.getlist("x-forwarded-for"), *request.headers.getlist("x-real-ip")]
    return all(map(_is_loopback, ",".join([request.client.host, *lists]).split(",")))


async def _check_caller(
    api_key: str | None, authenticate: Authenticate | None, request: Request
) -> None:
    if api_key is not None and not _has_key(request, api_key):
        raise _unauthorized("Send the API key as X-Api-Key, or as a Bearer token.")
    request.scope[_IDENTITY] = authenticate and await _identify(authenticate, request)


def _has_key(request: Request, api_key: str) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    offered = (request.headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else "")
    return any(compare_digest(key.encode(), api_key.encode()) for key in offered)


async def _identify(authenticate: Authenticate, request: Request) -> str:
    identity = await call_hook(authenticate, request)
    if not identity:
        raise _unauthorized("The request is not authenticated.")
    if not isinstance(identity, str):  # True, say, would give every caller the same threads
        raise TypeError(f"authenticate returns a str or None, not {type(identity).__name__}.")
    return identity


def _unauthorized(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"www-authenticate": "Bearer"})
