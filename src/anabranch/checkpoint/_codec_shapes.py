"""Taking apart instances of the user's classes, and rebuilding them without running their code."""

import dataclasses
import sys
from collections.abc import Callable
from copy import copy
from enum import Enum, Flag
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any

from anabranch.checkpoint._codec_builtins import PLAIN_FACTORIES

_FIELDS_SET = "__pydantic_fields_set__"
_EXTRA = "__pydantic_extra__"
_PRIVATE = "__pydantic_private__"
_UPGRADE = ". To carry it over, give the class an __anabranch_upgrade__ method"


class Misfit(Exception):
    """A value and a class do not go together. The message is a clause that says why."""


class Shape:
    """How the instances of one class are stored."""

    tag: str
    names: tuple[str, ...]

    def __init__(self, cls: Any) -> None:
        self.cls = cls

    def split(self, value: Any) -> list[Any]:
        raise NotImplementedError

    def build(self, trusted: bool, *parts: Any) -> Any:
        """Only a `trusted` class, one that the program itself chose, has its factories called."""
        raise NotImplementedError

    def upgraded(self, parts: list[Any]) -> list[Any]:
        """What was stored, as the class's own `__anabranch_upgrade__` brings it up to date."""
        stored, *rest = parts
        fits = stored.keys() == set(self.names) if type(stored) is dict else stored in self.names
        upgrade = getattr(self.cls, "__anabranch_upgrade__", None)
        if fits or upgrade is None or type(stored) is int:
            return parts
        fields = upgrade(copy(stored))
        if type(fields) is not type(stored):
            raise Misfit(f"its __anabranch_upgrade__ must return a {type(stored).__name__}")
        for others in rest:
            if _FIELDS_SET in others:  # a renamed field counts as set
                was_set = others[_FIELDS_SET] | (fields.keys() - stored.keys())
                others[_FIELDS_SET] = was_set & fields.keys()
        return [fields, *rest]

    def _check_names(self, fields: dict[str, Any]) -> None:
        if gone := fields.keys() - self.names:
            raise Misfit(f"the class no longer has the field {min(gone)!r:.80}{_UPGRADE}")


def _no_default(name: str) -> Misfit:
    return Misfit(f"the field {name!r} was not stored, and has no default")


def _check_factory(name: str, factory: Callable[..., Any] | None, trusted: bool) -> None:
    if factory is not None and not trusted and factory not in PLAIN_FACTORIES.values():
        raise Misfit(
            f"the field {name!r} was not stored, and its default factory is called only if "
            "the state's annotations mention the class"
        )


class _EnumShape(Shape):
    tag = "enum"

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.names = tuple(cls._member_map_)

    def split(self, value: Any) -> list[Any]:
        if self.cls._member_map_.get(value._name_) is value:
            return [value._name_]
        if isinstance(value, Flag):
            return [value._value_]
        raise Misfit("it is not one of its enum's members")

    def build(self, trusted: bool, *parts: Any) -> Any:
        (member,) = parts
        if type(member) is int and issubclass(self.cls, Flag):
            known = self.cls._value2member_map_
            combine = vars(Flag)["_missing_"].__func__  # not the class's own hook
            return known[member] if member in known else combine(self.cls, member)
        if member not in self.cls._member_map_:
            raise Misfit(f"the enum has no member {member!r:.80}{_UPGRADE}")
        return self.cls._member_map_[member]


class _TupleShape(Shape):
    tag = "namedtuple"

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.names = cls._fields

    def split(self, value: Any) -> list[Any]:
        if getattr(value, "__dict__", None):
            raise Misfit("it has attributes beside its fields")
        return [dict(zip(self.names, tuple.__iter__(value), strict=True))]

    def build(self, trusted: bool, *parts: Any) -> Any:
        (fields,) = parts
        self._check_names(fields)
        fields = {**self.cls._field_defaults, **fields}
        for name in self.names:
            if name not in fields:
                raise _no_default(name)
        return tuple.__new__(self.cls, [fields[name] for name in self.names])


class _ObjectShape(Shape):
    """An instance is what its slots and its `__dict__` hold: fields, then other attributes."""

    required: frozenset[str]

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        if any("__del__" in vars(base) for base in cls.__mro__):
            raise Misfit("its class has a __del__, which would run for each copy")
        try:
            object.__new__(cls)
        except TypeError as error:
            raise Misfit("its class is abstract or extends a built-in type") from error
        self.slots = {
            name: slot
            for base in reversed(cls.__mro__)
            for name, slot in vars(base).items()
            if type(slot) is MemberDescriptorType
        }

    def split(self, value: Any) -> list[Any]:
        others = self._attributes(value)
        fields = {name: others.pop(name) for name in self.names if name in others}
        if unset := self.required - fields.keys():
            raise Misfit(f"its field {min(unset)!r} is not set")
        return [fields, others] if others else [fields]

    def _attributes(self, value: Any) -> dict[str, Any]:
        found = dict(object.__getattribute__(value, "__dict__")) if self.cls.__dictoffset__ else {}
        for name, slot in self.slots.items():
            try:
                found[name] = slot.__get__(value)
            except AttributeError:
                continue
        found.pop("__orig_class__", None)  # typing's note that it was made as `Box[int](...)`
        return found

    def _assemble(self, attributes: dict[str, Any]) -> Any:
        value = object.__new__(self.cls)
        for name, item in attributes.items():
            if slot := self.slots.get(name):
                slot.__set__(value, item)
            else:
                object.__getattribute__(value, "__dict__")[name] = item
        return value


