"""The routes of `anabranch.client`.

Below their prefix they have the paths and the bodies of LangGraph's, so that the same rules of
trust and of an `Auth` judge both. What differs is the answers, which are in the forms of `_wire`.
"""

from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch import Command, Graph, GraphOutline, StateSnapshot
from anabranch._wire.naming import LATEST, PREFIX, RENEW_EVERY, run_id_of
from anabranch._wire.snapshots import write_outline, write_snapshot
from anabranch._wire.states import MAX_OFFERED, StatePacker
from anabranch.recording import from_json, to_json
from anabranch.server._formats.native import NativeEncoder
from anabranch.server._http.guards import identity_of
from anabranch.server._http.paced import Pace
from anabranch.server._log.interface import RunInfo
from anabranch.server._routes import langgraph_threads
from anabranch.server._routes.langgraph_assistants import json_schemas
from anabranch.server._routes.langgraph_common import checkpoint_id, flag, known_thread
from anabranch.server._routes.langgraph_specs import read_spec
from anabranch.server._runner.inputs import check_graph
from anabranch.server._runner.states import place
from anabranch.server._runner.threads import ThreadRecord
from anabranch.server._service.service import service_of
from anabranch.server._trust.callers import is_operator, require_operator

FORMAT = "anabranch"

_SHORTEST_KEY = 32
_STATES_PER_PAGE, _TEXT_PER_PAGE = 50, 2**20


async def keys(request: Request) -> Response:
    return _json(to_json({"input_keys": _graph(request).input_keys}))


async def description(request: Request) -> Response:
    """A schema's defaults can be prompts, so an end user gets the keys alone."""
    graph = _graph(request)
    about = {"input_keys": graph.input_keys, "output_keys": graph.output_keys}
    shown = graph.outline() if is_operator(request) else GraphOutline()
    return _json(to_json(about | json_schemas(shown)))


async def outline(request: Request) -> Response:
    require_operator(request, "read how a graph is built")
    return _json(to_json(write_outline(_graph(request).outline())))


async def mermaid(request: Request) -> Response:
    require_operator(request, "read how a graph is built")
    try:
        return _json(to_json(_graph(request).draw_mermaid()))
    except NotImplementedError:
        return _json("null")


async def start(request: Request) -> Response:
    service, thread_id = service_of(request), request.path_params.get("thread_id")
    body = await service.body(request)
    if len(key := body.need("key", str)) < _SHORTEST_KEY:
        raise body.invalid("key", f"must be {_SHORTEST_KEY} or more random characters")
    if await service.has_had_run(request, thread_id, run_id := run_id_of(key)):
        raise HTTPException(409, "This key has started a run already.")
    spec = read_spec(request, body, thread_id, streams=False)
    given = spec.input
    if spec.by_operator:  # an end user's stay plain, as `_trust` takes no others apart
        given = _with_messages(given)
    spec = replace(spec, input=given, run_id=run_id, format=FORMAT, options={}, if_busy="reject")
    spec = replace(spec, outlives_client=True, leased=True)
    return _telling_lease(request, service.start(spec, _encoder(request)))


async def find(request: Request) -> Response:
    _check_graph(request, None)
    _check_graph(request, (run := await _run(request)).graph)
    about = {"run_id": run.run_id, "graph": run.graph, "created_at": run.created_at}
    return _json(to_json({**about, "is_live": run.is_live}))


async def join(request: Request) -> Response:
    run, encoder = await _run(request), _encoder(request)
    response = await service_of(request).join(request, run, FORMAT, lambda _: encoder)
    return _telling_lease(request, response)


async def renew(request: Request) -> Response:
    if (run := await _run(request)).is_live and run.format == FORMAT:
        await service_of(request).setup.leases.renew(run.run_id)
    return Response(status_code=204)


async def cancel(request: Request) -> Response:
    """Waits for the run's end. If that is a failure, the client that left must still hear of it."""
    service, run = service_of(request), await _run(request)
    await service.cancel(run, wait=True)
    if (await service.setup.log.get(run.run_id) or run).status != "error":
        return Response(status_code=204)
    ending = await service.runs.ending(run, request.path_params.get("thread_id"))
    return _json(to_json({"error": ending.error, "message": ending.message}))


async def state(request: Request) -> Response:
    service, thread_id = service_of(request), request.path_params["thread_id"]
    at, below = request.query_params.get("checkpoint_id"), flag(request, "subgraphs")
    if await _thread(request) or at:
        found = await service.state(request, thread_id, at, subgraphs=below)
    else:
        found = StateSnapshot({}, (), place(thread_id))
    return _json(write_snapshot(found, StatePacker(_offered(request))))


