"""Any value as one line of JSON."""

import re
from json import JSONEncoder
from json.encoder import encode_basestring
from math import isfinite
from typing import Any

from anabranch.recording._nesting import MAX_DEPTH, too_deep
from anabranch.recording._objects import placeholder, simplify
from anabranch.values import Walker

_encode = JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=simplify
).encode
# What JSON allows in a string, but a terminal obeys, a reader splits on, or UTF-8 cannot hold.
_UNSAFE = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_INT_BITS = 14_000  # Python neither writes nor reads more than 4,300 decimal digits


def to_json(value: Any) -> str:
    """Compact JSON on one line, safe as UTF-8 and in a terminal. No value makes it raise."""
    if type(value) is str:  # each token that a server sends
        text = encode_basestring(value)
    else:
        try:
            text = _encode(value)
        except Exception:
            text = ""
        if not text or too_deep(text):
            text = _encode(_Repair().walk(value))
    if text.isascii() and "\x7f" not in text:
        return text
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


class _Repair(Walker):
    """The slow way: a copy without whatever the encoder refuses."""

    max_depth = MAX_DEPTH

    def scalar(self, value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > _MAX_INT_BITS:
            return hex(value)
        return None if isinstance(value, float) and not isfinite(value) else value

    def visit(self, value: Any) -> Any:
        try:
            if isinstance(value, str | int | float):
                return self.scalar(value)
            plain = value if isinstance(value, dict | list | tuple) else simplify(value)
            if isinstance(plain, dict):
                return {self._key(key): self.walk(item) for key, item in plain.items()}
            if isinstance(plain, list | tuple):
                return [self.walk(item) for item in plain]
            return self.walk(plain)
        except Exception:  # from the object's own code
            return placeholder(value)

    def _key(self, key: Any) -> str:
        plain = self.walk(key)
        return plain if isinstance(plain, str) else _encode(plain)
