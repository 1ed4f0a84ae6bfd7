"""An event log on Redis Streams, which several workers share. Needs the extra `redis`."""

from anabranch.server.redis._errors import LogUnavailable, RunLost
from anabranch.server.redis._log import RedisLog

__all__ = ["LogUnavailable", "RedisLog", "RunLost"]
