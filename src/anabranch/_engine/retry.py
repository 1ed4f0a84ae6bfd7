"""When, and how soon, a failed node runs again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
    if isinstance(status, int) and status >= 400:  # an error in mid-stream comes with 200
        return status >= 500 or status in (408, 429)
    return isinstance(error, ConnectionError | TimeoutError) or not isinstance(error, _MISTAKES)


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    initial_interval: float = 0.5
    backoff_factor: float = 2.0
    max_interval: float = 128.0
    max_attempts: int = 3
    """The first attempt included."""
    jitter: bool = True
    """Wait up to twice as long, at random."""
    retry_on: type[Exception] | Sequence[type[Exception]] | Callable[[Exception], bool] = may_pass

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
        retry_on = self.retry_on
        if isinstance(retry_on, type):
            return isinstance(error, retry_on)
        return retry_on(error) if callable(retry_on) else isinstance(error, tuple(retry_on))

    def delay_after(self, attempt: int) -> float:
        growth = self.backoff_factor ** min(attempt - 1, 64)
        delay = min(self.max_interval, self.initial_interval * growth)
        return delay * (1 + random()) if self.jitter else delay
