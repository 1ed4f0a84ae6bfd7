"""LangGraph's assistant endpoints, to read only. Each graph is one assistant, under its name."""

from collections.abc import Iterator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
lazy from pydantic import PydanticUserError, TypeAdapter

from anabranch import END, START, GraphOutline
from anabranch.server._http.fields import Fields
from anabranch.server._routes.langgraph_common import flag, iso_time, json_response, page, selected
from anabranch.server._runner.threads import labels_of
from anabranch.server._service.service import service_of
from anabranch.server._trust.callers import require_operator

ASSISTANT_METADATA = {"created_by": "system"}
"""That of the assistant which LangGraph's own server makes for each graph."""


async def get(request: Request) -> Response:
    return json_response(_assistant(request, _name(request)))


async def versions(request: Request) -> Response:
    body, name = await service_of(request).body(request), _name(request)
    limit, offset = page(request, body)
    return json_response([_assistant(request, name)][offset : offset + limit] * _fits(body))


async def search(request: Request) -> Response:
    body = await service_of(request).body(request)
    names, (limit, offset) = _found(request, body), page(request, body)
    by = body.option("sort_by", "created_at", "updated_at", "assistant_id", "graph_id", "name")
    if not by.endswith("_at"):
        names.sort(reverse=body.option("sort_order", "desc", "asc") == "desc")
    assistants = [_assistant(request, name) for name in names[offset : offset + limit]]
    more = {"x-pagination-next": str(offset + limit)} if offset + limit < len(names) else {}
    return json_response([selected(each, body.get("select", list)) for each in assistants], more)


async def count(request: Request) -> Response:
    return json_response(len(_found(request, await service_of(request).body(request))))


async def graph(request: Request) -> Response:
    if flag(request, "xray"):
        raise HTTPException(422, "`xray` is not supported by this server.")
    outline = _outline(request)
    return json_response(
        {
            "nodes": [
                {"id": name, "type": "runnable", "data": {"name": name}}
                for name in (START, *outline.nodes, END)
            ],
            "edges": [
                {"source": source, "target": target, **({"conditional": True} if choice else {})}
                for source, target, choice in outline.edges
            ],
        }
    )


async def schemas(request: Request) -> Response:
    return json_response({"graph_id": _name(request), **json_schemas(_outline(request))})


async def subgraphs(request: Request) -> Response:
    wanted, recurse = request.path_params.get("namespace"), flag(request, "recurse")
    depth = 0 if wanted is None else wanted.count("|")
    return json_response(
        {
            name: json_schemas(outline)
            for name, outline in _below(_outline(request), "")
            if wanted is None or f"{name}|".startswith(f"{wanted}|")
            if recurse or name.count("|") == depth
        }
    )


def _name(request: Request) -> str:
    name: str = request.path_params["assistant_id"]
    service_of(request).setup.graph(name)
    return name


def _outline(request: Request) -> GraphOutline:
    require_operator(request, "read how a graph is built")  # a schema's defaults can be prompts
    return service_of(request).setup.graph(_name(request)).outline()


def _fits(body: Fields) -> bool:
    return labels_of(body.object("metadata").values) <= labels_of(ASSISTANT_METADATA)


def _found(request: Request, body: Fields) -> list[str]:
    graph_id, part = body.get("graph_id", str), body.get("name", str, default="").casefold()
    names = service_of(request).graph_names if _fits(body) else []
    return [name for name in names if graph_id in (None, name) and part in name.casefold()]


def _assistant(request: Request, name: str) -> dict[str, Any]:
    since = iso_time(service_of(request).created_at)
    return {
        **dict.fromkeys(("assistant_id", "graph_id", "name"), name),
        **dict.fromkeys(("created_at", "updated_at"), since),
        "version": 1,
        "description": None,
        "config": {},
        "context": {},
        "metadata": ASSISTANT_METADATA,
    }


def _below(outline: GraphOutline, prefix: str) -> Iterator[tuple[str, GraphOutline]]:
    for name, inner in outline.subgraphs.items():
        yield prefix + name, inner
        yield from _below(inner, f"{prefix}{name}|")


def json_schemas(outline: GraphOutline) -> dict[str, Any]:
    """The state that a client sees is the output."""
    output = _json_schema(outline.output_schema)
    return {
        "input_schema": _json_schema(outline.input_schema),
        "output_schema": output,
        "state_schema": output,
        "config_schema": None,
        "context_schema": _json_schema(outline.context_schema),
    }


def _json_schema(schema: type | None) -> dict[str, Any] | None:
    """None, as the format has it, for a class that JSON Schema cannot describe."""
    try:
        return None if schema is None else TypeAdapter(schema).json_schema()
    except PydanticUserError:
        return None


ASSISTANT_ROUTES = [
    Route("/assistants/search", search, methods=["POST"]),
    Route("/assistants/count", count, methods=["POST"]),
    Route("/assistants/{assistant_id}", get),
    Route("/assistants/{assistant_id}/graph", graph),
    Route("/assistants/{assistant_id}/schemas", schemas),
    Route("/assistants/{assistant_id}/subgraphs", subgraphs),
    Route("/assistants/{assistant_id}/subgraphs/{namespace}", subgraphs),
    Route("/assistants/{assistant_id}/versions", versions, methods=["POST"]),
]
