"""Who a LangGraph `Auth` lets in, and what its handlers let them do.

Its handlers only narrow what a caller may do: a thread is still that of the identity that made it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Match
lazy from langgraph_sdk import Auth

from anabranch.server._hooks import call_hook
from anabranch.server._runner.context import User

_ACCESS = "anabranch.access"
_PARAMETERS = (
    "request",
    "path",
    "method",
    "path_params",
    "query_params",
    "headers",
    "authorization",
)


@dataclass
class Access:
    """One request's. Without an `Auth` it has no user, and allows everything."""

    auth: Any = None
    user: User | None = None
    filter: Mapping[str, Any] = frozendict()
    """On the metadata of what the request may list or touch."""
    thread_metadata: dict[str, Any] = field(default_factory=dict)
    """For a thread that the request makes in passing, as a run or a copy does."""

    async def ask(self, resource: Any, action: Any, value: dict[str, Any]) -> Mapping[str, Any]:
        """The filter from the most specific handler, which may edit `value`. 403 if it refuses."""
        if self.user is None:
            return {}
        keys = (resource, action), (resource, "*"), ("*", action)
        found = (*(self.auth._handlers.get(key) for key in keys), self.auth._global_handlers)
        if not (handlers := next(filter(None, found), None)):
            return {}
        user: Any = self.user
        context = Auth.types.AuthContext(user.permissions, user, resource, action)
        with _refusing(403):
            answer = await handlers[-1](ctx=context, value=value)
        if answer is False:
            raise HTTPException(403, "This is not allowed.")
        if answer is None or answer is True:
            return {}
        if not isinstance(answer, Mapping):
            raise TypeError(f"An auth handler returns None, a bool or a filter, not {answer!r}.")
        return answer

    def has_handler(self, resource: str, action: str) -> bool:
        """Whether one was written for this resource, as against one for all."""
        keys = {(resource, action), (resource, "*")}
        return self.user is not None and not keys.isdisjoint(self.auth._handlers)

    def allows(self, metadata: Mapping[str, Any]) -> bool:
        return matches(self.filter, metadata)


def access_of(request: Request) -> Access:
    access: Access = request.scope.setdefault(_ACCESS, Access())
    return access


def matches(filter: Mapping[str, Any], metadata: Mapping[str, Any]) -> bool:
    return all(_holds(key, wanted, metadata) for key, wanted in filter.items())


def _holds(key: str, wanted: Any, metadata: Mapping[str, Any]) -> bool:
    if key in ("$or", "$and"):
        return (any if key == "$or" else all)(matches(part, metadata) for part in wanted)
    if key not in metadata:
        return False
    found = metadata[key]
    match wanted:
        case {"$contains": items} if len(wanted) == 1:
            items = items if isinstance(items, list) else [items]
            return isinstance(found, list) and all(item in found for item in items)
        case {"$eq": value} if len(wanted) == 1:
            return bool(found == value)
        case Mapping():
            raise TypeError(f"An auth filter takes one of $eq and $contains, not {wanted!r}.")
    return bool(found == wanted)


class Authenticator:
    """The `authenticate` hook of an app that has an `Auth`."""

    def __init__(self, auth: Any) -> None:
        if not isinstance(auth, Auth):
            raise ValueError(f"auth is a langgraph_sdk.Auth, not a {type(auth).__name__}.")
        # An `Auth` has no public way to read what was registered on it.
        if (handler := auth._authenticate_handler) is None:
            raise ValueError(
                "The Auth has no @auth.authenticate function, so it cannot be enforced."
            )
        self._auth, self._handler, self._wanted = auth, handler, []
        for name, parameter in signature(handler).parameters.items():
            if name in _PARAMETERS:
                self._wanted.append(name)
            elif parameter.default is parameter.empty:
                raise ValueError(
                    f"The @auth.authenticate function takes {name!r}, so it cannot be enforced. "
                    f"It may take: {', '.join(_PARAMETERS)}."
                )

    async def identify(self, request: Request) -> str | None:
        arguments = {name: _argument(request, name) for name in self._wanted}
        with _refusing(401):
            found = await call_hook(partial(self._handler, **arguments))
        if not found:
            return None
        user = User(_fields(found))
        request.scope[_ACCESS] = Access(self._auth, user)
        return user["identity"] if user.is_authenticated else None


def _argument(request: Request, name: str) -> Any:
    match name:
        case "request":
            return request
        case "headers":
            return dict(request.headers.raw)
        case "authorization":
            return request.headers.get(name)
        case "query_params":
            return dict(request.query_params)
        case "path_params":  # the request has yet to be routed
            found = (route.matches(request.scope) for route in request.app.routes)
            return next((scope[name] for fit, scope in found if fit is Match.FULL), {})
    return request.scope[name]


def _fields(user: Any) -> Mapping[str, Any]:
    if isinstance(user, str):
        return {"identity": user}
    if isinstance(user, Mapping):
        return user
    own = getattr(user, "__dict__", None) or getattr(user, "__slots__", ())
    names = [*own, "identity", "display_name", "is_authenticated", "permissions"]
    return {n: getattr(user, n) for n in names if not n.startswith("_") and hasattr(user, n)}


@contextmanager
def _refusing(status: int) -> Iterator[None]:
    """Handlers refuse by raising, or by an `assert`."""
    try:
        yield
    except Auth.exceptions.HTTPException as error:
        raise HTTPException(error.status_code, error.detail, error.headers) from None
    except AssertionError:
        raise HTTPException(status, "This is not allowed.") from None
