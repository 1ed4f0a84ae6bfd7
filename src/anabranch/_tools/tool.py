"""A function, with what a model needs to know to call it."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import partial
from typing import Any, Protocol

from anabranch._emitting.runtime import Runtime
from anabranch._protocol.deadline import check_timeout
from anabranch._protocol.hints import resolve, signature_of
from anabranch._tools.runtime import class_named
lazy from anabranch._tools.langchain import LangChainTool


class _LangChainTool(Protocol):
    @property
    def tool_call_schema(self) -> Any: ...


type ToolLike = Tool | Callable[..., Any] | _LangChainTool


class Tool:
    """A function that a model can call, with the name, description and schema that the model sees.

    `ToolNode` and the request functions take bare functions too, so make a `Tool` only to set an
    option. Tools need the extra `anabranch[tools]`.

    Args:
        function: A plain or async function or generator, a pydantic class, a dataclass, or a
            LangChain tool. The model does not see parameters that a `functools.partial` has fixed.
        name: By default, the function's name.
        description: By default, from its docstring. A class inherits none.
        parameters: A JSON schema of the arguments. They are checked against it with jsonschema, and
            passed by name, unconverted. A `$ref` to another document is not fetched. By default the
            schema comes from the signature and the docstring, and pydantic validates and converts
            the arguments.
        timeout: Cancel a call after so many seconds, with `ToolTimeoutError`. Time spent waiting
            for a slow reader does not count. A plain function cannot have a timeout, because
            nothing can stop a thread.

    Raises:
        ValueError: The function has no name and none is given, or it is plain and has a timeout.
        ImportError: The extra is not installed.
    """

    def __init__(
        self,
        function: Callable[..., Any] | _LangChainTool,
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        try:
            from anabranch._tools import schema
        except ModuleNotFoundError as error:
            raise ImportError(
                f"Tools need {error.name}. Install it with: pip install 'anabranch[tools]'"
            ) from error
        adapted = LangChainTool(function) if _is_langchain_tool(function) else None
        if adapted is not None:
            function, name = adapted.function, name or adapted.tool.name
            description = adapted.tool.description if description is None else description
        if not callable(function):
            raise TypeError(f"A tool is a function or a Tool, not {function!r:.80}.")
        target, bound = _without_partials(function)
        self.function: Callable[..., Any] = function
        """The function that a call runs."""
        self.name: str = name or getattr(target, "__name__", "")
        """The name by which the model calls it."""
        if not name and not self.name.isidentifier():
            raise ValueError(f"{function!r:.80} has no name. Give one: Tool(function, name=...).")
        docstring = _docstring(target)
        self.description = schema.description_in(docstring) if description is None else description
        """What the model is told about it."""
        self._takes_runtime = _runtime_parameters(function) - bound
        hidden = {*bound, *self._takes_runtime, *(adapted.injected if adapted else ())}
        self._arguments: schema.Arguments
        if parameters is not None:
            self._arguments = schema.FromJsonSchema(self.name, parameters, hidden)
        elif adapted is not None:
            self._arguments = adapted.arguments(self.name, hidden)
        else:
            self._arguments = schema.FromSignature(self.name, function, docstring, hidden)
        self.parameters = self._arguments.schema
        """A JSON schema of the arguments."""
        self._is_async = is_async(function)
        check_timeout(timeout, f"the tool {self.name!r}")
        if timeout is not None and not self._is_async:
            raise ValueError(
                f"The tool {self.name!r} has a timeout, but is a plain function, which nothing can "
                "stop. Make it async, or give the timeout to the call that it makes."
            )
        self.timeout = timeout
        """The seconds that a call may take, or None."""

    @classmethod
    def of(cls, tool: ToolLike) -> Tool:
        """Return `tool` if it is a `Tool`, and otherwise make one from it."""
        return tool if isinstance(tool, Tool) else cls(tool)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def is_async(function: Callable[..., Any]) -> bool:
    target, _ = _without_partials(function)
    return any(
        inspect.iscoroutinefunction(code) or inspect.isasyncgenfunction(code)
        for code in (target, type(target).__call__)
    )


def _without_partials(function: Callable[..., Any]) -> tuple[Callable[..., Any], set[str]]:
    """The function itself, and the keywords that are fixed."""
    bound = set[str]()
    while isinstance(function, partial):
        bound.update(function.keywords)
        function = function.func
    return function, bound


def _is_langchain_tool(value: object) -> bool:
    module = sys.modules.get("langchain_core.tools.base")  # loaded if this is one
    return module is not None and isinstance(value, module.BaseTool)


def _docstring(target: Any) -> str:
    """A class has only what its author wrote: not a base's text, nor a dataclass's signature."""
    if not isinstance(target, type):
        return inspect.getdoc(target) or ""
    text = inspect.cleandoc(target.__doc__ or "")
    return "" if is_dataclass(target) and text.startswith(f"{target.__name__}(") else text


def _runtime_parameters(function: Callable[..., Any]) -> set[str]:
    """Those annotated as a runtime, and one named `runtime` that has no annotation."""
    found = set()
    for name, parameter in signature_of(function).parameters.items():
        hint = resolve(parameter.annotation, function)
        is_bare = name == "runtime" and hint is parameter.empty
        if is_bare or class_named(hint, "ToolRuntime") or class_named(hint, "Runtime") is Runtime:
            found.add(name)
    return found
