"""A thread as one run sees it: a journal per graph call, and a ledger per task.

Only the outermost graph's steps are kept for good. What happens within a step (finished
tasks, answers, the steps of subgraphs) is stored at paths below it, and pruned with the next.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from anabranch._protocol.interrupts import Interrupt, Paused
from anabranch._protocol.messages import Message
from anabranch.checkpoint._codec import Codec
from anabranch.checkpoint._records import damaged, make_record, read_body
from anabranch.checkpoint._saver import Claim, Record
from anabranch.checkpoint._steps import Step, StepLog, encode, read_texts

_ANSWERS = "|answers"


def _digest(text: str, size: int) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=size).hexdigest()


def _without_ids(value: Any) -> Any:
    """A node that runs again makes the same messages with new ids."""
    if isinstance(value, Message):
        return replace(value, id="-")
    if type(value) is list:
        return [replace(item, id="-") if isinstance(item, Message) else item for item in value]
    return value


def _is_destination(value: Any) -> bool:
    """A node's name, or `[node, argument]` for a `Send`."""
    match value:
        case str() | [str(), _]:
            return True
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
}
"""What a ledger can hold, and the test of each."""


def _read_note(record: Record) -> dict[str, str]:
    note = read_body(record)
    if not _holds_texts(note) or note.keys() - _NOTES or ("writes" in note) != ("goto" in note):
        raise damaged("a task's record has the wrong fields")
    return note


def _read_answers(record: Record) -> Any:
    body = read_body(record)
    if len(body) != 1 or not _holds_texts(body.get("answers")):
        raise damaged("a record of answers has the wrong fields")
    return body["answers"]


def _holds_texts(value: Any) -> bool:
    return type(value) is dict and all(type(item) is str for item in value.values())


class Thread:
    def __init__(
        self, thread_id: str, records: Iterable[Record], codec: Codec, claim: Claim | None
    ) -> None:
        self.id = thread_id
        self.codec = codec
        self.appended = 0
        self.stored: dict[str, list[Record]] = {}
        """What was there when the run began, by path."""
        self._claim = claim
        for record in records:
            self.stored.setdefault(record.path, []).append(record)
        self.children: dict[str, list[str]] = {}
        self._answers: dict[str, str] = {}
        # All are read now, so that damage stops a run before its first write.
        for path, found in self.stored.items():
            if path == _ANSWERS:
                for record in found:
                    self._answers.update(_read_answers(record))
            elif path != "" and found[0].base:
                read_texts(found)
                self.children.setdefault(path.rpartition("|")[0], []).append(path)
            elif path != "":
                for record in found:
                    _read_note(record)
        if self.stored and "" not in self.stored:
            raise damaged("the thread has work from within a step, and no step")

    @property
    def mid_step(self) -> bool:
        return any(self.stored)  # some path other than ""

    def forget_below(self, path: str) -> None:
        for known in (self.stored, self.children):
            for key in [key for key in known if f"{key}|".startswith(f"{path}|")]:
                del known[key]

    def is_answered(self, interrupt_id: str) -> bool:
        return interrupt_id in self._answers

    def answer_to(self, interrupt_id: str) -> Any:
        return self.codec.loads(self._answers[interrupt_id])

    def encode_answers(self, answers: Mapping[str, Any]) -> dict[str, str]:
        return {key: encode(self.codec, value, "the answer") for key, value in answers.items()}

    async def add_answers(self, encoded: dict[str, str]) -> None:
        await self.append(make_record(_ANSWERS, {"answers": encoded}))
        self._answers.update(encoded)

    async def append(self, record: Record, *, prune: bool = False) -> None:
        assert self._claim is not None  # only a run or an update writes, and each has a claim
        self.appended += 1
        await self._claim.append(record, prune=prune)


