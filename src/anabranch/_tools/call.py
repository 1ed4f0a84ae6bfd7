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
from anabranch._protocol.history import Exchange
from anabranch._protocol.interrupts import Ledger, failures_first, interrupts_in
from anabranch._protocol.messages import Message
from anabranch._tools.tool import Tool


async def answer_once(
    task: TaskContext, tools: Mapping[str, Tool], exchange: Exchange, ledger: Ledger | None
) -> Message:
    """On a stored thread, a call that has finished is not made again when its node reruns.

    An `Exception` becomes an error result. Anything else passes, and leaves the call open.
    """
    call = exchange.call
    if ledger is not None:
        stored: Message | None = ledger.recall().get("result")
        if stored is not None:
            return stored
        if call["name"] in tools and not exchange.flaw:
            await ledger.note_start()
    context = ToolCallContext(task, call["id"], ledger)
    # Copied, so that no transformer can edit the call in the state.
    context.start(call["name"], deepcopy(call["args"]) if "tools" in task.graph.sink.modes else {})
    returned: list[Any] = []
    token = current_call.set(context)
    try:
        message = _result(call, await _run(context, _find(tools, exchange), call["args"], returned))
    except BaseException as error:
        aborted = isinstance(error, RunAborted) and task.graph.stop_reason() is not None
        if aborted or isinstance(error, get_cancelled_exc_class()):
            await _stop(context, call, returned)
        elif isinstance(error, Exception):
            return await _end(context, exchange.error(_described(error)), error)
        elif ledger is not None and interrupts_in(error) is not None:
            await ledger.note_pause(())
        raise
    finally:
        current_call.reset(token)
    return await _end(context, message)


async def _stop(context: ToolCallContext, call: Mapping[str, Any], returned: list[Any]) -> None:
    """Nothing stops a thread, so a plain tool may have run to its end meanwhile."""
    try:
        message = _result(call, returned[0]) if returned and context.ledger is not None else None
    except Exception:
        message = None
    if message is None:
        context.cancel()
    else:
        await _end(context, message)


async def _end(
    context: ToolCallContext, message: Message, error: Exception | None = None
) -> Message:
    """Stored before it is shown: a result that someone has seen is never lost."""
    try:
        if context.ledger is not None:
            await context.ledger.note(result=message)
    finally:
        context.finish(message) if error is None else context.fail(error)
    return message


def _result(call: Mapping[str, Any], value: Any) -> Message:
    content = _content(value)
    return Message("tool", content, status="success", tool_call_id=call["id"], name=call["name"])


def _find(tools: Mapping[str, Tool], exchange: Exchange) -> Tool:
    if (name := exchange.call["name"]) not in tools:
        raise LookupError(f"There is no tool {name!r}. Choose from: {', '.join(tools)}.")
    if flaw := exchange.flaw:
        raise ValueError(flaw)
    return tools[name]


async def _run(
    context: ToolCallContext, tool: Tool, args: dict[str, Any], returned: list[Any]
) -> Any:
    arguments = tool._signature.validate(args)
    writer = ToolWriter(context)
    if context.ledger is not None and tool._is_async:
        context.ledger.owner = get_current_task().id

    def call() -> Any:
        result = tool.function(**arguments)
        result = _drain(result, writer) if isgenerator(result) else result
        if not isasyncgen(result) and not isawaitable(result):
            returned.append(result)
        return result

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
