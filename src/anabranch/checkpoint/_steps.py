"""The stored form of a step.

A step's record is a JSON object. Each value of the state is encoded as text, and the record
has only what changed in that text: how many characters stay, and what follows them. So a chat
stores each message once. Whenever those changes outweigh the state twice over, the record is a
base, with the whole state, which bounds the work of loading.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.messages import Message
from anabranch.checkpoint._codec import Codec
from anabranch.checkpoint._records import damaged, make_record, read_body
from anabranch.checkpoint._saver import Record

_LEAST_BETWEEN_BASES = 8192
_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None), Message})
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


def _is_change(value: Any) -> bool:
    return type(value) is list and [*map(type, value)] == [int, str]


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
    "values": lambda value: type(value) is dict and all(map(_is_change, value.values())),
    "pauses": lambda value: _is_list(value, is_pause),
}


def _check_fields(body: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if name not in body:
            raise damaged(f"a step has no {name!r}")
        if not _STEP_FIELDS[name](body[name]):
            raise damaged(f"a step's {name!r} has the wrong form")


def since_last_base(records: Sequence[Record], count: int) -> Sequence[Record]:
    """Those of the first `count` records that the last of them builds on, and that one."""
    start = max(count - 1, 0)
    while start and not records[start].base:
        start -= 1
    return records[start:count]


def read_texts(records: Sequence[Record]) -> tuple[Step, dict[str, str]]:
    """The last of `records`, and the text of each of its values."""
    pieces: dict[str, list[tuple[int, str]]] = {}
    body: dict[str, Any] = {}
    for record in since_last_base(records, len(records)):
        before, body = body, read_body(record)
        if unknown := body.keys() - _STEP_FIELDS:
            raise damaged(f"a step has the unknown field {min(unknown)!r:.80}")
        _check_fields(body, ("id", "values"))
        if not record.base and (not before or body.get("parent") != before["id"]):
            raise damaged("a step builds on one that is missing or out of place")
        for key, (kept, tail) in body["values"].items():
            _splice(pieces.setdefault(key, []), kept, tail)
    _check_fields(body, Step._fields)
    step = Step._make(body[name] for name in Step._fields)
    return step, {key: "".join([tail for _, tail in parts]) for key, parts in pieces.items()}


def pauses_before(record: Record) -> list[Pause]:
    """The pauses of the step that was stored before this one."""
    body = {"pauses": [], **read_body(record)}
    _check_fields(body, ["pauses"])
    return [[Record(*fields) for fields in pause] for pause in body["pauses"]]


def encode(codec: Codec, value: Any, what: str) -> str:
    try:
        return codec.dumps(value)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot save {what}. {error}") from error


class _Value(NamedTuple):
    text: str
    same: Any
    """The value, or a copy of the list, if identity proves that it has not changed."""


_UNKNOWN = sentinel("_UNKNOWN")


def _remember(text: str, value: Any) -> _Value:
    if type(value) is list and _IMMUTABLE.issuperset(map(type, value)):
        return _Value(text, value.copy())
    return _Value(text, value if type(value) in _IMMUTABLE else _UNKNOWN)


class StepLog:
    """Reads the steps at one path, and writes those that follow."""

    def __init__(self, path: str, codec: Codec) -> None:
        self._path = path
        self._codec = codec
        self._values: dict[str, _Value] = {}
        self._since_base: int | None = None

    def load(self, records: Sequence[Record]) -> tuple[Step, dict[str, Any]]:
        """The last of `records`, and its values."""
        records = since_last_base(records, len(records))
        step, texts = read_texts(records)
        values = {key: self._codec.loads(text) for key, text in texts.items()}
        self._values = {key: _remember(text, values[key]) for key, text in texts.items()}
        self._since_base = sum(len(record.body) for record in records[1:])
        return step, values

    def start_afresh(self) -> None:
        """Make the next record a base, as it does not follow the last one stored."""
        self._since_base = None

    def expect(self, step: Iterable[Mapping[str, Any]], values: Mapping[str, Any]) -> None:
        """Encode a key anew unless the step only appended to it.

        A node may edit a message's tool calls in place and return that same message.
        """
        counts: dict[str, int] = {}
        for writes in step:
            for key, value in writes.items():
                counts[key] = counts.get(key, 0) + (len(value) if type(value) is list else 1)
        for key, count in counts.items():
            if (old := self._values.get(key)) is not None:
                lists = type(old.same) is list and type(values[key]) is list
                if not lists or len(old.same) + count != len(values[key]):
                    self._values[key] = _Value(old.text, _UNKNOWN)

    def record(self, step: Step, values: Mapping[str, Any], pauses: Sequence[Pause]) -> Record:
        old = self._values
        new = {key: self._encode(key, value, old.get(key)) for key, value in values.items()}
        size = sum([len(value.text) for value in new.values()])
        since = self._since_base
        base = since is None or since > max(2 * size, _LEAST_BETWEEN_BASES)
        changes = {}
        for key, (text, _) in new.items():
            if base or key not in old:
                changes[key] = 0, text
            elif text != old[key].text:
                kept = _shared_start(old[key].text, text)
                changes[key] = kept, text[kept:]
        fields = {**step._asdict(), "values": changes, **({"pauses": pauses} if pauses else {})}
        record = make_record(self._path, fields, base=base)
        self._values = new
        self._since_base = 0 if base else (since or 0) + len(record.body)
        return record

    def _encode(self, key: str, value: Any, old: _Value | None) -> _Value:
        """Every value is looked at, written or not: a node may have edited it in place."""
        what = f"the state key {key!r}"
        if old is not None:
            if old.same is value:
                return old
            both = type(value) is list and type(old.same) is list
            if (
                both
                and 0 < len(old.same) <= len(value)
                and all(map(is_, old.same, value, strict=False))
            ):
                if not (added := value[len(old.same) :]):
                    return old
                tail = _remember(encode(self._codec, added, f"what was added to {what}"), added)
                same = _UNKNOWN if tail.same is _UNKNOWN else value.copy()
                return _Value(f"{old.text[:-1]},{tail.text[1:]}", same)
        return _remember(encode(self._codec, value, what), value)


def _splice(parts: list[tuple[int, str]], kept: int, tail: str) -> None:
    """Cut a text, held as (offset, piece) pairs, to `kept` characters and add `tail`."""
    while parts and parts[-1][0] >= kept:
        parts.pop()
    offset, piece = parts.pop() if parts else (0, "")
    if not 0 <= kept - offset <= len(piece):
        raise damaged("a change does not fit the value before it")
    parts += [(offset, piece[: kept - offset]), (kept, tail)]


def _shared_start(old: str, new: str) -> int:
    if new.startswith(old[:-1]):  # all but the closing bracket, as when a list grows
        return len(old) - 1
    low, high = 0, min(len(old), len(new))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if new.startswith(old[low:middle], low) else (low, middle - 1)
    return low
