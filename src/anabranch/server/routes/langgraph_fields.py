"""Reads the fields of a request's JSON, or answers 422 with the name of the wrong one."""

from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException

_KINDS = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    dict: "an object",
    list: "a list",
}


def field(body: Mapping[str, Any], name: str, *kinds: type, default: Any = None) -> Any:
    """Null counts as absent: clients send it for whatever they were not given."""
    value = body.get(name)
    if value is None:
        return default
    if type(value) not in kinds:
        raise HTTPException(422, f"`{name}` must be {' or '.join(_KINDS[k] for k in kinds)}.")
    return value


def choice(body: Mapping[str, Any], name: str, *choices: str) -> str:
    """The first choice is the default."""
    value: str = field(body, name, str, default=choices[0])
    if value not in choices:
        raise HTTPException(422, f"`{name}` must be one of: {', '.join(choices)}.")
    return value


def refuse(body: Mapping[str, Any], *names: str) -> None:
    """For the fields that would give a wrong result if they were ignored."""
    for name in names:
        if body.get(name):
            raise HTTPException(422, f"This server does not support `{name}`.")


def checkpoint_id(body: Mapping[str, Any], name: str) -> str | None:
    """Clients name a checkpoint by its id, by an object that has it, or by a config."""
    named = field(body, name, str, dict, default={})
    if isinstance(named, str):
        return named
    named = field(named, "configurable", dict, default=named)
    refuse(named, "checkpoint_ns")
    found: str | None = field(named, "checkpoint_id", str)
    return found
