"""The rough size of an item, for `Limits.keep_bytes`."""

from sys import getsizeof
from typing import Any


def weigh(item: Any, depth: int = 3) -> int:
    """The shallow size of a payload's values, those inside an update included."""
    kind = type(item)
    if kind is str:
        return len(item)
    if not depth:
        return getsizeof(item)
    if kind is dict:
        values = item.values()
    elif isinstance(item, tuple):
        values = item
    elif fields := getattr(item, "__dict__", None):
        values = fields.values()
    else:
        return getsizeof(item)
    total = 8 * len(values)
    for value in values:
        total += len(value) if type(value) is str else weigh(value, depth - 1)
    return total
