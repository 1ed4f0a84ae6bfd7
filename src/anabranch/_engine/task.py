"""One run of one node: call it, retry it, read its result, and ask its routers."""

from collections.abc import Awaitable, Mapping, Sequence
from functools import partial
from inspect import isawaitable
from typing import Any
lazy from concurrent.futures import Future

from anyio import sleep
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from anabranch._emitting.context import GraphContext, TaskContext, current_task, shared_loop_threads
from anabranch._engine.actions import Action
from anabranch._engine.add_messages import messages_in, read_messages
from anabranch._engine.blueprint import Blueprint, Node, Router
from anabranch._engine.debug import emit_debug
from anabranch._engine.schema import Schema
from anabranch._engine.state import State
from anabranch._protocol.commands import START, Command, Overwrite, Send, Writes
from anabranch._protocol.deadline import time_limit
from anabranch._protocol.errors import ErrorText, InvalidGraphError, NodeTimeoutError, RunAborted
from anabranch._protocol.interrupts import Interrupt, failures_first, interrupts_in
from anabranch._protocol.snapshot import detach, snapshot
lazy from anabranch._emitting.reply import emit_whole
lazy from anabranch._emitting.runtime import runtime_of
lazy from anabranch._emitting.workers import settle

type _Decision = tuple[Mapping[str, Any], Sequence[Any]]
"""A task's writes, and the answer of each of its routers that is plain."""


