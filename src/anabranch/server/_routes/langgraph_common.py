"""What LangGraph's endpoints for threads, runs and assistants read and write alike."""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from anabranch.server._formats.langgraph_json import wire_json
from anabranch.server._http.fields import Fields
from anabranch.server._http.guards import identity_of
from anabranch.server._runner.threads import ThreadRecord
from anabranch.server._service.service import service_of


def json_response(value: Any, headers: Mapping[str, str] | None = None) -> Response:
    return Response(wire_json(value), headers=headers, media_type="application/json")


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def selected(fields: Mapping[str, Any], names: Collection[Any] | None) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if not names or name in names}


def flag(request: Request, name: str) -> bool:
    return Fields(request.query_params).option(name, "0", "1", "false", "true") in ("1", "true")


def page(request: Request, given: Fields) -> tuple[int, int]:
    """The limit and the offset."""
    most = service_of(request).limits.max_page
    limit, offset = given.get("limit", int, default=min(10, most)), given.get("offset", int) or 0
    if not (0 <= limit <= most and 0 <= offset < 2**31):
        raise HTTPException(422, f"limit is 0 to {most}, offset 0 or more.")
    return limit, offset


def ids_in(request: Request, body: Fields, key: str) -> list[str]:
    ids: list[str] = body.get(key, list, default=[])
    most = service_of(request).limits.max_page
    if len(ids) > most or not all(isinstance(each, str) for each in ids):
        raise body.invalid(key, f"must be a list of up to {most} strings")
    return ids


def checkpoint_id(body: Fields, key: str) -> str | None:
    """Clients name a checkpoint by its id, by an object that has it, or by a config."""
    given = body.get(key, str, dict)
    if isinstance(given, str):
        return given
    named = body.object(key)
    if named.get("configurable", dict) is not None:
        named = named.object("configurable")
    named.refuse("checkpoint_ns")
    found: str | None = named.get("checkpoint_id", str)
    return found


async def known_thread(request: Request) -> ThreadRecord:
    threads = service_of(request).threads
    return await threads.record(identity_of(request), request.path_params["thread_id"])
