"""All of LangGraph's endpoints, and an answer for those of its clients' that are left out."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch.server._routes.langgraph_assistants import ASSISTANT_ROUTES
from anabranch.server._routes.langgraph_common import json_response
from anabranch.server._routes.langgraph_runs import RUN_ROUTES
from anabranch.server._routes.langgraph_threads import THREAD_ROUTES
from anabranch.server._routes.langgraph_watching import WATCH_ROUTES
from anabranch.server._service.service import service_of

_CRONS = "Cron jobs are not supported by this server. Start runs from a scheduler of your own."
_ASSISTANTS = "Changing assistants is not supported by this server. Each graph is one assistant."
_V3 = "The v3 thread protocol is not supported by this server. Use `runs.stream`."


async def info(request: Request) -> Response:
    return json_response({"graphs": service_of(request).graph_names})


def _left_out(path: str, why: str, *methods: str) -> Route:
    async def refuse(request: Request) -> Response:
        raise HTTPException(422, why)  # clients retry a 501

    return Route(path, refuse, methods=methods or ["GET", "POST", "PATCH", "DELETE"])


ROUTES = [
    Route("/info", info),
    _left_out("/runs/crons{rest:path}", _CRONS),
    _left_out("/threads/{thread_id}/runs/crons", _CRONS),
    *RUN_ROUTES,
    *THREAD_ROUTES,
    *WATCH_ROUTES,
    *ASSISTANT_ROUTES,
    _left_out("/assistants", _ASSISTANTS, "POST"),
    _left_out("/assistants/{assistant_id}", _ASSISTANTS, "PATCH", "DELETE"),
    _left_out("/assistants/{assistant_id}/latest", _ASSISTANTS, "POST"),
    _left_out("/threads/{thread_id}/commands", _V3),
    _left_out("/threads/{thread_id}/stream/events", _V3),
]
