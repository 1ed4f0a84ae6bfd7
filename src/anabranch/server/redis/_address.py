"""Where Redis is. Nothing that leaves this module shows the password."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from redis.connection import ConnectionPool, parse_url

_MALFORMED = (
    "The Redis URL is malformed. Write redis://[[user]:password@]host[:port][/db], rediss://... "
    "or unix:///path, with only redis-py's options, and percent-encode the password."
)


class Address:
    def __init__(self, url: str, patience: float) -> None:
        options = None
        with suppress(Exception):  # its text may quote the password, so it joins no chain
            options = _options(url, patience)
        if options is None:
            raise ValueError(_MALFORMED)
        self._options = options
        host = f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.name: str = options.get("path", host)

    def connection(self) -> Any:
        """It connects when it is used, and again after a failure."""
        return ConnectionPool(**self._options).make_connection()

    def explain(self, error: object) -> str:
        # Redis quotes the arguments of a command that it does not know, even of AUTH.
        reason = str(error).partition(", with args beginning")[0]
        if password := self._options.get("password"):
            reason = reason.replace(password, "***")
        return f"Redis at {self.name} is unavailable: {reason}"


def _options(url: str, patience: float) -> dict[str, Any] | None:
    parts = urlsplit(url)
    # An unescaped / ? or # in a password would turn its start into the host or port.
    if "#" in url or "@" in parts.path + parts.query:
        return None
    if parts.scheme != "unix" and not re.fullmatch(r"/?\d*", parts.path):
        return None
    options: dict[str, Any] = parse_url(url)  # type: ignore[no-untyped-call]
    options |= {
        "socket_timeout": patience,
        "socket_connect_timeout": patience,
        "protocol": 2,
        "decode_responses": True,
        "encoding": "utf-8",
        "encoding_errors": "surrogatepass",
    }
    ConnectionPool(**options).make_connection()  # refuses an unknown option
    return options
