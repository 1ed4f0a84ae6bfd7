"""What a tool can know of the run that calls it."""

from annotationlib import ForwardRef
from dataclasses import dataclass
from typing import Any, get_origin

lazy from pydantic_core import PydanticOmit, core_schema

from anabranch._emitting.runtime import Runtime
from anabranch._emitting.tool_call import get_tool_writer
from anabranch._protocol.commands import RunConfig
from anabranch._protocol.hints import members


@dataclass(frozen=True, slots=True)
class ToolRuntime[ContextT = Any, StateT = Any](Runtime[ContextT]):
    """What a tool gets from its run. The model neither sees it nor can set it.

    A tool gets it by taking a parameter of the type `ToolRuntime[YourContext, YourState]`, or one
    named `runtime` that has no annotation.
    """

    state: StateT
    """The state that the `ToolNode` was given. To write to it, return a `Command`."""
    tool_call_id: str
    """The id of the call that is running."""
    config: RunConfig
    """The run's config."""

    def emit_output_delta(self, delta: Any) -> None:
        """Report progress on this call's `output_deltas`, as `get_tool_writer()` does."""
        get_tool_writer()(delta)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """LangChain's `@tool` makes it a field of a model, which must neither parse nor dump it."""
        nothing = core_schema.plain_serializer_function_ser_schema(lambda _: None)
        return core_schema.is_instance_schema(cls, serialization=nothing)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> Any:
        raise PydanticOmit


def class_named(hint: Any, *names: str) -> Any:
    """The class or marker in an annotation that is or derives from one of `names`, or None.

    By name, as some are LangChain's, which may not be installed.
    """
    for part in members(hint):
        part = get_origin(part) or part
        if isinstance(part, ForwardRef):
            known = [part.__forward_arg__.partition("[")[0].rpartition(".")[2]]
        else:
            known = [
                base.__name__ for base in (part if isinstance(part, type) else type(part)).__mro__
            ]
        if any(name in known for name in names):
            return part
    return None
