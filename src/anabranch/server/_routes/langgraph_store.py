"""LangGraph's Store endpoints: put, get, delete and search items, and list namespaces.

An end user's namespaces lie under `("end-user", IDENTITY)`, which they neither send nor see. Only a
handler that an `Auth` has for the Store can open the rest to them.
"""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
lazy from langgraph.store.memory import InMemoryStore

from anabranch.server._http.fields import Fields
from anabranch.server._http.guards import identity_of
from anabranch.server._routes.langgraph_common import json_response
from anabranch.server._service.access import access_of
from anabranch.server._service.service import service_of
from anabranch.server._trust.callers import is_trusted
lazy from anabranch.integrations.langgraph.project.stores import call_store

type Labels = tuple[str, ...]


async def put(request: Request) -> Response:
    body = await service_of(request).body(request)
    index = body.get("index", list, bool)
    if index is True or not all(isinstance(path, str) for path in index or ()):
        raise body.invalid("index", "must be false, or a list of paths")
    asked = {**_address(body), "value": body.need("value", dict), "index": index}
    ttl = {} if body.values.get("ttl") is None else {"ttl": _minutes(body)}
    await _call(request, "put", asked, **ttl)
    return Response(status_code=204)


async def get(request: Request) -> Response:
    query = request.query_params
    address = Fields({"namespace": query.get("namespace", "").split("."), "key": query.get("key")})
    refresh = {"true": True, "false": False}.get(query.get("refresh_ttl", "").lower())
    item, home = await _call(request, "get", _address(address), refresh_ttl=refresh)
    return json_response(item and _shown(item, home))


async def delete(request: Request) -> Response:
    await _call(request, "delete", _address(await service_of(request).body(request)))
    return Response(status_code=204)


async def search(request: Request) -> Response:
    body = await service_of(request).body(request)
    asked = {"namespace": _labels(body, "namespace_prefix"), **_page(request, body, 10)}
    asked |= {"filter": body.get("filter", dict), "query": body.get("query", str)}
    items, home = await _call(request, "search", asked, refresh_ttl=body.get("refresh_ttl", bool))
    return json_response({"items": [_shown(item, home) for item in items]})


async def namespaces(request: Request) -> Response:
    body = await service_of(request).body(request)
    if (depth := body.get("max_depth", int)) is not None and not 0 < depth < 2**16:
        raise body.invalid("max_depth", "must be 1 to 65535")
    asked = {"namespace": _labels(body, "prefix"), "suffix": _labels(body, "suffix") or None}
    asked |= {"max_depth": depth, **_page(request, body, 100)}
    found, home = await _call(request, "list_namespaces", asked)
    return json_response({"namespaces": [namespace[len(home) :] for namespace in found]})


async def _call(
    request: Request, action: str, asked: dict[str, Any], **options: Any
) -> tuple[Any, Labels]:
    """The result of the Store's method `action`, and the namespace that the caller is kept in."""
    if (store := request.app.state.store) is None:
        raise HTTPException(404, "This server has no Store. Give one as create_app(store=).")
    access, identity, names = access_of(request), identity_of(request), asked.keys() - {"namespace"}
    sent = asked["namespace"]
    narrowed = await access.ask("store", action, asked)  # an item has no metadata to filter by
    namespace, home = tuple(asked["namespace"] or ()), tuple[str, ...]()
    decided = access.has_handler("store", action) or _is_scoped(namespace, sent, identity)
    if identity is not None and (narrowed or not (decided or is_trusted(request))):
        home = ("end-user", quote(identity, safe="@").replace(".", "%2E"))
    namespace = home + namespace
    options |= {name: asked[name] for name in names}
    if "ttl" in options and not store.supports_ttl:
        raise HTTPException(422, "This server's Store takes no `ttl`.")
    try:
        if action != "list_namespaces":
            return await call_store(store, action, namespace, **options), home
        options["max_depth"] = options["max_depth"] and options["max_depth"] + len(home)
        return await call_store(store, action, prefix=namespace or None, **options), home
    except ValueError:
        if action == "put":
            _check_namespace(namespace)
        if not options.get("filter"):
            raise
        raise HTTPException(422, "The Store cannot search by this `filter`.") from None


def _check_namespace(namespace: Labels) -> None:
    """By LangGraph's rules. Any other `ValueError` of a real Store may hold private text."""
    try:
        InMemoryStore().put(namespace, "key", {})
    except ValueError as error:
        raise HTTPException(422, str(error)) from None


def _is_scoped(namespace: Labels, sent: Labels, identity: str | None) -> bool:
    """Whether a handler for all resources has put the caller's identity in front."""
    return namespace == (identity, *sent)


def _shown(item: Any, home: Sequence[str]) -> dict[str, Any]:
    return {**item.dict(), "namespace": item.namespace[len(home) :]}


def _address(body: Fields) -> dict[str, Any]:
    if not (namespace := _labels(body, "namespace")):
        raise body.invalid("namespace", "must not be empty")
    if "\0" in (key := body.id("key")):
        raise body.invalid("key", "must have no NUL")
    return {"namespace": namespace, "key": key}


def _labels(body: Fields, key: str) -> Labels:
    labels = tuple(body.get(key, list, default=()))
    if not all(isinstance(x, str) and x and "." not in x and "\0" not in x for x in labels):
        raise body.invalid(key, "must be a list of labels, each with some text and no period")
    return labels


def _minutes(body: Fields) -> float:
    ttl: float = body.values["ttl"]
    if type(ttl) not in (int, float) or not 0 < ttl < 10**9:
        raise body.invalid("ttl", "must be a number of minutes, above 0 and under a billion")
    return ttl


def _page(request: Request, body: Fields, default: int) -> dict[str, Any]:
    most = service_of(request).limits.max_page
    limit, offset = body.get("limit", int, default=min(default, most)), body.get("offset", int)
    if not (0 <= limit <= most and 0 <= (offset or 0) < 2**31):
        raise HTTPException(422, f"limit is 0 to {most}, offset 0 or more.")
    return {"limit": limit, "offset": offset or 0}


ROUTES = [
    Route("/store/items", put, methods=["PUT"]),
    Route("/store/items", get),
    Route("/store/items", delete, methods=["DELETE"]),
    Route("/store/items/search", search, methods=["POST"]),
    Route("/store/namespaces", namespaces, methods=["POST"]),
]
