"""Any value as one line of JSON."""

import re
from collections.abc import Callable
from functools import cache
from json import JSONEncoder
from json.encoder import encode_basestring
from math import isfinite
from typing import Any

from anabranch import Message
from anabranch.recording._messages import flatten_langchain
from anabranch.recording._nesting import MAX_DEPTH, too_deep
from anabranch.recording._objects import placeholder, simplify
from anabranch.values import Walker

type MessageForm = Callable[[dict[str, Any]], dict[str, Any]]

# What JSON allows in a string, but a terminal obeys, a reader splits on, or UTF-8 cannot hold.
_UNSAFE = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_INT_BITS = 14_000  # Python neither writes nor reads more than 4,300 decimal digits


def _simplify(value: Any, form: MessageForm | None) -> Any:
    if form and (
        flat := value.to_dict() if isinstance(value, Message) else flatten_langchain(value)
    ):
        return form(flat)
    return simplify(value)


@cache
def _encoder(form: MessageForm | None) -> Callable[[Any], str]:
    default = simplify if form is None else lambda value: _simplify(value, form)
    options: Any = {"ensure_ascii": False, "allow_nan": False, "separators": (",", ":")}
    return JSONEncoder(**options, default=default).encode


_encode = _encoder(None)


def to_json(value: Any, message_form: MessageForm | None = None) -> str:
    """Encode any value as compact JSON on one line. No value makes it raise.

    Control characters, line separators, direction overrides and lone surrogates are escaped, so the
    text is safe as UTF-8 and in a terminal.

    Args:
        value: What to encode.
        message_form: Turns the dict of each message, at any depth, into the one that is written.
    """
    if type(value) is str:  # each token that a server sends
        text = encode_basestring(value)
    else:
        try:
            text = (_encoder(message_form) if message_form else _encode)(value)
        except Exception:
            text = ""
        if not text or too_deep(text):
            text = _encode(_Repair(message_form).walk(value))
    if text.isascii() and "\x7f" not in text:
        return text
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


class _Repair(Walker):
    """The slow way: a copy without whatever the encoder refuses."""

    max_depth = MAX_DEPTH

    def __init__(self, form: MessageForm | None) -> None:
        super().__init__()
        self._form = form

    def scalar(self, value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > _MAX_INT_BITS:
            return hex(value)
        return None if isinstance(value, float) and not isfinite(value) else value

    def visit(self, value: Any) -> Any:
        try:
            if isinstance(value, str | int | float):
                return self.scalar(value)
            plain = (
                value if isinstance(value, dict | list | tuple) else _simplify(value, self._form)
            )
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
