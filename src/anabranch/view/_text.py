"""Turns a run's values into text that a terminal only displays."""

import re
import reprlib
from typing import Any

# Controls but tab and newline, bidi controls, line separators, and lone surrogates.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 120
_short.maxlevel = 3


def clean(text: str) -> str:
    """Spell out whatever a terminal would obey, such as `\\x1b`. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(clean(text).split())


def whole(value: Any) -> str:
    """A payload in full: a string as it is, and a dict as `key=value` pairs."""
    if isinstance(value, dict):
        return ", ".join(f"{key}={item!r}" for key, item in value.items())
    return str(value)


def brief(value: Any) -> str:
    """The start of a payload, at a cost that does not grow with its lists and strings."""
    if isinstance(value, dict) and len(value) < 20:
        return ", ".join(f"{key}={_short.repr(item)}" for key, item in value.items())
    return value[:400] if isinstance(value, str) else _short.repr(value)


def duration(milliseconds: float) -> str:
    seconds = max(milliseconds, 0) / 1000  # clocks can step back
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
