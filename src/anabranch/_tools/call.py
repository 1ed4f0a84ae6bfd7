"""One tool call, from the model's request to the message that answers it."""

from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import aclosing, closing
from copy import deepcopy
from inspect import isasyncgen, isawaitable, isgenerator
from typing import Any

from anyio import get_cancelled_exc_class, get_current_task
from anyio.lowlevel import checkpoint_if_cancelled

from anabranch._emitting.context import TaskContext
from anabranch._emitting.tool_call import ToolCallContext, ToolWriter, current_call
from anabranch._protocol.errors import RunAborted
from anabranch._protocol.interrupts import Ledger, failures_first
from anabranch._protocol.messages import Message
from anabranch._tools.tool import Tool


async def answer_once(
    task: TaskContext, tools: Mapping[str, Tool], call: Mapping[str, Any], position: int
) -> Message:
    """On a stored thread, a call that has finished is not made again when its node reruns."""
    if task.ledger is None:
        return await _answer(task, tools, call, None)
    # By its arguments too: a call that was edited meanwhile is a new one, and asks again.
    ledger = task.ledger.branch([position, call["id"], call["name"], call["args"]])
    message: Message | None = ledger.recall().get("result")
    if message is None:
        message = await _answer(task, tools, call, ledger)
        await ledger.note(result=message)
    return message


async def _answer(
    task: TaskContext, tools: Mapping[str, Tool], call: Mapping[str, Any], ledger: Ledger | None
) -> Message:
    """An `Exception` becomes an error result. Anything else passes, and leaves the call open."""
    context = ToolCallContext(task, call["id"], ledger)
    # Copied, so that no transformer can edit the call in the state.
    context.start(call["name"], deepcopy(call["args"]) if "tools" in task.graph.sink.modes else {})
    fields = {"tool_call_id": call["id"], "name": call["name"]}
    token = current_call.set(context)
    try:
        content = _content(await _run(context, _find(tools, call), call["args"]))
    except get_cancelled_exc_class():
        context.cancel()
        raise
    except Exception as error:
        if isinstance(error, RunAborted) and task.graph.stop_reason() is not None:
            context.cancel()
            raise
        context.fail(error)
        return Message("tool", _described(error), status="error", **fields)
    finally:
        current_call.reset(token)
    message = Message("tool", content, status="success", **fields)
    context.finish(message)
    return message


def _find(tools: Mapping[str, Tool], call: Mapping[str, Any]) -> Tool:
    if call["name"] not in tools:
        raise LookupError(f"There is no tool {call['name']!r}. Choose from: {', '.join(tools)}.")
    if not isinstance(call["args"], dict):
        raise ValueError(call.get("error") or "The arguments are not a JSON object.")
    return tools[call["name"]]


async def _run(context: ToolCallContext, tool: Tool, args: dict[str, Any]) -> Any:
    arguments = tool._signature.validate(args)
    writer = ToolWriter(context)
    if context.ledger is not None and tool._is_async:
        context.ledger.owner = get_current_task().id

    def call() -> Any:
        result = tool.function(**arguments)
        return _drain(result, writer) if isgenerator(result) else result

    try:
        result = call() if tool._is_async else await context.task.run_blocking(call)
        if isasyncgen(result):
            return await _adrain(result, writer)
        return await result if isawaitable(result) else result
    except BaseExceptionGroup as group:
        error = _unwrapped(failures_first(group))
        raise error from error.__cause__
    except RunAborted:
        await checkpoint_if_cancelled()  # this is how a cancelled thread unwinds
        raise


def _unwrapped(error: BaseException) -> BaseException:
    """A task group in a tool wraps even a lone failure."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def _described(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):  # its own text names no cause
        return "\n".join(map(_described, error.exceptions))
    return f"{type(error).__name__}: {error}"


def _drain(generator: Generator[Any, Any, Any], writer: ToolWriter) -> Any:
    deltas: list[Any] = []
    with closing(generator):
        while True:
            try:
                deltas.append(next(generator))
            except StopIteration as stop:
                return _whole(deltas) if stop.value is None else stop.value
            writer(deltas[-1])


async def _adrain(generator: AsyncGenerator[Any, Any], writer: ToolWriter) -> Any:
    deltas = []
    async with aclosing(generator):
        async for delta in generator:
            deltas.append(delta)
            await writer.send(delta)
    return _whole(deltas)


def _whole(deltas: list[Any]) -> Any:
    return "".join(deltas) if all(isinstance(delta, str) for delta in deltas) else deltas


def _content(result: Any) -> str | list[dict[str, Any]]:
    from anabranch._tools.schema import to_json  # a Tool exists, so the extra does

    # By name, as tools do not import the engine. As JSON, a Command would be silently ignored.
    if type(result).__module__ == "anabranch._engine.commands":
        raise TypeError(f"A tool cannot return a {type(result).__name__}. Return it from a node.")
    if isinstance(result, Message):
        return result.content
    return result if isinstance(result, str) else to_json(result)
