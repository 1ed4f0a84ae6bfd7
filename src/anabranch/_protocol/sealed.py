"""Objects whose editable parts are made only when someone first asks for one.

Until then nobody can have edited them. So a store can tell, without looking into each message of
a long chat, which few it must compare with what it holds.
"""

from collections.abc import Callable, Mapping
from threading import RLock
from typing import TYPE_CHECKING, Any

_opening = RLock()


class Sealable:
    """A sealed instance has some slots unset, and `_open` to give their values by name."""

    __slots__ = ("_open",)
    _open: Callable[[Any], Mapping[str, Any]] | None

    def _weight(self) -> tuple[int, list[Any]]:
        """About its own bytes, and the values inside it that may be large."""
        raise NotImplementedError

    if not TYPE_CHECKING:  # which would take any misspelt name for an attribute

        def __getattr__(self, name):
            if name in type(self).__slots__:
                unseal(self)
            return object.__getattribute__(self, name)


def is_sealed(value: Sealable) -> bool:
    return getattr(value, "_open", None) is not None


def unseal(value: Sealable) -> None:
    """Set all its slots, for code that reads them without attribute access."""
    with _opening:
        if (open_parts := getattr(value, "_open", None)) is not None:
            for name, part in open_parts(value).items():
                object.__setattr__(value, name, part)
            object.__setattr__(value, "_open", None)
