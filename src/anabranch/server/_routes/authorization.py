"""Puts the handlers of a LangGraph `Auth` in front of every route.

A route that is not in `_QUESTIONS` is refused, so that a new one cannot go around them.
"""

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any
from uuid import UUID, uuid4

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch._wire.naming import PREFIX
from anabranch.server._http.fields import Fields
from anabranch.server._routes.langgraph_assistants import ASSISTANT_METADATA
from anabranch.server._routes.langgraph_common import json_response
from anabranch.server._runner.threads import ThreadRecord
from anabranch.server._service.access import access_of, matches
from anabranch.server._service.service import service_of

_QUESTIONS = [
    (r"GET /info", None),
    (r"GET /metrics", None),  # only for those in `trusted`
    # These ask for themselves, about each item, thread or run.
    (r"\w+ /store/.*|POST /(threads/prune|runs/batch|runs/cancel)", None),
    # These only say that they are not served.
    (r"\w+ (/runs/crons_|/threads/_/(runs/crons|commands|stream/events))", None),
    (r"POST /assistants(/_/latest)?|(PATCH|DELETE) /assistants/_", None),
    (r"POST /assistants/(search|count)", ("assistants", "search")),
    (r"GET /assistants/_.*|POST /assistants/_/versions", ("assistants", "read")),
    (r"GET /page/graphs/_", ("assistants", "read")),
    (r"GET /page/threads/_/stream", ("threads", "read")),
    (r"POST /page/threads/_/runs", ("threads", "create_run")),
    (r"POST /threads", ("threads", "create")),
    (r"POST /threads/(search|count)", ("threads", "search")),
    (r"POST (/threads/_)?/runs(/stream|/wait)?|POST /(ag-ui|ai-sdk)/_", ("threads", "create_run")),
    (r"PATCH /threads/_|POST /threads/_/state|POST .*/_/cancel", ("threads", "update")),
    (r"DELETE /threads/_(/runs/_)?", ("threads", "delete")),
    (r"GET /(threads|runs|ag-ui|ai-sdk)/_.*|POST /ag-ui/_/_/stream", ("threads", "read")),
    (r"POST /threads/_/(history|state/checkpoint|copy)|POST .*/runs/_/renew", ("threads", "read")),
]
"""The resource and the action of each method and path. `_` stands for a parameter."""

_THREAD_KEYS = {
    "/threads": "thread_id",
    "/runs/batch": "thread_id",
    "/ag-ui/_": "threadId",
    "/ai-sdk/_": "id",
}
"""Where a body names its thread, on the paths that do not."""


def authorized(route: Route) -> Route:
    shape = re.sub(r"\{.*?\}", "_", route.path.removeprefix(PREFIX))
    endpoint: Callable[[Request], Awaitable[Response]] = route.endpoint

    async def checked(request: Request) -> Response:
        method = "GET" if request.method == "HEAD" else request.method
        if question := _question(f"{method} {shape}"):
            has_body = method in ("POST", "PATCH")
            body = await service_of(request).body(request) if has_body else Fields({})
            await _check(request, body, shape, *question)
            if question[0] == "assistants" and not access_of(request).allows(ASSISTANT_METADATA):
                if question[1] == "read":
                    raise HTTPException(404, "There is no such assistant.")
                return json_response(0 if shape.endswith("/count") else [])
        return await endpoint(request)

    return Route(route.path, checked, methods=route.methods)


async def check_batched_run(request: Request, body: Fields) -> None:
    """Judges it as if it had come alone."""
    if (access := access_of(request)).user is not None:
        access.thread_metadata = {}
        await _check(request, body, "/runs/batch", "threads", "create_run")


async def permitted(
    request: Request, action: str, threads: Iterable[ThreadRecord]
) -> list[ThreadRecord]:
    """The threads that no filter hides. A refusal of any one is a 403."""
    access, kept = access_of(request), []
    for thread in threads:
        value = {"thread_id": _as_id(thread.thread_id), "metadata": {}}
        if matches(await access.ask("threads", action, value), thread.info.metadata):
            kept.append(thread)
    return kept


def _question(call: str) -> tuple[str, str] | None:
    for pattern, question in _QUESTIONS:
        if re.fullmatch(pattern, call):
            return question
    raise HTTPException(403, "This is not served under an `auth`, whose handlers cannot judge it.")


async def _check(request: Request, body: Fields, shape: str, resource: str, action: str) -> None:
    service, access = service_of(request), access_of(request)
    sent: Any = body.values
    if action == "create" and body.get("thread_id", str) is None:
        sent["thread_id"] = str(uuid4())
    thread_id = request.path_params.get("thread_id") or _thread_in(body, shape)
    ids = {**request.path_params, **({"thread_id": thread_id} if resource == "threads" else {})}
    value = {**sent, **{key: _as_id(id) for key, id in ids.items()}}
    value["metadata"] = dict(body.object("metadata").values)
    if action == "create_run":
        value |= _run_value(request, body, shape)
    access.filter = await access.ask(resource, action, value)
    if action != "read" and not shape.endswith("/state"):
        sent["metadata"] = value.get("metadata")
    if action == "create_run":
        for key in ("input", "command", "config", "context"):
            _run_options(body, shape)[key] = value["kwargs"].get(key)
    if thread_id is None:
        return
    thread = await service.thread(request, thread_id)
    if thread is not None and not access.allows(thread.metadata):
        if action == "create":
            raise HTTPException(409, "This thread exists already.")
        raise HTTPException(404, "There is no such thread.")
    if shape.endswith("/copy") or (thread is None and action == "create_run"):
        made = {"thread_id": _as_id(thread_id), "metadata": dict(thread.metadata if thread else {})}
        await access.ask("threads", "create", made)
        stamped = {} if thread else value.get("metadata") or {}
        access.thread_metadata = {**stamped, **made["metadata"]}
        if not matches(access.filter, access.thread_metadata):
            raise HTTPException(403, "The new thread would not be one that you may use.")


def _thread_in(body: Fields, shape: str) -> str | None:
    key = _THREAD_KEYS.get(shape)
    return None if key is None else body.get(key, str)


def _run_options(body: Fields, shape: str) -> Any:
    """The part of the body that has a run's `config` and `context`."""
    values: Any = body.values
    if shape != "/ag-ui/_":
        return values
    values["forwardedProps"] = body.object("forwardedProps").values
    return values["forwardedProps"]


def _run_value(request: Request, body: Fields, shape: str) -> dict[str, Any]:
    options = Fields(_run_options(body, shape))
    config = {**options.object("config").values}
    config["configurable"] = options.object("config").object("configurable").values
    kwargs = {**options.values, "config": config, "context": options.object("context").values}
    if shape in ("/ag-ui/_", "/ai-sdk/_"):  # only for the handler to read
        kwargs["input"] = {**body.object("state").values, "messages": body.get("messages", list)}
    graph = request.path_params.get("graph") or body.get("assistant_id", str)
    return {"assistant_id": graph, "kwargs": kwargs}


def _as_id(id: Any) -> Any:
    """Handlers are written for UUIDs, and this server takes any id."""
    is_uuid = isinstance(id, str) and re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", id)
    return UUID(id) if is_uuid else id
