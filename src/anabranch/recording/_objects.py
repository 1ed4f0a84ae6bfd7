"""What stands in JSON for an object that JSON has no form for.

Only stored, public fields are read, never a `repr` or a property: `redact` cannot see into those.
"""

from base64 import b64encode
from collections import deque
from collections.abc import Callable, Mapping, Set
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from anabranch import Message, RemoveMessage
from anabranch.recording._messages import flatten_langchain, flatten_removal


def _ordered(items: Set[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return list(items)


def _public(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not name.startswith("_")}


_FORMS: tuple[tuple[Any, Callable[[Any], Any]], ...] = (
    (Message, Message.to_dict),
    (RemoveMessage, flatten_removal),
    (Enum, lambda member: member.value),
    (Mapping, dict),
    (Set, _ordered),
    (deque, list),
    (bytes | bytearray | memoryview, lambda data: b64encode(bytes(data)).decode()),
    (date | time, lambda moment: moment.isoformat()),
    (timedelta, timedelta.total_seconds),
    (UUID | Decimal | PurePath, str),
    (Integral, int),
    (Real, float),
    (BaseException, lambda error: {"error": type(error).__name__, "message": str(error)}),
    (SimpleNamespace, lambda namespace: _public(vars(namespace))),
)


def simplify(value: Any) -> Any:
    """One level of the value in plainer types. Its parts may need the same."""
    for kinds, form in _FORMS:
        if isinstance(value, kinds):
            return form(value)
    kind = type(value)
    if is_dataclass(kind):
        names = [field.name for field in fields(kind) if field.repr]
        if kind.__name__ == "Interrupt" and {"id", "value"} <= set(names):  # ours or LangGraph's
            names = ["id", "value"]
        return _public({name: getattr(value, name) for name in names})
    if hasattr(kind, "model_fields"):
        return flatten_langchain(value) or _model_fields(value)
    return placeholder(value)


def placeholder(value: Any) -> str:
    return f"<{type(value).__name__}>"


def _model_fields(model: Any) -> dict[str, Any]:
    declared = type(model).model_fields
    shown = {
        name: value
        for name, value in vars(model).items()
        if name in declared and declared[name].repr and not declared[name].exclude
    }
    return _public({**shown, **(model.model_extra or {})})
