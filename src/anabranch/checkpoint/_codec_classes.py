"""Finding a class by its stored name, among those that the program already has."""

import sys
from annotationlib import Format, get_annotations
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from types import ModuleType
from typing import Any, get_args, get_origin, get_type_hints
from weakref import WeakValueDictionary

from anabranch._protocol.hints import alias_value, is_alias
from anabranch.checkpoint._codec_shapes import Misfit, is_model, shape_of, shape_type

_saved_in_process: WeakValueDictionary[str, type] = WeakValueDictionary()


class Classes:
    """The classes of one graph."""

    def __init__(self, schemas: Iterable[type]) -> None:
        self._schemas = tuple(schemas)
        self._saved: dict[str, type] = {}

    @cached_property
    def _declared(self) -> dict[str, type]:
        return {_name_of(cls): cls for cls in _reachable(self._schemas) if shape_type(cls)}

    def remember(self, cls: type) -> str:
        """The name to store for `cls`."""
        name = _name_of(cls)
        if self._saved.get(name) is not cls:
            # A class statement that runs twice makes two classes, and either can stand for both.
            other = self._declared.get(name) or self._saved.get(name) or cls
            ours, theirs = shape_of(cls), shape_of(other)
            if (ours.tag, ours.names) != (theirs.tag, theirs.names):
                raise Misfit(f"this graph already has a different class named {name}")
            self._saved[name] = _saved_in_process[name] = cls
        return name

    def find(self, name: str) -> tuple[type, bool]:
        """The class, and whether the program chose it, rather than the stored text alone."""
        if cls := self._declared.get(name) or self._saved.get(name):
            return cls, True
        loaded = _in_loaded_module(name)
        if cls := _saved_in_process.get(name):
            return loaded or cls, loaded in (None, cls)
        if loaded:
            return loaded, False
        qualified = name.partition(":")[2]
        moved = [cls for key, cls in self._declared.items() if key.partition(":")[2] == qualified]
        if len(moved) == 1:
            return moved[0], True
        if "[" in name:
            generic, trusted = self.find(name.partition("[")[0])
            variants: list[type] = type.__subclasses__(generic)
            made = [variant for variant in variants if _name_of(variant) == name]
            return made[0] if made else generic, trusted
        raise Misfit(
            "this program has no such class. Loading imports nothing: import the class's "
            "module first, or mention the class in the state's annotations"
        )


def _name_of(cls: type) -> str:
    """`module:qualified name`, and for a generic model its arguments."""
    if origin := vars(cls).get("__pydantic_generic_metadata__", {}).get("origin"):
        return f"{_name_of(origin)}[{cls.__name__.partition('[')[2]}"
    # A process that multiprocessing spawns knows the script by another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def _in_loaded_module(name: str) -> type | None:
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    if not issubclass(type(found), ModuleType):
        return None
    # Not `vars`, which would wake a lazily loaded module.
    names = vars(ModuleType)["__dict__"].__get__(found)
    for part in qualified.split("."):
        found = names.get(part)
        if not issubclass(type(found), type):
            return None
        names = vars(type)["__dict__"].__get__(found)
    cls: type = found
    return cls


def _reachable(schemas: Iterable[Any]) -> list[type]:
    seen: dict[int, Any] = {}
    waiting = list(schemas)
    while waiting:
        if id(hint := waiting.pop()) not in seen:
            seen[id(hint)] = hint
            with suppress(NameError):  # a bound that only type checkers can see
                waiting.extend(_mentioned_by(hint))
    return [hint for hint in seen.values() if isinstance(hint, type)]


def _mentioned_by(hint: Any) -> Iterator[Any]:
    if (origin := get_origin(hint)) is not None:
        yield from (origin, *get_args(hint))
    elif is_alias(hint):
        yield alias_value(hint)
    elif not isinstance(hint, type):
        yield type(hint)  # the enum of a `Literal`'s member
        if type(hint).__module__ in ("typing", "typing_extensions"):
            yield from (getattr(hint, a, None) for a in ("__supertype__", "__bound__"))
    elif is_model(hint):
        model: Any = hint
        yield from (field.annotation for field in model.model_fields.values())
    else:
        for base in hint.__mro__:
            yield from _annotations(base)


def _annotations(cls: type) -> Iterator[Any]:
    """One at a time, so that a name that cannot be resolved hides no others."""
    for name, hint in get_annotations(cls, format=Format.FORWARDREF).items():
        holder = type("Holder", (), {"__annotations__": {name: hint}, "__module__": cls.__module__})
        try:
            names = {**vars(cls), cls.__name__: cls}
            yield get_type_hints(holder, localns=names, format=Format.FORWARDREF)[name]
        except Exception:
            yield hint
