"""Reads a request's JSON, within the limits of size and nesting."""

import json
from contextlib import aclosing
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from anabranch.server._limits import ServerLimits


async def read_body(request: Request, limits: ServerLimits) -> dict[str, Any]:
    """No body at all counts as an empty object."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    raw = await _read(request, limits.max_body_bytes) if kind in ("", "application/json") else None
    if raw is None or (raw and not kind):
        raise HTTPException(415, "Send JSON, with Content-Type: application/json.")
    too_deep = HTTPException(422, f"The body is nested over {limits.max_nesting} levels deep.")
    try:
        body = json.loads(raw.decode() or "{}")
        # Python also reads NaN, 1e999 and lone surrogates, which could never be sent back.
        json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise HTTPException(422, "The body must be a JSON object.")
    if _is_deeper(body, limits.max_nesting):
        raise too_deep
    return body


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


def _is_deeper(body: dict[str, Any], most: int) -> bool:
    level: list[Any] = [body]
    for _ in range(most):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return False
    return True
