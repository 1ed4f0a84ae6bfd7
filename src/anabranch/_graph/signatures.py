"""The types that tell a type checker what a graph takes. Nothing here is checked at run time."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Protocol

from anabranch._protocol.commands import Command


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _PydanticModel(Protocol):
    def model_dump(self) -> dict[str, Any]: ...


type AnyState = Mapping[str, object] | _Dataclass | _PydanticModel
"""An input may leave keys out, and a reducer may take more than its key's type, as text for a
message. No type can say that of a given schema, so by default only the input's form is checked."""

type Input[InputT] = InputT | Command[Any] | None

type Context[ContextT] = ContextT | Mapping[str, object] | None
"""A dict is made into the `context_schema`."""

type BuiltinProjection = Literal[
    "values",
    "updates",
    "custom",
    "messages",
    "tokens",
    "tool_calls",
    "subgraphs",
    "lifecycle",
    "tasks",
    "checkpoints",
    "debug",
]
