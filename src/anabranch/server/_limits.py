"""How much a client may ask of the server."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    max_body_bytes: int = 32 * 2**20
    """With attachments in base64. The old turns that a chat client resends do not count."""
    max_nesting: int = 64
    """Levels of objects and arrays in a body."""
    max_values: int = 250_000
    """Items of arrays and members of objects in a body, at all levels together."""
    max_runs: int = 2000
    """Runs at once in this process, with those that wait for their thread."""
    max_runs_per_identity: int = 100
    """The share of those that one identity from `authenticate` may have."""
    max_joins: int = 10_000
    """Streams at once that join a run."""
    max_page: int = 1000
    """Threads or states in one answer."""
    max_attempts: int = 3
    """How often a run may lose its worker in mid-step. At that many, it is given up."""
    max_stall: int = 120
    """Seconds that a run waits for a client that has stopped reading, before it drops it."""
    max_absence: int = 60
    """Seconds that a run of `anabranch.client` goes on with no word from it, and at most twice."""
    recursion_limit: int = 10_000
    """Supersteps in a run. A client's `config` can only lower it."""
    max_concurrency: int | None = None
    """Tasks at once in a superstep. A client's `config` can only lower it."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            unset = name == "max_concurrency" and value is None
            if not unset and (type(value) is not int or value < 1):
                raise ValueError(f"ServerLimits.{name} is a whole number from 1, not {value!r}.")
