"""Tells the operator's requests from end users'."""

from collections.abc import Callable, Collection

from starlette.requests import Request

from anabranch.server._errors import Forbidden
from anabranch.server._http.guards import identity_of

type Trusted = Collection[str] | Callable[[str | None], bool]


def as_test(trusted: Trusted) -> Callable[[str | None], bool]:
    """`create_app`'s `trusted=`, as a function of the identity."""
    if isinstance(trusted, str) or not (callable(trusted) or isinstance(trusted, Collection)):
        raise TypeError('trusted= takes identities, such as ["admin"], or a function of one.')
    return trusted if callable(trusted) else trusted.__contains__


def is_trusted(request: Request) -> bool:
    """Whether the app has chosen this caller. Nobody else is the operator on a chat route."""
    chosen = request.app.state.trusted(identity_of(request))
    if not isinstance(chosen, bool):  # a coroutine, say, would count as a yes
        raise TypeError(f"trusted= returns True or False, not {type(chosen).__name__}.")
    return chosen


def is_operator(request: Request) -> bool:
    """On LangGraph's routes. A caller with no identity is on loopback, or has the API key."""
    return identity_of(request) is None or is_trusted(request)


def require_operator(request: Request, action: str) -> None:
    """For what writes or rewinds a thread other than by a run. `action` follows "may"."""
    if not is_operator(request):
        raise Forbidden.to(action)
