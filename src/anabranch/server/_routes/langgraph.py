"""LangGraph's run endpoints: stream, join, get and cancel."""

from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch import Command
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
from anabranch.server._runner.spec import RunSpec
from anabranch.server._service.service import service_of
from anabranch.server._trust.callers import is_operator

_FORMAT = "langgraph"


async def info(request: Request) -> Response:
    return json_response({"graphs": service_of(request).graph_names})


async def stream(request: Request) -> Response:
    service = service_of(request)
    body = await service.body(request)
    spec = _spec(request, body)
    encoder = _encoder(request, spec.run_id, spec.options)
    if body.option("if_not_exists", "create", "reject") == "reject" and spec.thread_id:
        await known_thread(request)
    return service.start(spec, encoder, _locations(spec))


async def join(request: Request) -> Response:
    run = await _run(request)
    if _flag(request, "cancel_on_disconnect"):
        raise HTTPException(422, "A join cannot `cancel_on_disconnect`. Cancel the run instead.")
    return await service_of(request).join(
        request, run, _FORMAT, partial(_encoder, request, run.run_id)
    )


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


def _spec(request: Request, body: Fields) -> RunSpec:
    body.refuse("interrupt_before", "interrupt_after", "webhook", "after_seconds")
    graph = body.need("assistant_id", str)
    subgraphs = body.get("stream_subgraphs", bool, default=False)
    modes = body.get("stream_mode", str, list) or "values"
    modes = [modes] if isinstance(modes, str) else modes
    resumable = body.get("stream_resumable", bool, default=False)
    on_disconnect = ("continue", "cancel") if resumable else ("cancel", "continue")
    goes_on = body.option("on_disconnect", *on_disconnect) == "continue"
    return RunSpec(
        graph=graph,
        **service_of(request).caller(request, body),
        by_operator=is_operator(request),
        thread_id=request.path_params.get("thread_id"),
        input=_input(body),
        format=_FORMAT,
        options={"stream_mode": modes, "subgraphs": subgraphs},
        checkpoint_id=checkpoint_id(body, "checkpoint") or body.get("checkpoint_id", str),
        modes=modes,
        logged=resumable or goes_on,
        outlives_client=goes_on,
        if_busy=body.option("multitask_strategy", "reject", "interrupt", "enqueue"),
        config=service_of(request).config(graph, _config(body)),
    )


def _encoder(request: Request, run_id: str, options: Mapping[str, Any]) -> LangGraphEncoder:
    """A run that began in another format has no options, so whoever joins it names the modes."""
    if not options and (modes := request.query_params.getlist("stream_mode")):
        options = {"stream_mode": modes}
    thread_id = request.path_params.get("thread_id")
    try:
        return LangGraphEncoder(**options, run_id=run_id, thread_id=thread_id)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None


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


def _locations(spec: RunSpec) -> dict[str, str]:
    # With no mount prefix: both SDKs append these to their base URL, which has it already.
    thread = "" if spec.thread_id is None else f"/threads/{quote(spec.thread_id, safe='')}"
    run = f"{thread}/runs/{spec.run_id}"
    return {"content-location": run, **({"location": f"{run}/stream"} if spec.logged else {})}


ROUTES = [Route("/info", info), *THREAD_ROUTES]
for _runs in ("/threads/{thread_id}/runs", "/runs"):
    ROUTES += [
        Route(_runs + "/stream", stream, methods=["POST"]),
        Route(_runs + "/{run_id}", get_run),
        Route(_runs + "/{run_id}/stream", join),
        Route(_runs + "/{run_id}/cancel", cancel, methods=["POST"]),
    ]
