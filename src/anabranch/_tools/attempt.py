"""One run of a tool's function: check the arguments, call it in time, and stream what it yields."""

from collections.abc import AsyncGenerator, Awaitable, Generator, Iterator, Mapping
from contextlib import aclosing, closing, contextmanager, nullcontext
from inspect import isasyncgen, isawaitable, isgenerator
from typing import Any

from anyio import get_cancelled_exc_class, get_current_task
from anyio.lowlevel import checkpoint_if_cancelled

from anabranch._emitting.tool_call import ToolCallContext, ToolWriter
from anabranch._protocol.deadline import time_limit
from anabranch._protocol.errors import RunAborted, ToolTimeoutError
from anabranch._protocol.history import TIMED_OUT
from anabranch._protocol.interrupts import failures_first
from anabranch._tools.result import Answer, read_result
from anabranch._tools.runtime import ToolRuntime
from anabranch._tools.tool import Tool


class Attempt:
    """Answers `call`, which is as the model made it, whatever a hook has the attempt run."""

    def __init__(self, context: ToolCallContext, call: Mapping[str, Any]) -> None:
        self._context = context
        self._call = call
        self._returned: list[Any] = []

    async def run(self, tool: Tool, args: Any, runtime: ToolRuntime) -> Answer:
        arguments = tool._arguments.validate(args) | dict.fromkeys(tool._takes_runtime, runtime)
        if self._context.ledger is not None and tool._is_async:
            self._context.ledger.owner = get_current_task().id
        with ungrouped(), nullcontext() if tool.timeout is None else time_limit(tool.timeout):
            return self._answer(await unless_cancelled(self._result(tool, arguments)))
        raise ToolTimeoutError(TIMED_OUT)

    def late_answer(self) -> Answer | None:
        """Nothing stops a thread, so a plain tool may have run to its end meanwhile."""
        try:
            return self._answer(self._returned[0]) if self._returned else None
        except Exception:
            return None

    def _answer(self, value: Any) -> Answer:
        return read_result(self._call, value, self._context.commands)

    async def _result(self, tool: Tool, arguments: dict[str, Any]) -> Any:
        writer = ToolWriter(self._context)

        def call() -> Any:
            result = tool.function(**arguments)
            result = _drain(result, writer) if isgenerator(result) else result
            if not isasyncgen(result) and not isawaitable(result):
                self._returned.append(result)
            return result

        result = call() if tool._is_async else await self._context.task.run_blocking(call)
        if isasyncgen(result):
            return await _adrain(result, writer)
        return await result if isawaitable(result) else result


def find(tools: Mapping[str, Tool], name: str) -> Tool:
    if name not in tools:
        raise LookupError(f"There is no tool {name!r}. Choose from: {', '.join(tools)}.")
    return tools[name]


async def unless_cancelled[T](work: Awaitable[T]) -> T:
    """A thread that is cancelled unwinds with `RunAborted`, which is then no failure."""
    try:
        return await work
    except RunAborted:
        await checkpoint_if_cancelled()
        raise


def is_stop(error: BaseException, context: ToolCallContext) -> bool:
    """Whether this says only that the call was cancelled."""
    aborted = isinstance(error, RunAborted) and context.task.graph.stop_reason() is not None
    return aborted or isinstance(error, get_cancelled_exc_class())


@contextmanager
def ungrouped() -> Iterator[None]:
    """A task group in a tool wraps even a lone failure."""
    try:
        yield
    except BaseExceptionGroup as group:
        error = failures_first(group)
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__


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