async def history(request: Request) -> Response:
    """One page, and whether there may be another."""
    service, packer, pace = service_of(request), StatePacker(_offered(request)), Pace()
    body, most = await service.body(request), min(_STATES_PER_PAGE, service.limits.max_page)
    if (limit := min(body.get("limit", int, default=most), most)) < 1:
        raise body.invalid("limit", "must be 1 or more")
    before, at = checkpoint_id(body, "before"), body.get("checkpoint_id", str)
    page, size = list[str](), 0
    if record := await _thread(request):
        await service.let_stop(record)
        async with aclosing(service.threads.history(record, limit, before, at)) as states:
            async for snapshot in states:
                page.append(write_snapshot(snapshot, packer))
                if (size := size + len(page[-1])) > _TEXT_PER_PAGE:
                    break
                await pace.rest()
    more = len(page) == limit or size > _TEXT_PER_PAGE
    return _json(f"[[{','.join(page)}],{to_json(more)}]")


async def update_state(request: Request) -> Response:
    require_operator(request, "update a thread's state")
    service = service_of(request)
    body, record = (
        await service.body(request),
        await _thread(request) or await known_thread(request),
    )
    values, as_node = _with_messages(body.get("values", dict)), body.get("as_node", str)
    at = body.get("checkpoint_id", str)
    made = await service.threads.update_state(record, values, as_node, at)
    return _json(to_json(place(record.thread_id, made)))


async def delete(request: Request) -> Response:
    if record := await _thread(request):
        await service_of(request).threads.delete(record)
    return Response(status_code=204)


async def _run(request: Request) -> RunInfo:
    service, path = service_of(request), request.path_params
    if path["run_id"] != LATEST or "thread_id" not in path:
        return await service.run(request, path.get("thread_id"), path["run_id"])
    if (run := await service.latest_run(request, path["thread_id"])) is None:
        raise HTTPException(404, "This thread has had no run, or its last one has expired.")
    return run


async def _thread(request: Request) -> ThreadRecord | None:
    threads = service_of(request).setup.threads
    record = await threads.get(identity_of(request), request.path_params["thread_id"])
    _check_graph(request, record.graph if record else None)
    return record


def _check_graph(request: Request, bound: str | None) -> None:
    """Graphs share their thread ids, but a client of one must not read or change another's."""
    if (name := request.query_params.get("graph")) is not None:
        service_of(request).setup.graph(name)  # 404 for an unknown graph
        check_graph(bound, name)


def _graph(request: Request) -> Graph[Any]:
    return service_of(request).setup.graph(request.path_params["assistant_id"])


def _with_messages(given: Any) -> Any:
    """Each dict that has exactly the form of a message is one again."""
    if isinstance(given, Command):
        parts = {key: vars(given)[key] for key in ("update", "resume")}
        return replace(given, **{key: _with_messages(part) for key, part in parts.items()})
    return from_json(to_json(given)) if isinstance(given, Mapping | list) else given


def _offered(request: Request) -> list[str]:
    held = request.query_params.get("held")
    return held.split(",")[:MAX_OFFERED] if held else []


def _encoder(request: Request) -> NativeEncoder:
    modes = request.query_params.get("modes", "").split(",")
    return NativeEncoder(request.path_params.get("thread_id"), modes, _offered(request))


def _telling_lease(request: Request, response: Response) -> Response:
    response.headers[RENEW_EVERY] = str(service_of(request).setup.leases.renew_every)
    return response


def _json(text: str) -> Response:
    return Response(text, media_type="application/json")


_THREAD = PREFIX + "/threads/{thread_id:path}"  # an id may have slashes, so the end decides

ROUTES = [
    Route(PREFIX + "/assistants/{assistant_id:path}/keys", keys),
    Route(PREFIX + "/assistants/{assistant_id:path}/description", description),
    Route(PREFIX + "/assistants/{assistant_id:path}/outline", outline),
    Route(PREFIX + "/assistants/{assistant_id:path}/mermaid", mermaid),
    Route(PREFIX + "/threads", langgraph_threads.create, methods=["POST"]),
    Route(_THREAD + "/state", state),
    Route(_THREAD + "/state", update_state, methods=["POST"]),
    Route(_THREAD + "/history", history, methods=["POST"]),
    Route(_THREAD, delete, methods=["DELETE"]),
]
for _runs in (_THREAD + "/runs", PREFIX + "/runs"):
    ROUTES += [
        Route(_runs + "/stream", start, methods=["POST"]),
        Route(_runs + "/{run_id}/stream", join),
        Route(_runs + "/{run_id}/renew", renew, methods=["POST"]),
        Route(_runs + "/{run_id}/cancel", cancel, methods=["POST"]),
        Route(_runs + "/{run_id}", find),
    ]
