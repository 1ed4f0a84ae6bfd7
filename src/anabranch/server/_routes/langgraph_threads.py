"""LangGraph's endpoints for threads and their states."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from sys import maxsize
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch import StateSnapshot
from anabranch._wire.shown import checkpoint_metadata, checkpoint_of
from anabranch.checkpoint import Search
from anabranch.server._formats.langgraph_json import wire_json
from anabranch.server._http.body import parse_json
from anabranch.server._http.fields import Fields
from anabranch.server._http.guards import identity_of
from anabranch.server._http.paced import JsonList, Pace
from anabranch.server._routes.authorization import permitted
from anabranch.server._routes.langgraph_common import (
    checkpoint_id,
    flag,
    ids_in,
    iso_time,
    json_response,
    known_thread,
    page,
    selected,
)
from anabranch.server._runner.states import place
from anabranch.server._runner.threads import ThreadRecord, labels_of, passing_over, record_key
from anabranch.server._service.access import access_of
from anabranch.server._service.search import Standing
from anabranch.server._service.service import service_of
from anabranch.server._service.threads import Test, indexable
from anabranch.server._trust.callers import require_operator

_STATUSES = ("idle", "busy", "interrupted", "error")
_ORDERS = ("created_at", "updated_at", "state_updated_at", "thread_id", "status")
_NO_STATE = StateSnapshot({}, (), {})


async def create(request: Request) -> Response:
    service = service_of(request)
    body = await service.body(request)
    body.refuse("supersteps", "ttl")
    thread_id, metadata = body.get("thread_id", str), body.object("metadata").values
    must_be_new = body.option("if_exists", "do_nothing", "raise") == "raise"
    if must_be_new and thread_id and await service.thread(request, thread_id):
        raise HTTPException(409, "This thread exists already.")
    return await _respond(
        request, await service.threads.create(identity_of(request), thread_id, metadata)
    )


async def get(request: Request) -> Response:
    return await _respond(request, await known_thread(request))


async def update(request: Request) -> Response:
    service = service_of(request)
    body = await service.body(request)
    body.refuse("ttl")
    found = await service.threads.update(
        await known_thread(request), body.object("metadata").values
    )
    if "return=minimal" in request.headers.get("prefer", ""):
        return Response(status_code=204)
    return json_response(_thread(found, await service.threads.shown(found.record, found.state)))


async def copy(request: Request) -> Response:
    require_operator(request, "copy a thread")  # each copy of a pause could be approved once more
    record = await known_thread(request)
    metadata = access_of(request).thread_metadata or record.metadata
    return await _respond(request, await service_of(request).threads.copy(record, metadata))


async def delete(request: Request) -> Response:
    await service_of(request).threads.delete(await known_thread(request))
    return Response(status_code=204)


async def prune(request: Request) -> Response:
    service = service_of(request)
    body = await service.body(request)
    if body.option("strategy", "delete", "keep_latest") != "delete":
        raise body.invalid("strategy", "keep_latest is not supported by this server")
    ids, pace = dict.fromkeys(ids_in(request, body, "thread_ids")), Pace()
    found = [await service.setup.threads.get(identity_of(request), each) for each in ids]
    records = await permitted(request, "delete", filter(None, found))
    for record in records:
        await service.threads.delete(record)
        await pace.rest()
    return json_response({"pruned_count": len(records)})


async def search(request: Request) -> Response:
    service = service_of(request)
    body = await service.body(request)
    body.refuse("extract")
    select = body.get("select", list)
    threads = service.threads.search(*_search(request, body), *page(request, body))

    async def texts() -> AsyncGenerator[str]:
        async with aclosing(threads):
            async for found in threads:
                thread = _thread(found._replace(status="error"), _NO_STATE)
                with passing_over(found.record.thread_id):
                    wanted = not select or "values" in select or "interrupts" in select
                    state = found.state if wanted else _NO_STATE
                    thread = _thread(found, await service.threads.shown(found.record, state))
                yield wire_json(selected(thread, select))

    return JsonList(texts())


async def count(request: Request) -> Response:
    service = service_of(request)
    wanted, test = _search(request, await service.body(request))
    if test is None:
        return json_response(await service.threads.index.count(wanted))
    return json_response(sum([1 async for _ in service.threads.search(wanted, test, maxsize, 0)]))


def _search(request: Request, body: Fields) -> tuple[Search, Test | None]:
    owner, access, threads = identity_of(request), access_of(request), service_of(request).threads
    order: Any = body.option("sort_by", *_ORDERS).removeprefix("state_")
    wanted = Search(
        owner or "",
        labels=labels_of(indexable(body.object("metadata").values)),
        status=None if body.get("status", str) is None else body.choice("status", *_STATUSES),
        thread_ids=[record_key(owner, each) for each in ids_in(request, body, "ids")] or None,
        order=order,
        descending=body.option("sort_order", "desc", "asc") == "desc",
    )
    values = labels_of(body.object("values").values)

    async def test(found: Standing) -> bool:
        if not access.allows(found.record.info.metadata):
            return False
        # Only as the client sees them, or a search would tell what a private key holds.
        state = await threads.shown(found.record, found.state) if values else _NO_STATE
        return values <= labels_of(parse_json(wire_json(state.values)))

    return wanted, test if values or access.filter else None


async def state(request: Request) -> Response:
    service, thread_id = service_of(request), request.path_params["thread_id"]
    at, subgraphs = request.path_params.get("checkpoint_id"), flag(request, "subgraphs")
    if request.method == "POST":
        body = await service.body(request)
        at, subgraphs = (
            checkpoint_id(body, "checkpoint"),
            body.get("subgraphs", bool, default=False),
        )
    if subgraphs:  # a filter that is compiled into a subgraph does not reach its stored state
        require_operator(request, "read the states of subgraphs")
    snapshot = await service.state(request, thread_id, at, subgraphs=subgraphs)
    return json_response(state_json(snapshot, thread_id))


async def update_state(request: Request) -> Response:
    require_operator(request, "update a thread's state")
    service = service_of(request)
    body, record = await service.body(request), await known_thread(request)
    at = checkpoint_id(body, "checkpoint") or body.get("checkpoint_id", str)
    values, as_node = body.get("values", dict), body.get("as_node", str)
    made = await service.threads.update_state(record, values, as_node, at)
    config = place(record.thread_id, made)
    return json_response({"checkpoint": config["configurable"], "checkpoint_id": made, **config})


async def history(request: Request) -> Response:
    service = service_of(request)
    body = await service.body(request)
    body.refuse("metadata")
    if checkpoint_id(body, "checkpoint"):
        raise HTTPException(422, "History cannot start at a `checkpoint`. Use `before`.")
    (limit, _), before = page(request, body), checkpoint_id(body, "before")
    await service.let_stop(record := await known_thread(request))

    async def texts() -> AsyncGenerator[str]:
        async with aclosing(service.threads.history(record, limit, before)) as states:
            async for snapshot in states:
                yield wire_json(state_json(snapshot, record.thread_id))

    return JsonList(texts())


async def _respond(request: Request, record: ThreadRecord) -> Response:
    service = service_of(request)
    await service.let_stop(record)
    found = await service.threads.index.standing(record)
    return json_response(_thread(found, await service.threads.shown(record, found.state)))


def _thread(found: Standing, shown: StateSnapshot) -> dict[str, Any]:
    record = found.record
    return {
        "thread_id": record.thread_id,
        "created_at": iso_time(record.created_at),
        "updated_at": iso_time(found.updated_at),
        "state_updated_at": found.state.created_at or iso_time(record.created_at),
        "metadata": record.info.metadata,
        "status": found.status,
        "values": shown.values,
        "interrupts": {task.id: task.interrupts for task in shown.tasks if task.interrupts},
    }


def state_json(snapshot: StateSnapshot, thread_id: str) -> dict[str, Any]:
    fields = ("id", "name", "result", "error", "interrupts")
    return {
        "values": snapshot.values,
        "next": snapshot.next,
        "tasks": [
            {
                **{name: getattr(task, name) for name in fields},
                "checkpoint": None,
                "state": task.state and state_json(task.state, thread_id),
            }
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
    Route("/threads/count", count, methods=["POST"]),
    Route("/threads/prune", prune, methods=["POST"]),
    Route("/threads/{thread_id}", get),
    Route("/threads/{thread_id}", update, methods=["PATCH"]),
    Route("/threads/{thread_id}", delete, methods=["DELETE"]),
    Route("/threads/{thread_id}/copy", copy, methods=["POST"]),
    Route("/threads/{thread_id}/state", state),
    Route("/threads/{thread_id}/state", update_state, methods=["POST"]),
    Route("/threads/{thread_id}/state/checkpoint", state, methods=["POST"]),
    Route("/threads/{thread_id}/state/{checkpoint_id}", state),
    Route("/threads/{thread_id}/history", history, methods=["POST"]),
]
