"""The stored form of a step: format version 1.

A step's record is a JSON object. Each value of the state is encoded as text, and the record
has only what changed in that text: how many characters stay, and what follows them. So a chat
stores each message once. Whenever those changes outweigh the state twice over, the record is a
base, with the whole state, which bounds the work of loading.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.messages import Message
from anabranch.checkpoint._codec import Codec
from anabranch.checkpoint._saver import Record

VERSION = 1
_LEAST_BETWEEN_BASES = 8192
_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None), Message})
_to_json = json.JSONEncoder(separators=(",", ":")).encode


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


def write_body(fields: Mapping[str, Any]) -> str:
    return _to_json({"v": VERSION, **fields})


def read_body(record: Record) -> dict[str, Any]:
    try:
        body: dict[str, Any] = json.loads(record.body)
        version = body.pop("v")
        newer = version > VERSION
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(error) from error
    if newer:
        raise CheckpointError(
            f"This thread has format version {version}, and this anabranch reads up to "
            f"{VERSION}. Upgrade anabranch."
        )
    return body


def damaged(error: Exception) -> CheckpointError:
    return CheckpointError(f"A stored record is damaged: {type(error).__name__}: {error}")


def encode(codec: Codec, value: Any, what: str) -> str:
    try:
        return codec.dumps(value)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot save {what}. {error}") from error


class _Value(NamedTuple):
    text: str
    same: Any
    """The value, or a copy of the list, if identity proves that it has not changed."""


_UNKNOWN = object()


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
        start = len(records) - 1
        while start and not records[start].base:
            start -= 1
        try:
            if not records[start].base:
                raise ValueError("the step that the others build on is missing")
            pieces: dict[str, list[tuple[int, str]]] = {}
            for record in records[start:]:
                body = read_body(record)
                for key, (kept, tail) in body.pop("values").items():
                    _splice(pieces.setdefault(key, []), kept, tail)
            step = Step(**body)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise damaged(error) from error
        values = {}
        for key, parts in pieces.items():
            text = "".join([tail for _, tail in parts])
            values[key] = self._codec.loads(text)
            self._values[key] = _remember(text, values[key])
        self._since_base = sum(len(record.body) for record in records[start + 1 :])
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

    def record(self, step: Step, values: Mapping[str, Any]) -> Record:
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
        body = write_body({**step._asdict(), "values": changes})
        self._values = new
        self._since_base = 0 if base else (since or 0) + len(body)
        return Record(self._path, body, base)

    def _encode(self, key: str, value: Any, old: _Value | None) -> _Value:
        """Every value is looked at, written or not: a node may have edited it in place."""
        what = f"the state key {key!r}"
        if old is not None:
            if old.same is value:
                return old
            both = type(value) is list and type(old.same) is list
            if both and 0 < len(old.same) <= len(value) and all(map(is_, old.same, value)):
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
    if not 0 <= kept - offset <= len(piece) or type(tail) is not str:
        raise ValueError("a change does not fit the value before it")
    parts += [(offset, piece[: kept - offset]), (kept, tail)]


def _shared_start(old: str, new: str) -> int:
    if new.startswith(old[:-1]):  # all but the closing bracket, as when a list grows
        return len(old) - 1
    low, high = 0, min(len(old), len(new))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if new.startswith(old[low:middle], low) else (low, middle - 1)
    return low
