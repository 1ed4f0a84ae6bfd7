"""Users' callables, with what the engine needs to know to call them."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from anabranch._engine.schema import Schema, is_schema
from anabranch._protocol.errors import InvalidGraphError
from anabranch._protocol.hints import resolve, signature_of


class Action(NamedTuple):
    function: Callable[..., Any]
    is_async: bool
    extras: tuple[str, ...]
    """Which of `config`, `writer` and `runtime` it takes."""
    schema: Schema | None
    """The keys that it reads. None for a router that reads the same as its node."""


def read_action(function: Callable[..., Any], schema: Schema | None, node: str) -> Action:
    target = function
    bound: set[str] = set()
    while isinstance(target, partial):
        bound.update(target.keywords)
        target = target.func
    callables = target, type(target).__call__
    is_async = any(map(inspect.iscoroutinefunction, callables))
    decorated = any(hasattr(each, "__wrapped__") for each in callables)  # it may supply more
    extras = []
    for later in list(_parameters(function).values())[1:]:
        variadic = later.kind in (later.VAR_POSITIONAL, later.VAR_KEYWORD)
        if later.name in ("config", "writer", "runtime") and later.name not in bound:
            extras.append(later.name)
        elif later.default is later.empty and not variadic and not decorated:
            raise InvalidGraphError(
                f"A function of {node!r} needs {later.name!r}, but gets only the state, `runtime`, "
                "`config` and `writer`. Pass it as `context=`, or with functools.partial."
            )
    return Action(function, is_async, tuple(extras), schema)


def annotated_schema(function: Callable[..., Any]) -> type | None:
    """The schema class that the first parameter is annotated with, if there is one."""
    first = next(iter(_parameters(function).values()), None)
    if first is None or first.annotation is first.empty:
        return None
    try:
        annotation = resolve(first.annotation, function)
    except AttributeError, TypeError, SyntaxError:  # not a type
        return None
    return annotation if is_schema(annotation) else None


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return signature_of(function).parameters
    except ValueError:  # some built-in callables have no signature
        return {}
