"""Where a node's `Command`s and routers may lead, as far as they declare it. For drawing."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from anabranch._engine.blueprint import Node, Router
from anabranch._protocol.commands import Command
from anabranch._protocol.hints import resolve, signature_of, unalias

type Destinations = list[tuple[str, str]]
"""Each is a node's name and a label, which may be empty."""


def of_commands(node: Node) -> Destinations:
    if node.destinations is not None:
        return list(node.destinations.items())
    commands = _commands(_return_hint(node.action.function))
    return [(name, "") for command in commands for name in _literals(command)]


def of_router(router: Router) -> Destinations:
    if router.paths is not None:
        return [(target, str(choice)) for choice, target in router.paths.items()]
    return [(name, "") for name in _literals(_return_hint(router.action.function))]


def _commands(hint: Any) -> Iterator[Any]:
    origin = get_origin(hint := unalias(hint))
    if origin is Command:
        yield hint
    elif origin in (Union, Annotated):
        for option in get_args(hint):
            yield from _commands(option)


def _literals(hint: Any, within: tuple[Any, ...] = ()) -> Iterator[str]:
    if hint in within:  # an alias may mention itself
        return
    plain = unalias(hint)
    for argument in get_args(plain):
        if not isinstance(argument, str):
            yield from _literals(argument, (*within, hint))
        elif get_origin(plain) is Literal:
            yield argument


def _return_hint(function: Callable[..., Any]) -> Any:
    try:
        return resolve(signature_of(function).return_annotation, function)
    except AttributeError, TypeError, SyntaxError, ValueError:  # not a type, or no signature
        return None
