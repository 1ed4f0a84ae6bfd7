"""Tells a store that is down, and worth asking again, from one that holds something unreadable."""

from starlette.exceptions import HTTPException

# By name, as no driver is imported here. In the DB-API, `OperationalError` is the database's fault.
_OUTAGES = ("ConnectionError", "OperationalError", "_Unreachable")


def is_outage(error: BaseException | None) -> bool:
    while error is not None:
        if any(kind.__name__ in _OUTAGES for kind in type(error).__mro__):
            return True
        error = error.__cause__
    return False


def unavailable() -> HTTPException:
    return HTTPException(503, "The server cannot reach its store. Try again.", {"retry-after": "1"})
