"""Reads a connection string, and never repeats any of it: libpq's own errors quote passwords."""

import re
from contextlib import suppress
from typing import Any

from psycopg import Error
from psycopg.conninfo import conninfo_to_dict

_ONE_LOGIN = re.compile(r"postgres(ql)?://([^@/?]*@)?[^@]*")
_PORTS = re.compile(r"[0-9,]*")
_STRAY_SECRET = re.compile(r"(password|pwd)\s*=|://", re.IGNORECASE)


def read_url(url: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if isinstance(url, str) and "\0" not in url:
        with suppress(Error, UnicodeError):
            settings = conninfo_to_dict(url)
    if not settings or _may_have_spilled(url, settings):
        raise ValueError(
            "PostgresSaver cannot read its URL, which is not shown as it may hold a password. "
            "Write postgresql://user:password@host:port/database, with any @ / ? % or space "
            "inside a part percent-encoded, or host=... user=... password='...' dbname=..."
        )
    return settings


def describe(settings: dict[str, Any]) -> str:
    place = [f"{key}={settings[key]}" for key in ("host", "port", "dbname") if key in settings]
    return f"PostgreSQL ({' '.join(place)})" if place else "PostgreSQL"


def _may_have_spilled(url: str, settings: dict[str, Any]) -> bool:
    """libpq takes what follows a slip in a password for a host, a port or a database."""
    if url.startswith(("postgres://", "postgresql://")) and not _ONE_LOGIN.fullmatch(url):
        return True
    shown = [value for key, value in settings.items() if not key.endswith("password")]
    return not _PORTS.fullmatch(settings.get("port", "")) or any(map(_STRAY_SECRET.search, shown))
