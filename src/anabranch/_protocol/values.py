"""Takes any value apart and rebuilds it. Redaction, privacy, JSON and weighing all go through here.

A value has one of three forms, and `take_apart` and `rebuild` go one level either way:

    a mapping                                  a dict of its entries
    a list, tuple, set, frozenset or deque     a list of its items
    any other object, a message included       a dict of the attributes that it stores

No property is read and no validator runs. `Walker` repeats those two steps all the way down, and
`Scale` adds up what it finds there. Neither ever edits the value that it is given.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import is_dataclass
from functools import lru_cache
from sys import getsizeof
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from anabranch._protocol.sealed import Sealable, unseal, without_sealed

type Parts = dict[Any, Any] | list[Any]

_MAX_DEPTH = 100
_SCALARS = frozenset({str, int, float, bool, type(None)})
_COLLECTIONS = (list, tuple, set, frozenset, deque)
CODE = (type, ModuleType, FunctionType)
"""What is no data, and so is never taken apart."""


def is_container(value: Any) -> bool:
    """Whether this is a mapping, list, tuple, set or deque, of any subclass."""
    return isinstance(value, (*_COLLECTIONS, Mapping))


def is_record(value: Any) -> bool:
    """Whether this is only its fields: a dataclass, a pydantic model or a `SimpleNamespace`."""
    kind = type(value)
    return kind is SimpleNamespace or is_dataclass(kind) or hasattr(kind, "model_fields")


def take_apart(value: Any) -> Parts:
    """A new dict of a mapping's entries or an object's attributes, or a new list of items."""
    if isinstance(value, _COLLECTIONS):
        return list(value)
    return dict(value) if isinstance(value, Mapping) else attributes(value)


def attributes(value: Any) -> dict[str, Any]:
    """What an object stores in its `__dict__` and slots. No property is read.

    A class, module or function gives `{}`.
    """
    if isinstance(value, CODE):
        return {}
    if isinstance(value, Sealable):
        unseal(value)
    stored = dict(getattr(value, "__dict__", ()))
    for name, slot in _slots(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):  # a slot that is not set
            stored[name] = slot.__get__(value)
    return stored


@lru_cache(maxsize=1024)
def _slots(kind: type) -> list[tuple[str, MemberDescriptorType]]:
    return [
        (name, slot)
        for base in kind.__mro__
        if "__slots__" in vars(base) and base is not Sealable
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType) and name != "__pydantic_fields_set__"
    ]


def rebuild(value: Any, parts: Parts) -> Any:
    """A value like this one, made of other parts. Attributes that `parts` leaves out stay.

    A named tuple keeps its class. Any other container becomes the built-in one that it is a kind
    of, as its constructor is unknown. Raises if the value is an object that cannot be copied.
    """
    if isinstance(parts, list):
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(parts)
        return next(kind for kind in _COLLECTIONS if isinstance(value, kind))(parts)
    if isinstance(value, defaultdict):
        return defaultdict(value.default_factory, parts)
    if isinstance(value, Mapping):
        kinds = (kind for kind in (OrderedDict, frozendict) if isinstance(value, kind))
        return next(kinds, dict)(parts)
    result = copy(value)
    if result is value or getattr(result, "__dict__", 0) is getattr(value, "__dict__", 1):
        raise TypeError(f"A copy of a {type(value).__name__} shares its state with the original.")
    for name, part in parts.items():
        object.__setattr__(result, name, part)
    return result


class Walker:
    """Makes a changed copy of a value of any type, and leaves the original alone.

    Override `scalar` to change text and numbers, and `visit` for other values. Return each
    replacement through `edit`, and call `walk` on the value.

    What no edit touched is shared with the original, and what occurs twice at one depth is visited
    once. Make a new walker for each value, as it remembers what it has met.
    """

    max_depth = _MAX_DEPTH
    """How deep it goes before it calls `cut`."""

    def __init__(self) -> None:
        self.edits = 0
        """How many parts were replaced. Compare it before and after a walk to see if any was."""
        self._path: set[int] = set()
        self._done: dict[tuple[int, int], tuple[Any, Any, bool]] = {}

    def walk(self, value: Any) -> Any:
        """Give the changed copy of a value. A `visit` of your own calls this for each part."""
        if type(value) in _SCALARS:
            return self.scalar(value)
        identity, depth = id(value), len(self._path)
        if identity in self._path or depth >= self.max_depth:
            return self.cut(value, cycle=identity in self._path)
        if done := self._done.get((identity, depth)):
            self.edits += done[2]
            return done[1]
        edits = self.edits
        self._path.add(identity)
        try:
            result = self.visit(value)
        finally:
            self._path.remove(identity)
        # Holding the value keeps its id from going to another.
        self._done[identity, depth] = value, result, self.edits > edits
        return result

    def scalar(self, value: Any) -> Any:
        """What stands for a plain `str`, `int`, `float`, `bool` or `None`. By default, itself."""
        return value

    def visit(self, value: Any) -> Any:
        """What stands for any other value. By default it is rebuilt, if a part of it is edited."""
        edits, parts = self.edits, take_apart(value)
        if isinstance(parts, list):
            parts = [self.walk(item) for item in parts]
        else:
            parts = {key: self.walk(part) for key, part in parts.items()}
        return rebuild(value, parts) if self.edits > edits else value

    def cut(self, value: Any, *, cycle: bool) -> Any:
        """What stands for a reference back to an enclosing value, or for one past `max_depth`."""
        return self.edit("<cycle>" if cycle else "<too deep>")

    def edit[T](self, replacement: T) -> T:
        """Return a replacement through this, so that the values around it are rebuilt."""
        self.edits += 1
        return replacement


_SMALL = 32
"""The bytes that a number takes, or a text beside its characters."""
_SHORT = 128
"""Text under this length is counted wherever it occurs, as an entry for it would take as much."""


class _Entry:
    __slots__ = ("holders", "parts", "size", "value")
    value: Any
    size: int
    holders: int
    """0 while its parts are being weighed."""
    parts: list[_Entry]


class Scale:
    """The bytes that several values hold together, with what they share counted once.

    Adding a snapshot of a state takes time only for its top level and what is new in it. An object
    is weighed when it first comes, and the scale holds it until all that hold it are removed.
    """

    __slots__ = ("_entries", "total")

    def __init__(self) -> None:
        self.total = 0
        """The bytes of all that is on the scale."""
        self._entries: dict[int, _Entry] = {}

    def add(self, value: Any) -> int:
        """Put a value on the scale, and give the bytes that it adds to `total`."""
        before = self.total
        self._hold(value, 0, False)
        return self.total - before

    def remove(self, value: Any) -> int:
        """Take off an object that was added, and give the bytes that nothing else holds."""
        before, released = self.total, [self._entries[id(value)]]
        for entry in released:
            entry.holders -= 1
            if not entry.holders:
                del self._entries[id(entry.value)]
                self.total -= entry.size
                released += entry.parts
        return before - self.total

    def _hold(self, value: Any, depth: int, private: bool) -> _Entry | None:
        if entry := self._entries.get(id(value)):
            if not entry.holders:  # a cycle, which would hold itself for ever if it counted
                return None
            entry.holders += 1
            return entry
        entry = self._entries[id(value)] = _Entry()
        entry.value, entry.holders, entry.parts = value, 0, []
        size, parts, hidden = _contents(value, private)
        if depth < _MAX_DEPTH:
            size += self._hold_all(parts, entry, depth + 1, private)
            if hidden:
                size += self._hold_all(hidden, entry, depth + 1, True)
        entry.size, entry.holders = size, 1
        self.total += size
        return entry

    def _hold_all(self, parts: Iterable[Any], holder: _Entry, depth: int, private: bool) -> int:
        size = 0
        for part in parts:
            kind = type(part)
            if kind is str and len(part) < _SHORT:
                size += _SMALL + len(part)
            elif kind is not str and kind in _SCALARS:
                size += _SMALL
            elif entry := self._hold(part, depth, private):
                holder.parts.append(entry)
        return size


def _contents(value: Any, private: bool) -> tuple[int, Iterable[Any], Iterable[Any]]:
    """A value's own bytes, its parts, and those in private attributes.

    Under a private attribute only plain data is followed: an object there, such as a client's
    connection or a handle's run, leads to much that the value does not keep alive. Nor does a
    sealed message keep its content alive: its store does.
    """
    try:
        if isinstance(value, (dict, frozendict)):
            return value.__sizeof__(), [*value, *value.values()], ()
        if isinstance(value, _COLLECTIONS):
            parts = without_sealed(value)  # in one pass, as each turn weighs a whole chat
            return value.__sizeof__() + _SMALL * (len(value) - len(parts)), parts, ()
        if isinstance(value, Sealable) and value._source is not None:
            return _SMALL, (), ()
        if isinstance(value, Sealable) and not private:
            return *value._weight(), ()
        stored = {} if private or type(value) is str else attributes(value)
        hidden = [stored.pop(name) for name in list(stored) if name.startswith("_")]
        return getsizeof(value), stored.values(), hidden
    except Exception:  # from the object's own code, and weighing must not fail a run
        return _SMALL, (), ()


def weigh(value: Any) -> int:
    """About how many bytes a value holds, at every depth. For several values, use a `Scale`.

    Under a private attribute it follows only text, bytes and containers.
    """
    return _SMALL + len(value) if type(value) is str else Scale().add(value)
