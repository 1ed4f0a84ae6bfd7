"""The records of one thread, and what they say has happened within its last step.

Only the outermost graph's steps are kept for good. What happens within a step (finished
tasks, answers, the steps of subgraphs) is stored at paths below it, and pruned with the next.
So that a pause can be answered again later, the next step holds a copy of those records.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import cached_property
from typing import Any

from anabranch._protocol.commands import Command
from anabranch._protocol.interrupts import Interrupt
from anabranch._protocol.messages import Message
from anabranch.checkpoint._item_records import record_of
from anabranch.checkpoint._items import Item
from anabranch.checkpoint._records import damaged, is_version_1, make_record, read_body
from anabranch.checkpoint._saver import Claim, Record
from anabranch.checkpoint._step_log import StepLog
from anabranch.checkpoint._steps import Checkpoint, Pause, encode, is_pause, read_steps

_ANSWERS = "|answers"
_PAUSES = "|pauses"


def _is_destination(value: Any) -> bool:
    """A node's name, or `[node, argument]` for a `Send`."""
    match value:
        case str() | [str(), _]:
            return True
    return False


def _is_draft(value: Any) -> bool:
    match value:
        case [str(), None | Message() | [int(), str()]]:
            return True
    return False


def _are_commands(value: Any) -> bool:
    return type(value) is list and all(type(item) is Command for item in value)


def _is_attempt(value: Any) -> bool:
    match value:
        case {"turn": int(), "asked": int(), "graphs": list(graphs), **outcome}:
            return (
                all(type(graph) is str for graph in graphs)
                and outcome.keys() in ({"error"}, {"result", "commands"})
                and all(_NOTES[str(key)](part) for key, part in outcome.items())
            )
    return False


_NOTES: dict[str, Callable[[Any], bool]] = {
    "writes": lambda value: isinstance(value, dict) and all(isinstance(k, str) for k in value),
    "goto": lambda value: type(value) is list and all(map(_is_destination, value)),
    "interrupts": lambda value: (
        isinstance(value, list | tuple)
        and all(isinstance(item, Interrupt) and type(item.id) is str for item in value)
    ),
    "error": lambda value: type(value) is str,
    "result": lambda value: isinstance(value, Message),
    "error_type": lambda value: type(value) is str,
    "commands": _are_commands,
    "struck": _are_commands,
    "lost": lambda value: value is True,
    "attempts": lambda value: type(value) is list and all(map(_is_attempt, value)),
    "started": lambda value: value is True,
    "replies": lambda value: type(value) is list and all(map(_is_draft, value)),
}
"""What a ledger can hold, and the test of each."""


def _note_texts(record: Record) -> dict[str, str]:
    note = read_body(record)
    if not _holds_texts(note) or note.keys() - _NOTES or ("writes" in note) != ("goto" in note):
        raise damaged("a task's record has the wrong fields")
    return note


def _read_answers(record: Record) -> Any:
    body = read_body(record)
    if len(body) != 1 or not _holds_texts(body.get("answers")):
        raise damaged("a record of answers has the wrong fields")
    return body["answers"]


def _read_pause(record: Record) -> tuple[str, Pause]:
    body = read_body(record)
    if len(body) != 2 or type(body.get("step")) is not str or not is_pause(body.get("records")):
        raise damaged("a record of a pause has the wrong fields")
    return body["step"], [Record(*fields) for fields in body["records"]]


def _holds_texts(value: Any) -> bool:
    return type(value) is dict and all(type(item) is str for item in value.values())


