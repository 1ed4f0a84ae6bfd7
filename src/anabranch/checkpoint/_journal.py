"""A thread as one run sees it: a journal per graph call, and a ledger per task and tool call.

A node that runs again starts from its top, so its ledger must recognise what the node did before:
a question by its turn, a tool call by its id and arguments, and a subgraph by its input.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from itertools import count, islice
from time import time
from typing import Any

from anabranch._protocol.ids import new_id
from anabranch._protocol.interrupts import Interrupt, Paused
from anabranch._protocol.messages import Message
from anabranch.checkpoint._records import is_version_1, make_record
from anabranch.checkpoint._saver import Record
from anabranch.checkpoint._step_log import Written
from anabranch.checkpoint._steps import Step, encode
from anabranch.checkpoint._thread import Thread

_MOST_CALLS_IN_VERSION_1 = 256
_CALL_PATH = re.compile(r"\|[0-9a-f]{16}$")


def _digest(text: str, size: int) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=size).hexdigest()


def _without_ids(value: Any) -> Any:
    """A node that runs again makes the same messages with new ids."""
    if isinstance(value, Message):
        return replace(value, id="-")
    if type(value) is list:
        return [replace(item, id="-") if isinstance(item, Message) else item for item in value]
    return value


def _call_text(call: Mapping[str, Any]) -> str:
    """The same for a call that a JavaScript client has sent back, with `1` for `1.0`."""
    text = json.dumps([call["id"], call["name"], call["args"]], default=repr, skipkeys=True)
    return json.dumps(json.loads(text, parse_float=_plain_number), sort_keys=True)


def _plain_number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


class Journal:
    """The steps of one graph call."""

    def __init__(self, thread: Thread, path: str) -> None:
        self.thread = thread
        self.path = path
        self.log = thread.step_log(path)
        self._clean_at = -1 if thread.mid_step or thread.last is None else thread.appended

    def load(self) -> tuple[Step, dict[str, Any]]:
        """The last step of a subgraph that an earlier run stored, and its values."""
        last = self.log.latest = self.thread.subgraphs[self.path]
        return last.step, self.log.load(last)

    def given(self) -> dict[str, Any]:
        """The values that such a subgraph began with."""
        return self.thread.step_log(self.path).load(self.thread.subgraphs[self.path].first())

    async def add(
        self,
        step: Step,
        values: Mapping[str, Any],
        written: Written | None,
        *,
        prune: bool,
        same_plan: bool,
    ) -> None:
        pauses = () if self.path else self.thread.take_pauses()
        # The records of tasks that carry on may build on earlier steps, which a base would hide.
        may_rebase = not (self.path or (same_plan and self.thread.mid_step))
        step_record, items = self.log.record(
            step, values, pauses, written=written, may_rebase=may_rebase
        )
        if step_record.base and same_plan:
            self.thread.move_to_base()
        # If nothing at all was stored since the last step, there is nothing below it.
        needed = prune and self._clean_at != self.thread.appended
        if prune:
            self._clean_at = self.thread.appended + 1
        await self.thread.append(step_record, items, prune=needed)

    async def amend(self, step: Step, changes: Mapping[str, Any]) -> None:
        """Change keys of a waiting subgraph's state. This run carries it on from there."""
        edited = step._replace(id=new_id(), parent=step.id, source="update", at=time())
        record, _ = self.log.record(edited, changes)  # a subgraph's steps hold their items
        await self.thread.append(record)
        self.thread.stored[self.path].append(record)
        assert self.log.at is not None
        self.thread.subgraphs[self.path] = self.log.at

    def due_after(self, step: Step) -> list[tuple[str, Ledger]]:
        """The node and the ledger of each of a step's next tasks."""
        return [(due[0], self.ledger(f"{step.plan}-{at}")) for at, due in enumerate(step.next)]

    def calls_under_way(self) -> list[Ledger]:
        """The tool calls, at any depth, that an earlier run started and did not finish."""
        paths = (path for below in self.thread.noted_below.values() for path in below)
        calls = (Ledger(self.thread, path) for path in paths if _CALL_PATH.search(path))
        return [call for call in calls if "started" in call.recall()]

    def ledger(self, task_id: str) -> Ledger:
        return Ledger(self.thread, f"{self.path}|{task_id}")