class Journal:
    """The steps of one graph call."""

    def __init__(self, thread: Thread, path: str) -> None:
        self.thread = thread
        self.path = path
        self.log = StepLog(path, thread.codec)
        self._clean_at = -1 if thread.mid_step or not thread.stored else thread.appended

    async def add(self, step: Step, values: Mapping[str, Any], *, prune: bool = True) -> None:
        record = self.log.record(step, values)
        # If nothing at all was stored since the last step, there is nothing below it.
        needed = prune and self._clean_at != self.thread.appended
        if prune:
            self._clean_at = self.thread.appended + 1
        await self.thread.append(record, prune=needed)

    def ledger(self, task_id: str) -> Ledger:
        return Ledger(self.thread, f"{self.path}|{task_id}")


class Ledger:
    """What a task, or one tool call in it, needs in order to run again from its top."""

    def __init__(self, thread: Thread, path: str) -> None:
        self.thread = thread
        self._path = path
        self._taken: set[str] = set()
        self._asked = self._called = 0
        self.running = 0
        """Subgraphs that it has under way."""
        self.owner: int | None = None
        """The id of the event loop's task that runs it. None for plain code."""

    async def restart(self) -> None:
        """A retry gets the same answers, and calls its subgraphs afresh."""
        self._asked = self._called = 0
        if self._taken:  # or else a later run would carry on with the failed attempt's
            self.thread.forget_below(self._path)
            await self.thread.append(make_record(self._path, {}), prune=True)

    def ask(self, value: Any) -> Any:
        interrupt_id = _digest(f"{self._path}#{self._asked}", 16)
        self._asked += 1
        if self.thread.is_answered(interrupt_id):
            return self.thread.answer_to(interrupt_id)
        encode(self.thread.codec, value, "the value given to interrupt()")
        raise Paused((Interrupt(value, interrupt_id),))

    def branch(self, key: Any) -> Ledger:
        text = encode(self.thread.codec, key, "a tool call")
        return Ledger(self.thread, f"{self._path}|{_digest(text, 8)}")

    def recall(self) -> dict[str, Any]:
        """What was last noted here, by an earlier run."""
        if (records := self.thread.stored.get(self._path)) is None:
            return {}
        note = {key: self.thread.codec.loads(text) for key, text in _read_note(records[-1]).items()}
        for key, value in note.items():
            if not _NOTES[key](value):
                raise damaged(f"a task's {key!r} has the wrong form")
        return note

    async def note(self, **entries: Any) -> None:
        texts = {key: encode(self.thread.codec, value, key) for key, value in entries.items()}
        await self.thread.append(make_record(self._path, texts))

    def stored_calls(self, nodes: Iterable[str]) -> list[Journal]:
        """The journals that an earlier run left here for one graph."""
        graph, paths = f"-{_digest(','.join(nodes), 4)}-", self.thread.children.get(self._path, ())
        return [Journal(self.thread, path) for path in paths if graph in path[len(self._path) :]]

    def subgraph(
        self, nodes: Iterable[str], given: Mapping[str, Any], caller: int | None
    ) -> Journal:
        """The journal of the next graph that this task calls: the stored one, if it has one.

        Concurrent calls can start in another order next time, so a call is known by its input.
        An input that differs each time is known by its turn, if the turn is certain: the `caller`
        is the owner itself, and no calls overlapped.
        """
        codec = self.thread.codec
        texts = [
            f"{key}={encode(codec, _without_ids(value), f'the input key {key!r}')}"
            for key, value in given.items()
        ]
        graph = _digest(",".join(nodes), 4)
        by_input = f"-{graph}-{_digest(','.join(texts), 8)}"
        by_turn = f"{self._path}|{self._called}-{graph}-"
        self._called += 1
        stored = self.thread.children.get(self._path, ())
        free = [path for path in stored if path not in self._taken]
        path = next((path for path in free if by_input in path[len(self._path) :]), None)
        if (
            path is None
            and self.owner in (None, caller)
            and not any(path.endswith("&") for path in stored)
        ):
            path = next((path for path in free if path.startswith(by_turn)), None)
        if path is None:
            unique = f"{self._called - 1}{by_input}-{len(stored) + len(self._taken)}"
            path = f"{self._path}|{unique}{'&' if self.running else ''}"
        self._taken.add(path)
        return Journal(self.thread, path)
