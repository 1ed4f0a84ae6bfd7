"""The standard library's types that JSON lacks: a tag for each, and the way there and back."""

import sys
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import cache
from ipaddress import (
    IPv4Address,
    IPv4Interface,
    IPv4Network,
    IPv6Address,
    IPv6Interface,
    IPv6Network,
)
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo, available_timezones

PLAIN_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, tuple, int, float, str, bool)}


_MAX_SHARING_A_HASH = 1000


class Form(NamedTuple):
    tag: str
    stored_as: type
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def expect(kind: type, content: Any, tag: str) -> Any:
    if type(content) is not kind:
        raise TypeError(f"{tag} holds a {type(content).__name__} in place of a {kind.__name__}")
    return content


_zone_keys = cache(available_timezones)


def _known_zone(key: str | None) -> str:
    # ZoneInfo would open the file, or import the part of tzdata, that any other key names.
    if key is None or key.removeprefix("posix/").removeprefix("right/") not in _zone_keys():
        raise ValueError(f"{key!r:.80} is not in this system's time zone database")
    return key


def _write_clock(value: datetime | time) -> list[Any]:
    parts = [value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold]
    return parts if value.fold else parts[: 1 if value.tzinfo is None else 2]


def _read_clock(kind: Any, text: str, zone: Any = None, fold: int = 0) -> Any:
    return kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _write_offset(zone: Any) -> list[Any]:
    offset, *name = zone.__getinitargs__()
    return [offset.total_seconds(), *name]


def _read_pydantic_offset(seconds: float) -> Any:
    if core := sys.modules.get("pydantic_core"):
        return core.TzInfo(seconds)
    return timezone(timedelta(seconds=seconds))


def _write_base64(data: bytes) -> str:
    return b64encode(data).decode()


def _read_base64(text: str) -> bytes:
    return b64decode(text, validate=True)


_ADDRESSES = IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface, IPv6Network
_FORMS: dict[type, Form] = {
    bytes: Form("bytes", str, _write_base64, _read_base64),
    bytearray: Form("bytearray", str, _write_base64, lambda v: bytearray(_read_base64(v))),
    complex: Form("complex", list, lambda v: [v.real, v.imag], lambda v: complex(*v)),
    range: Form("range", list, lambda v: [v.start, v.stop, v.step], lambda v: range(*v)),
    Decimal: Form("decimal", str, str, Decimal),
    Fraction: Form(
        "fraction", list, lambda v: [v.numerator, v.denominator], lambda v: Fraction(*v)
    ),
    **{kind: Form(kind.__name__.lower(), str, str, kind) for kind in _ADDRESSES},
    UUID: Form("uuid", str, str, UUID),
    date: Form("date", str, date.isoformat, date.fromisoformat),
    datetime: Form("datetime", list, _write_clock, lambda v: _read_clock(datetime, *v)),
    time: Form("time", list, _write_clock, lambda v: _read_clock(time, *v)),
    timedelta: Form(
        "timedelta", list, lambda v: [v.days, v.seconds, v.microseconds], lambda v: timedelta(*v)
    ),
    timezone: Form("offset", list, _write_offset, lambda v: timezone(timedelta(0, v[0]), *v[1:])),
    ZoneInfo: Form("zone", str, lambda v: _known_zone(v.key), lambda v: ZoneInfo(_known_zone(v))),
    type(Path()): Form("path", str, str, Path),
    PurePosixPath: Form("posixpath", str, str, PurePosixPath),
    PureWindowsPath: Form("windowspath", str, str, PureWindowsPath),
}
# What pydantic gives to a datetime that it has parsed.
_PYDANTIC_OFFSET = Form(
    "tzinfo", float, lambda v: v.utcoffset(None).total_seconds(), _read_pydantic_offset
)


def form_of(kind: type) -> Form | None:
    if kind.__name__ == "TzInfo" and kind.__module__.startswith("pydantic_core"):
        return _PYDANTIC_OFFSET
    return _FORMS.get(kind)


def check_hashes(keys: Collection[Any]) -> Any:
    """Building a set or a dict is quadratic in the number of keys that share a hash."""
    limit = _MAX_SHARING_A_HASH
    if len(keys) > limit and max(Counter(map(hash, keys)).values()) > limit:
        raise ValueError(f"more than {limit} of its keys have the same hash")
    return keys


def _read_pairs(pairs: list[Any]) -> dict[Any, Any]:
    check_hashes([expect(list, pair, "$dict")[0] for pair in pairs])
    return dict(pairs)


def _read_defaultdict(factory: str | None, items: dict[Any, Any]) -> Any:
    expect(dict, items, "$defaultdict")
    return defaultdict(None if factory is None else PLAIN_FACTORIES[factory], items)


READERS: dict[str, tuple[type, Callable[[Any], Any]]] = {
    **{
        f"${form.tag}": (form.stored_as, form.read) for form in (*_FORMS.values(), _PYDANTIC_OFFSET)
    },
    "$int": (str, lambda v: int(v, 16)),
    "$float": (str, float),
    "$str": (list, "".join),
    "$tuple": (list, tuple),
    "$set": (list, lambda v: set(check_hashes(v))),
    "$frozenset": (list, lambda v: frozenset(check_hashes(v))),
    "$dict": (list, _read_pairs),
    "$ordereddict": (dict, OrderedDict),
    "$frozendict": (dict, frozendict),
    "$counter": (dict, Counter),
    "$defaultdict": (list, lambda v: _read_defaultdict(*v)),
    "$deque": (list, lambda v: deque(expect(list, v[1], "$deque"), v[0])),
}
"""By tag: the type of what follows it, and what makes the value from that."""
