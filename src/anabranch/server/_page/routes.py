"""The page's own endpoints. To list, stop and delete, it calls LangGraph's."""

from collections.abc import Sequence
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch._wire.snapshots import write_outline
from anabranch.server._page.questions import answering
from anabranch.server._page.watching import Watch
from anabranch.server._routes.langgraph_common import json_response
from anabranch.server._routes.langgraph_specs import read_spec
from anabranch.server._runner.job import Job
from anabranch.server._service.service import service_of
from anabranch.server._streaming.background import BackgroundResponse
from anabranch.server._trust.callers import is_operator


async def graph(request: Request) -> Response:
    """Only the operator may read how a graph is built."""
    service = service_of(request)
    served = service.setup.graph(request.path_params["assistant_id"])
    return json_response(
        {
            "keys": None if served.input_keys is None else sorted(served.input_keys),
            "outline": write_outline(served.outline()) if is_operator(request) else None,
            "max_page": service.limits.max_page,
        }
    )


async def watch(request: Request) -> Response:
    return Watch(request)


async def start(request: Request) -> Response:
    """Takes LangGraph's request for a run, but with answers by the page's ids of questions."""
    service, thread_id = service_of(request), request.path_params["thread_id"]
    body = await service.body(request)
    spec = replace(read_spec(request, body, thread_id, streams=False), if_busy="reject")
    if body.object("command").values:
        state = await service.state(request, thread_id)
        spec = replace(spec, input=answering(state, body.object("command").need("resume", dict)))

    async def answer(jobs: Sequence[Job]) -> Response:
        return json_response({"run_id": spec.run_id})

    return BackgroundResponse(service.runs.runner, [spec], answer)


ROUTES = [
    Route("/page/graphs/{assistant_id:path}", graph),
    Route("/page/threads/{thread_id:path}/stream", watch),
    Route("/page/threads/{thread_id:path}/runs", start, methods=["POST"]),
]
