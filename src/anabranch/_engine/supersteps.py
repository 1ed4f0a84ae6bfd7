"""The superstep loop: run the due tasks, apply their writes, and find the next ones."""

from collections.abc import Iterator
from typing import Any

from anyio import CancelScope, create_task_group
from anyio.lowlevel import checkpoint

from anabranch._emitting.context import GraphContext
from anabranch._engine.blueprint import Blueprint, Join
from anabranch._engine.commands import Send
from anabranch._engine.state import State
from anabranch._engine.task import Task
from anabranch._protocol.errors import GraphRecursionError, as_one
from anabranch._protocol.sink import Outcome

DEFAULT_RECURSION_LIMIT = 10_000
_WAVE = 32


class Supersteps:
    def __init__(self, blueprint: Blueprint, context: GraphContext, *, output_only: bool) -> None:
        self._blueprint = blueprint
        self._context = context
        self._state = State(blueprint.reducers, blueprint.public_keys if output_only else None)
        self._arrived: dict[Join, set[str]] = {}
        self._step = 0

    async def run(self, given: Any) -> Outcome:
        blueprint, context, state = self._blueprint, self._context, self._state
        limit = context.config.get("recursion_limit", DEFAULT_RECURSION_LIMIT)
        entry = Task(context, blueprint.entry, None, 0, 0)
        await entry.accept(blueprint, state, blueprint.read_input(given), given)
        tasks = self._advance([entry])
        while tasks:
            if self._step > limit:
                raise GraphRecursionError(
                    f"The graph took {limit} steps and was still going, next to "
                    f"{tasks[0].node!r}. Give the loop a way to END, or allow more steps with "
                    "config={'recursion_limit': ...}."
                )
            await context.sink.ready()
            if context.caller is not None:
                context.check_wanted()
            if len(tasks) == 1:
                await tasks[0].run(blueprint, state)
            else:
                await self._run_together(tasks)
            tasks = self._advance(tasks)
        return Outcome("completed", state.values)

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
            if task.writes is None:
                raise RuntimeError(f"Node {task.node!r} raised a cancellation of its own.")

    async def _work(
        self, tasks: Iterator[Task], failures: list[BaseException], step: CancelScope
    ) -> None:
        try:
            for task in tasks:
                if self._context.stop_reason() is not None or step.cancel_called:
                    await self._context.sink.ready()  # raises the cancellation
                await task.run(self._blueprint, self._state)
        except self._context.token.backend_class.cancelled_exception_class():
            raise
        except BaseException as error:
            failures.append(error)
            step.cancel()
            self._context.failure = failures[0]

    def _advance(self, done: list[Task]) -> list[Task]:
        """Apply a finished step, and plan the next."""
        state, sink = self._state, self._context.sink
        if len(done) == 1 and done[0].preview is not None:
            state.values = done[0].preview
        else:
            state.apply([(task.node, task.writes or {}) for task in done])
        if "values" in sink.modes:
            for task in done:
                if task.writes and state.is_visible(task.writes):
                    sink.emit("values", state.show(state.values), ())
                    break
        self._step += 1
        return self._plan(done)

    def _plan(self, done: list[Task]) -> list[Task]:
        """Nodes in the order of their names, then sends as given: writes apply in this order."""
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
        tasks: list[Task] = []
        for name in sorted(names):
            tasks.append(Task(context, nodes[name], None, step, len(tasks)))
        for send in sends:
            tasks.append(Task(context, nodes[send.node], send, step, len(tasks)))
        return tasks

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