class Ledger:
    """What a task, or one tool call in it, needs in order to run again from its top."""

    def __init__(self, thread: Thread, path: str) -> None:
        self.thread = thread
        self.path = path
        self._taken: set[str] = set()
        self._asked = self._called = 0
        self._calls: dict[tuple[str, int], Ledger] = {}
        self._times_called: dict[str, int] = {}
        self._noted: dict[str, Any] | None = None
        self.acted = False
        """Whether it may have taken effect before the question that it asks next."""
        self.attempt = 0
        self.running = 0
        """Subgraphs that it has under way."""
        self.owner: int | None = None
        """The id of the event loop's task that runs it. None for plain code."""

    async def restart(self) -> None:
        """A retry gets the same answers and tool results, and calls its subgraphs afresh."""
        self._asked = self._called = 0
        self.attempt += 1
        self._times_called.clear()
        for call in self._calls.values():
            call._asked = 0
        if self._taken:  # or else a later run would carry on with the failed attempt's
            self.thread.forget_below(self.path)
            await self.thread.append(self._record({"started": True}), prune=True)
            for call in self._calls.values():
                if call._noted:
                    await call.note(**call._noted)

    # Notes

    def recall(self) -> dict[str, Any]:
        """What was last noted here."""
        if self._noted is None:
            records = self.thread.stored.get(self.path)
            return self.thread.read_note(records[-1]) if records else {}
        return self._noted

    @property
    def has_begun(self) -> bool:
        """Whether an earlier run stored anything of this task."""
        return bool(self.recall() or self.thread.children.get(self.path))

    def recall_all(self) -> list[dict[str, Any]]:
        """What earlier runs noted here, oldest first."""
        return [*map(self.thread.read_note, self.thread.stored.get(self.path, ()))]

    async def note(self, **entries: Any) -> None:
        record = self._record(entries)
        self._noted = entries
        if self.path in self.thread.stored:  # for any other ledger at this path
            self.thread.stored[self.path].append(record)
        await self.thread.append(record)

    def _record(self, entries: Mapping[str, Any]) -> Record:
        texts = {key: encode(self.thread.codec, value, key) for key, value in entries.items()}
        return make_record(self.path, texts)

    async def note_start(self) -> None:
        """From here on it may take effect. Its questions stay, until it asks others."""
        noted = self.recall()
        self.acted = "started" in noted
        await self._note_started(noted.get("interrupts", ()))

    async def note_pause(self, interrupts: Sequence[Interrupt]) -> None:
        """Code asks first and acts afterwards, so at its first question it has done nothing."""
        if self.acted or self._asked > 1 or self._called:
            await self._note_started(interrupts)
        else:
            await self.note(interrupts=interrupts)

    async def _note_started(self, interrupts: Sequence[Interrupt], *more: Any) -> None:
        attempts = [*self.recall().get("attempts", ()), *more]
        kept = {"attempts": attempts} if attempts else {}
        await self.note(interrupts=interrupts, started=True, **kept)

    async def note_attempt(self, turn: int, outcome: Mapping[str, Any]) -> None:
        """A hook has run the tool. Its questions and subgraphs so far are noted too."""
        self.acted = True
        graphs = sorted(path.removeprefix(self.path) for path in self._taken)
        attempt = {"turn": turn, "asked": self._asked, "graphs": graphs, **outcome}
        await self._note_started(self.recall().get("interrupts", ()), attempt)

    async def note_struck(self, *, is_struck: bool) -> None:
        """A finished call's commands count only while the chat still waits for its result."""
        old, new = ("commands", "struck") if is_struck else ("struck", "commands")
        if old in (noted := self.recall()):
            await self.note(**{new if key == old else key: part for key, part in noted.items()})

    def skip_attempt(self, turn: int) -> Mapping[str, Any] | None:
        """The outcome that was noted for this turn, if any. All then goes on as if it had run."""
        attempts: list[dict[str, Any]] = self.recall().get("attempts", [])
        for attempt in attempts:
            if attempt["turn"] == turn:
                self._asked = max(self._asked, attempt["asked"])
                self._called = max(self._called, len(attempt["graphs"]))
                self._taken.update(self.path + graph for graph in attempt["graphs"])
                return attempt
        return None

    @property
    def drafts(self) -> Ledger:
        """Where the text that the task has streamed is noted."""
        return Ledger(self.thread, f"{self.path}|drafts")

    # Questions

    def ask(self, value: Any) -> Any:
        interrupt_id = self._question(self._asked)
        self._asked += 1
        if self.thread.is_answered(interrupt_id):
            return self.thread.answer_to(interrupt_id)
        encode(self.thread.codec, value, "the value given to interrupt()")
        raise Paused((Interrupt(value, interrupt_id),))

    def answers_for(self, heir: Ledger, given: Mapping[str, str]) -> dict[str, str]:
        """If one of `given` answers this, all its answers, under the ids that `heir` asks by."""
        found: dict[str, str] = {}
        for turn in count():
            asked = self._question(turn)
            if asked in given:
                return found | {heir._question(turn): given[asked]}
            if not self.thread.is_answered(asked):
                break
            found[heir._question(turn)] = self.thread.answers[asked]
        return {}

    def _question(self, turn: int) -> str:
        return _digest(f"{self.path}#{turn}", 16)

    # Tool calls

    def next_call(self, call: Mapping[str, Any]) -> Ledger:
        """The ledger of a call that is about to be made. Some servers send one call twice."""
        text = _call_text(call)
        times = self._times_called[text] = self._times_called.get(text, -1) + 1
        if (text, times) not in self._calls:
            self._calls[text, times] = self._call_ledger(call, text, times)
        return self._calls[text, times]

    def stored_call(self, call: Mapping[str, Any], times_before: int = 0) -> Ledger:
        """The ledger that an earlier run had for a call."""
        return self._call_ledger(call, _call_text(call), times_before)

    def calls(self) -> list[Ledger]:
        """Those of the calls for which an earlier run noted something."""
        return [Ledger(self.thread, path) for path in self.thread.noted_below.get(self.path, ())]

    def _call_ledger(self, call: Mapping[str, Any], text: str, times_before: int) -> Ledger:
        own = self._below(f"{times_before} {text}")
        if not self.thread.has_version_1:
            return own
        # Format version 1 named a call by its place in the reply, which an edit may have changed.
        fields = call["id"], call["name"], call["args"]
        places = (
            self._below(encode(self.thread.codec, [place, *fields], "a tool call"))
            for place in range(_MOST_CALLS_IN_VERSION_1)
        )
        known = (at for at in places if self.thread.knows(at.path, at._question(0)))
        return next(islice(known, times_before, None), own)

    def _below(self, name: str) -> Ledger:
        return Ledger(self.thread, f"{self.path}|{_digest(name, 8)}")

    # Subgraphs

    def journals(self) -> list[Journal]:
        """Those of the graphs that it called in an earlier run."""
        return [Journal(self.thread, path) for path in self.thread.children.get(self.path, ())]

    def stored_calls(self, nodes: Iterable[str]) -> list[Journal]:
        """The journals that an earlier run left here for one graph."""
        graph, paths = f"-{_digest(','.join(nodes), 4)}-", self.thread.children.get(self.path, ())
        return [Journal(self.thread, path) for path in paths if graph in path[len(self.path) :]]

    def subgraph(
        self, nodes: Iterable[str], given: Mapping[str, Any], caller: int | None
    ) -> Journal:
        """The journal of the next graph that this task calls: the stored one, if it has one.

        Concurrent calls can start in another order next time, so a call is known by its input.
        An input that differs each time is known by its turn, if the turn is certain: the `caller`
        is the owner itself, and no calls overlapped.
        """
        graph = _digest(",".join(nodes), 4)
        by_input = f"-{graph}-{self._input_digest(given)}"
        by_turn = f"{self.path}|{self._called}-{graph}-"
        self._called += 1
        stored = self.thread.children.get(self.path, ())
        free = [path for path in stored if path not in self._taken]
        names = [by_input]
        if any(is_version_1(self.thread.stored[path][0]) for path in free):
            texts = (f"{key}={self._input_text(key, value)}" for key, value in given.items())
            names.append(f"-{graph}-{_digest(','.join(texts), 8)}")
        path = next((p for p in free if any(name in p[len(self.path) :] for name in names)), None)
        if (
            path is None
            and self.owner in (None, caller)
            and not any(path.endswith("&") for path in stored)
        ):
            path = next((path for path in free if path.startswith(by_turn)), None)
        if path is None:
            unique = f"{self._called - 1}{by_input}-{len(stored) + len(self._taken)}"
            path = f"{self.path}|{unique}{'&' if self.running else ''}"
        self._taken.add(path)
        return Journal(self.thread, path)

    def _input_digest(self, given: Mapping[str, Any]) -> str:
        """It is made of digests of a list's items, so that a chat is not encoded for each call."""
        parts = []
        for key, value in given.items():

            def digest(part: Any, key: str = key) -> str:
                return _digest(self._input_text(key, part), 8)

            items = type(value) is list and self.thread.steps.fingerprints(key, value, digest)
            parts.append(f"{key}={''.join(items or [digest(value)])}{'*' * bool(items)}")
        return _digest(",".join(parts), 8)

    def _input_text(self, key: str, value: Any) -> str:
        return encode(self.thread.codec, _without_ids(value), f"the input key {key!r}")
