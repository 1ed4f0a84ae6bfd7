"""Turns a run's values into text that a terminal only displays."""

import re
import reprlib
from collections.abc import Callable, Mapping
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
    return _pairs(value, repr) if isinstance(value, dict | frozendict) else _shown(value, str)


def brief(value: Any) -> str:
    """The start of a payload, at a cost that does not grow with its lists and strings."""
    if isinstance(value, dict | frozendict) and len(value) < 20:
        return _pairs(value, _short.repr)
    return value[:400] if isinstance(value, str) else _shown(value, _short.repr)


def _pairs(fields: Mapping[Any, Any], show: Callable[[Any], str]) -> str:
    return ", ".join(f"{_shown(key, str)}={_shown(item, show)}" for key, item in fields.items())


def _shown(value: Any, show: Callable[[Any], str]) -> str:
    try:
        return show(value)
    except Exception:  # watching must not fail the run
        return f"<unprintable {type(value).__name__}>"


def duration(milliseconds: float) -> str:
    seconds = max(milliseconds, 0) / 1000  # clocks can step back
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
