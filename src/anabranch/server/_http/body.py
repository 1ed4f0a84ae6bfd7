"""Reads a request's JSON, within the limits of size, nesting and count."""

import json
from collections.abc import Iterable
from contextlib import aclosing, suppress
from itertools import chain, islice
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from anabranch.server._http.fields import Fields
from anabranch.server._http.old_turns import may_shorten, shorten
from anabranch.server._limits import ServerLimits

_BODY = "anabranch.body"
_MARKS = 2**22
"""The commas and opening brackets that any body may have, with those inside its text."""
_PIECE = 2**16


async def read_body(request: Request, limits: ServerLimits) -> Fields:
    """No body at all counts as an empty object. A second call gives the same object again."""
    if _BODY not in request.scope:
        if not isinstance(body := await _parsed(request, limits), dict):
            raise HTTPException(422, "The body must be a JSON object.")
        request.scope[_BODY] = body
    return Fields(request.scope[_BODY])


async def read_list(request: Request, limits: ServerLimits) -> list[Fields]:
    """For a body that is an array of objects."""
    if not isinstance(body := await _parsed(request, limits), list) or len(body) > limits.max_page:
        raise HTTPException(422, f"The body must be a JSON array of up to {limits.max_page} items.")
    return [*Fields({"": body}).objects("")]


async def _parsed(request: Request, limits: ServerLimits) -> Any:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    raw = await _read(request, limits) if kind in ("", "application/json") else None
    if raw is None or (raw and not kind):
        raise HTTPException(415, "Send JSON, with Content-Type: application/json.")
    # Parsing takes time and memory for each value, so a flood of them is refused before it.
    if _marks(raw) > _most_marks(limits):
        raise _too_many(limits)
    try:
        body = parse_json(raw.decode() or "{}")
        _check_shape(body, limits)
    except RecursionError:
        raise _too_deep(limits) from None
    except ValueError as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}.") from None
    return body


def parse_json(text: str) -> Any:
    value = json.loads(text)
    # Python also reads NaN, 1e999 and lone surrogates, which could never be sent back.
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


def _marks(raw: bytes | bytearray) -> int:
    """No fewer than the values in it."""
    return sum(map(raw.count, b",[{"))


def _most_marks(limits: ServerLimits) -> int:
    return max(_MARKS, 2 * limits.max_values)


async def _read(request: Request, limits: ServerLimits) -> bytearray:
    most, is_chat = limits.max_body_bytes, may_shorten(request)
    too_large = HTTPException(413, f"The body is larger than {most} bytes.")
    announced = request.headers.get("content-length", "")
    if announced.isdecimal() and float(announced) > most and not is_chat:
        raise too_large
    raw, marks = bytearray(), 0
    try:
        async with aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                for at in range(0, len(chunk), _PIECE):
                    raw += (piece := chunk[at : at + _PIECE])
                    marks += _marks(piece) if is_chat else 0
                    if is_chat and (len(raw) > most or marks > _most_marks(limits)):
                        shorten(request, raw)
                        if (marks := _marks(raw)) > _most_marks(limits):
                            raise _too_many(limits)
                    if len(raw) > most:
                        raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None
    if marks > limits.max_values:
        shorten(request, raw)
    return raw


def _check_shape(body: Any, limits: ServerLimits) -> None:
    """Storing and sending cost time for each value, however few bytes it takes."""
    level, room = [body], limits.max_values
    for _ in range(limits.max_nesting + 1):
        if not (parents := [item for item in level if type(item) in (dict, list)]):
            return
        level = list(islice(chain.from_iterable(map(_children, parents)), room + 1))
        if (room := room - len(level)) < 0:
            raise _too_many(limits)
    raise _too_deep(limits)


def _too_many(limits: ServerLimits) -> HTTPException:
    return HTTPException(422, f"The body holds more than {limits.max_values} values.")


def _too_deep(limits: ServerLimits) -> HTTPException:
    return HTTPException(422, f"The body is nested over {limits.max_nesting} levels deep.")


def _children(parent: Any) -> Iterable[Any]:
    if type(parent) is list:
        return parent
    if type(parent.get("arguments")) is str:  # a tool call's, which are parsed before they are kept
        with suppress(ValueError):
            return [*parent.values(), json.loads(parent["arguments"])]
    values: Iterable[Any] = parent.values()
    return values
