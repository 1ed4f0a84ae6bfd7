"""One tool call, from the model's request to the message that answers it."""

from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import aclosing, closing
from copy import deepcopy
from dataclasses import replace
from inspect import isasyncgen, isawaitable, isgenerator
from typing import Any, NamedTuple

from anyio import get_cancelled_exc_class, get_current_task
from anyio.lowlevel import checkpoint_if_cancelled

from anabranch._emitting.context import TaskContext
from anabranch._emitting.tool_call import ToolCallContext, ToolWriter, current_call
from anabranch._protocol.commands import Command, Send
from anabranch._protocol.errors import RunAborted
from anabranch._protocol.history import IN_DOUBT, Exchange
from anabranch._protocol.interrupts import Ledger, failures_first, interrupts_in
from anabranch._protocol.langchain import is_langchain
from anabranch._protocol.messages import Message, to_message
from anabranch._tools.tool import Tool


class Answer(NamedTuple):
    message: Message
    commands: list[Command[Any]]


async def answer_once(
    task: TaskContext, tools: Mapping[str, Tool], exchange: Exchange, ledger: Ledger | None
) -> Answer:
    """On a stored thread, a call that has finished is not made again when its node reruns.

    An `Exception` becomes an error result. Anything else passes, and leaves the call open.
    """
    call = exchange.call
    if ledger is not None:
        if "result" in (noted := ledger.recall()):
            return Answer(noted["result"], noted.get("commands", []))
        if "lost" in noted:
            return await _lost(task, exchange, ledger)
        if call["name"] in tools and not exchange.flaw:
            await ledger.note_start()
    context = ToolCallContext(task, call["id"], ledger)
    # Copied, so that no transformer can edit the call in the state.
    context.start(call["name"], deepcopy(call["args"]) if "tools" in task.graph.sink.modes else {})
    returned: list[Any] = []
    token = current_call.set(context)
    try:
        message = _result(
            context, call, await _run(context, _find(tools, exchange), call["args"], returned)
        )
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


async def _lost(task: TaskContext, exchange: Exchange, ledger: Ledger) -> Answer:
    """A call that was under way when its process died is reported, not repeated."""
    context = ToolCallContext(task, exchange.call["id"], ledger)
    context.start(exchange.call["name"], deepcopy(exchange.call["args"]))
    return await _end(context, exchange.error(IN_DOUBT), RunAborted(IN_DOUBT))


async def _stop(context: ToolCallContext, call: Mapping[str, Any], returned: list[Any]) -> None:
    """Nothing stops a thread, so a plain tool may have run to its end meanwhile."""
    try:
        message = (
            _result(context, call, returned[0]) if returned and context.ledger is not None else None
        )
    except Exception:
        message = None
    if message is None:
        context.cancel()
    else:
        await _end(context, message)


async def _end(
    context: ToolCallContext, message: Message, error: Exception | None = None
) -> Answer:
    """Stored before it is shown: a result that someone has seen is never lost."""
    commands = context.commands if error is None else []
    try:
        if context.ledger is not None:
            await context.ledger.note(
                result=message, **({"commands": commands} if commands else {})
            )
    finally:
        context.finish(message) if error is None else context.fail(error)
    return Answer(message, commands)


def _result(context: ToolCallContext, call: Mapping[str, Any], value: Any) -> Message:
    """The message that answers the call. A `Command` may carry it, and is kept beside it."""
    parts = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(part, Command) for part in parts):
        results = [part for part in parts if not isinstance(part, Command)]
        for command in [part for part in parts if isinstance(part, Command)]:
            own, rest = _split_result(command, call["id"])
            results += own
            context.commands.append(rest)
        value = results[0] if results else "Done."
    if is_langchain(value):
        value = to_message(value)
    if isinstance(value, Message) and value.role == "tool" and value.tool_call_id == call["id"]:
        return replace(value, name=value.name or call["name"], status=value.status or "success")
    content = _content(value)
    return Message("tool", content, status="success", tool_call_id=call["id"], name=call["name"])


def _split_result(command: Command[Any], call_id: str) -> tuple[list[Message], Command[Any]]:
    """The result that a command's update holds for the call, and the command without it."""
    if not isinstance(command.update, Mapping):
        return [], command
    for key, write in command.update.items():
        items = write if isinstance(write, list) else [write]
        for at, item in enumerate(items):
            named = (
                item.get("tool_call_id")
                if isinstance(item, Mapping)
                else getattr(item, "tool_call_id", None)
            )
            if named == call_id:
                result = to_message(item)
                # A parent may not share the chat. If it does, it knows the message by its id.
                rest = [*items[:at], *([result] if command.graph else []), *items[at + 1 :]]
                return [result], replace(command, update={**command.update, key: rest})
    return [], command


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

    if isinstance(result, Send):  # as JSON, it would be silently ignored
        raise TypeError("A tool cannot return a Send. Return Command(goto=Send(...)).")
    if isinstance(result, Message):
        return result.content
    return result if isinstance(result, str) else to_json(result)
