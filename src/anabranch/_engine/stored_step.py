"""A stored step, to look at without running it: its tasks, and what they have done so far.

While a step is unfinished, its work is in its tasks' ledgers: the writes of finished tasks, the
commands of finished tool calls, and the steps of subgraphs, which are read in the same way.
`Leftovers` does this for chats, whose messages it has to put in order.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from anabranch._engine.blueprint import Blueprint, Node
from anabranch._engine.effect import Effect
from anabranch._engine.schema import fields_of
from anabranch._engine.snapshots import StateSnapshot, TaskSnapshot
from anabranch._engine.state import State, in_turn, with_writes
from anabranch._protocol.commands import Command, RunConfig, Send
from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.interrupts import Interrupt
from anabranch.checkpoint._journal import Journal, Ledger
from anabranch.checkpoint._steps import Step, encode

# Stored beside a subgraph's keys.
EFFECT, FOR_PARENT = "__effect__", "__for_parent__"


def unpack(
    blueprint: Blueprint, journal: Journal, values: dict[str, Any], effect: Effect | None
) -> list[Command[Any]]:
    """Leave only the state in freshly loaded `values`. Fills `effect`, and gives the hand-offs."""
    for key, error in journal.log.unread.items():
        is_needed = key in blueprint.keys or key in (EFFECT, FOR_PARENT)
        if is_needed and key not in journal.thread.replacing:
            raise CheckpointError(
                f"{error} It is in the state key {key!r}, which update_state can replace"
                f"{' with an Overwrite' * (key in blueprint.reducers)}."
            ) from error.__cause__
    logged, for_parent = values.pop(EFFECT, None), values.pop(FOR_PARENT, [])
    if effect is not None:
        effect.start = journal.given()
        if logged is None:
            effect.infer(values)
        else:
            effect.record(map(journal.thread.codec.loads, logged))
    return [*for_parent]


@dataclass
class StoredStep:
    blueprint: Blueprint
    journal: Journal
    step: Step
    values: dict[str, Any]
    namespace: tuple[str, ...]
    effect: Effect | None = None
    for_parent: Sequence[Command[Any]] = ()

    # Its tasks

    def due(self) -> list[tuple[str, Ledger]]:
        return self.journal.due_after(self.step)

    def to_run(self) -> list[tuple[Node, Send | None]]:
        """The node of each task, and its `Send`. Raises if the graph could not carry on."""
        for _, ledger in self.due():
            for to in ledger.recall().get("goto", ()):
                self._node(to if isinstance(to, str) else to[0])
        loads = self.journal.thread.codec.loads
        return [
            (self._node(name), Send(name, loads(argument[0])) if argument else None)
            for name, *argument in self.step.next
        ]

    def check_subgraphs(self) -> None:
        """Raise now if a subgraph that is a node could not carry on."""
        for task in self._unfinished():
            for below in self._subgraphs(*task):
                below.to_run()
                below.check_subgraphs()

    def may_be_at_breakpoint(self) -> bool:
        """Whether a lost run may have stopped here for a person, whom `None` would pass over."""
        return any(
            (self.blueprint.may_wait_before(node.name) and not ledger.has_begun)
            or any(each.may_be_at_breakpoint() for each in self._subgraphs(task_id, node, ledger))
            for task_id, node, ledger in self._unfinished()
        )

    def may_run_again(self) -> bool:
        """Whether each task that a lost run may have begun has said that it can be repeated."""
        for task_id, node, ledger in self._unfinished():
            noted = ledger.recall()
            waits = "interrupts" in noted and "started" not in noted
            if node.retries or waits or node.name in self.blueprint.tool_nodes:
                continue
            below = self._subgraphs(task_id, node, ledger)
            if node.subgraph is None or not all(each.may_run_again() for each in below):
                return False
        return True

    def _node(self, name: str) -> Node:
        if name not in self.blueprint.nodes:
            raise CheckpointError(
                f"Thread {self.journal.thread.id!r} is waiting to run {name!r:.80}, which this "
                "graph does not have. Restore the node, move on with update_state(as_node=...), "
                "or give new input."
            )
        return self.blueprint.nodes[name]

    def _unfinished(self) -> Iterator[tuple[str, Node, Ledger]]:
        """The id, node and ledger of each due task with no result, if the graph still has it."""
        for position, (name, ledger) in enumerate(self.due()):
            if name in self.blueprint.nodes and "writes" not in ledger.recall():
                yield f"{self.step.plan}-{position}", self.blueprint.nodes[name], ledger

    def _subgraphs(self, task_id: str, node: Node, ledger: Ledger) -> Iterator[StoredStep]:
        """The last step of the graph that is this task's node, if it has stored one."""
        for journal in ledger.stored_calls(()) if node.subgraph else ():
            yield self._below(task_id, node, journal)

    def _below(self, task_id: str, node: Node, journal: Journal) -> StoredStep:
        # The records of a graph that a node calls can be read without knowing the graph.
        blueprint = node.subgraph or self.blueprint.without_nodes()
        effect, (step, values) = Effect(blueprint, self.blueprint), journal.load()
        for_parent = unpack(blueprint, journal, values, effect)
        values = State(blueprint.reducers, None).values | values
        namespace = (*self.namespace, f"{node.name}:{task_id}")
        return StoredStep(blueprint, journal, step, values, namespace, effect, for_parent)

    # What they have written

    def with_finished(self, *, within: str | None = None) -> dict[str, Any]:
        """The values with the writes of finished tasks, and of finished work in the others.

        Given a node, only with the finished work `within` its first unfinished task.
        """
        noted = [(node, ledger.recall()) for node, ledger in self.due()]
        steps = [[(node, n["writes"]) for node, n in noted if n.get("writes")]]
        unfinished = [*self._unfinished()]
        if within is not None:
            steps, unfinished = [], [task for task in unfinished if task[1].name == within][:1]
        keys = self.blueprint.keys.keys() - self.blueprint.chat_keys
        for task in unfinished:
            steps += ([("", _only(keys, writes))] for writes in self._writes_within(*task))
        values = self.values
        for step in filter(None, steps):
            with suppress(Exception):  # writes that failed their step must not hide the thread
                trial = with_writes(self.blueprint.reducers, values, step)
                written = [key for _, writes in step for key in writes]
                self.blueprint.state_schema.check(trial, written, "", whole=True)
                values = trial
                if self.effect is not None:
                    self.effect.record(in_turn([writes for _, writes in step]))
        return values

    def _writes_within(
        self, task_id: str, node: Node, ledger: Ledger
    ) -> Iterator[Mapping[str, Any]]:
        yield from _updates(each for each in _commands(ledger.calls()) if not each.graph)
        for below in self._subgraphs(task_id, node, ledger):
            assert below.effect is not None
            yield below.effect.update(below.with_finished(), {})
            commands = (*below.for_parent, *_commands(below._with_results()))
            yield from _updates(each for each in commands if each.graph)

    def _with_results(self) -> Iterator[Ledger]:
        """The ledgers of its finished tasks, and of the calls of the others."""
        for _, ledger in self.due():
            yield from [ledger] if "writes" in ledger.recall() else ledger.calls()

    async def give_way(self, replaced: Mapping[str, Any], above: Set[str] = frozenset()) -> None:
        """Take back what finished work has written to keys that an update has since `replaced`.

        That work writes at the end of its step, and would undo the update. `above` are such keys
        of the parent, which hand-offs write.
        """

        def without(command: Command[Any]) -> Command[Any]:
            fields, keys = fields_of(command.update) or {}, above if command.graph else replaced
            kept = _only(fields.keys() - keys, fields)
            return command if len(kept) == len(fields) else replace(command, update=kept)

        for ledger in self._with_results():
            noted = ledger.recall()
            writes, commands = noted.get("writes", {}), noted.get("commands", [])
            changes: dict[str, Any] = {}
            if not writes.keys().isdisjoint(replaced):
                changes["writes"] = _only(writes.keys() - replaced.keys(), writes)
            if any(without(each) is not each for each in commands):
                changes["commands"] = [*map(without, commands)]
            if changes:
                await ledger.note(**noted | changes)
        plain = replaced.keys() - self.blueprint.chat_keys
        for task in self._unfinished() if plain else ():
            for below in self._subgraphs(*task):
                await below.give_way(_only(plain & below.blueprint.output_keys, replaced), plain)
        if self.effect is not None and (written := self.effect.forget(replaced.keys())):
            log = [encode(self.journal.thread.codec, entry, "a write") for entry in self.effect.log]
            await self.journal.amend(self.step, {**_only(written, replaced), EFFECT: log})

    # As users see it

    def snapshot(
        self, tasks: tuple[TaskSnapshot, ...] | None = None, *, subgraphs: bool = False
    ) -> StateSnapshot:
        step, tasks = self.step, tasks or self.tasks()
        if subgraphs:  # each task gets the state of the last graph that it has called
            states = {
                task_id: self._below(task_id, node, journal).snapshot(subgraphs=True)
                for task_id, node, ledger in self._unfinished()
                for journal in ledger.journals()[-1:]
            }
            tasks = tuple(task._replace(state=states.get(task.id)) for task in tasks)
        # A step whose tasks have all finished is not over until a run has applied their writes.
        unfinished = [task for task in tasks if task.result is None] or tasks
        return StateSnapshot(
            self.values,
            tuple(task.name for task in unfinished),
            self.config_of(step.id),
            {"source": step.source, "step": step.number},
            datetime.fromtimestamp(step.at, UTC).isoformat(),
            None if step.parent is None else self.config_of(step.parent),
            tasks,
            tuple(item for task in tasks for item in task.interrupts),
        )

    def tasks(self) -> tuple[TaskSnapshot, ...]:
        tasks = []
        for position, (name, ledger) in enumerate(self.due()):
            task_id, noted = f"{self.step.plan}-{position}", ledger.recall()
            asked: tuple[Interrupt, ...] = noted.get("interrupts", ())
            waiting = tuple(item for item in asked if not ledger.thread.is_answered(item.id))
            result, error, kind = map(noted.get, ("writes", "error", "error_type"))
            tasks.append(TaskSnapshot(task_id, name, result, error, waiting, kind))
        return tuple(tasks)

    def config_of(self, checkpoint_id: str) -> RunConfig:
        namespace = "|".join(self.namespace) if self.journal.path else ""
        place = {"thread_id": self.journal.thread.id, "checkpoint_ns": namespace}
        return {"configurable": {**place, "checkpoint_id": checkpoint_id}}


def _commands(ledgers: Iterable[Ledger]) -> Iterator[Command[Any]]:
    return (each for ledger in ledgers for each in ledger.recall().get("commands", ()))


def _updates(commands: Iterable[Command[Any]]) -> Sequence[Mapping[str, Any]]:
    return in_turn([fields_of(command.update) or {} for command in commands])


def _only(keys: Set[str], writes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in writes.items() if key in keys}
