"""What a run's nodes are told: its context, and who has asked for it.

A client's context is part of the `RunSpec`. What the app fixes is worked out anew for each attempt,
so it is never stored, and a run gets it on whichever worker has its turn.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from anabranch import Graph
from anabranch.server._errors import Invalid
from anabranch.server._hooks import call_hook
from anabranch.server._runner.spec import RunSpec

type FixContext = Callable[[str | None], Any]


class User(dict[str, Any]):
    """Whom a LangGraph `Auth` has let in. Its fields are both keys and attributes."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        defaults = {"display_name": fields["identity"], "is_authenticated": True, "permissions": []}
        super().__init__({**defaults, **fields})

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The user has no {name!r}.")
        return self[name]

    def __repr__(self) -> str:
        return f"User({self['identity']!r})"  # its other fields may be tokens


async def context_and_configurable(
    graph: Graph[Any], spec: RunSpec, fix: FixContext | None
) -> tuple[Any, dict[str, Any]]:
    """Raises `Invalid` if the client's context does not fit the graph's schema."""
    configurable = {**spec.config.get("configurable", {}), **_about_user(spec.user)}
    fixed: dict[str, Any] = {}
    for part in (fix and await call_hook(fix, spec.owner), graph.context):
        if isinstance(part, Mapping):
            fixed = {**part, **fixed}
        elif part is not None and fixed:
            raise TypeError("context= cannot add keys to a context that the graph has whole.")
        elif part is not None:
            return part, configurable
    # Nodes may read a setting from either place, so the client sets a fixed one in neither.
    configurable = {key: value for key, value in configurable.items() if key not in fixed}
    schema: Any = graph.context_schema
    if (keys := _keys_of(schema)) is None:
        values = {**spec.context, **fixed}
        return (values if values or schema else None), configurable
    values = {**configurable, **spec.context, **fixed}
    values = {key: value for key, value in values.items() if key in keys}
    try:
        if dataclasses.is_dataclass(schema):
            return schema(**values), configurable  # type: ignore[operator]
        return schema.model_validate(values, by_name=True), configurable
    except (TypeError, ValueError) as error:
        if not (values or spec.context):
            return None, configurable
        raise Invalid(f"`context` does not fit {schema.__name__}{_fields_in(error)}.") from error


def _about_user(fields: Mapping[str, Any] | None) -> dict[str, Any]:
    if fields is None:
        return {}
    user = User(fields)
    return {
        "langgraph_auth_user": user,
        "langgraph_auth_user_id": user.identity,
        "langgraph_auth_permissions": user.permissions,
    }


def _keys_of(schema: Any) -> set[str] | None:
    """The fields of a dataclass or a pydantic model, without aliases. None for any other."""
    if dataclasses.is_dataclass(schema):
        return {field.name for field in dataclasses.fields(schema) if field.init}
    return set(schema.model_fields) if hasattr(schema, "model_fields") else None


def _fields_in(error: Any) -> str:
    """Only their names: a validator's words could quote a value that the app has fixed."""
    names = [
        str(problem["loc"][0]) for problem in getattr(error, "errors", list)() if problem["loc"]
    ]
    return f": see {', '.join(names)}" if names else ""
