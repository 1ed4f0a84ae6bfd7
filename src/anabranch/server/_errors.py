"""Why the server turns a request down, in terms that need no HTTP, and where details are logged.

Refused        its text is for the client
├── Invalid    the request is wrong, whatever is stored
├── Forbidden  this caller may not ask for it
├── NotFound
├── Conflict   it does not fit the thread as that is now
├── TooMany
├── Abandoned  its client left while it waited
└── Closing    the server is shutting down
"""

import logging

logger = logging.getLogger("anabranch.server")

WORKER_LOST = "WorkerLost", "The server that ran this went away."
"""The error that ends a run which no worker can carry on: its name and its text."""


class Refused(Exception): ...


class Invalid(Refused): ...


class Forbidden(Refused):
    @classmethod
    def to(cls, action: str) -> Forbidden:
        """For what an end user has asked. `action` follows "may"."""
        return cls(f"Only the operator may {action}. See create_app(trusted=), or serve --trust.")


class NotFound(Refused): ...


class Conflict(Refused): ...


class TooMany(Refused): ...


class Abandoned(Refused): ...


class Closing(Refused): ...


def is_outage(error: BaseException | None) -> bool:
    """A store is down, and worth asking again, as against one that holds something unreadable."""
    while error is not None:
        # The DB-API gives each driver its own `OperationalError`, with no common base.
        names = [kind.__name__ for kind in type(error).__mro__]
        if isinstance(error, ConnectionError) or "OperationalError" in names:
            return True
        error = error.__cause__
    return False
