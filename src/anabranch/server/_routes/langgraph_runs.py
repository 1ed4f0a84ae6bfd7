"""LangGraph's endpoints for runs."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch.checkpoint import Search
from anabranch.server._errors import logger
from anabranch.server._formats.encoder import Ending
from anabranch.server._formats.langgraph import LangGraphEncoder, output_of
from anabranch.server._formats.langgraph_json import wire_json
from anabranch.server._http.body import read_list
from anabranch.server._http.fields import Fields
from anabranch.server._http.guards import identity_of
from anabranch.server._http.paced import JsonList
from anabranch.server._log.interface import RunInfo
from anabranch.server._privacy.tool_errors import FAILURE
from anabranch.server._routes.authorization import check_batched_run, permitted
from anabranch.server._routes.langgraph_common import (
    flag,
    ids_in,
    iso_time,
    json_response,
    known_thread,
    page,
    selected,
)
from anabranch.server._routes.langgraph_specs import FORMAT, read_spec
from anabranch.server._runner.inputs import admissible, prepare
from anabranch.server._runner.job import Job, run_record
from anabranch.server._runner.run_records import RunRecord
from anabranch.server._runner.spec import RunSpec
from anabranch.server._runner.threads import owner_and_id
from anabranch.server._service.service import service_of
from anabranch.server._streaming.background import BackgroundResponse, SlowJson
from anabranch.server._trust.callers import require_operator

_STATUSES = ("pending", "running", "success", "error", "interrupted", "timeout")


async def stream(request: Request) -> Response:
    spec = await _spec(request, streams=True)
    location = {"location": f"{_path(spec)}/stream"} if spec.logged else {}
    headers = {"content-location": _path(spec), **location}
    return service_of(request).start(spec, _encoder(request, spec.run_id, spec.options), headers)


async def create(request: Request) -> Response:
    spec = replace(await _spec(request, streams=False), outlives_client=True)

    async def answer(jobs: Sequence[Job]) -> Response:
        return json_response(_accepted(jobs[0]), {"content-location": _path(spec)})

    return BackgroundResponse(service_of(request).runs.runner, [spec], answer)


async def create_batch(request: Request) -> Response:
    service, specs = service_of(request), []
    for body in await read_list(request, service.limits):
        if body.get("multitask_strategy", str) == "rollback":
            raise body.invalid("multitask_strategy", "cannot be rollback in a batch")
        await check_batched_run(request, body)
        spec = await _checked(request, body, body.get("thread_id", str), streams=False)
        specs.append(replace(spec, outlives_client=True))

    async def answer(jobs: Sequence[Job]) -> Response:
        return json_response([*map(_accepted, jobs)])

    return BackgroundResponse(service.runs.runner, specs, answer)


async def wait(request: Request) -> Response:
    spec = await _spec(request, streams=False)
    headers = {"content-location": _path(spec), "location": f"{_path(spec)}/join"}

    async def answer(jobs: Sequence[Job]) -> Response:
        run = RunInfo(spec.run_id, spec.key, spec.owner, spec.graph, FORMAT, True, 0)
        return _output(request, run, headers, jobs[0].leave)

    return BackgroundResponse(service_of(request).runs.runner, [spec], answer)


async def join(request: Request) -> Response:
    _refuse_cancel_on_disconnect(request)
    return _output(request, await _run(request), {})


async def join_stream(request: Request) -> Response:
    run = await _run(request)
    _refuse_cancel_on_disconnect(request)
    return await service_of(request).join(
        request, run, FORMAT, partial(_encoder, request, run.run_id)
    )


async def get(request: Request) -> Response:
    thread_id = request.path_params.get("thread_id")
    run = await service_of(request).runs.get(await _run(request), thread_id)
    return json_response(_run_json(run, thread_id))


async def list_runs(request: Request) -> Response:
    query, thread = request.query_params, await known_thread(request)
    given = Fields({k: int(v) if v.isdecimal() and len(v) < 12 else v for k, v in query.items()})
    limit, offset = page(request, given)
    status = given.get("status", str) and given.choice("status", *_STATUSES)
    runs = [
        run for run in await service_of(request).runs.of(thread) if status in (None, run.status)
    ]

    async def texts() -> AsyncGenerator[str]:
        for run in runs[offset : offset + limit]:
            yield wire_json(selected(_run_json(run, thread.thread_id), query.getlist("select")))

    return JsonList(texts())


async def delete(request: Request) -> Response:
    await service_of(request).runs.delete(await _run(request), request.path_params["thread_id"])
    return Response(status_code=204)


async def cancel(request: Request) -> Response:
    service, run = service_of(request), await _run(request)
    if _rolls_back(request) and run.thread is not None:
        await service.runs.roll_back(await known_thread(request), [run.run_id])
    else:
        await service.cancel(run, wait=flag(request, "wait"))
    return Response(status_code=204)


async def cancel_many(request: Request) -> Response:
    service, owner, rolls_back = service_of(request), identity_of(request), _rolls_back(request)
    body = await service.body(request)
    thread_id, run_ids = body.get("thread_id", str), ids_in(request, body, "run_ids")
    if not (thread_id and run_ids) and body.get("status", str) is None:
        raise HTTPException(422, "Give `thread_id` and `run_ids`, or a `status`.")
    status, found = body.option("status", "all", "pending", "running"), False
    if thread_id is None:
        busy = await service.threads.index.keys(Search(owner or "", status="busy"))
        thread_ids = [owner_and_id(key)[1] async for key in busy]
    else:
        thread_ids = [thread_id]
    threads = [await service.threads.record(owner, each) for each in thread_ids]
    for thread in await permitted(request, "update", threads):
        runs = [run for run in await service.runs.live(thread) if status in ("all", run.status)]
        chosen = [run.run_id for run in runs if not run_ids or run.run_id in run_ids]
        if chosen and rolls_back:
            await service.runs.roll_back(thread, chosen)
        for run_id in () if rolls_back else chosen:
            await service.setup.log.cancel(run_id)
        found = found or bool(chosen)
    if not found:
        raise HTTPException(404, "None of these runs is pending or running.")
    return Response(status_code=204)


def _rolls_back(request: Request) -> bool:
    if (
        rolls := Fields(request.query_params).option("action", "interrupt", "rollback")
        == "rollback"
    ):
        require_operator(request, "roll a run back")
    return rolls


def _refuse_cancel_on_disconnect(request: Request) -> None:
    if flag(request, "cancel_on_disconnect"):
        raise HTTPException(422, "A join cannot `cancel_on_disconnect`. Cancel the run instead.")


async def _run(request: Request) -> RunInfo:
    path = request.path_params
    return await service_of(request).run(request, path.get("thread_id"), path["run_id"])


async def _spec(request: Request, *, streams: bool) -> RunSpec:
    body = await service_of(request).body(request)
    return await _checked(request, body, request.path_params.get("thread_id"), streams=streams)


async def _checked(
    request: Request, body: Fields, thread_id: str | None, *, streams: bool
) -> RunSpec:
    service, spec = service_of(request), read_spec(request, body, thread_id, streams=streams)
    _encoder(request, spec.run_id, spec.options)
    admissible(service.setup.graph(spec.graph), spec)
    if body.option("if_not_exists", "create", "reject") == "reject" and thread_id:
        await service.threads.record(spec.owner, thread_id)
    if spec.if_busy == "rollback":
        require_operator(request, "roll a run back")
        thread = thread_id and await service.setup.threads.get(spec.owner, thread_id)
        if thread and (live := await service.runs.live(thread)):
            await prepare(service.setup, spec)  # so that a bad input undoes nothing
            await service.runs.roll_back(thread, [run.run_id for run in live])
    return spec


def _encoder(request: Request, run_id: str, options: Mapping[str, Any]) -> LangGraphEncoder:
    """A run that began in another format has no options, so whoever joins it names the modes."""
    if not options and (modes := [m for m in request.query_params.getlist("stream_mode") if m]):
        options = {"stream_mode": modes}
    thread_id = request.path_params.get("thread_id")
    try:
        return LangGraphEncoder(**options, run_id=run_id, thread_id=thread_id)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None


def _output(
    request: Request,
    run: RunInfo,
    headers: Mapping[str, str],
    on_leaving: Callable[[], None] = lambda: None,
) -> Response:
    service = service_of(request)

    async def make() -> str:
        try:
            ending = await service.runs.ending(run, request.path_params.get("thread_id"))
        except Exception as error:  # the status has been sent already
            logger.exception("A run's output could not be read")
            ending = Ending("failed", error=type(error).__name__, message=FAILURE)
        return wire_json(output_of(ending))

    return SlowJson(make, headers, service.heartbeat, on_leaving)


def _path(spec: RunSpec) -> str:
    # With no mount prefix: both SDKs append these to their base URL, which has it already.
    thread = "" if spec.thread_id is None else f"/threads/{quote(spec.thread_id, safe='')}"
    return f"{thread}/runs/{spec.run_id}"


def _accepted(job: Job) -> dict[str, Any]:
    status: Any = "pending" if job.progress.started_at is None else "running"
    return _run_json(run_record(job.progress, status), job.progress.spec.thread_id)


def _run_json(run: RunRecord, thread_id: str | None) -> dict[str, Any]:
    return {
        "run_id": run.run_id,
        "thread_id": thread_id,
        "assistant_id": run.graph,
        "status": run.status,
        "created_at": iso_time(run.created_at),
        "updated_at": iso_time(max(run.updated_at, run.created_at)),
        "metadata": run.metadata,
        "multitask_strategy": run.if_busy,
    }


RUN_ROUTES = [
    Route("/runs/batch", create_batch, methods=["POST"]),
    Route("/runs/cancel", cancel_many, methods=["POST"]),
    Route("/threads/{thread_id}/runs", list_runs),
    Route("/threads/{thread_id}/runs/{run_id}", delete, methods=["DELETE"]),
]
for _runs in ("/threads/{thread_id}/runs", "/runs"):
    RUN_ROUTES += [
        Route(_runs + "/stream", stream, methods=["POST"]),
        Route(_runs + "/wait", wait, methods=["POST"]),
        Route(_runs, create, methods=["POST"]),
        Route(_runs + "/{run_id}", get),
        Route(_runs + "/{run_id}/stream", join_stream),
        Route(_runs + "/{run_id}/join", join),
        Route(_runs + "/{run_id}/cancel", cancel, methods=["POST"]),
    ]
