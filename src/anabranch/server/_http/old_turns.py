"""Drops the old turns of a resent chat while its body arrives, so that no chat outgrows a limit.

The thread has those turns already. A body within the limits is left whole.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from json import JSONDecoder
from typing import Any

from starlette.requests import Request

_SHORTENED = "anabranch.shortened"
_PUNCTUATION = re.compile(r"\s*([][{}:,]?)\s*")


def may_shorten(request: Request) -> bool:
    """Whether this is for a chat route. Only those have the graph's name in their paths."""
    return "graph" in request.path_params


def was_shortened(request: Request) -> bool:
    return bool(request.scope.get(_SHORTENED))


def shorten(request: Request, raw: bytearray) -> None:
    """Cut the messages before the newest answer. `raw` may be only the start of the body."""
    first = cut = 0
    after_user = False
    # As Latin-1, each character stands where its byte does, and JSON's syntax is unchanged.
    with suppress(ValueError, RecursionError):  # the body ends here, or its parser will say why
        for at, message in _messages(raw.decode("latin-1")):
            is_users = isinstance(message, dict) and message.get("role") == "user"
            first, cut = first or at, at if after_user and not is_users else cut
            after_user = is_users
    if cut:
        del raw[first:cut]
        request.scope[_SHORTENED] = True


def _messages(text: str) -> Iterator[tuple[int, Any]]:
    """Each item of the body's `messages`, and where it starts."""
    decode = JSONDecoder().raw_decode
    at = _past("{", text, 0)
    while True:
        key, at = decode(text, at)
        at = _past(":", text, at)
        if key == "messages":
            break
        at = _past(",", text, decode(text, at)[1])
    at = _past("[", text, at)
    while True:
        message, end = decode(text, at)
        yield at, message
        at = _past(",", text, end)


def _past(mark: str, text: str, at: int) -> int:
    found = _PUNCTUATION.match(text, at)
    if found is None or found[1] != mark:
        raise ValueError(mark)
    return found.end()
