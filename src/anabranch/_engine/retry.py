"""When, and how soon, a failed node runs again."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import isfinite
from time import time
lazy from email.utils import mktime_tz, parsedate_tz
lazy from random import random

from anabranch._protocol.errors import AnabranchError

_MISTAKES = (
    AnabranchError,
    ArithmeticError,
    ImportError,
    LookupError,
    NameError,
    OSError,
    ReferenceError,
    RuntimeError,
    StopAsyncIteration,
    StopIteration,
    SyntaxError,
    TypeError,
    ValueError,
)


def may_pass(error: Exception) -> bool:
    """The default `retry_on`: all but programming mistakes and refused HTTP requests."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if _header(error, "x-should-retry") == "true":
        return True
    if isinstance(status, int) and status >= 400:  # an error in mid-stream comes with 200
        return status >= 500 or status in (408, 429)
    return isinstance(error, ConnectionError | TimeoutError) or not isinstance(error, _MISTAKES)


def _header(error: Exception, name: str) -> str:
    """From the HTTP response that an SDK's error holds. Empty if there is none."""
    headers = getattr(getattr(error, "response", None), "headers", None)
    return str(headers.get(name, "")) if isinstance(headers, Mapping) else ""


def _asked_wait(error: Exception) -> float:
    """The seconds that the server asks for, or 0."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(ValueError):
            seconds = float(_header(error, name)) / per_second
            return seconds if isfinite(seconds) else 0
    if header := _header(error, "retry-after"):
        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(header):
                return mktime_tz(date) - time()
    return 0


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """Runs a failed node again, after a wait that grows with each attempt.

    Give it to `add_node(..., retry_policy=RetryPolicy())`.

    If the error holds an HTTP response with `Retry-After`, the wait is the one that it asks for.
    There is no retry if that is longer than `max_interval`, or if the header `x-should-retry` is
    `false`.

    Raises:
        ValueError: `max_attempts` is below 1, or another number is below 0.
    """

    initial_interval: float = 0.5
    """The seconds to wait before the second attempt."""
    backoff_factor: float = 2.0
    """Each later wait is this many times the one before."""
    max_interval: float = 128.0
    """The longest wait in seconds, before jitter."""
    max_attempts: int = 3
    """The most attempts to make, the first included."""
    jitter: bool = True
    """Wait up to twice as long, at random."""
    retry_on: type[Exception] | Sequence[type[Exception]] | Callable[[Exception], bool] = may_pass
    """The errors to retry: a class, a list of classes, or a function of the error.

    The default retries connection errors, timeouts, HTTP 408, 429 and 5xx, and any response whose
    `x-should-retry` is `true`. It does not retry other HTTP errors, or errors that usually mark a
    programming mistake, such as `ValueError`, `TypeError`, `KeyError` and `RuntimeError`. It
    retries all the rest.
    """

    def __post_init__(self) -> None:
        if not isinstance(self.max_attempts, int) or self.max_attempts < 1:
            raise ValueError(f"max_attempts is 1 or more, not {self.max_attempts!r}.")
        for name in ("initial_interval", "backoff_factor", "max_interval"):
            if not isinstance(value := getattr(self, name), int | float) or not value >= 0:
                raise ValueError(f"{name} is a number, 0 or more, not {value!r}.")
        kinds = self.retry_on if isinstance(self.retry_on, Sequence) else [self.retry_on]
        if not callable(self.retry_on) and not all(isinstance(kind, type) for kind in kinds):
            raise TypeError(
                "retry_on is an exception class, a list of them, or a function of the error, "
                f"not {self.retry_on!r}."
            )

    def covers(self, error: Exception) -> bool:
        """Whether `retry_on` selects this error."""
        retry_on = self.retry_on
        if isinstance(retry_on, type):
            return isinstance(error, retry_on)
        return retry_on(error) if callable(retry_on) else isinstance(error, tuple(retry_on))

    def delay_after(self, attempt: int, error: Exception | None = None) -> float | None:
        """The seconds to wait after this attempt failed. None if there is to be no other."""
        if error is not None:
            asked = _asked_wait(error)
            if asked > self.max_interval or _header(error, "x-should-retry") == "false":
                return None
            if asked > 0:
                return asked
        growth = self.backoff_factor ** min(attempt - 1, 64)
        delay = min(self.max_interval, self.initial_interval * growth)
        return delay * (1 + random()) if self.jitter else delay
