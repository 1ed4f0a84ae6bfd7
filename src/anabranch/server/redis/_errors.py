"""How the Redis log fails."""

from anabranch import AnabranchError


class LogUnavailable(AnabranchError, ConnectionError):
    """The log's server cannot be reached, or refuses to work. A later call may succeed."""


class RunLost(LogUnavailable):
    """The run is no longer this worker's, so nothing more can be written to it."""
