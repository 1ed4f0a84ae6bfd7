"""Starts, joins and stops the run of a chat. A thread has one at a time, so it names the run."""

from uuid import uuid4

from starlette.requests import Request
from starlette.responses import Response

from anabranch.server._formats.encoder import Encoder
from anabranch.server._http.fields import Fields
from anabranch.server._log.interface import RunInfo
from anabranch.server._routes.chat_turns import Turn, plan
from anabranch.server._service.launch import Launch
from anabranch.server._service.service import service_of


async def start(
    request: Request, turn: Turn, options: Fields, encoder: Encoder, format: str
) -> Response:
    service, graph = service_of(request), request.path_params["graph"]
    resumable, config = options.get("resumable", bool, default=False), options.object("config")
    keys = service.input_keys(graph)
    await service.wait_until_free(request, turn.thread_id)  # the plan rests on what it stores
    input, checkpoint_id = await plan(request, turn, keys)
    launch = Launch(
        graph,
        turn.thread_id,
        input,
        str(uuid4()),  # never the client's, which could be another caller's too
        encoder,
        format,
        config=config,
        checkpoint_id=checkpoint_id,
        resumable=resumable,
        cancel_on_disconnect=not resumable,
    )
    return await service.start(request, launch)


async def latest(request: Request) -> RunInfo | None:
    service, graph = service_of(request), request.path_params["graph"]
    service.input_keys(graph)  # 404 for an unknown graph
    run = await service.latest_run(request, request.path_params["thread_id"])
    return run if run and run.graph == graph else None


async def cancel(request: Request) -> Response:
    run = await latest(request)
    if run and run.status == "running":
        await service_of(request).cancel(run, wait=True)
    return Response(status_code=204)
