"""The outermost graph on a thread: new input, answers, updates and forks.

Each of these checks all that it can before its first write, so bad input changes nothing.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from anabranch._engine.commands import NO_ANSWER, START, Command, RunConfig
from anabranch._engine.durable import DurableSupersteps
from anabranch._engine.nodes import Node
from anabranch._engine.snapshots import StateSnapshot
from anabranch._engine.task import Task
from anabranch._protocol.errors import CheckpointError, InvalidResume, InvalidUpdateError
from anabranch._protocol.interrupts import Interrupt
from anabranch.checkpoint._saver import Record

_INTERRUPT_ID = re.compile(r"[0-9a-f]{32}")


class ThreadSteps(DurableSupersteps):
    _forking = False

    def open(self, records: Sequence[Record], *, forking: bool) -> None:
        """Stand on the last of `records`. When `forking`, the thread has later ones."""
        self._forking = forking
        if records:
            self._load(records)
        if forking:
            self._journal.log.start_afresh()

    def state(self) -> StateSnapshot:
        if self._last is None:
            return StateSnapshot({}, (), {"configurable": {"thread_id": self._thread.id}})
        shown = self._snapshot(self._last, self._tasks_of(self._last))
        with suppress(Exception):  # writes that failed their step must not hide the thread
            finished = [(task.name, task.result) for task in shown.tasks if task.result]
            return shown._replace(values=self._with_writes(list(finished)))
        return shown

    async def update(self, values: Any, as_node: str | None) -> RunConfig:
        if as_node is not None and as_node != START and as_node not in self._blueprint.nodes:
            raise InvalidUpdateError(
                f"as_node={as_node!r} is not a node. "
                f"Use one of: {', '.join(self._blueprint.nodes)}."
            )
        last = self._last
        if as_node is not None or last is None:
            await self._update_as(as_node or START, values)
        elif self._thread.mid_step or not self._can_route_again(last.routed_by):
            await self._update_in_place(values, ())
        else:
            await self._update_as(last.routed_by or START, values, again=True)
        return self.state().config

    async def _begin(self, given: Any) -> list[Task]:
        if given is not None and not isinstance(given, Command):
            return await self._begin_anew(given)
        command: Command[Any] = given or Command()
        answers = None if command.resume is NO_ANSWER else self._read_answers(command.resume)
        if self._last is None:
            raise CheckpointError(
                f"Thread {self._thread.id!r} has nothing to carry on from. Start it with an input."
            )
        if command.update is not None or command.goto or self._forking:
            tasks = await self._update_in_place(command.update, command.goto)
        else:
            tasks = self._stored_tasks()
            self._check_subgraphs(tasks)
        if answers is not None:
            await self._thread.add_answers(answers)
        return self._carry_on(tasks)

    async def _begin_anew(self, given: Any) -> list[Task]:
        self._arrived.clear()
        self._drop_unfinished()
        self._mark_history()
        entry = await self._enter(given)
        if self._blueprint.state_schema.build is not None and entry.writes:
            values = entry.preview or self._state.preview(START, entry.writes)
            self._blueprint.state_schema.check_input(values, entry.writes)
        if self._last is not None and not entry.writes:
            self._show_state()  # filters reach the output only by way of a snapshot
        return await self._finish_step([entry])

    def _drop_unfinished(self) -> None:
        """Leave a step half done. The writes of its finished tasks stay, as `state` shows them."""
        if self._last is not None and self._thread.mid_step:
            self._state.values = self.state().values

    def _read_answers(self, resume: Any) -> dict[str, str]:
        waiting: tuple[Interrupt, ...] = () if self._forking else self.state().interrupts
        ids = [item.id for item in waiting]
        if not ids:
            raise InvalidResume(
                f"Thread {self._thread.id!r} has no pending interrupt to resume. "
                "To carry on after a breakpoint or a failure, pass None as the input."
            )
        if isinstance(resume, Mapping) and any(_INTERRUPT_ID.fullmatch(str(k)) for k in resume):
            if unknown := [key for key in resume if key not in ids]:
                raise InvalidResume(
                    f"No pending interrupt has the id {unknown[0]!r}. Pending: {', '.join(ids)}."
                )
            return self._thread.encode_answers(resume)
        if len(ids) > 1:
            raise InvalidResume(
                f"{len(ids)} interrupts are pending, so answer by id: "
                f"Command(resume={{id: answer}}). Pending: {', '.join(ids)}. Given: {resume!r:.80}."
            )
        return self._thread.encode_answers({ids[0]: resume})

    def _can_route_again(self, name: str | None) -> bool:
        blueprint = self._blueprint
        return (name == START or name in blueprint.nodes) and name not in blueprint.joins_after

    async def _update_in_place(self, values: Any, goto: Any) -> list[Task]:
        """Change the state, and keep the next tasks with whatever progress they have made."""
        assert self._last is not None
        caller = Node("update_state", self._blueprint.entry.action)
        tasks = self._stored_tasks()
        self._check_subgraphs(tasks)
        added = Task(self._context, caller, None, self._step, 0)
        added.goto = self._blueprint.read_route(caller, goto, None)
        writes = self._blueprint.read_update(caller, values)
        self._state.apply([(caller.name, writes)])
        self._step += 1
        due = {task.node for task in tasks if task.send is None}
        tasks += [task for task in self._plan([added]) if task.send or task.node not in due]
        source = "update" if values is not None or goto else "fork"
        plan = None if self._forking else self._last.plan
        await self._commit(tasks, source, None if goto else self._last.routed_by, plan)
        # Finished tasks write at the end of their step, and must not undo this later update.
        replaced = writes.keys() - self._blueprint.reducers.keys()
        for task in tasks:
            if task.writes and not replaced.isdisjoint(task.writes):
                task.writes = {k: v for k, v in task.writes.items() if k not in replaced}
                await self._note_result(task)
        return tasks

    async def _update_as(self, name: str, values: Any, *, again: bool = False) -> None:
        """Act as if the node had just returned `values`."""
        blueprint = self._blueprint
        node = blueprint.entry if name == START else blueprint.nodes[name]
        acting = Task(self._context, node, None, self._step, 0)
        is_due = not again and any(
            name == due[0] for due in (self._last.next if self._last else ())
        )
        if not is_due:
            self._drop_unfinished()
        await acting.accept(blueprint, self._state, blueprint.read_update(node, values), values)
        done, waiting = [acting], []
        if is_due:
            # It stands in for one task of the step. The others keep their results, or their turn.
            tasks = self._stored_tasks()
            mine = [task for task in tasks if task.node == name]
            replaced = next((task for task in mine if task.writes is None), mine[0])
            tasks[tasks.index(replaced)] = acting
            done = [task for task in tasks if task.writes is not None]
            waiting = [task for task in tasks if task.writes is None]
        self._apply(done)
        due = {task.node for task in waiting if task.send is None}
        planned = [task for task in self._plan(done) if task.send or task.node not in due]
        routed = len(done) == 1 and not waiting and node.routers
        await self._commit(waiting + planned, "update", name if routed else None)
