"""The numbers of flow control."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    """How far a run may get ahead of its readers, and how much it keeps for late ones.

    Pass it as `limits=` to `stream_events`, `stream` or `project`.

    Raises:
        ValueError: A field is not a number, or is too small.
    """

    read_ahead: int = 1024
    """Events that nodes may emit before they wait for a reader to ask for more."""
    max_backlog: int = 100_000
    """Items that a reader may fall behind before the source waits for it."""
    stall_timeout: float = 5.0
    """Seconds that such a reader may take nothing before it is cut off with `ReaderLagged`."""
    keep: int = 10_000
    """Items that an unopened projection keeps. Past that, opening it raises `OpenedTooLate`."""
    keep_bytes: int = 32 * 1024 * 1024
    """About how many bytes all the unopened projections of a run may keep together.

    Past that, the largest let their items go first. Values are weighed at every depth, and an
    object that several share counts once. A handle counts with what it holds: a reply's events, a
    call's input and output, or a subgraph's output.
    """
    run_ahead: bool = False
    """Whether the graph, once first read, goes on while no reader is waiting.

    Use it to call tools and models while a slow reader is busy with earlier items. A reader
    that falls `max_backlog` items behind still holds the graph back.
    """

    def __post_init__(self) -> None:
        least = {"read_ahead": 1, "max_backlog": 1, "stall_timeout": 0, "keep": 0, "keep_bytes": 0}
        for name, minimum in least.items():
            value = getattr(self, name)
            if not isinstance(value, int | float) or not value >= minimum:
                raise ValueError(f"Limits.{name} is a number, {minimum} or more, not {value!r}.")

    @property
    def keep_events(self) -> int:
        """Events that an unopened raw log keeps: by default 1,000, as it has every token.

        It follows `keep` down below 1,000. Above 10,000, it is a tenth of `keep`.
        """
        if self.keep == math.inf:
            return self.keep
        return min(self.keep, max(1000, self.keep // 10))


DEFAULT_LIMITS = Limits()


def check_limits(limits: Limits | None) -> Limits:
    if limits is not None and not isinstance(limits, Limits):
        raise TypeError(f"limits= takes a Limits(...), not {type(limits).__name__}.")
    return limits or DEFAULT_LIMITS
