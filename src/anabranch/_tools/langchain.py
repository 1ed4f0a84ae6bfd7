"""A LangChain tool as a function. LangChain still makes the call, so its callbacks and error
handlers apply. This is loaded only once such a tool is met.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from anyio import CapacityLimiter, get_cancelled_exc_class
from anyio.lowlevel import current_token
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.tools import BaseTool
from langchain_core.tools.base import get_all_basemodel_annotations
from langchain_core.utils.function_calling import convert_to_openai_function
from pydantic import ValidationError

from anabranch._emitting.workers import await_from_thread, run_in_thread
from anabranch._protocol.commands import Command, Overwrite, Send
from anabranch._protocol.hints import resolve, signature_of
from anabranch._protocol.messages import Message
from anabranch._tools.runtime import ToolRuntime, class_named
from anabranch._tools.schema import Arguments, FromJsonSchema, invalid, problems_in

_MISSING = sentinel("_MISSING")


@dataclass
class _Kept(ToolOutputMixin):
    """Carries a result of one of our types through LangChain, which would make it text."""

    value: Any


class LangChainTool:
    """`function` takes the model's arguments, and adds the `injected` ones."""

    def __init__(self, tool: Any) -> None:
        self.tool = tool
        self.injected = {
            name: hint
            for name, hint in _hints(tool).items()
            if class_named(hint, "InjectedToolArg", "ToolRuntime")
        }
        has_own_arun = type(tool)._arun is not BaseTool._arun
        is_async = getattr(tool, "coroutine", has_own_arun)
        self.function: Any = partial(_ainvoke if is_async else _invoke, self)

    def arguments(self, name: str, hidden: Collection[str]) -> Arguments:
        """LangChain checks arguments against a class, but not against a JSON schema."""
        if isinstance(self.tool.args_schema, dict):
            return FromJsonSchema(name, self.tool.args_schema, hidden)
        schema = convert_to_openai_function(self.tool)["parameters"]
        for key in hidden:
            schema["properties"].pop(key, None)
        if "required" in schema:
            schema["required"] = [key for key in schema["required"] if key not in hidden]
        return Arguments(name, schema, hidden)

    def input(self, runtime: ToolRuntime, args: dict[str, Any]) -> dict[str, Any]:
        for name, hint in self.injected.items():
            if (value := _injected(name, hint, runtime)) is not _MISSING:
                args[name] = value
        call_id = runtime.tool_call_id
        return {"type": "tool_call", "id": call_id, "name": self.tool.name, "args": args}

    @contextmanager
    def plain_errors(self) -> Iterator[None]:
        """Pydantic's text quotes all the arguments, and a model must not read the injected ones."""
        try:
            yield
        except ValidationError as error:
            if error.title != self.tool.get_input_schema().__pydantic_validator__.title:
                raise  # it is from the tool's own code
            for each in error.errors():
                if each["type"] == "missing" and (name := each["loc"][0]) in self.injected:
                    raise LookupError(
                        f"The tool {self.tool.name!r} needs {name!r}, which the run does not have. "
                        "Give the run's context a field of that name."
                    ) from None
            raise invalid(self.tool.name, problems_in(error)) from None


# The runtime's name is one that no tool would give to an argument.
def _invoke(adapted: LangChainTool, /, *, _runtime_: ToolRuntime, **args: Any) -> Any:
    tool = adapted.tool

    @wraps(tool._run)
    def run(*args: Any, **kwargs: Any) -> Any:
        return _kept(tool, tool._run(*args, **kwargs))

    given = adapted.input(_runtime_, args), _config(_runtime_)
    with adapted.plain_errors():
        return _ours(_with_method(tool, "_run", run).invoke(*given))


async def _ainvoke(adapted: LangChainTool, /, *, _runtime_: ToolRuntime, **args: Any) -> Any:
    tool, token = adapted.tool, current_token()

    @wraps(tool._arun)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        return _kept(tool, await tool._arun(*args, **kwargs))

    @wraps(tool._arun)
    def run(*args: Any, **kwargs: Any) -> Any:
        return await_from_thread(token, partial(arun, *args, **kwargs))

    given = adapted.input(_runtime_, args), _config(_runtime_)
    with adapted.plain_errors():
        if not get_cancelled_exc_class().__module__.startswith("trio"):
            return _ours(await _with_method(tool, "_arun", arun).ainvoke(*given))
        # `ainvoke` needs asyncio. So `invoke` runs in a thread, and waits for the tool here.
        invoke = partial(_with_method(tool, "_run", run).invoke, *given)
        return _ours(await run_in_thread(invoke, CapacityLimiter(1)))


def _with_method(tool: Any, name: str, method: Callable[..., Any]) -> Any:
    """A copy with another `_run` or `_arun`, which are what each kind of tool implements."""
    copy = tool.model_copy()
    vars(copy)[name] = method
    return copy


def _kept(tool: Any, result: Any) -> Any:
    parts = result if isinstance(result, list | tuple) else [result]
    if not any(isinstance(part, Command | Message | Send) for part in parts):
        return result
    if tool.response_format == "content":
        return _Kept(result)
    return (_Kept(parts[0]), *parts[1:]) if isinstance(parts[0], Command | Message) else result


def _config(runtime: ToolRuntime) -> dict[str, Any]:
    return {key: value for key, value in runtime.config.items() if value is not None}


def _hints(tool: Any) -> dict[str, Any]:
    """A marker can be on the function's parameter, or on the field of `args_schema`."""
    function = getattr(tool, "coroutine", None) or getattr(tool, "func", None) or tool._run
    parameters = signature_of(function).parameters
    hints = {name: resolve(each.annotation, function) for name, each in parameters.items()}
    if isinstance(tool.args_schema, type):
        for name, hint in get_all_basemodel_annotations(tool.args_schema).items():
            hints[name] = hint if class_named(hint, "InjectedToolArg") else hints.get(name, hint)
    return hints


def _injected(name: str, hint: Any, runtime: ToolRuntime) -> Any:
    if class_named(hint, "InjectedToolCallId"):
        return runtime.tool_call_id
    if marker := class_named(hint, "InjectedState"):
        key = getattr(marker, "field", None)
        return _field(runtime.state, key) if key else runtime.state
    if (cls := class_named(hint, "ToolRuntime")) is None:
        return _field(runtime.context, name)
    if not getattr(cls, "__module__", "").startswith("langgraph"):
        return runtime
    shared = ("state", "context", "config", "stream_writer", "tool_call_id")
    theirs = cls(**{key: getattr(runtime, key) for key in shared}, store=None)
    theirs.emit_output_delta = runtime.emit_output_delta
    return theirs


def _field(holder: Any, name: str) -> Any:
    if isinstance(holder, Mapping):
        return holder.get(name, _MISSING)
    return getattr(holder, name, _MISSING)


def _ours(value: Any) -> Any:
    """LangGraph's commands as ours. Its messages are read where results are."""
    theirs = sys.modules.get("langgraph.types")  # loaded if there is one
    if isinstance(value, _Kept):
        return value.value
    if theirs is None:
        return value
    match value:
        case list():
            return [*map(_ours, value)]
        case theirs.Send():
            return Send(value.node, value.arg)
        case theirs.Overwrite():
            return Overwrite(value.value)
        case theirs.Command(update=update, goto=goto):
            if isinstance(update, dict):
                update = {key: _ours(write) for key, write in update.items()}
            targets = list(goto) if isinstance(goto, tuple) else goto
            return Command(graph=value.graph, update=update, goto=_ours(targets))
    return value
