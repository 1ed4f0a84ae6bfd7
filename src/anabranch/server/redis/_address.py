"""Where Redis is. Nothing that leaves this module shows the password."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from redis.connection import ConnectionPool, parse_url
from redis.sentinel import Sentinel, SentinelConnectionPool

_MALFORMED = (
    "The Redis URL is malformed. Write redis://[[user]:password@]host[:port][/db], rediss://..., "
    "unix:///path or redis+sentinel://[[user]:password@]host[:port][,host[:port]...]/name[/db], "
    "with only redis-py's options, and percent-encode the password."
)
_THROUGH_SENTINELS = re.compile(
    r"(?P<scheme>rediss?)\+sentinel://(?P<login>[^@/?#]*@)?(?P<hosts>[^@/?#]+)"
    r"/(?P<service>[\w.-]+)(?P<rest>([/?].*)?)"
)
_SENTINEL_PORT = 26379
_NOT_PRIMARY = re.compile(r"\b(READONLY|NOREPLICAS|MASTERDOWN|UNBLOCKED)\b")


def is_failover(error: object) -> bool:
    """Whether Redis refuses only for as long as its primary is changing."""
    return _NOT_PRIMARY.search(str(error)) is not None


class Address:
    def __init__(self, url: str, patience: float) -> None:
        self._sentinel: Sentinel | None = None
        with suppress(Exception):  # its text may quote the password, so it joins no chain
            self._read(url, patience)
            self.connection()  # refuses an unknown option
            return
        raise ValueError(_MALFORMED)

    def connection(self) -> Any:
        """Call its `connect` before each use: after a failure, that finds the present primary."""
        return self._pool.make_connection()

    def explain(self, error: object) -> str:
        # Redis quotes the arguments of a command that it does not know, even of AUTH.
        reason = str(error).partition(", with args beginning")[0]
        for password in filter(None, self._passwords):
            reason = reason.replace(password, "***")
        return f"Redis at {self.name} is unavailable: {reason}"

    def close(self) -> None:
        for client in self._sentinel.sentinels if self._sentinel else ():
            client.close()

    def _read(self, url: str, patience: float) -> None:
        if parts := _THROUGH_SENTINELS.fullmatch(url):
            primary = f"{parts['scheme']}://{parts['login'] or ''}primary{parts['rest']}"
            self._ask_sentinels(parts, _options(primary, patience))
            return
        options = _options(url, patience)
        host = f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.name: str = options.get("path", host)
        self._passwords = [options.get("password")]
        self._pool = ConnectionPool(**options)

    def _ask_sentinels(self, parts: re.Match[str], options: dict[str, Any]) -> None:
        places = [urlsplit(f"//{host}") for host in parts["hosts"].split(",")]
        if not all(place.hostname for place in places):
            raise ValueError
        options.pop("connection_class", None)
        options["ssl"] = parts["scheme"] == "rediss"
        shared = ("socket_", "ssl", "protocol")
        theirs = {key: value for key, value in options.items() if key.startswith(shared)}
        theirs |= {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
        self.name = f"{parts['hosts']}/{parts['service']}"
        self._passwords = [options.get("password"), theirs["password"]]
        hosts = [(place.hostname or "", place.port or _SENTINEL_PORT) for place in places]
        self._sentinel = Sentinel(hosts, sentinel_kwargs=theirs)
        self._pool = SentinelConnectionPool(parts["service"], self._sentinel, **options)  # type: ignore[no-untyped-call]


def _options(url: str, patience: float) -> dict[str, Any]:
    parts = urlsplit(url)
    # An unescaped / ? or # in a password would turn its start into the host or port.
    if "#" in url or "@" in parts.path + parts.query:
        raise ValueError
    if parts.scheme != "unix" and not re.fullmatch(r"/?\d*", parts.path):
        raise ValueError
    options: dict[str, Any] = parse_url(url)  # type: ignore[no-untyped-call]
    return options | {
        "socket_timeout": patience,
        "socket_connect_timeout": patience,
        "protocol": 2,
        "decode_responses": True,
        "encoding": "utf-8",
        "encoding_errors": "surrogatepass",
    }
