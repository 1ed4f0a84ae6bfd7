"""Starts, joins and stops the run of a chat. A thread has one at a time, so it names the run."""

from collections.abc import Mapping, Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from anabranch import Message
from anabranch.server._http.fields import Fields
from anabranch.server._log.interface import RunInfo
from anabranch.server._routes.chat_turns import Turn, plan
from anabranch.server._runner.spec import RunSpec
from anabranch.server._service.service import MakeEncoder, service_of
from anabranch.server._trust.callers import is_trusted


async def start(
    request: Request,
    turn: Turn,
    props: Fields,
    format: str,
    make_encoder: MakeEncoder,
    options: Mapping[str, Any],
    **configurable: Any,
) -> Response:
    """`props` has the client's `resumable`, `config` and `context`. `options` are the encoder's."""
    service, graph = service_of(request), request.path_params["graph"]
    resumable = props.get("resumable", bool, default=False)
    config = service.config(graph, props.object("config"))
    config["configurable"] |= configurable
    await service.wait_until_free(request, turn.thread_id)  # the plan rests on what it stores
    input, checkpoint_id = await plan(request, turn, service.input_keys(graph))
    spec = RunSpec(
        graph=graph,
        **service.caller(request, props),
        by_operator=is_trusted(request),
        thread_id=turn.thread_id,
        input=input,
        format=format,
        options={**options, "history": _outline(options["history"])} if resumable else {},
        config=config,
        checkpoint_id=checkpoint_id,
        logged=resumable,
        outlives_client=resumable,
    )
    return service.start(spec, make_encoder(options))


def _outline(history: Sequence[Message]) -> list[Message]:
    """All that an encoder reads of a client's history: its ids, and the last turn's calls."""
    turn = max((at for at, message in enumerate(history) if message.role == "human"), default=0)
    return [
        Message(
            message.role,
            id=message.id,
            tool_call_id=message.tool_call_id,
            tool_calls=[
                call if at >= turn else {**call, "args": {}} for call in message.tool_calls
            ],
        )
        for at, message in enumerate(history)
    ]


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
