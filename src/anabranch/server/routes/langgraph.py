"""LangGraph's run endpoints: stream, join, get and cancel."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote
from uuid import uuid4

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch import CheckpointsTransformer, Command, DebugTransformer
from anabranch.server._log import RunInfo
from anabranch.server._service import Launch, service_of
from anabranch.server.formats.langgraph import LangGraphEncoder
from anabranch.server.routes.langgraph_fields import checkpoint_id, choice, field, refuse
from anabranch.server.routes.langgraph_threads import (
    THREAD_ROUTES,
    iso_time,
    json_response,
    known_thread,
)

_FORMAT = "langgraph"
_TRANSFORMERS = {"checkpoints": CheckpointsTransformer, "debug": DebugTransformer}


async def info(request: Request) -> Response:
    return json_response({"graphs": list(service_of(request).graphs)})


async def stream(request: Request) -> Response:
    service = service_of(request)
    body = await service.body(request)
    launch = _launch(body, request.path_params.get("thread_id"))
    if choice(body, "if_not_exists", "create", "reject") == "reject" and launch.thread_id:
        await known_thread(request)
    return await service.start(request, launch)


async def join(request: Request) -> Response:
    run = await _run(request)
    if run.format != _FORMAT:
        raise HTTPException(409, f"This run streams in another format: {run.format}.")
    if _flag(request, "cancel_on_disconnect"):
        raise HTTPException(422, "A join cannot `cancel_on_disconnect`. Cancel the run instead.")
    return await service_of(request).join(request, run, LangGraphEncoder(run_id=run.run_id))


async def get_run(request: Request) -> Response:
    run = await _run(request)
    return json_response(
        {
            "run_id": run.run_id,
            "thread_id": request.path_params.get("thread_id"),
            "assistant_id": run.graph,
            "status": run.status,
            "created_at": iso_time(run.created_at),
            "metadata": {},
        }
    )


async def cancel(request: Request) -> Response:
    choice(request.query_params, "action", "interrupt")
    await service_of(request).cancel(await _run(request), wait=_flag(request, "wait"))
    return Response(status_code=204)


async def _run(request: Request) -> RunInfo:
    path = request.path_params
    return await service_of(request).run(request, path.get("thread_id"), path["run_id"])


def _flag(request: Request, name: str) -> bool:
    return choice(request.query_params, name, "0", "1", "false", "true") in ("1", "true")


def _launch(body: Mapping[str, Any], thread_id: str | None) -> Launch:
    refuse(body, "interrupt_before", "interrupt_after", "context", "webhook", "after_seconds")
    if (graph := field(body, "assistant_id", str)) is None:
        raise HTTPException(422, "`assistant_id` is missing. It is the name of a graph.")
    run_id, subgraphs = str(uuid4()), field(body, "stream_subgraphs", bool, default=False)
    modes = field(body, "stream_mode", str, list) or "values"
    modes = [modes] if isinstance(modes, str) else modes
    try:
        encoder = LangGraphEncoder(modes, subgraphs=subgraphs, run_id=run_id, thread_id=thread_id)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    resumable = field(body, "stream_resumable", bool, default=False)
    on_disconnect = ("continue", "cancel") if resumable else ("cancel", "continue")
    goes_on = choice(body, "on_disconnect", *on_disconnect) == "continue"
    return Launch(
        graph,
        thread_id,
        _input(body),
        run_id,
        encoder,
        _FORMAT,
        config=_config(body),
        checkpoint_id=checkpoint_id(body, "checkpoint") or field(body, "checkpoint_id", str),
        transformers=[made for mode, made in _TRANSFORMERS.items() if mode in modes],
        resumable=resumable or goes_on,
        cancel_on_disconnect=not goes_on,
        if_busy=choice(body, "multitask_strategy", "reject", "interrupt", "enqueue"),
        headers=_locations(thread_id, run_id, joinable=resumable or goes_on),
    )


def _input(body: Mapping[str, Any]) -> Mapping[str, Any] | Command[Any] | None:
    values: dict[str, Any] | None = field(body, "input", dict)
    if not (command := field(body, "command", dict)):
        return values
    if values:
        raise HTTPException(422, "Give `input` or `command`, not both.")
    refuse(command, "graph")
    goto = field(command, "goto", str, list, default=())
    if not all(isinstance(node, str) for node in goto):
        raise HTTPException(422, "`goto` must be the name of a node, or a list of names.")
    answer = {"resume": command["resume"]} if "resume" in command else {}
    return Command(update=field(command, "update", dict), goto=goto, **answer)


def _config(body: Mapping[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = field(body, "config", dict, default={})
    if metadata := field(body, "metadata", dict):
        return {**config, "metadata": {**field(config, "metadata", dict, default={}), **metadata}}
    return config


def _locations(thread_id: str | None, run_id: str, *, joinable: bool) -> dict[str, str]:
    # With no mount prefix: both SDKs append these to their base URL, which has it already.
    thread = "" if thread_id is None else f"/threads/{quote(thread_id, safe='')}"
    run = f"{thread}/runs/{run_id}"
    return {"content-location": run, **({"location": f"{run}/stream"} if joinable else {})}


ROUTES = [Route("/info", info), *THREAD_ROUTES]
for _runs in ("/threads/{thread_id}/runs", "/runs"):
    ROUTES += [
        Route(_runs + "/stream", stream, methods=["POST"]),
        Route(_runs + "/{run_id}", get_run),
        Route(_runs + "/{run_id}/stream", join),
        Route(_runs + "/{run_id}/cancel", cancel, methods=["POST"]),
    ]
