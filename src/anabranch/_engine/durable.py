"""Supersteps that are stored as they go, and so can pause and carry on."""

from collections.abc import Sequence
from contextlib import suppress
from operator import add
from time import time
from typing import Any
lazy import logging

from anyio import get_current_task

from anabranch._emitting.context import GraphContext
from anabranch._engine.add_messages import add_messages
from anabranch._engine.blueprint import Blueprint, Join
from anabranch._engine.debug import emit_debug
from anabranch._engine.drafts import Drafts
from anabranch._engine.state import with_writes
from anabranch._engine.stored_step import EFFECT, FOR_PARENT, StoredStep, unpack
from anabranch._engine.supersteps import Supersteps
from anabranch._engine.task import Task, mark_history
from anabranch._protocol.commands import START, Send
from anabranch._protocol.control import RunControl
from anabranch._protocol.errors import ErrorText
from anabranch._protocol.ids import new_id
from anabranch._protocol.interrupts import INTERRUPT
from anabranch._protocol.sink import Outcome
from anabranch.checkpoint._journal import Journal, Ledger
from anabranch.checkpoint._step_log import Written
from anabranch.checkpoint._steps import Step, encode


class DurableSupersteps(Supersteps):
    def __init__(
        self, blueprint: Blueprint, context: GraphContext, journal: Journal, *, output_only: bool
    ) -> None:
        super().__init__(blueprint, context, output_only=output_only)
        self._journal = journal
        self._thread = journal.thread
        self._last: Step | None = None
        self._planned: list[Task] = []
        self._paused: Outcome | None = None
        self._effect_texts: list[str] = []
        self._is_all_stored = False

    async def run(self, given: Any) -> Outcome:
        try:
            return await super().run(given)
        finally:
            if not self._is_all_stored:
                self._report_edits({})

    async def _begin(self, given: Any) -> list[Task]:
        """A subgraph carries on from its last step, if it has one."""
        if self._journal.path in self._thread.subgraphs:
            self._load(*self._journal.load())
            return self._carry_on(self._stored_tasks())
        return await super()._begin(given)

    async def _run_task(self, task: Task) -> None:
        ledger = task.ledger
        assert isinstance(ledger, Ledger)  # `_adopt` gave it one
        if task.spec.action.is_async:
            ledger.owner = get_current_task().id
        if self._blueprint.may_wait_before(task.node) or "interrupts" in ledger.recall():
            await ledger.note_start()
        drafts = Drafts(task, ledger)
        task.on_reply = drafts.add
        try:
            await super()._run_task(task)
        except GeneratorExit:
            raise
        except BaseException as error:
            with suppress(Exception):  # the node's own error is the one to report
                await drafts.close(keep=True)
                await self._note_failure(task, ledger, error)
            raise
        finally:
            task.on_reply = None
        try:
            if task.writes is None:
                await ledger.note_pause(task.interrupts or ())
            elif len(self._planned) > 1:  # a lone task is stored with its step
                await self._note_result(task)
        finally:
            await drafts.close(keep=task.writes is None)

    async def _note_failure(self, task: Task, ledger: Ledger, error: BaseException) -> None:
        for result in task.late_result:
            update = task.read_result(self._blueprint, result)
            await task.accept(self._blueprint, self._state, update, result)
            await self._note_result(task)
        stopped = self._context.stop_reason() is not None
        if isinstance(error, Exception) and not stopped:
            await ledger.note(error=str(ErrorText.of(error)), error_type=type(error).__name__)

    async def _note_result(self, task: Task) -> None:
        assert task.ledger is not None
        goto = [[to.node, to.arg] if isinstance(to, Send) else to for to in task.goto]
        more = {"commands": list(task.for_parent)} if task.for_parent else {}
        await task.ledger.note(writes=dict(task.writes or {}), goto=goto, **more)

    async def _finish_step(self, done: list[Task]) -> list[Task]:
        if any(task.writes is None for task in done):
            return self._pause(done)
        self._apply(done)
        tasks = self._plan(done)
        first = done[0]
        routed = len(done) == 1 and first.spec.routers and not first.commanded
        source = "input" if first.node == START else "loop"
        before = self._context.interrupt_before or self._blueprint.interrupt_before
        after = self._context.interrupt_after or self._blueprint.interrupt_after
        breaks = (before and any(task.node in before for task in tasks)) or (
            after and tasks and any(task.node in after for task in done)
        )
        written = self._written(done)
        if written is not None and (breaks or not (tasks or self._journal.path)):
            written = {**written, **dict.fromkeys(self._report_edits(written))}
        await self._commit(tasks, source, first.node if routed else None, written=written)
        self._is_all_stored = bool(breaks or not tasks)
        self._show_values(done)
        self._show_checkpoint()
        if breaks:
            if self._context.control is not None:
                self._context.control._at_breakpoint = True
            return self._pause(tasks)
        return tasks

    def _drains(self, control: RunControl) -> bool:
        if control.drain_requested:
            control.mark_drained()
            self._paused = Outcome("interrupted", self._state.values)
        return self._paused is not None

    def _outcome(self) -> Outcome:
        return self._paused or super()._outcome()

    def _pause(self, tasks: list[Task]) -> list[Task]:
        interrupts = tuple(item for task in tasks for item in task.interrupts or ())
        finished = [(task.node, task.writes) for task in tasks if task.writes]
        values = with_writes(self._blueprint.reducers, self._state.values, finished)
        sink = self._context.sink
        drained = self._context.control is not None and self._context.control.drained
        if "updates" in sink.modes and (interrupts or not (self._journal.path or drained)):
            sink.emit("updates", {INTERRUPT: interrupts})
        if "values" in sink.modes and (interrupts or values is not self._state.values):
            sink.emit("values", self._state.show(values), interrupts)
        self._paused = Outcome("interrupted", values, interrupts=interrupts)
        return []

    # Storing

    def _written(self, done: list[Task]) -> Written | None:
        """None if the state may have changed in other ways too."""
        if done[0].node == START and self.effect is not None:
            return {}  # its parent has stored all that it is given
        if done[0].node == START and not self._journal.path and self._thread.mid_step:
            return None
        written: dict[str, int | None] = {}
        for task in done:
            for key, value in (task.writes or {}).items():
                reducer, added = self._blueprint.reducers.get(key), written.get(key, 0)
                adds = reducer and reducer.combine in (add, add_messages) and type(value) is list
                written[key] = added + len(value) if adds and added is not None else None
        return written

    def _report_edits(self, written: Written) -> list[str]:
        keys = self._journal.log.unseen_edits(self._stored_values(), written)
        for key in keys:
            logging.getLogger("anabranch").warning(
                "On thread %r, the state key %r was edited in place, and no node returned it. In a "
                "large value such an edit is lost if the run pauses, fails or is stopped. Return "
                "what you change.",
                self._thread.id,
                key,
            )
        return keys

    async def _commit(
        self,
        tasks: list[Task],
        source: str,
        routed_by: str | None,
        plan: str | None = None,
        *,
        prune: bool = True,
        written: Written | None = None,
    ) -> None:
        """Store the state with `tasks` next. Given the last `plan`, they keep their ledgers."""
        codec, step_id = self._thread.codec, new_id()
        due = [
            [task.node]
            if task.send is None
            else [task.node, encode(codec, task.send.arg, f"the Send to {task.node!r}")]
            for task in tasks
        ]
        joins = [[sorted(j.sources), j.target, sorted(seen)] for j, seen in self._arrived.items()]
        step = Step(
            step_id,
            self._last.id if self._last else None,
            plan or step_id,
            self._step - 1,
            source,
            time(),
            routed_by,
            due,
            joins,
        )
        values = self._stored_values()
        await self._journal.add(step, values, written, prune=prune, same_plan=plan is not None)
        self._last = step
        self._adopt(tasks, step)

    def _stored_values(self) -> dict[str, Any]:
        values = self._state.values
        if self.effect is not None:  # as texts, so that each entry is encoded once
            new = self.effect.log[len(self._effect_texts) :]
            self._effect_texts += (encode(self._thread.codec, entry, "a write") for entry in new)
            values = {**values, EFFECT: self._effect_texts}
        return {**values, FOR_PARENT: self.for_parent} if self.for_parent else values

    def _adopt(self, tasks: list[Task], step: Step) -> None:
        self._planned = tasks
        for position, task in enumerate(tasks):
            task.stored_id = f"{step.plan}-{position}"
            task.ledger = self._journal.ledger(task.stored_id)

    # Loading

    def _load(self, step: Step, values: dict[str, Any]) -> None:
        self.for_parent = unpack(self._blueprint, self._journal, values, self.effect)
        self._state.loaded = values.keys()
        self._state.values.update(values)
        self._last = step
        self._step = step.number + 1
        self._arrived = {Join(frozenset(s), to): set(seen) for s, to, seen in step.joins}

    @property
    def _stored(self) -> StoredStep:
        assert self._last is not None
        return StoredStep(
            self._blueprint, self._journal, self._last, self._state.values, self._context.namespace
        )

    def _stored_tasks(self) -> list[Task]:
        """The tasks of the last step, with the results of those that have finished."""
        stored = self._stored
        tasks = [
            Task(self._context, node, send, self._step, position)
            for position, (node, send) in enumerate(stored.to_run())
        ]
        self._adopt(tasks, stored.step)
        for task in tasks:
            if task.ledger is not None and "writes" in (noted := task.ledger.recall()):
                task.writes, task.for_parent = noted["writes"], noted.get("commands", ())
                task.goto = [to if isinstance(to, str) else Send(*to) for to in noted["goto"]]
        return tasks

    def _carry_on(self, tasks: list[Task]) -> list[Task]:
        self._mark_history(tasks)
        self._show_state()
        self._show_checkpoint()
        return tasks

    def _mark_history(self, tasks: Sequence[Task] = ()) -> None:
        """Stored messages are no replies of this run, even if a subgraph returns them."""
        if "messages" in self._context.sink.modes:
            for values in (self._state.values, *(task.writes or {} for task in tasks)):
                mark_history(self._context, values)

    # Showing

    def _show_state(self) -> None:
        if "values" in self._context.sink.modes:
            self._context.sink.emit("values", self._state.show(self._state.values), ())

    def _show_checkpoint(self) -> None:
        sink = self._context.sink
        if self._last is not None and "checkpoints" in sink.modes:
            sink.emit("checkpoints", self._checkpoint_payload())
        if self._last is not None and "debug" in sink.modes:
            emit_debug(sink, "checkpoint", self._last.number, self._checkpoint_payload())

    def _checkpoint_payload(self) -> dict[str, Any]:
        shown = self._stored.snapshot()
        return {
            "config": shown.config,
            "parent_config": shown.parent_config,
            "values": self._state.show(self._state.values),
            "metadata": shown.metadata,
            "next": list(shown.next),
            "tasks": [task._asdict() for task in shown.tasks],
        }
