"""Objects whose editable parts are made only when someone first asks for one.

Until then nobody can have edited them. So a store can tell, without looking into each message of
a long chat, which few it must compare with what it holds.
"""

from collections.abc import Iterable, Mapping
from threading import RLock
from typing import TYPE_CHECKING, Any, Protocol

_opening = RLock()


class Source(Protocol):
    def editable_parts(self) -> Mapping[str, Any]:
        """New values, by name, for the slots that a sealed object has unset."""


class Sealable:
    """A sealed instance has some slots unset, and a `_source` for their values."""

    __slots__ = ("_source",)
    _source: Source | None

    def _weight(self) -> tuple[int, list[Any]]:
        """About its own bytes, and the values inside it that may be large."""
        raise NotImplementedError

    if not TYPE_CHECKING:  # which would take any misspelt name for an attribute

        def __getattr__(self, name):
            if name == "_source":  # as in a copy, which is made of the fields alone
                return None
            if name in type(self).__slots__:
                unseal(self)
            return object.__getattribute__(self, name)


def without_sealed(values: Iterable[Any]) -> list[Any]:
    return [it for it in values if not isinstance(it, Sealable) or it._source is None]


def unseal(value: Sealable) -> None:
    """Set all its slots, for code that reads them without attribute access."""
    with _opening:
        if (source := value._source) is not None:
            for name, part in source.editable_parts().items():
                object.__setattr__(value, name, part)
            object.__setattr__(value, "_source", None)
