"""Reads a `TypedDict`, dataclass or pydantic model: its keys, and their reducers."""

import dataclasses
from annotationlib import Format, ForwardRef
from collections import abc
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import (
    Annotated,
    Any,
    NamedTuple,
    NotRequired,
    ReadOnly,
    Required,
    get_args,
    get_origin,
    get_type_hints,
)

from typing_extensions import is_typeddict

from anabranch._protocol.errors import InvalidGraphError, InvalidUpdateError
from anabranch._protocol.hints import unalias

_CONCRETE: dict[Any, type] = {
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Set: set,
    abc.MutableSet: set,
    abc.Mapping: dict,
    abc.MutableMapping: dict,
}


class Reducer(NamedTuple):
    combine: Callable[[Any, Any], Any]
    empty: Callable[[], Any] | None
    """Makes the value before any write. Without one, the first write is taken as it is."""


class Schema(NamedTuple):
    keys: dict[str, Reducer | None]
    build: Callable[..., Any] | None
    """Makes what a node is given from keyword arguments. None for a plain dict."""

    def pick(self, values: dict[str, Any]) -> dict[str, Any]:
        if values.keys() <= self.keys.keys():
            return values.copy()
        return {key: value for key, value in values.items() if key in self.keys}

    def check_input(self, values: dict[str, Any], given: Mapping[str, Any]) -> None:
        """Refuse what a pydantic model would, before it is stored and fails every later run."""
        try:
            if self.build is not None and not isinstance(self.build, type):
                self.build(**self.pick(values))
        except ValueError as error:
            for problem in getattr(error, "errors", list)():
                if problem["loc"] and (key := problem["loc"][0]) in given:
                    raise InvalidUpdateError(
                        f"The input key {key!r} does not fit the state: {problem['msg']}."
                    ) from error


def is_schema(candidate: Any) -> bool:
    return isinstance(candidate, type) and (
        is_typeddict(candidate) or dataclasses.is_dataclass(candidate) or _is_model(candidate)
    )


def _is_model(cls: type) -> bool:
    return hasattr(cls, "model_fields") and hasattr(cls, "model_validate")


@lru_cache(maxsize=256)
def _read(cls: Any) -> Schema:
    if _is_model(cls):
        hints = {name: field.rebuild_annotation() for name, field in cls.model_fields.items()}
        return Schema(_reducers(hints), lambda **values: cls.model_validate(values, by_name=True))
    hints = get_type_hints(cls, include_extras=True, format=Format.FORWARDREF)
    if is_typeddict(cls):
        return Schema(_reducers(hints), None)
    return Schema(
        _reducers({f.name: hints[f.name] for f in dataclasses.fields(cls) if f.init}), cls
    )


def read_schema(cls: Any) -> Schema:
    if not is_schema(cls):
        raise InvalidGraphError(
            f"A state schema is a TypedDict, dataclass or pydantic model class, not {cls!r}."
        )
    try:
        return _read(cls)
    except NameError as error:
        raise InvalidGraphError(
            f"Cannot read the annotations of {cls.__name__}: {error}. "
            "Define or import that name at the top level of the schema's module."
        ) from error


def _reducers(hints: Mapping[str, Any]) -> dict[str, Reducer | None]:
    return {key: _reducer(hint) for key, hint in hints.items()}


def _known(hint: Any) -> Any:
    """A missing name is a NameError here, where it could hide a reducer or what it starts from."""
    hint = unalias(hint)
    return _known(hint.evaluate()) if isinstance(hint, ForwardRef) else hint


def _reducer(hint: Any) -> Reducer | None:
    combine = None
    while get_origin(hint := _known(hint)) in (Annotated, Required, NotRequired, ReadOnly):
        hint, *marks = get_args(hint)
        extras = [_known(mark) for mark in marks]
        combine = combine or next((extra for extra in reversed(extras) if callable(extra)), None)
    if combine is None:
        return None
    kind = get_origin(hint) or hint
    kind = _CONCRETE.get(kind, kind)
    try:
        kind()
    except Exception:
        return Reducer(combine, None)
    return Reducer(combine, kind)


def fields_of(value: Any) -> Mapping[str, Any] | None:
    """The writes in a mapping, or in an instance of a schema class. None for anything else."""
    if isinstance(value, Mapping):
        return value
    if _is_model(type(value)):
        given = value.model_fields_set
        return {key: item for key, item in value if item is not None or key in given}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    return None
