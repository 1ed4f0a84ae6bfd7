"""What can go wrong on the way to a server. A busy thread is a `ThreadBusy`, as anywhere.

RemoteError
├── Unreachable (a ConnectionError)
├── Refused
│   └── Unauthorized
├── RunFailed
└── BadReply (a SourceError)
"""

from collections.abc import Iterator
from contextlib import contextmanager

from anabranch import AnabranchError, SourceError


class RemoteError(AnabranchError):
    """The base of the client's errors."""


class Unreachable(RemoteError, ConnectionError):
    """No connection could be made, or one broke and could not be made again in time."""


class Refused(RemoteError):
    """The server turned a request down. The text has its reason, such as a bad input or a limit."""

    status: int
    """The HTTP status."""

    def __init__(self, text: str, status: int = 0) -> None:
        super().__init__(text)
        self.status = status


class Unauthorized(Refused):
    """The credentials are missing or wrong, or this caller may not do what was asked."""


class RunFailed(RemoteError):
    """The run failed on the server. The exception's text stays in the server's log.

    Only a server with `show_errors` sends it.
    """

    error_type: str
    """The name of the exception's class there."""

    def __init__(self, text: str, error_type: str = "") -> None:
        super().__init__(text)
        self.error_type = error_type


def run_failed(kind: object, message: object) -> RunFailed:
    return RunFailed(f"The run failed with {kind!s:.100}: {message!s:.2000}", str(kind))


class BadReply(RemoteError, SourceError):
    """The answer is too large, or is not what an anabranch server sends."""


MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
"""What decoding raises for JSON of the wrong shape."""


def malformed(error: Exception) -> BadReply:
    return BadReply(f"The server's reply cannot be read: {type(error).__name__}: {error!s:.200}")


@contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise malformed(error) from error
