"""The node that answers a model's tool calls, and the router that leads to it."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from anyio import CancelScope, create_task_group, get_cancelled_exc_class

from anabranch._emitting.context import require_task
from anabranch._protocol.commands import Command
from anabranch._protocol.deadline import demand
from anabranch._protocol.errors import as_one
from anabranch._protocol.history import Exchange, last_reply_at, open_calls
from anabranch._protocol.interrupts import Interrupt, Ledger, Paused, interrupts_in
from anabranch._protocol.messages import to_message
from anabranch._tools.call import Setting, answer_once
from anabranch._tools.hook import Hook
from anabranch._tools.result import Answer
from anabranch._tools.tool import Tool, ToolLike


class ToolNode:
    """A node that runs the unanswered tool calls of the last reply, and adds a result for each.

    The calls run concurrently, up to the config's `max_concurrency`, and plain tools run in
    threads. The results are `tool` messages, in the order of `tool_calls` and then of
    `invalid_tool_calls`. A call that fails gets a result with `status="error"`, and the run goes
    on.

    ```python
    builder.add_node(ToolNode([forecast]))
    builder.add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    ```

    Args:
        tools: Functions, `Tool`s or LangChain tools.
        name: The node's name, if `add_node` is given none.
        messages_key: The state key that holds the chat.
        wrap_tool_call: A function `hook(request, execute)` that is called in place of each tool,
            and returns what a tool could. `request` is a `ToolCallRequest`. `execute(request)`
            checks the arguments, runs the tool, and gives its `Message` or raises its exception. An
            async hook awaits `execute`. A plain hook runs in a thread, and just calls it.

    Raises:
        ValueError: Two tools have the same name.
    """

    def __init__(
        self,
        tools: Iterable[ToolLike],
        *,
        name: str = "tools",
        messages_key: str = "messages",
        wrap_tool_call: Hook | None = None,
    ) -> None:
        if not (wrap_tool_call is None or callable(wrap_tool_call)):
            raise TypeError(f"wrap_tool_call is a function, not {wrap_tool_call!r:.80}.")
        self._hook = wrap_tool_call
        if not isinstance(tools, Iterable) or hasattr(tools, "tool_call_schema"):
            raise TypeError(f"ToolNode takes a list of tools, not {tools!r:.80}.")
        self.tools = [Tool.of(tool) for tool in tools]
        """Its tools, each as a `Tool`."""
        self.name = name
        """The node's default name."""
        self.messages_key = messages_key
        """The state key that holds the chat."""
        self._by_name: dict[str, Tool] = {}
        for tool in self.tools:
            if self._by_name.setdefault(tool.name, tool) is not tool:
                raise ValueError(
                    f"Two tools are named {tool.name!r}. Rename one: Tool(function, name=...)."
                )

    async def __call__(self, state: Any) -> Any:
        task = require_task("A ToolNode")
        calls = _due_calls(_chat_in(state, self.messages_key), task.ledger)
        answers = await self._answer_all(Setting(task, state, self._by_name, self._hook), calls)
        update = {self.messages_key: [answer.message for answer in answers]}
        commands = [command for answer in answers for command in answer.commands]
        return [Command(update=update), *commands] if commands else update

    async def _answer_all(self, setting: Setting, calls: list[Exchange]) -> list[Answer]:
        task = setting.task
        results: dict[int, Answer] = {}
        asked: dict[int, tuple[Interrupt, ...]] = {}
        escaped: list[BaseException] = []
        queue = enumerate(calls)
        task.alone &= len(calls) == 1
        ledgers = [task.ledger and task.ledger.next_call(each.call) for each in calls]
        limit = task.graph.config.get("max_concurrency") or len(calls)

        async def answer(position: int, each: Exchange) -> Answer:
            if task.ledger is not None:
                return await answer_once(setting, each, ledgers[position])
            name = f"{each.reply.id} {position} {each.call}"
            found: Answer | None
            attempt, found = task.answers.get(name, (task.attempt, None))
            if found is None or attempt == task.attempt:
                task.answers[name] = task.attempt, (found := await answer_once(setting, each, None))
            return found

        async def work(own: Iterable[tuple[int, Exchange]], siblings: CancelScope) -> None:
            try:
                for position, call in own:
                    await demand(task.graph.sink)
                    try:
                        results[position] = await answer(position, call)
                    except BaseException as error:
                        if (interrupts := interrupts_in(error)) is None:
                            raise
                        asked[position] = interrupts  # its siblings go on
            except get_cancelled_exc_class():
                raise
            except BaseException as error:  # kept, so that the group does not wrap it
                escaped.append(error)
                siblings.cancel()

        async with create_task_group() as group:
            for _ in range(min(limit, len(calls))):
                # With no limit, each call gets a task, and so a context, of its own.
                own = queue if limit < len(calls) else [next(queue)]
                group.create_task(work(own, group.cancel_scope))
        if escaped:
            raise as_one(escaped)
        if asked:
            raise Paused(tuple(item for position in sorted(asked) for item in asked[position]))
        if len(results) < len(calls):
            raise RuntimeError(f"A tool of {task.node!r} raised a cancellation of its own.")
        return [results[position] for position in range(len(calls))]


def tools_condition(state: Any, messages_key: str = "messages") -> Literal["tools", "__end__"]:
    """A router: go to the node `tools` if the last message has calls, and otherwise to `END`.

    Invalid calls count, so that the model is told what was wrong. A reply that its provider paused
    goes to `tools` too, and so back to the model, which goes on.

    Args:
        state: The graph's state, or a list of messages.
        messages_key: The state key that holds the chat.

    Raises:
        ValueError: The state has no messages.
    """
    last = to_message(_chat_in(state, messages_key)[-1])
    goes_on = last.normalized_finish_reason == "paused" or open_calls([last])
    return "tools" if goes_on else "__end__"


def _due_calls(chat: list[Any], ledger: Ledger | None) -> list[Exchange]:
    """A person's message after the reply passes its calls over, unless they are under way."""
    tail = [to_message(message) for message in chat[last_reply_at(chat) :]]
    calls = open_calls(tail)
    if all(message.role == "tool" for message in tail[1:]):
        return calls
    return calls if ledger and any(ledger.stored_call(c.call).recall() for c in calls) else []


def _chat_in(state: Any, key: str) -> list[Any]:
    if isinstance(state, list):
        messages: Any = state
    else:
        messages = state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)
    if not messages:
        raise ValueError(f"The state has no messages under {key!r} to find tool calls in.")
    return messages if isinstance(messages, list) else list(messages)