class Task(TaskContext):
    writes: Mapping[str, Any] | None = None
    """None until the task has succeeded."""
    goto: Sequence[str | Send] = ()
    commanded = False
    """Whether a `Command` chose some of `goto`."""
    interrupts: tuple[Interrupt, ...] | None = None
    """Set if the task has paused. A breakpoint below it asks nothing."""
    preview: dict[str, Any] | None = None
    """The state with this task's writes, if its routers needed that."""
    late_result: Sequence[Any] = ()
    """Holds what a plain node returned after it was cancelled, as nothing stops a thread."""
    for_parent: Sequence[Command[Any]] = ()
    """Those of its commands that are for the parent graph."""
    effect: Mapping[str, Any] | None = None
    """What the graph that is its node has handed back."""
    blueprint: Blueprint
    """That of its graph, while it runs."""
    _decided: Future[_Decision] | None = None

    def __init__(
        self, graph: GraphContext, spec: Node, send: Send | None, step: int, position: int
    ) -> None:
        TaskContext.__init__(self, graph, spec.name, step, position)
        self.spec = spec
        self.send = send

    async def run(self, blueprint: Blueprint, state: State) -> None:
        self.blueprint, sink = blueprint, self.graph.sink
        tracked = "tasks" in sink.modes or "debug" in sink.modes
        if tracked:
            self._emit_start(state)
        token = current_task.set(self)
        try:
            while True:
                try:
                    result = await self._call(blueprint, state)
                    break
                except self.graph.token.backend_class.cancelled_exception_class() as stray:
                    await self._back_off(await self._as_failure(stray))
                except (Exception, BaseExceptionGroup) as error:
                    await self._back_off(failures_first(error))
            self.on_reply = None  # the replies that it returns whole are no drafts
            update = self.read_result(blueprint, result)
            self.flush()
            await self.accept(blueprint, state, update, result)
        except BaseException as error:
            if self.ledger is not None and (asked := interrupts_in(error)) is not None:
                self.interrupts = asked
                if tracked:
                    self._emit_end({}, None)
                return
            if tracked:
                cancelled = not isinstance(error, Exception)
                self._emit_end({}, ErrorText.of(error, "cancelled" if cancelled else None))
            raise
        finally:
            self.ended = True
            current_task.reset(token)
            self.flush()
        if "updates" in sink.modes:
            sink.emit("updates", {self.node: state.show(update) or None})
        if tracked:
            self._emit_end(snapshot(dict(update)), None)

    def read_result(self, blueprint: Blueprint, result: Any) -> Mapping[str, Any]:
        """The writes in what the node returned."""
        if type(result) is dict and not self.handed_up:
            return blueprint.read_update(self.spec, result)
        is_list = isinstance(result, list | tuple) and any(isinstance(r, Command) for r in result)
        parts = result if is_list else [result]
        commands = [part if isinstance(part, Command) else Command(update=part) for part in parts]
        self.for_parent = [command for command in commands if command.graph is not None]
        for command in self.for_parent:
            if command.graph != Command.PARENT or not self.graph.has_parent:
                raise InvalidGraphError(
                    f"Node {self.node!r} returned a Command with graph={command.graph!r}. Only "
                    "Command.PARENT is allowed, and only in a subgraph."
                )
        update = self._obey(blueprint, [command for command in commands if command.graph is None])
        if self.handed_up:  # a hand-off outranks what the node that called the subgraph then did
            handed = self._obey(blueprint, self.handed_up)
            update = blueprint.join_updates(self.spec, [update, handed], last_wins=True)
        return update

    def _obey(self, blueprint: Blueprint, commands: Sequence[Command[Any]]) -> Mapping[str, Any]:
        spec = self.spec
        if routes := [
            blueprint.read_route(spec, each.goto, None) for each in commands if each.goto
        ]:
            self.goto = [destination for route in routes for destination in route]
            self.commanded = bool(self.goto)
        updates = [blueprint.read_update(spec, command.update) for command in commands]
        return updates[0] if len(updates) == 1 else blueprint.join_updates(spec, updates)

    async def accept(
        self, blueprint: Blueprint, state: State, writes: Mapping[str, Any], result: Any
    ) -> None:
        """Take the `writes` that were read from `result`, and find where to go next."""
        if self._decided is not None:
            writes, routes = self._decided.result()
        elif self._routes_in_thread():
            decide = partial(self._decide, blueprint, state, writes, result)
            writes, routes = await self.run_blocking(decide)
        else:
            writes, routes = self._decide(blueprint, state, writes, result)
        if writes and not self.ended and "messages" in self.graph.sink.modes:
            self.show_messages(writes)
        for router, route in zip(self.spec.routers, routes, strict=False):
            if router.action.is_async:
                route = self._ask(router, result)
            if type(route) is not str and isawaitable(route):
                route = await route
            self.goto = [*self.goto, *blueprint.read_route(self.spec, route, router)]
        self.writes = writes

    def _decide(
        self, blueprint: Blueprint, state: State, writes: Mapping[str, Any], result: Any
    ) -> _Decision:
        """The part of `accept` that any thread can do."""
        for key in blueprint.message_keys:
            if key in writes:
                # Read here, once, so that a message has one id everywhere.
                writes = {**writes, key: self._read_messages(key, writes[key])}
        schema, routers = blueprint.state_schema, self.spec.routers
        if routers or (schema.validates and writes):
            self.preview = state.preview(self.node, writes)
        if self.preview is not None and writes:
            by = "the input" if self.node == START else f"the write of {self.node!r}"
            # A reduced key may come right with a sibling's write, so the step checks it.
            own = writes if self.alone else writes.keys() - blueprint.reducers.keys()
            schema.check(self.preview, own, by, whole=self.alone)
        if not routers or self.for_parent:
            return writes, ()
        return writes, [None if r.action.is_async else self._ask(r, result) for r in routers]

    def _ask(self, router: Router, result: Any) -> Any:
        action = router.action
        view = self._view(action, self.preview or {})
        if action.schema is None and type(view) is dict and isinstance(result, dict):
            view = {**result, **view}  # it also sees keys outside its node's schema
        return self._bind(action)(view)

    def _routes_in_thread(self) -> bool:
        """A plain router may block, which on the shared loop would stop every sync caller."""
        return self.graph.loop_thread in shared_loop_threads and not all(
            router.action.is_async for router in self.spec.routers
        )

    def _call(self, blueprint: Blueprint, state: State) -> Any:
        action = self.spec.action
        argument = self._view(action, state.values) if self.send is None else self.send.arg
        if action.is_async:
            call = self._bind(action)(argument)
            return call if self.spec.timeout is None else self._in_time(call, self.spec.timeout)
        return self._call_plain(blueprint, state, partial(self._bind(action), argument))

    async def _in_time(self, call: Awaitable[Any], seconds: float) -> Any:
        with time_limit(seconds):
            return await call
        raise NodeTimeoutError(f"Node {self.node!r} did not finish within {seconds:g} seconds.")

    async def _call_plain(self, blueprint: Blueprint, state: State, function: Any) -> Any:
        returned: list[Any] = []

        def call() -> None:
            returned.append(result := function())
            if self._routes_in_thread() and not isawaitable(result):  # saves a second crossing
                self._decided = Future()
                settle(
                    self._decided,
                    lambda: self._decide(
                        blueprint, state, self.read_result(blueprint, result), result
                    ),
                )

        try:
            await self.run_blocking(call)
        except BaseException:
            self.late_result = returned
            raise
        # A lambda around an async function looks plain.
        return await returned[0] if isawaitable(returned[0]) else returned[0]

    def _view(self, action: Action, values: dict[str, Any]) -> Any:
        """The state as `action` takes it."""
        schema = self._schema(action)
        view = schema.pick(values)
        return view if schema.build is None else schema.build(**view)

    def _schema(self, action: Action) -> Schema:
        schema = action.schema or self.spec.action.schema
        assert schema is not None  # every node has one
        return schema

    def _bind(self, action: Action) -> Any:
        if not action.extras:
            return action.function
        runtime = runtime_of(self)
        extras = {"config": self.graph.config, "writer": runtime.stream_writer, "runtime": runtime}
        return partial(action.function, **{name: extras[name] for name in action.extras})

    async def _as_failure(self, cancelled: BaseException) -> Exception:
        """Raise a cancellation that is the run's. On asyncio, code can also meet one of its own."""
        try:
            # When a loop cancels all its tasks, the run's own cancellation is a turn or two behind.
            for _ in range(3):
                await checkpoint()
        except BaseException:
            raise cancelled from cancelled.__cause__
        failure = RuntimeError(f"Node {self.node!r} raised a cancellation of its own.")
        failure.__cause__ = cancelled
        return failure

    async def _back_off(self, error: BaseException) -> None:
        """Wait for the next attempt, or raise `error` if there is none."""
        if not isinstance(error, Exception):
            raise error
        if isinstance(error, RunAborted):
            # This is how a thread unwinds when its node is cancelled. It is no failure.
            await checkpoint_if_cancelled()
        policy = next((policy for policy in self.spec.retries if policy.covers(error)), None)
        if policy is None or self.attempt >= policy.max_attempts:
            raise error
        if (delay := policy.delay_after(self.attempt, error)) is None:
            raise error
        self.attempt += 1
        self.handed_up.clear()
        await sleep(delay)
        if self.ledger is not None:
            await self.ledger.restart()

    def _read_messages(self, key: str, update: Any) -> Any:
        if type(update) is Overwrite:
            return Overwrite(self._read_messages(key, update.value))
        if type(update) is Writes:
            return Writes(tuple(self._read_messages(key, item) for item in update.items))
        try:
            return read_messages(update)
        except (TypeError, ValueError) as error:
            error.add_note(f"In the write to {key!r} from {self.node!r}.")
            raise

    def show_messages(self, writes: Mapping[str, Any]) -> None:
        if self.node == START:
            mark_history(self.graph, writes)
            return
        for key, value in writes.items():
            for message in messages_in(value):
                if key not in self.graph.private_keys:
                    emit_whole(self, message)
                elif message.usage is not None and message.id not in self.graph.shown:
                    emit_whole(self, message, hidden=True)

    def _emit_start(self, state: State) -> None:
        if self.send is None:
            given = snapshot(self._schema(self.spec.action).pick(state.values))
            trigger = f"branch:to:{self.node}"
        else:
            given, trigger = snapshot(detach(self.send.arg)), "__pregel_push"
        start = {"id": self.id, "name": self.node, "input": given, "triggers": (trigger,)}
        self._report("task", start)

    def _emit_end(self, result: Mapping[str, Any], error: str | None) -> None:
        end: dict[str, Any] = {
            "id": self.id,
            "name": self.node,
            "error": error,
            "result": result,
            "interrupts": [{"value": i.value, "id": i.id} for i in self.interrupts or ()],
        }
        self._report("task_result", end)

    def _report(self, kind: str, payload: dict[str, Any]) -> None:
        self.flush()
        sink = self.graph.sink
        if "debug" in sink.modes:
            emit_debug(sink, kind, self.step, snapshot(payload))
        if "tasks" in sink.modes:
            sink.emit("tasks", payload)


def mark_history(graph: GraphContext, values: Mapping[str, Any]) -> None:
    """Note that the messages in `values` are no replies of this run."""
    shown = graph.shown
    for value in values.values():
        shown.update({m.id: True for m in messages_in(value) if m.role == "ai"} | shown)
