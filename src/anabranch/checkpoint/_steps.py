"""The stored form of a step, and the checkpoints that are read from it.

A step's record has only what changed since its parent, which is any step since the last base. A
base lists the whole state, which bounds the work of loading. A subgraph's first step is a base
`over` a step of the outermost graph, and has only what differs from that.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from anabranch._protocol.errors import CheckpointError
from anabranch.checkpoint._codec import Codec
from anabranch.checkpoint._records import damaged, is_version_1, make_record, read_body
from anabranch.checkpoint._saver import Record
from anabranch.checkpoint._values import Changes, Value, read_change, replay

_WEIGHT_OF_A_RECORD = 1000
_WEIGHT_OF_AN_ITEM = 100
_YEAR_9999 = 253_370_764_800

type Pause = Sequence[Record]
"""The records within a step, as they were while it waited for an answer."""


class Step(NamedTuple):
    """All of a checkpoint but its values."""

    id: str
    parent: str | None
    plan: str
    """Starts the ids of the next tasks. An update in mid-step keeps it, and so their progress."""
    number: int
    source: str
    at: float
    routed_by: str | None
    """The node whose edges alone chose the next tasks, if one did."""
    next: Sequence[Sequence[Any]]
    """`[node]`, or `[node, encoded argument]` for a `Send`."""
    joins: Sequence[Sequence[Any]]
    """`[sources, target, those that have arrived]`."""


def _is_text(value: Any) -> bool:
    return type(value) is str


def _is_list(value: Any, of: Callable[[Any], bool] = _is_text) -> bool:
    return type(value) is list and all(map(of, value))


def _is_join(value: Any) -> bool:
    match value:
        case [sources, str(), arrived]:
            return _is_list(sources) and _is_list(arrived) and set(arrived) <= set(sources)
    return False


def is_pause(value: Any) -> bool:
    return _is_list(value, lambda row: type(row) is list and [*map(type, row)] == [str, str, bool])


_STEP_FIELDS: dict[str, Callable[[Any], bool]] = {
    "id": _is_text,
    "parent": lambda value: value is None or _is_text(value),
    "plan": _is_text,
    "number": lambda value: type(value) is int and abs(value) < 2**63,
    "source": _is_text,
    "at": lambda value: type(value) in (int, float) and 0 <= value < _YEAR_9999,
    "routed_by": lambda value: value is None or _is_text(value),
    "next": lambda value: _is_list(value, lambda due: _is_list(due) and len(due) in (1, 2)),
    "joins": lambda value: _is_list(value, _is_join),
    "values": lambda value: type(value) is dict,
    "over": _is_text,
    "pauses": lambda value: _is_list(value, is_pause),
}


def _check_fields(body: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if name not in body:
            raise damaged(f"a step has no {name!r}")
        if not _STEP_FIELDS[name](body[name]):
            raise damaged(f"a step's {name!r} has the wrong form")


class Checkpoint:
    """A stored step, linked to those before it. Runs and readers share it, and none changes it."""

    __slots__ = (
        "_builds_on",
        "_changes",
        "_fields",
        "_record_hash",
        "_step",
        "_values",
        "id",
        "is_version_1",
        "previous",
        "since_base",
        "weight",
    )

    def __init__(
        self,
        record: Record,
        fields: dict[str, Any],
        changes: Changes,
        builds_on: Checkpoint | None,
        previous: Checkpoint | None,
        step: Step | None = None,
    ) -> None:
        self.id: str = fields["id"]
        self.is_version_1 = is_version_1(record)
        self.previous = None if record.base and not record.path else previous
        """The one stored before it at its path. For the outermost graph, None at a base."""
        weight = len(record.body) + _WEIGHT_OF_A_RECORD
        for change in filter(None, changes.values()):
            weight += _WEIGHT_OF_AN_ITEM * len(change.pieces)
            weight += sum([len(item.text) for item in change.items() if item.path])
        self.weight: int = weight + (self.previous.weight if self.previous else 0)
        """What it costs to load and to keep, with those before it, in characters."""
        self.since_base: int = 0 if record.base or not previous else previous.since_base + weight
        self._fields = fields
        self._changes = changes
        self._builds_on = builds_on
        self._step = step
        self._record_hash = hash(record)
        self._values: dict[str, Value] | None = None

    @property
    def step(self) -> Step:
        if self._step is None:
            _check_fields(self._fields, Step._fields)
            self._step = Step._make(self._fields[name] for name in Step._fields)
        return self._step

    def is_in(self, record: Record) -> bool:
        """Whether `record` is the one that this was stored as."""
        return hash(record) == self._record_hash

    def values(self) -> dict[str, Value]:
        steps: list[Changes] = []
        at = self
        while (start := at._values) is None:
            steps.append(at._changes)
            if at._builds_on is None or "over" in at._fields:
                shared = at._builds_on.values() if at._builds_on else {}
                start = {key: shared[key] for key in at._changes if key in shared}
                break
            at = at._builds_on
        return replay(start, reversed(steps)) if steps else start

    def become_latest(self, values: dict[str, Value], before: Checkpoint | None) -> None:
        """Only the latest step keeps its values. Those of the others are replayed on demand."""
        if before is not None:
            before._values = None
        self._values = values

    def and_earlier(self) -> Iterator[Checkpoint]:
        at: Checkpoint | None = self
        while at is not None:
            yield at
            at = at.previous

    def first(self) -> Checkpoint:
        *_, first = self.and_earlier()
        return first

    def lineage(self) -> list[Checkpoint]:
        """Its base, and each step that leads from there to this one."""
        line = [self]
        while (parent := line[-1]._builds_on) is not None:
            line.append(parent)
        return line[::-1]

    def pauses(self) -> list[Pause]:
        """The pauses of the step that was stored before this one."""
        return self.pauses_in(self._fields)

    @staticmethod
    def pauses_in(body: dict[str, Any]) -> list[Pause]:
        body = {"pauses": [], **body}
        _check_fields(body, ["pauses"])
        return [[Record(*fields) for fields in pause] for pause in body["pauses"]]

    def over(self, root: Checkpoint, path: str) -> Record:
        """A subgraph's step as a base over another step of the outermost graph."""
        shared = root.values()
        changes = {key: value.since(shared.get(key)) for key, value in self.values().items()}
        texts = {key: change and change.to_json() for key, change in changes.items()}
        fields = {**self.step._asdict(), "over": root.id, "values": texts}
        return make_record(path, fields, base=True)


