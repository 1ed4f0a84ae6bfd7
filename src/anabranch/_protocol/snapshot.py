"""The copy that keeps watchers and the graph from editing each other's state."""

from copy import copy
from typing import Any

from anabranch._protocol.commands import Overwrite, Writes

_CONTAINERS = (list, dict, set)
_COPIED = (*_CONTAINERS, Overwrite, Writes)
_SCALARS = frozenset({str, int, float, bool, type(None)})  # quicker to rule out than isinstance


def detach(value: Any) -> Any:
    """A shallow copy of a list, dict or set. Anything else is shared."""
    if type(value) in _CONTAINERS:
        return value.copy()
    if type(value) is Overwrite:
        return Overwrite(detach(value.value))
    if type(value) is Writes:
        return Writes(tuple(map(detach, value.items)))
    return copy(value) if isinstance(value, _CONTAINERS) else value


def snapshot(state: Any) -> Any:
    """A copy of a state dict and of the lists, dicts and sets directly in it."""
    if not isinstance(state, dict):
        return detach(state)
    result = state.copy()
    for key, value in state.items():
        if type(value) not in _SCALARS and isinstance(value, _COPIED):
            result[key] = detach(value)
    return result
