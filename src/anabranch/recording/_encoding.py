"""Any value as one line of JSON."""

import re
from json import JSONEncoder
from math import isfinite
from typing import Any

from anabranch.recording._nesting import MAX_DEPTH, too_deep
from anabranch.recording._objects import placeholder, simplify

_encode = JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=simplify
).encode
# What JSON allows in a string, but a terminal obeys, a reader splits on, or UTF-8 cannot hold.
_UNSAFE = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_INT_BITS = 14_000  # Python neither writes nor reads more than 4,300 decimal digits


def to_json(value: Any) -> str:
    """Compact JSON on one line, safe as UTF-8 and in a terminal. No value makes it raise."""
    try:
        text = _encode(value)
    except Exception:
        text = ""
    if not text or too_deep(text):
        text = _encode(_repair(value, set()))
    if text.isascii() and "\x7f" not in text:
        return text
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _repair(value: Any, path: set[int]) -> Any:
    """The slow way: a copy without whatever the encoder refuses. `path` holds its containers."""
    kind = type(value)
    if value is None or issubclass(kind, str):
        return value
    if issubclass(kind, int):
        return value if value.bit_length() <= _MAX_INT_BITS else hex(value)
    if issubclass(kind, float):
        return value if isfinite(value) else None
    if id(value) in path:
        return "<cycle>"
    if len(path) >= MAX_DEPTH:
        return "<too deep>"
    path.add(id(value))
    try:
        plain = value if issubclass(kind, dict | list | tuple) else simplify(value)
        if isinstance(plain, dict):
            return {_key(key, path): _repair(item, path) for key, item in plain.items()}
        if isinstance(plain, list | tuple):
            return [_repair(item, path) for item in plain]
        return _repair(plain, path)
    except Exception:  # from the object's own code
        return placeholder(value)
    finally:
        path.remove(id(value))


def _key(key: Any, path: set[int]) -> str:
    plain = _repair(key, path)
    return plain if isinstance(plain, str) else _encode(plain)