def read_steps(
    records: Sequence[Record],
    items: dict[str, Record],
    known: Checkpoint | None = None,
    root: Checkpoint | None = None,
) -> Checkpoint:
    """The last of `records`, which follow `known`. For a subgraph's, give the thread's `root`."""
    latest = known
    for record in records:
        body = read_body(record)
        if unknown := body.keys() - _STEP_FIELDS:
            raise damaged(f"a step has the unknown field {min(unknown)!r:.80}")
        _check_fields(body, ("id", "values"))
        changes = {key: read_change(change, items) for key, change in body.pop("values").items()}
        builds_on: Checkpoint | None
        if "over" in body:
            builds_on = _find(root if record.base else None, body["over"])
        else:
            builds_on = None if record.base else _find(latest, body.get("parent"))
        latest = Checkpoint(record, body, changes, builds_on, latest)
    assert latest is not None
    _ = latest.step  # so that damage shows now
    latest.become_latest(latest.values(), known if records else None)
    return latest


def _find(latest: Checkpoint | None, step_id: object) -> Checkpoint:
    for checkpoint in latest.and_earlier() if latest else ():
        if checkpoint.id == step_id:
            return checkpoint
    raise damaged("a step builds on one that is missing or out of place")


def encode(codec: Codec, value: Any, what: str) -> str:
    try:
        return codec.dumps(value)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot save {what}. {error}") from error
