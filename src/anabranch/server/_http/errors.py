"""What a client is told of a request that fails."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from anabranch import AnabranchError
from anabranch.server import _errors
from anabranch.server._errors import Refused, is_outage, logger

_STATUSES = {
    _errors.Forbidden: 403,
    _errors.NotFound: 404,
    _errors.Abandoned: 408,
    _errors.Conflict: 409,
    _errors.Invalid: 422,
    _errors.TooMany: 429,
    _errors.Closing: 503,
}


def refuse(error: HTTPException) -> Response:
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)


def unavailable() -> HTTPException:
    return HTTPException(503, "The server cannot reach its store. Try again.", {"retry-after": "1"})


def as_http(error: Refused) -> HTTPException:
    status = _STATUSES[type(error)]
    return HTTPException(status, str(error), {"retry-after": "1"} if status in (429, 503) else None)


async def _refused(request: Request, error: Any) -> Response:
    return refuse(as_http(error) if isinstance(error, Refused) else error)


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


HANDLERS: dict[Any, Any] = {
    HTTPException: _refused,
    Refused: _refused,
    AnabranchError: _ours,
    Exception: _failed,
}
