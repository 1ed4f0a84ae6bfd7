"""How much a client may ask of the server."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    """The caps that a server puts on requests and runs. Each counts one worker process.

    ```python
    app = create_app({"agent": graph}, limits=ServerLimits(max_runs=500))
    ```

    Raises:
        ValueError: A value is not a whole number from 1.
    """

    max_body_bytes: int = 32 * 2**20
    """The size of a request, with its attachments in base64. More gets 413.

    The old turns that a chat client sends again do not count.
    """
    max_nesting: int = 64
    """Levels of objects and arrays in a body, or in a tool call's JSON. More gets 422."""
    max_values: int = 250_000
    """Items of arrays and members of objects in a body, at all levels together. More gets 422."""
    max_runs: int = 2000
    """Runs at once, with those that wait for their thread. One more gets 429."""
    max_runs_per_identity: int = 100
    """The share of those that one identity from `authenticate` may have. One more gets 429."""
    max_joins: int = 10_000
    """Streams at once that join a run. One more gets 429."""
    max_page: int = 1000
    """Threads or states in one answer. Asking for more gets 422."""
    max_attempts: int = 3
    """How often a run may lose its worker in mid-step. At that many, it ends with `WorkerLost`."""
    max_stall: int = 120
    """Seconds that a run waits for a client that has stopped reading, before it drops it."""
    max_absence: int = 60
    """Seconds that a run goes on with no word from the `anabranch.client` that began it.

    It is then cancelled, within twice this time.
    """
    recursion_limit: int = 10_000
    """Steps in a run. A client's `config` can only lower it."""
    max_concurrency: int | None = None
    """Tasks at once in a step. A client's `config` can only lower it."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            unset = name == "max_concurrency" and value is None
            if not unset and (type(value) is not int or value < 1):
                raise ValueError(f"ServerLimits.{name} is a whole number from 1, not {value!r}.")
