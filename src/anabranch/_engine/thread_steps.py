"""The outermost graph on a thread: new input, answers, updates and forks.

Each of these checks all that it can before its first write, so bad input changes nothing.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from anabranch._engine.add_messages import read_messages
from anabranch._engine.blueprint import Node
from anabranch._engine.durable import DurableSupersteps
from anabranch._engine.leftovers import Leftovers, Write, is_chat
from anabranch._engine.snapshots import StateSnapshot
from anabranch._engine.task import Task
from anabranch._protocol.commands import NO_ANSWER, START, Command, Overwrite, RunConfig
from anabranch._protocol.errors import CheckpointError, InvalidResume, InvalidUpdateError
from anabranch.checkpoint._journal import Journal, Ledger
from anabranch.checkpoint._steps import Checkpoint, encode
from anabranch.checkpoint._thread import Thread

_INTERRUPT_ID = re.compile(r"[0-9a-f]{32}")


class ThreadSteps(DurableSupersteps):
    _forking = False
    _old_pauses: Sequence[Thread] = ()

    def open(self, checkpoint: Checkpoint | None, old_pauses: Sequence[Thread] | None) -> None:
        """Stand on a step. If the thread has later ones, give that step's pauses."""
        self._forking = old_pauses is not None
        self._old_pauses = old_pauses or ()
        if checkpoint is not None:
            self._load(checkpoint.step, self._journal.log.load(checkpoint))

    def state(self, *, subgraphs: bool = False) -> StateSnapshot:
        if self._last is None:
            return StateSnapshot({}, (), {"configurable": {"thread_id": self._thread.id}})
        stored, tasks = self._stored, None
        if self._old_pauses:  # a fork runs all the tasks, unless it answers these questions
            paused = replace(stored, journal=Journal(self._old_pauses[-1], "")).tasks()
            tasks = tuple(task._replace(result=None) for task in paused)
        shown = stored.snapshot(tasks, subgraphs=subgraphs)
        if not self._thread.mid_step:
            return shown
        values = self._with_finished()
        chats = {key: left.so_far() for key, left in self._leftovers(values).items()}
        return shown._replace(values=values | chats)

    async def update(self, values: Any, as_node: str | None) -> RunConfig:
        if as_node is not None and as_node != START and as_node not in self._blueprint.nodes:
            raise InvalidUpdateError(
                f"as_node={as_node!r} is not a node. "
                f"Use one of: {', '.join(self._blueprint.nodes)}."
            )
        self._read_context()
        last = self._last
        if as_node is not None or last is None:
            await self._update_as(as_node or START, values)
        elif self._thread.mid_step or not self._can_route_again(last.routed_by):
            await self._update_in_place(values, (), {})
        else:
            await self._update_as(last.routed_by or START, values, again=True)
        assert self._last is not None
        return self._stored.config_of(self._last.id)

    async def recover(self, *, repeat_all: bool) -> bool:
        if self._thread.has_version_1 or (self._last and self._stored.may_be_at_breakpoint()):
            return False
        if self._last and not (repeat_all or self._stored.may_run_again()):
            return False
        for call in self._journal.calls_under_way():
            await call.note(started=True, lost=True)
        return True

    async def settle(self) -> None:
        if self._due():
            self._arrived.clear()
            self._settle({})
            self._step += 1
            await self._commit([], "update", None)

    async def _begin(self, given: Any) -> list[Task]:
        if given is not None and not isinstance(given, Command):
            return await self._begin_anew(given)
        command: Command[Any] = given or Command()
        answers = {} if command.resume is NO_ANSWER else self._read_answers(command.resume)
        if self._last is None:
            raise CheckpointError(
                f"Thread {self._thread.id!r} has nothing to carry on from. Start it with an input."
            )
        if command.update is not None or command.goto or self._forking:
            tasks = await self._update_in_place(command.update, command.goto, answers)
        else:
            tasks = self._stored_tasks()
            self._stored.check_subgraphs()
            if answers:
                await self._thread.keep_pause(self._last.id)
        if answers:
            await self._thread.add_answers(answers)
        return self._carry_on(tasks)

    async def _begin_anew(self, given: Any) -> list[Task]:
        self._arrived.clear()
        unsettled = self._settle(self._blueprint.read_input(given))
        self._mark_history()
        entry = await self._enter(given)
        writes = entry.writes or {}
        if unsettled:
            entry.preview = entry.preview or self._state.preview(START, writes)
            for key, value in writes.items():
                encode(self._thread.codec, value, f"the state key {key!r}")
            # A checkpoint of its own, so that editing the new message does not undo it.
            self._step += 1
            await self._commit([], "update", None)
            self._show_checkpoint()
        if self._last is not None and not entry.writes:
            self._show_state()  # filters reach the output only by way of a snapshot
        return await self._finish_step([entry])

    def _settle(self, writes: Mapping[str, Any]) -> bool:
        """Make history of an unfinished step, before `writes`. True if that adds to a chat."""
        if not self._due():
            return False
        before, values = self._state.values, self._with_finished()
        # A fork's step may have run, and format version 1 does not say which calls started.
        in_doubt = self._forking or self._thread.has_version_1
        chats = {
            key: left.settled(writes.get(key, []), in_doubt=in_doubt)
            for key, left in self._leftovers(values).items()
        }
        self._state.values = values | chats
        return any(chat != before.get(key) for key, chat in chats.items())

    def _due(self) -> list[tuple[str, Ledger]]:
        return self._stored.due() if self._last else []

    def _with_finished(self) -> dict[str, Any]:
        return self._stored.with_finished() if self._last else self._state.values

    def _chats_in(self, writes: Mapping[str, Any]) -> set[str]:
        """The keys to which `writes` add messages, by id."""
        keys = self._blueprint.message_keys
        return {key for key in keys if key in writes and type(writes[key]) is not Overwrite}

    def _leftovers(
        self, values: dict[str, Any], due: list[tuple[str, Ledger]] | None = None
    ) -> dict[str, Leftovers]:
        due, blueprint = due or self._due(), self._blueprint
        keys = [key for key in blueprint.chat_keys if due and is_chat(values.get(key))]
        return {key: Leftovers(blueprint, key, values[key], due) for key in keys}

    def _read_answers(self, resume: Any) -> dict[str, str]:
        named = [*resume] if isinstance(resume, Mapping) else []
        if not any(_INTERRUPT_ID.fullmatch(str(key)) for key in named):
            named = []
        if self._old_pauses:
            fitting = [pause for pause in self._old_pauses if pause.pending.issuperset(named)]
            self._return_to((fitting or self._old_pauses)[-1])
        tasks = self._stored.tasks() if self._last else ()
        ids = [item.id for task in tasks for item in task.interrupts]
        if not ids:
            raise InvalidResume(
                f"Thread {self._thread.id!r} has no pending interrupt to resume. "
                "To carry on after a breakpoint or a failure, pass None as the input."
            )
        if named:
            if unknown := [key for key in named if key not in ids]:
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

    def _return_to(self, pause: Thread) -> None:
        """Stand where an old pause stood. The fork's first write stores its records again."""
        pause.pauses_left = self._thread.pauses_left
        self._thread = self._journal.thread = pause

    def _plan_beside(self, waiting: list[Task], done: list[Task]) -> list[Task]:
        """The tasks that follow `done`, less the nodes that are among the `waiting` already."""
        due = {task.node for task in waiting if task.send is None}
        planned = self._plan(done, others_due=bool(waiting))
        return [task for task in planned if task.send or task.node not in due]

    def _can_route_again(self, name: str | None) -> bool:
        blueprint = self._blueprint
        return (name == START or name in blueprint.nodes) and name not in blueprint.joins_after

    async def _update_in_place(self, values: Any, goto: Any, answers: dict[str, str]) -> list[Task]:
        """Change the state, and keep the next tasks with whatever progress they have made.

        One of `answers` that is for a call which this edits is added for the edited call.
        """
        assert self._last is not None
        caller = Node("update_state", self._blueprint.entry.action)
        tasks = self._stored_tasks()
        self._stored.check_subgraphs()
        added = Task(self._context, caller, None, self._step, 0)
        added.goto = self._blueprint.read_route(caller, goto, None)
        writes = dict(self._blueprint.read_update(caller, values))
        within_step: list[Write] = []
        finished: dict[str, Ledger] = {}
        for key, left in self._leftovers(self._with_finished()).items():
            finished |= left.finished_calls()
            if key in self._chats_in(writes):
                changes = read_messages(writes[key])
                answers |= left.answers_after(changes, answers)
                writes[key], below = left.route(changes)
                within_step += below
        self._state.apply([(caller.name, writes)])
        self._blueprint.state_schema.check(
            self._state.values, writes, "the update", whole=bool(writes)
        )
        self._step += 1
        tasks += self._plan_beside(tasks, [added])
        source = "update" if values is not None or goto else "fork"
        returning = self._forking and self._thread.mid_step
        plan = self._last.plan if returning or not self._forking else None
        routed_by = None if goto else self._last.routed_by
        await self._commit(tasks, source, routed_by, plan, prune=self._forking)
        for record in self._thread.within_step() if returning else ():
            await self._thread.append(record)
        if answers and self._thread.pending:
            await self._thread.keep_pause(self._last.id)
        for write in within_step:
            await write()
        for path in self._thread.subgraphs if self._thread.replacing else ():
            step, _ = (journal := Journal(self._thread, path)).load()
            if keys := journal.log.unread.keys() & self._thread.replacing:
                await journal.amend(step, {key: self._state.values[key] for key in keys})
        if writes and self._thread.mid_step:
            await self._note_struck(finished)
        replaced = self._blueprint.keys_replaced_by(writes)
        await self._stored.give_way({key: self._state.values[key] for key in replaced})
        for task in tasks:
            if task.writes:
                task.writes = {k: v for k, v in task.writes.items() if k not in replaced}
        return tasks

    async def _note_struck(self, before: dict[str, Ledger]) -> None:
        """Note which finished calls an update has taken out of the chat, or has put back."""
        chats = self._leftovers(self._with_finished()).values()
        now = {path: call for left in chats for path, call in left.finished_calls().items()}
        for path, call in (before | now).items():
            await call.note_struck(is_struck=path not in now)

    async def _update_as(self, name: str, values: Any, *, again: bool = False) -> None:
        """Act as if the node had just returned `values`."""
        blueprint = self._blueprint
        node = blueprint.entry if name == START else blueprint.nodes[name]
        acting = Task(self._context, node, None, self._step, 0)
        is_due = not again and any(
            name == due[0] for due in (self._last.next if self._last else ())
        )
        acting.alone = not is_due or len(self._due()) == 1
        writes = dict(blueprint.read_update(node, values))
        if self._last is None:
            self._state.add_defaults(blueprint.state_schema, writes)
        shown = self._with_finished()
        leftovers = self._leftovers(shown)
        if is_due:  # the other tasks start afresh, so only this one's progress stays
            own = [due for due in self._due() if due[0] == name and "writes" not in due[1].recall()]
            self._state.values = self._stored.with_finished(within=name)
            kept = self._leftovers(self._state.values, own[:1]) if own else {}
        else:
            self._state.values, kept = shown, leftovers
        self._state.values |= {k: left.with_progress(drafts=not is_due) for k, left in kept.items()}
        for key in leftovers.keys() & self._chats_in(writes):
            writes[key] = leftovers[key].fit(read_messages(writes[key]), self._state.values[key])
        await acting.accept(blueprint, self._state, writes, values)
        for join in [join for join in self._arrived if again and not join.sources]:
            if self._arrived[join] == {name}:  # a deferred node that only this router chose
                del self._arrived[join]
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
        planned = self._plan_beside(waiting, done)
        # After routing, as a router looks for the calls in the last message.
        for key, left in leftovers.items():
            self._state.values[key] = left.with_results(self._state.values[key])
        routed = len(done) == 1 and not waiting and node.routers
        await self._commit(waiting + planned, "update", name if routed else None)
