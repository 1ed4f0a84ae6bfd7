"""A tool's arguments: the schema that a model is shown, and the check of what it then sends."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import deepcopy
from typing import Any

import docstring_parser
from pydantic import Field, PydanticUserError, TypeAdapter, ValidationError
lazy from jsonschema import Draft202012Validator, SchemaError
lazy from jsonschema.exceptions import best_match
lazy from jsonschema.validators import validator_for
lazy from referencing import Registry

from anabranch._protocol.hints import resolve, signature_of
from anabranch._tools.runtime import class_named

_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)
_LEFT_OUT = sentinel("_LEFT_OUT")


class Arguments:
    """`hidden` names the parameters that a model can neither see nor set."""

    def __init__(self, tool: str, schema: dict[str, Any], hidden: Collection[str]) -> None:
        self.schema = schema
        self._tool = tool
        self._hidden = hidden

    def validate(self, args: Any) -> dict[str, Any]:
        """The arguments as the function takes them, or a `ValueError` that a model can act on."""
        if not isinstance(args, Mapping):
            raise invalid(self._tool, ["They are not a JSON object."])
        problems = [f"{key}: Unexpected keyword argument" for key in args if key in self._hidden]
        valid = self._read(dict(args), problems)
        if problems:
            raise invalid(self._tool, problems)
        return valid

    def _read(self, args: dict[str, Any], problems: list[str]) -> dict[str, Any]:
        return deepcopy(args)  # or else a tool could edit the call in the state


class FromJsonSchema(Arguments):
    """Arguments that are checked against a given schema, and passed on as they are."""

    def __init__(self, tool: str, schema: Mapping[str, Any], hidden: Collection[str]) -> None:
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise TypeError(
                f"The parameters of {tool!r} are the JSON schema of an object, not {schema!r:.80}."
            )
        # Some model APIs refuse a schema that lacks either key.
        whole = {"type": "object", "properties": {}, **deepcopy(dict(schema))}
        dialect = validator_for(whole, default=Draft202012Validator)
        try:
            dialect.check_schema(whole)
        except SchemaError as error:
            raise ValueError(
                f"The JSON schema of {tool!r} is wrong at {error.json_path}: {error.message}"
            ) from None
        if shown := sorted(whole["properties"].keys() & hidden):
            raise ValueError(f"The schema of {tool!r} has {shown[0]!r}, which a model cannot set.")
        super().__init__(tool, whole, hidden)
        self._validator = dialect(whole, registry=Registry())  # the default would fetch any $ref

    def _read(self, args: dict[str, Any], problems: list[str]) -> dict[str, Any]:
        for found in self._validator.iter_errors(args):
            error = best_match([found])
            problems.append(_problem(error.absolute_path, error.message))
        return super()._read(args, problems)


class FromSignature(Arguments):
    """Arguments that pydantic checks against a function's annotations, and converts."""

    def __init__(
        self, tool: str, function: Callable[..., Any], docstring: str, hidden: Collection[str]
    ) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(_stand_in(tool, function, hidden))
            super().__init__(tool, self._adapter.json_schema(), hidden)
        except (NameError, PydanticUserError) as error:
            raise TypeError(f"Cannot make a JSON schema for the tool {tool!r}: {error}") from error
        fields = getattr(function, "model_fields", {}) if isinstance(function, type) else {}
        about = {p.arg_name: p.description for p in docstring_parser.parse(docstring).params}
        about |= {f.alias or name: f.description for name, f in fields.items() if f.description}
        for name, field in self.schema["properties"].items():
            field.pop("title", None)  # it only repeats the name, at a cost in tokens
            if about.get(name):
                field.setdefault("description", about[name])

    def _read(self, args: dict[str, Any], problems: list[str]) -> dict[str, Any]:
        offered = {key: value for key, value in args.items() if key not in self._hidden}
        try:
            valid: dict[str, Any] = self._adapter.validate_json(to_json(offered))
        except ValidationError as error:
            problems += problems_in(error)
            return {}
        return valid


def _stand_in(tool: str, function: Callable[..., Any], hidden: Collection[str]) -> Any:
    """Pydantic validates by calling. This takes the same arguments, and hands them back."""

    def arguments(**given: Any) -> dict[str, Any]:
        return {name: value for name, value in given.items() if value is not _LEFT_OUT}

    parameters = []
    for parameter in signature_of(function).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise TypeError(
                f"A model passes arguments by name, and the tool {tool!r} "
                f"takes {parameter.name!r} by position only."
            )
        named = parameter.kind is not parameter.VAR_KEYWORD
        if named and parameter.name in hidden:
            continue
        hint = resolve(parameter.annotation, function, strict=True)
        if named and class_named(hint, "RunConfig", "RunnableConfig", "InjectedToolArg"):
            raise TypeError(
                f"A model would set {parameter.name!r} of {tool!r}. Take `runtime: ToolRuntime` "
                "in its place, or fix it with functools.partial."
            )
        if isinstance(function, type) and repr(parameter.default) == "<factory>":
            parameter = parameter.replace(default=Field(default_factory=lambda: _LEFT_OUT))
        kind = parameter.KEYWORD_ONLY if named else parameter.kind
        parameters.append(parameter.replace(kind=kind, annotation=hint))
    arguments.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    arguments.__annotations__ = {
        p.name: p.annotation for p in parameters if p.annotation is not p.empty
    }
    return arguments


def description_in(docstring: str) -> str:
    """A docstring without its sections, such as the one on arguments."""
    parsed = docstring_parser.parse(docstring)
    gap = "\n\n" if parsed.blank_after_short_description else "\n"
    return gap.join(filter(None, (parsed.short_description, parsed.long_description)))


def problems_in(error: ValidationError) -> list[str]:
    """Without the values, which pydantic's own text quotes."""
    return [_problem(each["loc"], each["msg"]) for each in error.errors()]


def _problem(path: Iterable[object], text: str) -> str:
    return f"{where}: {text}" if (where := ".".join(map(str, path))) else text


def invalid(tool: str, problems: list[str]) -> ValueError:
    return ValueError(f"Invalid arguments for {tool!r}. {'; '.join(problems)}")


def to_json(value: Any) -> str:
    return _ANYTHING.dump_json(value, fallback=_plain).decode()


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else str(value)
