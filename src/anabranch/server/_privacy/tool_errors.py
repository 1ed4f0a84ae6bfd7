"""A failed tool's message tells the model of its exception. A client gets a copy without that."""

from collections import deque
from collections.abc import Mapping
from copy import copy
from dataclasses import is_dataclass, replace
from operator import is_
from types import SimpleNamespace
from typing import Any

from anabranch import Message
from anabranch.history import FIXED_RESULTS

FAILURE = "It failed on the server. The details are in the server's log."

_PLAIN = frozenset({str, int, float, bool, type(None)})
_MAX_DEPTH = 100


def without_tool_errors(value: Any) -> Any:
    """The value itself, unless it holds such a message somewhere."""
    return value if type(value) in _PLAIN else _shown(value, {}, 0)


def _shown(value: Any, done: dict[int, tuple[Any, Any]], depth: int) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is Message:
        hidden = value.status == "error" and not is_fixed(value.content)
        return replace(value, content=FAILURE) if hidden else value
    if id(value) in done:
        return done[id(value)][1]
    if depth > _MAX_DEPTH:
        return "<too deep>"
    done[id(value)] = value, "<cycle>"  # holding the value keeps its id its own
    result = _compound(value, done, depth + 1)
    done[id(value)] = value, result
    return result


def _compound(value: Any, done: dict[int, tuple[Any, Any]], depth: int) -> Any:
    if isinstance(value, list | tuple | deque):
        items = [_shown(item, done, depth) for item in value]
        return value if all(map(is_, items, value, strict=False)) else items
    fields = value if isinstance(value, Mapping) else _attributes(value)
    if _is_tool_error(fields):
        changes = {"content": FAILURE, **({"artifact": None} if "artifact" in fields else {})}
    else:
        changes = {
            key: shown
            for key, part in fields.items()
            if (shown := _shown(part, done, depth)) is not part
        }
    if not changes:
        return value
    if fields is value:
        return {**value, **changes}
    result = copy(value)
    for name, part in changes.items():
        object.__setattr__(result, name, part)
    return result


def _attributes(value: Any) -> Mapping[str, Any]:
    """Of the objects that JSON shows the fields of."""
    kind = type(value)
    if is_dataclass(kind):
        return {name: getattr(value, name, None) for name in kind.__dataclass_fields__}
    if hasattr(kind, "model_fields"):
        extra = getattr(value, "model_extra", None)
        return {**vars(value), "__pydantic_extra__": extra} if extra else vars(value)
    return vars(value) if kind is SimpleNamespace else {}


def _is_tool_error(fields: Mapping[Any, Any]) -> bool:
    """LangChain's `ToolMessage`, or a message as a dict."""
    status = fields.get("status")
    return (
        type(status) is str
        and status == "error"
        and "tool_call_id" in fields
        and "content" in fields
        and not (is_fixed(fields["content"]) and fields.get("artifact") is None)
    )


def is_fixed(content: Any) -> bool:
    """Whether this only says why a call has no result, which a client may know."""
    return isinstance(content, str) and content in FIXED_RESULTS
