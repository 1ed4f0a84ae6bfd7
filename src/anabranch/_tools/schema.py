"""Between JSON and a function's signature. The only module of this package that needs the extra."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, get_args, get_origin

import docstring_parser
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from anabranch._protocol.hints import resolve, signature_of, unalias

_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)
_INJECTED = {"RunConfig", "RunnableConfig", "InjectedToolArg"}


class Signature:
    """`bound` names what a `partial` has fixed, which a model can neither see nor set."""

    def __init__(
        self, name: str, function: Callable[..., Any], docstring: str, bound: Collection[str]
    ) -> None:
        self._name = name
        self._bound = bound
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(self._stand_in(function))
            self.schema: dict[str, Any] = self._adapter.json_schema()
        except (NameError, PydanticUserError) as error:
            raise TypeError(f"Cannot make a JSON schema for the tool {name!r}: {error}") from error
        parsed = docstring_parser.parse(docstring)
        parts = (parsed.short_description, parsed.long_description)
        gap = "\n\n" if parsed.blank_after_short_description else "\n"
        self.description = gap.join(filter(None, parts))
        properties = self.schema["properties"]
        for field in properties.values():
            field.pop("title", None)  # it only repeats the name, at a cost in tokens
        for parameter in parsed.params:
            if parameter.description and parameter.arg_name in properties:
                properties[parameter.arg_name].setdefault("description", parameter.description)

    def _stand_in(self, function: Callable[..., Any]) -> Any:
        """Pydantic validates by calling. This takes the same arguments, and hands them back."""

        def arguments(**given: Any) -> dict[str, Any]:
            return given

        parameters = []
        for parameter in signature_of(function).parameters.values():
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise TypeError(
                    f"A model passes arguments by name, and the tool {self._name!r} "
                    f"takes {parameter.name!r} by position only."
                )
            named = parameter.kind is not parameter.VAR_KEYWORD
            if named and parameter.name in self._bound:
                continue
            hint = resolve(parameter.annotation, function, strict=True)
            if named and _expects_injection(hint):
                raise TypeError(
                    f"Nothing is injected into tools, so a model would set {parameter.name!r} "
                    f"of {self._name!r}. Fix it with functools.partial."
                )
            kind = parameter.KEYWORD_ONLY if named else parameter.kind
            parameters.append(parameter.replace(kind=kind, annotation=hint))
        arguments.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        arguments.__annotations__ = {
            p.name: p.annotation for p in parameters if p.annotation is not p.empty
        }
        return arguments

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        """The arguments as the function takes them, or a `ValueError` that a model can act on."""
        problems = [f"{key}: Unexpected keyword argument" for key in args if key in self._bound]
        try:
            valid: dict[str, Any] = self._adapter.validate_json(to_json(args))
        except ValidationError as error:
            problems += [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
        if problems:
            raise ValueError(f"Invalid arguments for {self._name!r}. {'; '.join(problems)}")
        return valid


def _expects_injection(annotation: Any) -> bool:
    if get_origin(annotation := unalias(annotation)) is Annotated:
        return any(map(_expects_injection, get_args(annotation)))
    cls = annotation if isinstance(annotation, type) else type(annotation)
    return any(base.__name__ in _INJECTED for base in cls.__mro__)


def to_json(value: Any) -> str:
    return _ANYTHING.dump_json(value, fallback=_plain).decode()


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else str(value)
