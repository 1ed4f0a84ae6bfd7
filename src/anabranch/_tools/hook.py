"""`wrap_tool_call`: the user's code around each call.

A hook runs again from its top when its node does, as after a question or a Stop. So the outcome of
each `execute` is stored, and the `execute` that has the same turn next time gives it back.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from inspect import isawaitable
from itertools import count
from typing import Any, Self, TypedDict, Unpack

from anyio import CapacityLimiter
from anyio.lowlevel import checkpoint_if_cancelled

from anabranch._emitting.tool_call import ToolCallContext
from anabranch._protocol.blocks import ToolCall
from anabranch._protocol.commands import Command
from anabranch._protocol.errors import ToolError, ToolTimeoutError
from anabranch._protocol.history import TIMED_OUT
from anabranch._protocol.interrupts import interrupts_in
from anabranch._protocol.messages import Message
from anabranch._tools.attempt import Attempt, find, is_stop, ungrouped, unless_cancelled
from anabranch._tools.result import Answer, described, read_result
from anabranch._tools.runtime import ToolRuntime
from anabranch._tools.tool import Tool, ToolLike, is_async
lazy from anabranch._emitting.workers import await_from_thread, run_in_thread

type Hook = (
    Callable[[ToolCallRequest, Callable[[ToolCallRequest], Awaitable[Message]]], Awaitable[Any]]
    | Callable[[ToolCallRequest, Callable[[ToolCallRequest], Message]], Any]
)


class _Overrides(TypedDict, total=False):
    tool_call: ToolCall
    tool: ToolLike
    state: Any


@dataclass(frozen=True, slots=True)
class ToolCallRequest:
    """A call that is about to be made, as `wrap_tool_call` gets it and passes it to `execute`."""

    tool_call: ToolCall
    """A copy of the model's call. Its `args` have not been checked yet."""
    tool: Tool | None
    """The tool to run. None if the node has no tool of that name."""
    runtime: ToolRuntime
    """What the tool gets as its `ToolRuntime`, with the run's `context`."""

    @property
    def state(self) -> Any:
        """The state that the `ToolNode` was given."""
        return self.runtime.state

    def override(self, **changes: Unpack[_Overrides]) -> Self:
        """Return a copy with another `tool_call`, `tool` or `state`, to pass to `execute`.

        A call with another name goes to the tool of that name. The chat and `call.input` keep the
        model's own arguments, so let the result say what was done.

        ```python
        request.override(tool_call={**request.tool_call, "args": {"amount": 40}})
        ```

        Raises:
            TypeError: A keyword is unknown, or `tool_call` lacks its `name` or `args`.
        """
        if unknown := changes.keys() - {"tool_call", "tool", "state"}:
            raise TypeError(f"override() takes tool_call, tool and state, not {min(unknown)!r}.")
        call = changes.get("tool_call", self.tool_call)
        if not (isinstance(call, Mapping) and {"name", "args"} <= call.keys()):
            raise TypeError("Give the whole call: tool_call={**request.tool_call, 'args': args}.")
        kept = self.tool if call["name"] == self.tool_call["name"] else None
        tool = Tool.of(changes["tool"]) if "tool" in changes else kept
        runtime = replace(self.runtime, state=changes.get("state", self.state))
        return replace(self, tool_call=call, tool=tool, runtime=runtime)


class HookedCall:
    """One call, made through a hook."""

    def __init__(
        self, context: ToolCallContext, call: Mapping[str, Any], tools: Mapping[str, Tool]
    ) -> None:
        self._context = context
        self._call = call
        self._tools = tools
        self._turns = count()
        self._commands: list[Command[Any]] = []
        """Those of the last attempt that returned. The hook sees only its message."""

    async def run(self, hook: Callable[..., Any], request: ToolCallRequest) -> Answer:
        call = partial(hook, request, self._execute)
        with ungrouped():
            result = call() if is_async(hook) else self._in_thread(call)
            while isawaitable(result):
                result = await unless_cancelled(result)
        if result is None:
            raise TypeError("wrap_tool_call returned nothing. Return what execute(request) gives.")
        return read_result(self._call, result, [*self._commands, *self._context.commands])

    async def _in_thread(self, call: Callable[[], Any]) -> Any:
        """Nothing stops a thread, so a plain hook may give its result after a Stop."""
        returned: list[Any] = []
        try:
            # A thread of its own: on the graph's, hooks could take all that their tools need.
            await run_in_thread(lambda: returned.append(call()), CapacityLimiter(1))
        except BaseException as error:
            if not (returned and self._keeps_late(error)):
                raise
        return returned[0]

    def _keeps_late(self, error: BaseException) -> bool:
        return self._context.ledger is not None and is_stop(error, self._context)

    def _execute(self, request: ToolCallRequest) -> Any:
        if not isinstance(request, ToolCallRequest):
            raise TypeError(f"execute() takes a ToolCallRequest, not {type(request).__name__}.")
        task, attempt = self._context.task, partial(self._once, next(self._turns), request)
        return attempt() if task.on_loop() else await_from_thread(task.graph.token, attempt)

    async def _once(self, turn: int, request: ToolCallRequest) -> Message:
        ledger = self._context.ledger
        stored = ledger.skip_attempt(turn) if ledger else None
        if stored is None:
            answer = await self._attempt(turn, request)
        elif "error" in stored:
            raise (ToolTimeoutError if stored["error"] == TIMED_OUT else ToolError)(stored["error"])
        else:
            answer = Answer(stored["result"], stored["commands"])
        self._commands = answer.commands
        return answer.message

    async def _attempt(self, turn: int, request: ToolCallRequest) -> Answer:
        context, call = self._context, request.tool_call
        tool = request.tool or find(self._tools, call["name"])
        attempt = Attempt(context, self._call)
        await checkpoint_if_cancelled()  # a hook that goes on after a Stop starts no more tools
        try:
            answer = await attempt.run(tool, call["args"], request.runtime)
        except BaseException as error:
            if context.ledger is not None and interrupts_in(error) is None:
                context.ledger.acted = True
            if self._keeps_late(error) and (late := attempt.late_answer()):
                answer = late  # for the hook, which may have to redact it
            else:
                if isinstance(error, Exception) and not is_stop(error, context):
                    await self._note(turn, error=described(error))
                raise
        finally:
            context.commands.clear()  # what its subgraphs handed up is in its answer
        await self._note(turn, result=answer.message, commands=answer.commands)
        return answer

    async def _note(self, turn: int, **outcome: Any) -> None:
        if self._context.ledger is not None:
            await self._context.ledger.note_attempt(turn, outcome)
