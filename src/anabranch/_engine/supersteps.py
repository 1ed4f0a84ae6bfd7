"""The superstep loop: run the due tasks, apply their writes, and find the next ones."""

from collections.abc import Awaitable, Iterator
from typing import Any
lazy import logging

from anyio import CancelScope, create_task_group
from anyio.lowlevel import checkpoint

from anabranch._emitting.context import GraphContext
from anabranch._engine.blueprint import Blueprint, Join
from anabranch._engine.effect import Effect
from anabranch._engine.schema import read_context
from anabranch._engine.state import State, in_turn
from anabranch._engine.task import Task
from anabranch._protocol.commands import START, Command, Send
from anabranch._protocol.control import RunControl
from anabranch._protocol.deadline import demand
from anabranch._protocol.errors import GraphRecursionError, as_one
from anabranch._protocol.sink import Outcome
from anabranch._protocol.snapshot import snapshot

DEFAULT_RECURSION_LIMIT = 10_000
_WAVE = 32


class Supersteps:
    def __init__(self, blueprint: Blueprint, context: GraphContext, *, output_only: bool) -> None:
        self._blueprint = blueprint
        self._context = context
        context.private_keys |= blueprint.private_keys
        self._state = State(blueprint.reducers, blueprint.public_keys if output_only else None)
        self._arrived: dict[Join, set[str]] = {}
        self._step = 0
        self.effect: Effect | None = None
        """Set for a graph that is a node."""
        self.for_parent: list[Command[Any]] = []
        """The commands with which it has handed off."""

    async def run(self, given: Any) -> Outcome:
        context = self._context
        self._read_context()
        limit = steps_left = context.config.get("recursion_limit", DEFAULT_RECURSION_LIMIT)
        tasks = await self._begin(given)
        while tasks:
            if not steps_left:
                raise GraphRecursionError(
                    f"The graph took {limit} steps and was still going, next to "
                    f"{tasks[0].node!r}. Give the loop a way to END, or allow more steps with "
                    "config={'recursion_limit': ...}."
                )
            steps_left -= 1
            await demand(context.sink)
            if context.caller is not None:
                context.check_wanted()
            if context.control is not None and self._drains(context.control):
                break
            if len(tasks) == 1 and tasks[0].writes is None:
                tasks[0].alone = True
                await self._run_task(tasks[0])
            else:
                await self._run_together([task for task in tasks if task.writes is None])
            tasks = await self._finish_step(tasks)
        return self._outcome()

    # A graph with a checkpointer extends these five.

    async def _begin(self, given: Any) -> list[Task]:
        return await self._finish_step([await self._enter(given)])

    def _run_task(self, task: Task) -> Awaitable[None]:
        return task.run(self._blueprint, self._state)

    async def _finish_step(self, done: list[Task]) -> list[Task]:
        self._apply(done)
        self._show_values(done)
        return self._plan(done)

    def _drains(self, control: RunControl) -> bool:
        """Whether to stop before the next step."""
        return False

    def _outcome(self) -> Outcome:
        return Outcome("completed", self._state.values)

    def _read_context(self) -> None:
        context = self._context
        context.dependencies = read_context(self._blueprint.context_schema, context.dependencies)

    async def _enter(self, given: Any) -> Task:
        """The input, as the result of a task that has just finished."""
        blueprint = self._blueprint
        entry = Task(self._context, blueprint.entry, None, self._step, 0)
        entry.alone = True
        writes = blueprint.read_input(given)
        if self._context.caller is None:  # a subgraph may share no key with its parent
            blueprint.check_input_used(given, writes)
        self._state.add_defaults(blueprint.state_schema, writes)
        await entry.accept(blueprint, self._state, writes, given)
        return entry

    async def _run_together(self, tasks: list[Task]) -> None:
        failures: list[BaseException] = []
        queue = iter(tasks)
        workers = min(len(tasks), self._context.config.get("max_concurrency") or len(tasks))
        try:
            async with create_task_group() as group:
                for started in range(workers):
                    if started and not started % _WAVE:
                        # Short tasks finish meanwhile, so a wide step holds less at once.
                        await checkpoint()
                    # With no limit, each task gets a worker, and so a context, of its own.
                    own = queue if workers < len(tasks) else iter([next(queue)])
                    group.create_task(self._work(own, failures, group.cancel_scope))
        finally:
            if failures:  # even if the step was cancelled too: a real error outranks that
                raise as_one(failures)
        for task in tasks:
            if task.writes is None and task.interrupts is None:
                raise RuntimeError(f"A router of {task.node!r} raised a cancellation of its own.")

    async def _work(
        self, tasks: Iterator[Task], failures: list[BaseException], step: CancelScope
    ) -> None:
        try:
            for task in tasks:
                if self._context.stop_reason() is not None or step.cancel_called:
                    await demand(self._context.sink)  # raises the cancellation
                await self._run_task(task)
        except self._context.token.backend_class.cancelled_exception_class():
            raise
        except BaseException as error:
            failures.append(error)
            step.cancel()
            self._context.failure = failures[0]

    def _apply(self, done: list[Task]) -> None:
        if len(done) == 1 and done[0].preview is not None:
            self._state.values = done[0].preview
        else:
            self._state.apply([(task.node, task.writes or {}) for task in done])
            schema = self._blueprint.state_schema
            if schema.validates and len(done) > 1:
                names = ", ".join(dict.fromkeys(repr(task.node) for task in done))
                written = {key for task in done for key in task.writes or ()}
                schema.check(self._state.values, written, f"the writes of {names}", whole=True)
        self._step += 1
        if self.effect is not None:
            if done[0].node == START:
                self.effect.start = snapshot(self._state.values)
            else:
                self.effect.record(in_turn([task.writes or {} for task in done]))
        if self._context.has_parent:
            self.for_parent += (command for task in done for command in task.for_parent)

    def _show_values(self, done: list[Task]) -> None:
        state, sink = self._state, self._context.sink
        if "values" in sink.modes:
            for task in done:
                if task.writes and state.is_visible(task.writes):
                    sink.emit("values", state.show(state.values), ())
                    return

    def _plan(self, done: list[Task], *, others_due: bool = False) -> list[Task]:
        """Nodes in the order of their names, then sends as given: writes apply in this order."""
        if self.for_parent:
            return []
        names: set[str] = set()
        sends: list[Send] = []
        for task in done:
            names.update(task.spec.targets)
            for destination in task.goto:
                if isinstance(destination, Send):
                    sends.append(destination)
                else:
                    names.add(destination)
        if self._blueprint.joins_after:
            names.update(self._joined(done))
        context, nodes, step = self._context, self._blueprint.nodes, self._step
        if self._blueprint.defers:
            for name in [name for name in names if nodes[name].defer]:
                names.remove(name)
                # A join that the end fills. It notes who led there, as a router may choose again.
                leaders = {t.node for t in done if name in t.spec.targets or name in t.goto}
                self._arrived.setdefault(Join(frozenset(), name), set()).update(leaders or [name])
        if self._arrived and not (names or sends or others_due):
            names = self._last_to_run()
        tasks: list[Task] = []
        for name in sorted(names):
            tasks.append(Task(context, nodes[name], None, step, len(tasks)))
        for send in sends:
            tasks.append(Task(context, nodes[send.node], send, step, len(tasks)))
        return tasks

    def _last_to_run(self) -> set[str]:
        """With nothing else to do: the deferred nodes, and then those whose joins never filled."""
        waiting = [join for join in self._arrived if self._blueprint.defers_to(join.target)]
        names = {join.target for join in [join for join in waiting if not join.sources] or waiting}
        for join in waiting:
            if join.target in names:
                del self._arrived[join]
        for join, arrived in self._arrived.items() if not names else ():
            logging.getLogger("anabranch").warning(
                "The run ended without running %r, which still waits for %s. To run it with "
                "whatever has arrived, add it with defer=True.",
                join.target,
                ", ".join(map(repr, sorted(join.sources - arrived))),
            )
        return names

    def _joined(self, done: list[Task]) -> Iterator[str]:
        touched: dict[Join, set[str]] = {}
        for task in done:
            for join in self._blueprint.joins_after.get(task.node, ()):
                touched[join] = self._arrived.setdefault(join, set())
                touched[join].add(task.node)
        for join, arrived in touched.items():
            if len(arrived) == len(join.sources):
                del self._arrived[join]
                yield join.target