class _DataclassShape(_ObjectShape):
    tag = "dataclass"

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        # A field behind a descriptor is kept wherever that puts it, among the other attributes.
        self.fields = [
            field
            for field in dataclasses.fields(cls)
            if field.name in self.slots or not _is_descriptor(cls, field.name)
        ]
        self.names = tuple(field.name for field in self.fields)
        self.required = frozenset(field.name for field in self.fields if field.init)

    def build(self, trusted: bool, *parts: Any) -> Any:
        fields, others = parts if len(parts) == 2 else (*parts, {})
        self._check_names(fields)
        attributes = {**fields, **others}
        for field in self.fields:
            if field.name in attributes:
                continue
            if field.default_factory is not dataclasses.MISSING:
                _check_factory(field.name, field.default_factory, trusted)
                attributes[field.name] = field.default_factory()
            elif field.default is dataclasses.MISSING:
                if field.init:
                    raise _no_default(field.name)
            elif field.init or field.name in self.slots:
                attributes[field.name] = field.default
        return self._assemble(attributes)


def _is_descriptor(cls: type, name: str) -> bool:
    found = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    return hasattr(type(found), "__set__")


class _ModelShape(_ObjectShape):
    tag = "model"

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.names = tuple(cls.model_fields)
        self.required = frozenset(self.names)
        if cls.__pydantic_root_model__:  # it hides these two slots behind class attributes
            del self.slots[_EXTRA], self.slots[_PRIVATE]

    def _attributes(self, value: Any) -> dict[str, Any]:
        found = super()._attributes(value)
        for name, usual in (_FIELDS_SET, self.required), (_EXTRA, None), (_PRIVATE, None):
            if found.get(name) == usual:
                found.pop(name, None)
        return found

    def build(self, trusted: bool, *parts: Any) -> Any:
        fields, others = parts if len(parts) == 2 else (*parts, {})
        self._check_names(fields)
        attributes: dict[str, Any] = {}
        for name, field in self.cls.model_fields.items():
            if name in fields:
                attributes[name] = fields[name]
            elif field.is_required():
                raise _no_default(name)
            else:
                attributes[name] = _model_default(name, field, attributes, trusted)
        attributes[_FIELDS_SET] = set(fields)
        if not self.cls.__pydantic_root_model__:
            attributes[_EXTRA] = {} if self.cls.model_config.get("extra") == "allow" else None
            attributes[_PRIVATE] = None
        attributes.update(others)
        if self.cls.__private_attributes__:
            attributes[_PRIVATE] = self._private(attributes.get(_PRIVATE) or {}, fields, trusted)
        return self._assemble(attributes)

    def _private(self, stored: dict[str, Any], fields: dict[str, Any], trusted: bool) -> Any:
        undefined = sys.modules["pydantic_core"].PydanticUndefined
        for name, field in self.cls.__private_attributes__.items():
            if name not in stored and (field.default_factory or field.default is not undefined):
                stored[name] = _model_default(name, field, {**fields, **stored}, trusted)
        return stored


def _model_default(name: str, field: Any, earlier: dict[str, Any], trusted: bool) -> Any:
    if field.default_factory is None:
        return field.get_default()
    _check_factory(name, field.default_factory, trusted)
    if getattr(field, "default_factory_takes_validated_data", False):
        return field.default_factory(earlier)
    return field.default_factory()


def is_model(cls: type) -> bool:
    main = sys.modules.get("pydantic.main")
    return main is not None and main.BaseModel in cls.__mro__[1:]


def shape_type(cls: type) -> type[Shape] | None:
    """Reads only the class's own tables, as `cls` may be any class that stored text names."""
    bases = cls.__mro__
    if Enum in bases:
        return _EnumShape
    if tuple in bases:
        return _TupleShape if any("_field_defaults" in vars(base) for base in bases) else None
    if is_model(cls):
        return _ModelShape
    return _DataclassShape if any("__dataclass_fields__" in vars(b) for b in bases) else None


@lru_cache(maxsize=1024)
def shape_of(cls: type) -> Shape:
    if (kind := shape_type(cls)) is None:
        raise Misfit(
            "only plain data, dataclasses, pydantic models, enums and named tuples are stored, "
            "and types given to anabranch.checkpoint.register_type()"
        )
    return kind(cls)
