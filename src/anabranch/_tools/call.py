"""One tool call, from the model's request to the message that answers it."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

from anabranch._emitting.context import TaskContext
from anabranch._emitting.tool_call import ToolCallContext, current_call
from anabranch._emitting.writer import StreamWriter
from anabranch._protocol.errors import RunAborted, ToolError
from anabranch._protocol.history import IN_DOUBT, Exchange
from anabranch._protocol.interrupts import Ledger, interrupts_in
from anabranch._tools.attempt import Attempt, find, is_stop
from anabranch._tools.hook import Hook, HookedCall, ToolCallRequest
from anabranch._tools.result import Answer, described
from anabranch._tools.runtime import ToolRuntime
from anabranch._tools.tool import Tool


class Setting(NamedTuple):
    """What the calls of one run of a `ToolNode` share."""

    task: TaskContext
    state: Any
    tools: Mapping[str, Tool]
    hook: Hook | None


async def answer_once(setting: Setting, exchange: Exchange, ledger: Ledger | None) -> Answer:
    """On a stored thread, a call that has finished is not made again when its node reruns.

    An `Exception` becomes an error result. Anything else passes, and leaves the call open.
    """
    task, call = setting.task, exchange.call
    if ledger is not None:
        if "result" in (noted := ledger.recall()):
            return Answer(noted["result"], noted.get("commands", []))
        if "lost" in noted:
            return await _lost(task, exchange, ledger)
        if (setting.hook or call["name"] in setting.tools) and not exchange.flaw:
            await ledger.note_start()
    context = ToolCallContext(task, call["id"], ledger)
    # Copied, so that no transformer can edit the call in the state.
    context.start(call["name"], deepcopy(call["args"]) if "tools" in task.graph.sink.modes else {})
    attempt = Attempt(context, call)
    token = current_call.set(context)
    try:
        answer = await _answer(setting, exchange, context, attempt)
    except BaseException as error:
        if is_stop(error, context):
            if ledger is not None and (late := attempt.late_answer()):
                await _end(context, late)
            else:
                context.cancel()
        elif isinstance(error, Exception):
            return await _end(context, Answer(exchange.error(described(error)), []), error)
        elif ledger is not None and interrupts_in(error) is not None:
            await ledger.note_pause(())
        raise
    finally:
        current_call.reset(token)
    if (message := answer.message).status == "error":  # returned, so a client may read it
        marked = replace(message, metadata={"from_exception": False, **message.metadata})
        answer = answer._replace(message=marked)
    return await _end(context, answer)


async def _answer(
    setting: Setting, exchange: Exchange, context: ToolCallContext, attempt: Attempt
) -> Answer:
    (task, state, tools, hook), call = setting, exchange.call
    graph = task.graph
    runtime = ToolRuntime(graph.dependencies, StreamWriter(task), state, call["id"], graph.config)
    if hook is not None and not exchange.flaw:
        copied: Any = deepcopy(dict(call))
        request = ToolCallRequest(copied, tools.get(call["name"]), runtime)
        return await HookedCall(context, call, tools).run(hook, request)
    tool = find(tools, call["name"])
    if flaw := exchange.flaw:
        raise ValueError(flaw)
    return await attempt.run(tool, call["args"], runtime)


async def _lost(task: TaskContext, exchange: Exchange, ledger: Ledger) -> Answer:
    """A call that was under way when its process died is reported, not repeated."""
    context = ToolCallContext(task, exchange.call["id"], ledger)
    context.start(exchange.call["name"], deepcopy(exchange.call["args"]))
    return await _end(context, Answer(exchange.error(IN_DOUBT), []), RunAborted(IN_DOUBT))


async def _end(context: ToolCallContext, answer: Answer, error: Exception | None = None) -> Answer:
    """Stored before it is shown: a result that someone has seen is never lost."""
    message, commands = answer
    try:
        if context.ledger is not None:
            await context.ledger.note(
                result=message, **({"commands": commands} if commands else {})
            )
    finally:
        if message.status == "error":
            raised = message.metadata.get("from_exception") is not False
            context.fail(ToolError(message.text) if error is None else error, raised=raised)
        else:
            context.finish(message)
    return answer
