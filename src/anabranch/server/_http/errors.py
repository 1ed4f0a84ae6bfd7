"""What a client is told of a request that fails, and where the details go."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from anabranch import AnabranchError

logger = logging.getLogger("anabranch.server")


def refuse(error: HTTPException) -> Response:
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)


def unavailable() -> HTTPException:
    return HTTPException(503, "The server cannot reach its store. Try again.", {"retry-after": "1"})


def is_outage(error: BaseException | None) -> bool:
    """A store is down, and worth asking again, as against one that holds something unreadable."""
    while error is not None:
        # The DB-API gives each driver its own `OperationalError`, with no common base.
        names = [kind.__name__ for kind in type(error).__mro__]
        if isinstance(error, ConnectionError) or "OperationalError" in names:
            return True
        error = error.__cause__
    return False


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


HANDLERS: dict[Any, Any] = {HTTPException: _refused, AnabranchError: _ours, Exception: _failed}
