"""`GET /metrics`, for Prometheus. It tells of everyone's runs, so it is the operator's."""

from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch.server._service.service import service_of
from anabranch.server._trust.callers import require_operator


async def metrics(request: Request) -> Response:
    require_operator(request, "read the metrics")
    encode, media_type = choose_encoder(request.headers.get("accept", ""))
    body = encode(service_of(request).setup.metrics.registry)
    return Response(body, headers={"content-type": media_type})


ROUTES = [Route("/metrics", metrics)]
