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
from typing import Any
from uuid import UUID

from anabranch import Message, RemoveMessage
from anabranch.recording._messages import flatten_langchain, flatten_removal
from anabranch.values import attributes, is_record, take_apart


def _ordered(items: Set[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return list(items)


_FORMS: tuple[tuple[Any, Callable[[Any], Any]], ...] = (
    (Message, Message.to_dict),
    (RemoveMessage, flatten_removal),
    (Enum, lambda member: member.value),
    (Mapping | deque, take_apart),
    (Set, _ordered),
    (bytes | bytearray | memoryview, lambda data: b64encode(bytes(data)).decode()),
    (date | time, lambda moment: moment.isoformat()),
    (timedelta, timedelta.total_seconds),
    (UUID | Decimal | PurePath, str),
    (Integral, int),
    (Real, float),
    (BaseException, lambda error: {"error": type(error).__name__, "message": str(error)}),
)


def simplify(value: Any) -> Any:
    """One level of the value in plainer types. Its parts may need the same."""
    for kinds, form in _FORMS:
        if isinstance(value, kinds):
            return form(value)
    if not is_record(value):
        return placeholder(value)
    return flatten_langchain(value) or {
        name: part for name, part in _shown_fields(value).items() if not name.startswith("_")
    }


def placeholder(value: Any) -> str:
    return f"<{type(value).__name__}>"


def _shown_fields(record: Any) -> dict[str, Any]:
    kind, stored = type(record), attributes(record)
    if is_dataclass(kind):
        names = [field.name for field in fields(kind) if field.repr]
        if kind.__name__ == "Interrupt" and {"id", "value"} <= set(names):  # ours or LangGraph's
            names = ["id", "value"]
        return {name: getattr(record, name) for name in names}
    if hasattr(kind, "model_fields"):
        shown = {name for name, f in kind.model_fields.items() if f.repr and not f.exclude}
        declared = {name: part for name, part in stored.items() if name in shown}
        return declared | (record.model_extra or {})
    return stored
