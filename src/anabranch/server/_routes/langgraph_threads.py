"""LangGraph's thread endpoints: create, get, delete, search, state and history."""

from datetime import UTC, datetime
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch import StateSnapshot
from anabranch.recording import to_json
from anabranch.server._formats.langgraph import checkpoint_metadata, checkpoint_of
from anabranch.server._http.fields import Fields
from anabranch.server._runner.threads import ThreadInfo, passing_over
from anabranch.server._service.service import service_of


def json_response(value: Any) -> Response:
    return Response(to_json(value), media_type="application/json")


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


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


async def known_thread(request: Request) -> ThreadInfo:
    thread = await service_of(request).thread(request, request.path_params["thread_id"])
    if thread is None:
        raise HTTPException(404, "There is no such thread.")
    return thread


async def create(request: Request) -> Response:
    service = service_of(request)
    body = await service.body(request)
    body.refuse("supersteps", "ttl")
    thread_id, metadata = body.get("thread_id", str), body.get("metadata", dict, default={})
    must_be_new = body.option("if_exists", "do_nothing", "raise") == "raise"
    if must_be_new and thread_id and await service.thread(request, thread_id):
        raise HTTPException(409, "This thread exists already.")
    thread = await service.create_thread(request, thread_id, metadata)
    return json_response(await _thread(request, thread))


async def get(request: Request) -> Response:
    return json_response(await _thread(request, await known_thread(request)))


async def delete(request: Request) -> Response:
    thread = await known_thread(request)
    await service_of(request).delete_thread(request, thread.thread_id)
    return Response(status_code=204)


async def search(request: Request) -> Response:
    service = service_of(request)
    body = await service.body(request)
    body.refuse("values", "status", "ids")
    body.option("sort_by", "created_at")
    body.option("sort_order", "desc")
    metadata = body.get("metadata", dict, default={})
    offset = body.get("offset", int, default=0)
    threads = await service.search_threads(request, metadata, _limit(request, body), offset)
    return json_response([await _found(request, thread) for thread in threads])


async def state(request: Request) -> Response:
    service, thread_id = service_of(request), request.path_params["thread_id"]
    at = request.path_params.get("checkpoint_id")
    if request.method == "POST":
        at = checkpoint_id(await service.body(request), "checkpoint")
    return json_response(_state(await service.state(request, thread_id, at), thread_id))


async def history(request: Request) -> Response:
    service, thread_id = service_of(request), request.path_params["thread_id"]
    body = await service.body(request)
    body.refuse("metadata")
    if checkpoint_id(body, "checkpoint"):
        raise HTTPException(422, "History cannot start at a `checkpoint`. Use `before`.")
    limit, before = _limit(request, body), checkpoint_id(body, "before")
    snapshots = await service.history(request, thread_id, limit, before)
    return json_response([_state(snapshot, thread_id) for snapshot in snapshots])


def _limit(request: Request, body: Fields) -> int:
    limit: int = body.get("limit", int, default=min(10, service_of(request).limits.max_page))
    return limit


async def _found(request: Request, thread: ThreadInfo) -> dict[str, Any]:
    with passing_over(thread.thread_id):
        return await _thread(request, thread)
    return _summary(thread, StateSnapshot({}, (), {}), "error")


async def _thread(request: Request, thread: ThreadInfo) -> dict[str, Any]:
    service = service_of(request)
    snapshot = await service.state(request, thread.thread_id)
    run = await service.latest_run(request, thread.thread_id)
    if run and run.status == "running":
        status = "busy"
    elif (run and run.status == "error") or any(task.error for task in snapshot.tasks):
        status = "error"
    else:
        status = "interrupted" if snapshot.next else "idle"
    return _summary(thread, snapshot, status)


def _summary(thread: ThreadInfo, snapshot: StateSnapshot, status: str) -> dict[str, Any]:
    return {
        "thread_id": thread.thread_id,
        "created_at": iso_time(thread.created_at),
        "updated_at": snapshot.created_at or iso_time(thread.created_at),
        "metadata": thread.metadata,
        "status": status,
        "values": snapshot.values,
        "interrupts": {task.id: task.interrupts for task in snapshot.tasks if task.interrupts},
    }


def _state(snapshot: StateSnapshot, thread_id: str) -> dict[str, Any]:
    fields = ("id", "name", "result", "error", "interrupts")
    return {
        "values": snapshot.values,
        "next": snapshot.next,
        "tasks": [
            {**{name: getattr(task, name) for name in fields}, "checkpoint": None, "state": None}
            for task in snapshot.tasks
        ],
        "interrupts": snapshot.interrupts,
        "checkpoint": checkpoint_of(snapshot.config or {"configurable": {}}, thread_id),
        "parent_checkpoint": checkpoint_of(snapshot.parent_config, thread_id),
        "metadata": checkpoint_metadata(snapshot.metadata),
        "created_at": snapshot.created_at,
    }


THREAD_ROUTES = [
    Route("/threads", create, methods=["POST"]),
    Route("/threads/search", search, methods=["POST"]),
    Route("/threads/{thread_id}", get),
    Route("/threads/{thread_id}", delete, methods=["DELETE"]),
    Route("/threads/{thread_id}/state", state),
    Route("/threads/{thread_id}/state/checkpoint", state, methods=["POST"]),
    Route("/threads/{thread_id}/state/{checkpoint_id}", state),
    Route("/threads/{thread_id}/history", history, methods=["POST"]),
]
