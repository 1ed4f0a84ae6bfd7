"""A function, with what a model needs to know to call it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any


class Tool:
    """The name, description and parameters come from the function's signature and docstring."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
    ) -> None:
        try:
            from anabranch._tools.schema import Signature
        except ModuleNotFoundError as error:
            raise ImportError(
                f"Tools need {error.name}. Install it with: pip install 'anabranch[tools]'"
            ) from error
        if not callable(function):
            raise TypeError(f"A tool is a function or a Tool, not {function!r:.80}.")
        target, bound = function, set[str]()
        while isinstance(target, partial):
            bound.update(target.keywords)
            target = target.func
        self.function = function
        self.name: str = name or getattr(target, "__name__", "")
        if not name and not self.name.isidentifier():
            raise ValueError(f"{function!r:.80} has no name. Give one: Tool(function, name=...).")
        self._signature = Signature(self.name, function, inspect.getdoc(target) or "", bound)
        self.description = self._signature.description if description is None else description
        self.parameters = self._signature.schema
        """A JSON schema of the arguments."""
        self._is_async = any(
            inspect.iscoroutinefunction(code) or inspect.isasyncgenfunction(code)
            for code in (target, type(target).__call__)
        )

    @classmethod
    def of(cls, tool: Tool | Callable[..., Any]) -> Tool:
        return tool if isinstance(tool, Tool) else cls(tool)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"
