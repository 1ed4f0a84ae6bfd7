"""The names that both sides must agree on."""

from hashlib import blake2b
from uuid import UUID

PREFIX = "/anabranch/v1"
"""Of the client's routes. It has the version of the wire format."""

LATEST = "latest"
"""In place of a run's id: the run that its thread has now, or had last."""

RENEW_EVERY = "anabranch-renew-every"
"""The header with the seconds after which the client of a run must say that it is still there."""

BUSY = "This thread already has a run."


def run_id_of(key: str) -> str:
    """A client knows its run's id before any answer comes, and yet cannot choose another's."""
    return str(UUID(bytes=blake2b(key.encode(), digest_size=16).digest(), version=4))
