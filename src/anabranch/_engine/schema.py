"""Reads a `TypedDict`, dataclass or pydantic model: its keys, and their reducers."""

import dataclasses
import inspect
from annotationlib import Format, ForwardRef
from collections import abc
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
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
from anabranch._protocol.hints import signature_of, unalias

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
    defaults: Mapping[str, Callable[[dict[str, Any]], Any]] = frozendict()
    """Makes, from the other values, each default that must be made only once for a state."""
    validates: bool = False
    """Whether `build` can refuse a value."""

    def pick(self, values: dict[str, Any]) -> dict[str, Any]:
        if values.keys() <= self.keys.keys():
            return values.copy()
        return {key: value for key, value in values.items() if key in self.keys}

    def check(
        self, values: dict[str, Any], written: Collection[str], by: str, *, whole: bool
    ) -> None:
        """Refuse a write that the schema would, before it is stored and fails every later run.

        A rule over several keys applies only to the `whole` of a step's writes.
        """
        if not self.validates or self.build is None:
            return
        try:
            self.build(**self.pick(values))
        except Exception as error:
            if hasattr(error, "errors"):  # pydantic's
                problems = [(next(iter(p["loc"]), None), p["msg"]) for p in error.errors()]
            else:  # a dataclass's `__post_init__`, unless a required key is still to be written
                problems = [] if _lacks_arguments(self.build, values) else [(None, str(error))]
            for key, problem in problems:
                if key in written or (key is None and whole):
                    what = "The state" if key is None else f"The key {key!r}"
                    raise InvalidUpdateError(
                        f"{what} does not fit the state after {by}: {problem}."
                    ) from error


def _lacks_arguments(cls: Any, values: Mapping[str, Any]) -> bool:
    required = (
        f for f in dataclasses.fields(cls) if f.default is f.default_factory is dataclasses.MISSING
    )
    return any(field.init and field.name not in values for field in required)


def is_schema(candidate: Any) -> bool:
    return isinstance(candidate, type) and (
        is_typeddict(candidate) or dataclasses.is_dataclass(candidate) or _is_model(candidate)
    )


def _is_model(cls: type) -> bool:
    return hasattr(cls, "model_fields") and hasattr(cls, "model_validate")


@lru_cache(maxsize=256)
def _read(cls: Any) -> Schema:
    if _is_model(cls):
        return _read_model(cls)
    hints = get_type_hints(cls, include_extras=True, format=Format.FORWARDREF)
    return Schema(_reducers(hints), None) if is_typeddict(cls) else _read_dataclass(cls, hints)


def _read_model(cls: Any) -> Schema:
    keys = _reducers({name: field.rebuild_annotation() for name, field in cls.model_fields.items()})
    defaults = {
        name: partial(_model_default, field)
        for name, field in cls.model_fields.items()
        if not field.is_required() and _is_made_once(keys[name], field.default_factory)
    }
    return Schema(keys, lambda **values: cls.model_validate(values, by_name=True), defaults, True)


def _model_default(field: Any, values: dict[str, Any]) -> Any:
    return field.get_default(call_default_factory=True, validated_data=values)


def _read_dataclass(cls: Any, hints: Mapping[str, Any]) -> Schema:
    fields = [field for field in dataclasses.fields(cls) if field.init]
    keys = _reducers({field.name: hints[field.name] for field in fields})
    defaults = {}
    for field in fields:
        factory = None if field.default_factory is dataclasses.MISSING else field.default_factory
        has_default = factory or field.default is not dataclasses.MISSING
        if has_default and _is_made_once(keys[field.name], factory):
            defaults[field.name] = partial(_dataclass_default, field.default, factory)
    validates = hasattr(cls, "__post_init__") or hasattr(cls, "__pydantic_validator__")
    return Schema(keys, cls, defaults, validates)


def _dataclass_default(default: Any, factory: Any, values: dict[str, Any]) -> Any:
    return default if factory is None else factory()


def _is_made_once(reducer: Reducer | None, factory: object) -> bool:
    """A reducer builds on its default, and a factory may give another value each time."""
    return reducer is not None or factory not in (None, list, dict, set)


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
    return {key: _reducer(key, hint) for key, hint in hints.items()}


def _known(hint: Any) -> Any:
    """A missing name is a NameError here, where it could hide a reducer or what it starts from."""
    hint = unalias(hint)
    return _known(hint.evaluate()) if isinstance(hint, ForwardRef) else hint


def _reducer(key: str, hint: Any) -> Reducer | None:
    combine = None
    while get_origin(hint := _known(hint)) in (Annotated, Required, NotRequired, ReadOnly):
        hint, *marks = get_args(hint)
        extras = [_known(mark) for mark in marks]
        if channel := next(filter(_is_channel, extras), None):  # it would pass for a plain key
            raise InvalidGraphError(
                f"The key {key!r} is annotated with LangGraph's {type(channel).__name__}. Use a "
                "reducer function, or keep the graph on LangGraph and call from_langgraph()."
            )
        combine = combine or next((extra for extra in reversed(extras) if callable(extra)), None)
    if combine is None:
        return None
    if not _can_reduce(combine):
        raise InvalidGraphError(
            f"The key {key!r} is annotated with {combine!r:.80}, which is no reducer. A reducer is "
            "a plain function of two arguments: the key's value, and the write."
        )
    kind = get_origin(hint) or hint
    kind = _CONCRETE.get(kind, kind)
    try:
        kind()
    except Exception:
        return Reducer(combine, None)
    return Reducer(combine, kind)


def _is_channel(mark: Any) -> bool:
    return any(base.__module__ == "langgraph.channels.base" for base in type(mark).__mro__)


def _can_reduce(combine: Callable[..., Any]) -> bool:
    if isinstance(get_origin(combine) or combine, type) or inspect.iscoroutinefunction(combine):
        return False
    try:
        signature_of(combine).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # some built-ins, such as `max`, have no signature
        pass
    return True


def read_context(cls: type | None, given: Any) -> Any:
    """A run's context as an instance of its schema, if that is a dataclass or a model."""
    if (
        cls is None
        or not is_schema(cls)
        or is_typeddict(cls)
        or not isinstance(given, Mapping | None)
    ):
        return given
    try:
        return cls(**given or {})
    except (TypeError, ValueError) as error:
        if given is None:
            return None
        # By its fields alone, as the values may be secrets and errors are streamed.
        missed = [str(p["loc"][0]) for p in getattr(error, "errors", list)() if p["loc"]]
        problem = f"see {', '.join(missed)}" if hasattr(error, "errors") else error
        raise TypeError(f"context= does not fit {cls.__name__}: {problem}.") from None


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