class Thread:
    """`records` are those within the step `last`. A fork from an earlier step has neither."""

    def __init__(
        self,
        thread_id: str,
        steps: StepLog,
        last: Checkpoint | None,
        records: Iterable[Record],
        claim: Claim | None,
    ) -> None:
        self.id = thread_id
        self.steps = steps
        """Those of the outermost graph."""
        self.last = last
        self.codec = steps.codec
        self.replacing: Set[str] = frozenset()
        """The state keys whose stored values are not needed, as an update replaces them."""
        self.subgraphs: dict[str, Checkpoint] = {}
        """The last step of each, by path."""
        self.appended = 0
        self.stored: dict[str, list[Record]] = {}
        """What was there when the run began, by path."""
        self._claim = claim
        for record in records:
            self.stored.setdefault(record.path, []).append(record)
        self.children: dict[str, list[str]] = {}
        self.noted_below: dict[str, list[str]] = {}
        self.answers: dict[str, str] = {}
        self._answered_pauses: list[tuple[str, Pause]] = []
        self.pauses_left: list[Pause] = []
        """Those at the last step, for the next step to hold."""
        if self.stored and last is None:
            read_body(next(iter(self.stored.values()))[0])  # a damaged path is the likelier cause
            raise damaged("the thread has work from within a step, and no step")
        # All are read now, so that damage stops a run before its first write.
        for path, found in self.stored.items():
            if path == _ANSWERS:
                for record in found:
                    self.answers.update(_read_answers(record))
            elif path == _PAUSES:
                self._answered_pauses = [*map(_read_pause, found)]
            elif found[0].base:
                self.subgraphs[path] = read_steps(found, {}, root=last)
                self.children.setdefault(path.rpartition("|")[0], []).append(path)
            else:
                self.noted_below.setdefault(path.rpartition("|")[0], []).append(path)
                for record in found:
                    _note_texts(record)

    def step_log(self, path: str) -> StepLog:
        return self.steps.below(path) if path else self.steps

    @property
    def mid_step(self) -> bool:
        return bool(self.stored)

    @cached_property
    def has_version_1(self) -> bool:
        """That format did not note when a call started, and named calls otherwise."""
        within = any(is_version_1(found[0]) for found in self.stored.values())
        return within or (self.last is not None and self.last.is_version_1)

    @cached_property
    def _asked(self) -> set[str]:
        """The ids of the questions with which the tasks of the last step last paused."""
        tasks = (path for path in self.stored.keys() - {_ANSWERS, _PAUSES} if path.count("|") == 1)
        noted = (_note_texts(self.stored[path][-1]) for path in tasks)
        asked = (self._decode("interrupts", n["interrupts"]) for n in noted if "interrupts" in n)
        return {item.id for items in asked for item in items}

    @property
    def pending(self) -> set[str]:
        """The ids of the questions that wait for an answer."""
        return self._asked - self.answers.keys()

    def knows(self, path: str, first_question: str) -> bool:
        """Whether an earlier run stored or asked anything at `path`."""
        stored = path in self.stored or path in self.children
        return stored or first_question in self._asked or first_question in self.answers

    def read_note(self, record: Record) -> dict[str, Any]:
        return {key: self._decode(key, text) for key, text in _note_texts(record).items()}

    def _decode(self, key: str, text: str) -> Any:
        if not _NOTES[key](value := self.codec.loads(text)):
            raise damaged(f"a task's {key!r} has the wrong form")
        return value

    def pauses_at(self, step_id: object) -> list[Pause]:
        """Each time that the last step has waited for an answer, the present one included."""
        pauses = [pause for step, pause in self._answered_pauses if step == step_id]
        return [*pauses, self.within_step()] if self.pending else pauses

    def within_step(self) -> list[Record]:
        paths = (path for path in self.stored if path != _PAUSES)
        return [record for path in paths for record in self.stored[path]]

    def move_to_base(self) -> None:
        """Have subgraphs build on the base just made, as `last` will not be loaded with them."""
        assert self.steps.at is not None
        for path, checkpoint in self.subgraphs.items():
            if not is_version_1(self.stored[path][0]):
                self.stored[path][0] = checkpoint.first().over(self.steps.at, path)

    def take_pauses(self) -> list[Pause]:
        pauses, self.pauses_left = self.pauses_left, []
        return pauses

    async def keep_pause(self, step_id: str) -> None:
        """Store the present pause, as the run that answers it may end before the step does."""
        await self.append(make_record(_PAUSES, {"step": step_id, "records": self.within_step()}))

    def forget_below(self, path: str) -> None:
        for known in (self.stored, self.subgraphs, self.children, self.noted_below):
            for key in [key for key in known if f"{key}|".startswith(f"{path}|")]:
                del known[key]

    def is_answered(self, interrupt_id: str) -> bool:
        return interrupt_id in self.answers

    def answer_to(self, interrupt_id: str) -> Any:
        return self.codec.loads(self.answers[interrupt_id])

    def encode_answers(self, answers: Mapping[str, Any]) -> dict[str, str]:
        return {key: encode(self.codec, value, "the answer") for key, value in answers.items()}

    async def add_answers(self, encoded: dict[str, str]) -> None:
        await self.append(make_record(_ANSWERS, {"answers": encoded}))
        self.answers.update(encoded)

    async def append(
        self, record: Record, items: Sequence[Item] = (), *, prune: bool = False
    ) -> None:
        assert self._claim is not None  # only a run or an update writes, and each has a claim
        self.appended += 1
        for item in items:
            await self._claim.append(record_of(item))
        await self._claim.append(record, prune=prune)
        for item in items:
            item.is_stored = True
