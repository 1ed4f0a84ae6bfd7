"""One run of one node: call it, retry it, read its result, and ask its routers."""

from collections.abc import Mapping, Sequence
from functools import partial
from inspect import isawaitable
from typing import Any

from anyio import sleep
from anyio.lowlevel import checkpoint_if_cancelled

from anabranch._emitting.context import GraphContext, TaskContext, current_task
from anabranch._emitting.reply import emit_whole
from anabranch._emitting.writer import StreamWriter
from anabranch._engine.add_messages import read_messages
from anabranch._engine.blueprint import Blueprint
from anabranch._engine.commands import START, Command, Send
from anabranch._engine.nodes import Action, Node
from anabranch._engine.state import State
from anabranch._protocol.errors import ErrorText, RunAborted
from anabranch._protocol.messages import Message
from anabranch._protocol.snapshot import detach, snapshot


class Task(TaskContext):
    writes: Mapping[str, Any] | None = None
    """None until the task has succeeded."""
    goto: Sequence[str | Send] = ()
    preview: dict[str, Any] | None = None
    """The state with this task's writes, if its routers needed that."""

    def __init__(
        self, graph: GraphContext, spec: Node, send: Send | None, task_id: str, step: int
    ) -> None:
        super().__init__(graph, spec.name, task_id, step)
        self.spec = spec
        self.send = send

    async def run(self, blueprint: Blueprint, state: State) -> None:
        sink = self.graph.sink
        tracked = "tasks" in sink.modes
        if tracked:
            self._emit_start(state)
        token = current_task.set(self)
        try:
            attempt = 1
            while True:
                try:
                    result = await self._call(state)
                    break
                except Exception as error:
                    await self._back_off(error, attempt)
                    attempt += 1
            if isinstance(result, Command):
                self.goto = blueprint.read_route(self.spec, result.goto, None)
                result = result.update
            update = blueprint.read_update(self.spec, result)
            self.flush()
            await self.accept(blueprint, state, update)
        except BaseException as error:
            if tracked:
                cancelled = not isinstance(error, Exception)
                self._emit_end({}, ErrorText.of(error, "cancelled" if cancelled else None))
            raise
        finally:
            self.ended = True
            current_task.reset(token)
            self.flush()
        if "updates" in sink.modes:
            sink.emit("updates", {self.node: snapshot(dict(update)) or None})
        if tracked:
            self._emit_end(snapshot(dict(update)), None)

    async def accept(self, blueprint: Blueprint, state: State, writes: Mapping[str, Any]) -> None:
        """Take `writes` as the task's result, and find where to go next."""
        for key in blueprint.message_keys:
            if key in writes:
                # Read here, once, so that a message has one id everywhere.
                writes = {**writes, key: self._read_messages(key, writes[key])}
        if writes and "messages" in self.graph.sink.modes:
            self._show_messages(writes)
        if self.spec.routers:
            values = self.preview = state.preview(self.node, writes)
            for router in self.spec.routers:
                action = router.action
                route = self._bind(action)(_view(action, values))
                if type(route) is not str and isawaitable(route):
                    route = await route
                self.goto = [*self.goto, *blueprint.read_route(self.spec, route, router)]
        self.writes = writes

    def _call(self, state: State) -> Any:
        action = self.spec.action
        argument = _view(action, state.values) if self.send is None else self.send.arg
        if action.is_async:
            return self._bind(action)(argument)
        return self._call_plain(partial(self._bind(action), argument))

    async def _call_plain(self, function: Any) -> Any:
        result = await self.run_blocking(function)
        # A lambda around an async function looks plain.
        return await result if isawaitable(result) else result

    def _bind(self, action: Action) -> Any:
        if not action.extras:
            return action.function
        extras = {"config": self.graph.config, "writer": StreamWriter(self)}
        return partial(action.function, **{name: extras[name] for name in action.extras})

    async def _back_off(self, error: Exception, attempt: int) -> None:
        """Wait for the next attempt, or raise `error` if there is none."""
        if isinstance(error, RunAborted):
            # This is how a thread unwinds when its node is cancelled. It is no failure.
            await checkpoint_if_cancelled()
        policy = next((policy for policy in self.spec.retries if policy.covers(error)), None)
        if policy is None or attempt >= policy.max_attempts:
            raise error
        await sleep(policy.delay_after(attempt))

    def _read_messages(self, key: str, update: Any) -> list[Any]:
        try:
            return read_messages(update)
        except (TypeError, ValueError) as error:
            error.add_note(f"In the write to {key!r} from {self.node!r}.")
            raise

    def _show_messages(self, writes: Mapping[str, Any]) -> None:
        for value in writes.values():
            if isinstance(value, list) and value and isinstance(value[-1], Message):
                messages = [item for item in value if isinstance(item, Message)]
            elif isinstance(value, Message):
                messages = [value]
            else:
                continue
            for message in messages:
                if self.node == START:  # history, not a reply of this run
                    self.graph.shown.setdefault(message.id, True)
                else:
                    emit_whole(self, message)

    def _emit_start(self, state: State) -> None:
        if self.send is None:
            given, trigger = snapshot(state.values), f"branch:to:{self.node}"
        else:
            given, trigger = snapshot(detach(self.send.arg)), "__pregel_push"
        start = {"id": self.id, "name": self.node, "input": given, "triggers": (trigger,)}
        self.graph.sink.emit("tasks", start)

    def _emit_end(self, result: Mapping[str, Any], error: str | None) -> None:
        end: dict[str, Any] = {
            "id": self.id,
            "name": self.node,
            "error": error,
            "result": result,
            "interrupts": [],
        }
        self.emit("tasks", end)


def _view(action: Action, values: dict[str, Any]) -> Any:
    """The state as `action` takes it."""
    schema = action.schema
    if schema is None:
        return values.copy()
    keys = schema.keys
    if values.keys() <= keys.keys():
        view = values.copy()
    else:
        view = {key: value for key, value in values.items() if key in keys}
    return view if schema.build is None else schema.build(**view)
