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
from anabranch.server._formats.langgraph import LangGraphEncoder
from anabranch.server._http.fields import Fields
from anabranch.server._log.interface import RunInfo
from anabranch.server._routes.langgraph_threads import (
    THREAD_ROUTES,
    checkpoint_id,
    iso_time,
    json_response,
    known_thread,
)
from anabranch.server._service.launch import Launch
from anabranch.server._service.service import service_of

_FORMAT = "langgraph"
_TRANSFORMERS = {"checkpoints": CheckpointsTransformer, "debug": DebugTransformer}


async def info(request: Request) -> Response:
    return json_response({"graphs": service_of(request).graph_names})


async def stream(request: Request) -> Response:
    service = service_of(request)
    body = await service.body(request)
    launch = _launch(body, request.path_params.get("thread_id"))
    if body.option("if_not_exists", "create", "reject") == "reject" and launch.thread_id:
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
    Fields(request.query_params).option("action", "interrupt")
    await service_of(request).cancel(await _run(request), wait=_flag(request, "wait"))
    return Response(status_code=204)


async def _run(request: Request) -> RunInfo:
    path = request.path_params
    return await service_of(request).run(request, path.get("thread_id"), path["run_id"])


def _flag(request: Request, name: str) -> bool:
    return Fields(request.query_params).option(name, "0", "1", "false", "true") in ("1", "true")


def _launch(body: Fields, thread_id: str | None) -> Launch:
    body.refuse("interrupt_before", "interrupt_after", "context", "webhook", "after_seconds")
    graph = body.need("assistant_id", str)
    run_id, subgraphs = str(uuid4()), body.get("stream_subgraphs", bool, default=False)
    modes = body.get("stream_mode", str, list) or "values"
    modes = [modes] if isinstance(modes, str) else modes
    try:
        encoder = LangGraphEncoder(modes, subgraphs=subgraphs, run_id=run_id, thread_id=thread_id)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    resumable = body.get("stream_resumable", bool, default=False)
    on_disconnect = ("continue", "cancel") if resumable else ("cancel", "continue")
    goes_on = body.option("on_disconnect", *on_disconnect) == "continue"
    return Launch(
        graph,
        thread_id,
        _input(body),
        run_id,
        encoder,
        _FORMAT,
        config=_config(body),
        checkpoint_id=checkpoint_id(body, "checkpoint") or body.get("checkpoint_id", str),
        transformers=[made for mode, made in _TRANSFORMERS.items() if mode in modes],
        resumable=resumable or goes_on,
        cancel_on_disconnect=not goes_on,
        if_busy=body.option("multitask_strategy", "reject", "interrupt", "enqueue"),
        headers=_locations(thread_id, run_id, joinable=resumable or goes_on),
    )


def _input(body: Fields) -> Mapping[str, Any] | Command[Any] | None:
    values: dict[str, Any] | None = body.get("input", dict)
    if not (command := body.object("command")).values:
        return values
    if values:
        raise HTTPException(422, "Give `input` or `command`, not both.")
    command.refuse("graph")
    goto = command.get("goto", str, list, default=())
    if not all(isinstance(node, str) for node in goto):
        raise command.invalid("goto", "must be the name of a node, or a list of names")
    answer = {"resume": command.values["resume"]} if "resume" in command.values else {}
    update = command.get("update", dict)
    if not (answer or update or goto):
        raise body.invalid("command", "must have `resume`, `update` or `goto`")
    return Command(update=update, goto=goto, **answer)


def _config(body: Fields) -> Fields:
    config = body.object("config")
    metadata = {**config.object("metadata").values, **body.object("metadata").values}
    return Fields({**config.values, "metadata": metadata}, "config.")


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
