"""The rough size of an item, for `Limits.keep_bytes`."""

from collections.abc import Collection
from sys import getsizeof
from typing import Any

_DEPTH = 3
_SMALL = frozenset({int, float, bool, type(None)})


def weigh(item: Any, depth: int = _DEPTH) -> int:
    """The shallow size of a payload's values, those inside an update included."""
    kind = type(item)
    if kind is str:
        return len(item)
    if kind in _SMALL:
        return 32
    if not depth:
        return getsizeof(item)
    values: Collection[Any]
    if kind is dict or isinstance(item, (dict, frozendict)):
        values = item.values()
    elif kind is list and depth < _DEPTH:
        return 8 * len(item)
    elif isinstance(item, (tuple, list)):
        values = item
    else:
        return _weigh_object(item, depth)
    total = 32 * len(values)
    for value in values:
        kind = type(value)
        if kind is str:
            total += len(value)
        elif kind not in _SMALL:
            total += weigh(value, depth - 1)
    return total


def _weigh_object(item: Any, depth: int) -> int:
    fields = getattr(item, "__dict__", None) or {
        name: getattr(item, name, None) for name in getattr(type(item), "__dataclass_fields__", ())
    }
    total = getsizeof(item)
    for name, value in fields.items():
        # A private field is not followed: that of a handle leads to the whole run.
        total += weigh(value, 0 if name.startswith("_") else depth - 1)
    return total
