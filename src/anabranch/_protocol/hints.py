"""Reads users' annotations, which may be aliases, strings, or names that only a checker sees.

A name that does not exist at run time becomes a `ForwardRef`, and hides nothing around it.
"""

import inspect
import typing
from annotationlib import Format, call_evaluate_function
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import typing_extensions


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Its annotations may still be strings: pass each to `resolve`."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def resolve(annotation: Any, function: Callable[..., Any], *, strict: bool = False) -> Any:
    """What one annotation of `function` stands for. If `strict`, a missing name is a NameError."""
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    form = Format.VALUE if strict else Format.FORWARDREF
    hints = get_type_hints(holder, _globals_of(function), include_extras=True, format=form)
    return unalias(hints["hint"])


def _globals_of(function: Any) -> dict[str, Any]:
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    if not inspect.isroutine(function):
        function = function.__init__ if inspect.isclass(function) else type(function).__call__
    return getattr(inspect.unwrap(function), "__globals__", {})


def is_alias(hint: Any) -> bool:
    return isinstance(hint, typing.TypeAliasType | typing_extensions.TypeAliasType)


def alias_value(alias: Any) -> Any:
    """The right side of a `type` statement."""
    try:
        return alias.__value__
    except NameError:
        return call_evaluate_function(alias.evaluate_value, Format.FORWARDREF, owner=alias)


def unalias(hint: Any) -> Any:
    """The type that an alias names, with its arguments filled in. Aliases within it stay."""
    alias = get_origin(hint) or hint
    if not is_alias(alias):
        return hint
    given = dict(zip(alias.__type_params__, get_args(hint), strict=False))
    return unalias(_filled(alias_value(alias), given))


def members(hint: Any) -> Iterator[Any]:
    """The types of a union and the markers of `Annotated`, or else the hint itself."""
    hint = unalias(hint)
    if get_origin(hint) in (Annotated, Union):
        for part in get_args(hint):
            yield from members(part)
    else:
        yield hint


def _filled(hint: Any, given: Mapping[Any, Any]) -> Any:
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, hint)
    free = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    # Variadic parameters take any number of arguments, and say nothing that we read.
    if given and free and all(isinstance(variable, typing.TypeVar) for variable in free):
        return hint[tuple(given.get(variable, variable) for variable in free)]
    return hint
