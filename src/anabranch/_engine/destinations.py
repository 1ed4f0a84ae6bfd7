"""Where a node's `Command`s and routers may lead, as far as they declare it. For drawing."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from anabranch._engine.commands import Command
from anabranch._engine.nodes import Node, Router

type Destinations = list[tuple[str, str]]
"""Each is a node's name and a label, which may be empty."""


def of_commands(node: Node) -> Destinations:
    if node.destinations is not None:
        return list(node.destinations.items())
    hint = _return_hint(node.action.function)
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return [(name, "") for o in options if get_origin(o) is Command for name in _literals(o)]


def of_router(router: Router) -> Destinations:
    if router.paths is not None:
        return [(target, str(choice)) for choice, target in router.paths.items()]
    return [(name, "") for name in _literals(_return_hint(router.action.function))]


def _literals(hint: Any) -> Iterator[str]:
    for argument in get_args(hint):
        if get_origin(hint) is not Literal:
            yield from _literals(argument)
        elif isinstance(argument, str):
            yield argument


def _return_hint(function: Callable[..., Any]) -> Any:
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    # On its own, as a parameter's annotation may name what only a type checker can see.
    returns = getattr(function, "__annotations__", {}).get("return")
    holder = SimpleNamespace(__annotations__={"return": returns})
    try:
        return get_type_hints(holder, getattr(function, "__globals__", {}))["return"]
    except NameError, AttributeError, TypeError, SyntaxError:
        return None
