"""Reads a request's JSON, within the limits of size and nesting."""

import json
from collections.abc import Iterable
from contextlib import aclosing, suppress
from itertools import chain
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from anabranch.server._http.fields import Fields
from anabranch.server._limits import ServerLimits


async def read_body(request: Request, limits: ServerLimits) -> Fields:
    """No body at all counts as an empty object."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    raw = await _read(request, limits.max_body_bytes) if kind in ("", "application/json") else None
    if raw is None or (raw and not kind):
        raise HTTPException(415, "Send JSON, with Content-Type: application/json.")
    too_deep = HTTPException(422, f"The body is nested over {limits.max_nesting} levels deep.")
    try:
        body = parse_json(raw.decode() or "{}")
        if _is_deeper(body, limits.max_nesting):
            raise too_deep
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise HTTPException(422, "The body must be a JSON object.")
    return Fields(body)


def parse_json(text: str) -> Any:
    value = json.loads(text)
    # Python also reads NaN, 1e999 and lone surrogates, which could never be sent back.
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


async def _read(request: Request, most: int) -> bytearray:
    too_large = HTTPException(413, f"The body is larger than {most} bytes.")
    announced = request.headers.get("content-length", "")
    if announced.isdecimal() and float(announced) > most:
        raise too_large
    raw = bytearray()
    try:
        async with aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                raw += chunk
                if len(raw) > most:
                    raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None
    return raw


def _is_deeper(body: Any, most: int) -> bool:
    level: Iterable[Any] = [body]
    for _ in range(most + 1):
        if not (parents := [item for item in level if type(item) in (dict, list)]):
            return False
        level = chain.from_iterable(map(_children, parents))
    return True


def _children(parent: Any) -> Iterable[Any]:
    if type(parent) is list:
        return parent
    if type(parent.get("arguments")) is str:  # a tool call's, which are parsed before they are kept
        with suppress(ValueError):
            return [*parent.values(), json.loads(parent["arguments"])]
    values: Iterable[Any] = parent.values()
    return values
