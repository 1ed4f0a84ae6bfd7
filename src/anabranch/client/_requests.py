"""A caller's input and config, as the JSON of a request."""

import json
from collections.abc import Mapping
from typing import Any

from anabranch import Command, Overwrite, RunConfig, Send, Writes
from anabranch.client._http import segment
from anabranch.recording._objects import placeholder, simplify

_NO_ANSWER = Command[str]().resume


def as_body(**fields: Any) -> str:
    """Unlike a recording, a request must not have a placeholder where a value was."""
    try:
        return json.dumps(fields, default=_sendable, allow_nan=False, separators=(",", ":"))
    except ValueError as error:
        raise ValueError(f"This cannot be sent to a server as JSON: {error}.") from None


def _sendable(value: Any) -> Any:
    if isinstance(value, Overwrite):
        reason = (
            "a client may not go around a reducer. Send what the reducer takes: "
            "RemoveMessage('__remove_all__') clears a list of messages"
        )
    elif isinstance(value, Command | Send | Writes):
        reason = "a client may not steer a graph, and a Command must be the whole input"
    elif (plain := simplify(value)) == placeholder(value):
        reason = "it has no JSON form. Send plain data, messages, dataclasses or pydantic models"
    else:
        return plain
    raise TypeError(f"A value of type {type(value).__name__} cannot be sent to a server: {reason}.")


def input_fields(given: Any) -> dict[str, Any]:
    if not isinstance(given, Command):
        return {"input": given}
    answer = {} if given.resume is _NO_ANSWER else {"resume": given.resume}
    return {"command": {"update": given.update, "goto": given.goto, "graph": given.graph, **answer}}


def plain_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Objects stay here: a calling graph's config may hold its database, or its user's tokens."""
    if unknown := config.keys() - RunConfig.__annotations__:
        takes = ", ".join(RunConfig.__annotations__)
        raise ValueError(f"config has no key {unknown.pop()!r}. It takes {takes}.")
    return {
        key: {k: v for k, v in value.items() if _is_plain(v)}
        if isinstance(value, Mapping)
        else value
        for key, value in config.items()
    }


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | None)


def setting(config: Any, name: str) -> str | None:
    """The `thread_id` or the `checkpoint_id` of a config."""
    if not isinstance(config, Mapping | None):
        raise TypeError(f"config is a dict, not {type(config).__name__}.")
    if config and name in config:
        raise ValueError(f"Put {name} under 'configurable': {{'configurable': {{{name!r}: ...}}}}.")
    value = ((config or {}).get("configurable") or {}).get(name)
    return None if value is None else str(value)


def thread_path(thread_id: str | None) -> str:
    return "" if thread_id is None else f"/threads/{segment(thread_id)}"
