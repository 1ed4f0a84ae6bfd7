"""Supersteps that are stored as they go, and so can pause and carry on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from datetime import UTC, datetime
from operator import add
from time import time
from typing import Any
lazy import logging

from anyio import get_current_task

from anabranch._emitting.context import GraphContext
from anabranch._engine.add_messages import add_messages
from anabranch._engine.blueprint import Blueprint, Join, Node
from anabranch._engine.debug import emit_debug
from anabranch._engine.drafts import Drafts
from anabranch._engine.effect import Effect
from anabranch._engine.schema import fields_of
from anabranch._engine.snapshots import StateSnapshot, TaskSnapshot
from anabranch._engine.state import State
from anabranch._engine.supersteps import Supersteps
from anabranch._engine.task import Task, mark_history
from anabranch._protocol.commands import START, RunConfig, Send
from anabranch._protocol.control import RunControl
from anabranch._protocol.errors import CheckpointError, ErrorText
from anabranch._protocol.ids import new_id
from anabranch._protocol.interrupts import INTERRUPT, Interrupt
from anabranch._protocol.sink import Outcome
from anabranch._protocol.snapshot import snapshot
from anabranch.checkpoint._journal import Journal, Ledger
from anabranch.checkpoint._step_log import Written
from anabranch.checkpoint._steps import Step, encode

# Stored beside a subgraph's keys.
_EFFECT, _FOR_PARENT = "__effect__", "__for_parent__"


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
            self._load_subgraph()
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
        values = self._with_writes(
            [(task.node, task.writes) for task in tasks if task.writes], self._state.values
        )
        sink = self._context.sink
        drained = self._context.control is not None and self._context.control.drained
        if "updates" in sink.modes and (interrupts or not (self._journal.path or drained)):
            sink.emit("updates", {INTERRUPT: interrupts})
        if "values" in sink.modes and (interrupts or values is not self._state.values):
            sink.emit("values", self._state.show(values), interrupts)
        self._paused = Outcome("interrupted", values, interrupts=interrupts)
        return []

    def _with_writes(
        self, step: list[tuple[str, Mapping[str, Any]]], values: dict[str, Any]
    ) -> dict[str, Any]:
        """`values` as the finished tasks of an unfinished step would leave them."""
        if not step:
            return values
        trial = State(self._blueprint.reducers, None)
        trial.values.update(snapshot(values))
        trial.apply(step)
        return trial.values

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
            values = {**values, _EFFECT: self._effect_texts}
        return {**values, _FOR_PARENT: self.for_parent} if self.for_parent else values

    def _adopt(self, tasks: list[Task], step: Step) -> None:
        self._planned = tasks
        for position, task in enumerate(tasks):
            task.stored_id = f"{step.plan}-{position}"
            task.ledger = self._journal.ledger(task.stored_id)

    # Loading

    def _load_subgraph(self) -> None:
        self._load(*self._journal.load())

    def _load(self, step: Step, values: dict[str, Any]) -> None:
        for key, error in self._journal.log.unread.items():
            is_needed = key in self._blueprint.keys or key in (_EFFECT, _FOR_PARENT)
            if is_needed and key not in self._thread.replacing:
                raise CheckpointError(
                    f"{error} It is in the state key {key!r}, which update_state can replace"
                    f"{' with an Overwrite' * (key in self._blueprint.reducers)}."
                ) from error.__cause__
        logged, self.for_parent = values.pop(_EFFECT, None), values.pop(_FOR_PARENT, [])
        if self.effect is not None:
            self.effect.start = self._journal.given()
            if logged is None:
                self.effect.infer(values)
            else:
                self.effect.record(map(self._thread.codec.loads, logged))
        self._state.loaded = values.keys()
        self._state.values.update(values)
        self._last = step
        self._step = step.number + 1
        self._arrived = {Join(frozenset(s), to): set(seen) for s, to, seen in step.joins}

    def _stored_tasks(self) -> list[Task]:
        """The tasks of the last step, with the results of those that have finished."""
        step, tasks = self._last, []
        assert step is not None
        for position, (name, *argument) in enumerate(step.next):
            send = Send(name, self._thread.codec.loads(argument[0])) if argument else None
            tasks.append(Task(self._context, self._stored_node(name), send, self._step, position))
        self._adopt(tasks, step)
        for task in tasks:
            if task.ledger is not None and "writes" in (noted := task.ledger.recall()):
                task.writes, task.for_parent = noted["writes"], noted.get("commands", ())
                task.goto = [to if isinstance(to, str) else Send(*to) for to in noted["goto"]]
                for to in task.goto:
                    self._stored_node(to if isinstance(to, str) else to.node)
        return tasks

    def _check_subgraphs(self, tasks: list[Task]) -> None:
        """Raise now if a subgraph that is a node could not carry on."""
        for task in tasks:
            if task.writes is None and (blueprint := task.spec.subgraph) is not None:
                for journal in self._journal.ledger(task.id).stored_calls(()):
                    below = self._below(task.id, task.node, blueprint, journal)
                    below._check_subgraphs(below._stored_tasks())

    def _writes_within(self) -> Iterator[Mapping[str, Any]]:
        """What finished tool calls and subgraphs' nodes have written for tasks that have not.

        Chats are left out, as `Leftovers` puts their messages in order.
        """
        blueprint = self._blueprint
        for task_id, name, ledger in self._unfinished():
            node, updates = blueprint.nodes[name], list[Any]()
            for noted in ledger.call_notes():
                updates += (each.update for each in noted.get("commands", ()) if not each.graph)
            for journal in ledger.stored_calls(()) if node.subgraph else ():
                assert node.subgraph is not None
                below = self._below(task_id, name, node.subgraph, journal)
                assert below.effect is not None
                finished = (each.recall().get("writes") for _, each in below._due())
                for writes in (*filter(None, finished), *below._writes_within()):
                    with suppress(Exception):
                        below._state.apply([(name, writes)])
                        below.effect.record([writes])
                updates.append(below.effect.update(below._state.values, {}))
            for update in updates:
                fields = (fields_of(update) or {}).items()
                yield {
                    k: v for k, v in fields if k in blueprint.keys and k not in blueprint.chat_keys
                }

    def _due(self) -> list[tuple[str, Ledger]]:
        return self._journal.due_after(self._last) if self._last else []

    def _unfinished(self) -> Iterator[tuple[str, str, Ledger]]:
        """The id, node and ledger of each due task with no result, if the graph still has it."""
        for position, (name, ledger) in enumerate(self._due()):
            if self._last and name in self._blueprint.nodes and "writes" not in ledger.recall():
                yield f"{self._last.plan}-{position}", name, ledger

    def _may_be_at_breakpoint(self) -> bool:
        """Whether a lost run may have stopped here for a person, whom `None` would pass over."""
        before, after = self._blueprint.interrupt_before, self._blueprint.interrupt_after
        for task_id, name, ledger in self._unfinished():
            if (after or name in before) and not ledger.has_begun:
                return True
            if (subgraph := self._blueprint.nodes[name].subgraph) is not None:
                for journal in ledger.stored_calls(()):
                    if self._below(task_id, name, subgraph, journal)._may_be_at_breakpoint():
                        return True
        return False

    def _may_run_again(self) -> bool:
        """Whether each task that a lost run may have begun has said that it can be repeated."""
        for task_id, name, ledger in self._unfinished():
            node, noted = self._blueprint.nodes[name], ledger.recall()
            waits = "interrupts" in noted and "started" not in noted
            if node.retries or waits or name in self._blueprint.tool_nodes:
                continue
            if node.subgraph is None:
                return False
            for journal in ledger.stored_calls(()):
                if not self._below(task_id, name, node.subgraph, journal)._may_run_again():
                    return False
        return True

    def _with_subgraphs(self, tasks: tuple[TaskSnapshot, ...]) -> tuple[TaskSnapshot, ...]:
        """Give each task the state of its subgraph: of the last one, if it has called several."""
        states = {}
        for task_id, name, ledger in self._unfinished():
            for journal in ledger.journals()[-1:]:
                # The records of a graph that a node calls can be read without knowing the graph.
                blueprint = self._blueprint.nodes[name].subgraph or self._blueprint.without_nodes()
                below = self._below(task_id, name, blueprint, journal)
                assert below._last is not None
                inner = below._with_subgraphs(below._tasks_of(below._last, journal))
                states[task_id] = below._snapshot(below._last, inner)
        return tuple(task._replace(state=states.get(task.id)) for task in tasks)

    def _below(
        self, task_id: str, node: str, blueprint: Blueprint, journal: Journal
    ) -> DurableSupersteps:
        """A stored subgraph that is a node, to look at."""
        context = copy(self._context)
        context.namespace = (*context.namespace, f"{node}:{task_id}")
        below = DurableSupersteps(blueprint, context, journal, output_only=False)
        below.effect = Effect(blueprint, self._blueprint)
        below._load_subgraph()
        return below

    def _stored_node(self, name: str) -> Node:
        if name not in self._blueprint.nodes:
            raise CheckpointError(
                f"Thread {self._thread.id!r} is waiting to run {name!r:.80}, which this graph does "
                "not have. Restore the node, move on with update_state(as_node=...), or give "
                "new input."
            )
        return self._blueprint.nodes[name]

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
            sink.emit("checkpoints", self._checkpoint_payload(self._last))
        if self._last is not None and "debug" in sink.modes:
            emit_debug(sink, "checkpoint", self._last.number, self._checkpoint_payload(self._last))

    def _checkpoint_payload(self, step: Step) -> dict[str, Any]:
        shown = self._snapshot(step, self._tasks_of(step, self._journal))
        return {
            "config": shown.config,
            "parent_config": shown.parent_config,
            "values": self._state.show(self._state.values),
            "metadata": shown.metadata,
            "next": list(shown.next),
            "tasks": [task._asdict() for task in shown.tasks],
        }

    def _tasks_of(self, step: Step, journal: Journal) -> tuple[TaskSnapshot, ...]:
        tasks = []
        for position, (name, *_) in enumerate(step.next):
            task_id = f"{step.plan}-{position}"
            noted = journal.ledger(task_id).recall()
            asked: tuple[Interrupt, ...] = noted.get("interrupts", ())
            waiting = tuple(item for item in asked if not journal.thread.is_answered(item.id))
            result, error, kind = map(noted.get, ("writes", "error", "error_type"))
            tasks.append(TaskSnapshot(task_id, name, result, error, waiting, kind))
        return tuple(tasks)

    def _snapshot(self, step: Step, tasks: tuple[TaskSnapshot, ...]) -> StateSnapshot:
        # A step whose tasks have all finished is not over until a run has applied their writes.
        unfinished = [task for task in tasks if task.result is None] or tasks
        return StateSnapshot(
            self._state.values,
            tuple(task.name for task in unfinished),
            self._config_of(step.id),
            {"source": step.source, "step": step.number},
            datetime.fromtimestamp(step.at, UTC).isoformat(),
            None if step.parent is None else self._config_of(step.parent),
            tasks,
            tuple(item for task in tasks for item in task.interrupts),
        )

    def _config_of(self, checkpoint_id: str) -> RunConfig:
        namespace = "|".join(self._context.namespace) if self._journal.path else ""
        place = {"thread_id": self._thread.id, "checkpoint_ns": namespace}
        return {"configurable": {**place, "checkpoint_id": checkpoint_id}}
