"""The value of a state key as a row of items, and how it changes from one step to the next.

| Kind   | Its items                    | A change is                                            |
|--------|------------------------------|--------------------------------------------------------|
| `list` | those of the list            | pieces: slices of the items before it, and new items   |
| `dict` | each key, and then its value | the same                                               |
| `text` | the whole of any other value | how many characters of its text stay, and what follows |
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress, count
from operator import is_not
from typing import Any, NamedTuple

from anabranch._protocol.messages import Message
from anabranch.checkpoint._codec import Codec
from anabranch.checkpoint._item_records import LARGE, read_item
from anabranch.checkpoint._items import NOTHING, Item, edited, fresh_copies, is_up_to_date
from anabranch.checkpoint._records import damaged
from anabranch.checkpoint._saver import Record

_MISFIT = "a change does not fit the value before it"


class Value(NamedTuple):
    """A value as it is stored. Its list is never changed."""

    kind: str
    items: list[Item]
    size: int
    """The length of its items' texts."""

    def whole(self) -> Change:
        """The change that makes this from nothing."""
        return Change(self.kind, (0, *self.items) if self.kind == "text" else self.items)

    def since(self, old: Value | None) -> Change | None:
        """The change that makes this from any other value. None if they are the same."""
        if old is None or old.kind != self.kind:
            return self.whole()
        if [item.text for item in old.items] == [item.text for item in self.items]:
            return None
        if self.kind == "text":
            return self.whole()
        known = {item.text: [at, at + 1] for at, item in enumerate(old.items)}
        return Change(self.kind, [known.get(item.text, item) for item in self.items])


class Change(NamedTuple):
    kind: str
    pieces: Sequence[Any]
    """Each `[start, stop]` or an `Item`. For `text`, a count and an `Item` with what follows."""

    def items(self) -> list[Item]:
        """Its pieces that are whole items, as the end of a text is not."""
        if self.kind == "text" and self.pieces[0]:
            return []
        return [piece for piece in self.pieces if type(piece) is Item]

    def to_json(self, *, by_path: bool = False) -> Any:
        pieces = [
            ((by_path and piece.path) or piece.text) if type(piece) is Item else piece
            for piece in self.pieces
        ]
        return pieces if self.kind == "text" else {self.kind: pieces}


type Changes = Mapping[str, Change | None]
"""By state key. None says that a subgraph has the key as the outermost graph has it."""


def read_change(found: Any, items: dict[str, Record]) -> Change | None:
    match found:
        case None:
            return None
        case [int(kept), str(tail)]:
            return Change("text", (kept, Item(tail) if kept else read_item(tail, items)))
        case {"list": [*pieces], **more} | {"dict": [*pieces], **more} if not more:
            return Change(next(iter(found)), [_read_piece(piece, items) for piece in pieces])
    raise damaged("a step's 'values' has the wrong form")


def _read_piece(found: Any, items: dict[str, Record]) -> Any:
    match found:
        case str():
            return read_item(found, items)
        case [int(), int()]:
            return found
    raise damaged("a step's 'values' has the wrong form")


def _size(items: Iterable[Item]) -> int:
    return sum([len(item.text) for item in items])


# Replaying changes


def replay(start: Mapping[str, Value], steps: Iterable[Changes]) -> dict[str, Value]:
    """The values after each of `steps` in turn."""
    by_key: dict[str, list[Change]] = {}
    for changes in steps:
        for key, change in changes.items():
            if change is not None:
                by_key.setdefault(key, []).append(change)
            elif key not in start:
                raise damaged(_MISFIT)
    return {**start, **{key: _rebuild(start.get(key), each) for key, each in by_key.items()}}


def _rebuild(start: Value | None, changes: list[Change]) -> Value:
    kind, items = (start.kind, start.items.copy()) if start else ("", [])
    parts = [(0, items[0].text)] if kind == "text" else []
    for change in changes:
        if change.kind != kind:
            kind, items, parts = change.kind, [], []
        if kind == "text":
            kept, tail = change.pieces
            _splice(parts, kept, tail.text)
            items = [] if kept else [tail]
        else:
            _rearrange(items, change.pieces)
    if kind == "text" and not items:
        items = [Item("".join([text for _, text in parts]))]
    return Value(kind, items, _size(items))


def _rearrange(items: list[Item], pieces: Sequence[Any]) -> None:
    """In place, so that adding to a long list costs no copy of it."""
    kept, tail = 0, list[Item]()
    for piece in pieces:
        if type(piece) is Item:
            tail.append(piece)
        elif not 0 <= piece[0] <= piece[1] <= len(items):
            raise damaged(_MISFIT)
        elif piece[0] == kept and not tail:
            kept = piece[1]
        else:
            tail += items[piece[0] : piece[1]]
    items[kept:] = tail


def _splice(parts: list[tuple[int, str]], kept: int, tail: str) -> None:
    """Cut a text, held as (offset, piece) pairs, to `kept` characters and add `tail`."""
    while parts and parts[-1][0] >= kept:
        parts.pop()
    offset, piece = parts.pop() if parts else (0, "")
    if not 0 <= kept - offset <= len(piece):
        raise damaged(_MISFIT)
    parts += [(offset, piece[: kept - offset]), (kept, tail)]


# Values that a run holds


class LiveValue(NamedTuple):
    """A stored value, and the objects that stand for it in a run's state."""

    stored: Value
    value: Any
    objects: list[Any]
    """One for each item. NOTHING for an item that must be stored again."""

    def is_as_long(self, value: Any) -> bool:
        """Whether `value` is the same object, and has neither grown nor shrunk."""
        kind, length = self.stored.kind, len(self.objects)
        return value is self.value and (
            kind == "text" or len(value) == (length if kind == "list" else length // 2)
        )

    def without_edited(self) -> LiveValue:
        """Forget the objects that have been edited in place. It is `self` if none has."""
        if not (places := edited(self.stored.items, self.objects)):
            return self
        objects = self.objects.copy()
        for at in places:
            objects[at] = NOTHING
        return LiveValue(self.stored, self.value, objects)


def hold(stored: Value, codec: Codec) -> tuple[Any, LiveValue]:
    """A stored value for a run, and what tells later whether the run has changed it."""
    kind, items, _ = stored
    objects, decoded = fresh_copies(items, codec)
    outdated = [at for at in decoded if not is_up_to_date(items[at], objects[at], codec)]
    value = _join(kind, objects)
    for at in outdated:
        objects[at] = NOTHING
    return value, LiveValue(stored, NOTHING if outdated else value, objects)


def copy_of(stored: Value, codec: Codec) -> Any:
    """A stored value for a reader, who shares no part of it that can be edited."""
    return _join(stored.kind, fresh_copies(stored.items, codec)[0])


def peek(stored: Value, codec: Codec) -> Any:
    """A stored value to look at and not to keep, which for a chat is far quicker than a copy."""
    privates = [item.private for item in stored.items]
    is_chat = stored.kind == "list" and {Message}.issuperset(map(type, privates))
    return privates if is_chat else copy_of(stored, codec)


def _join(kind: str, objects: list[Any]) -> Any:
    if kind != "dict":
        return objects.copy() if kind == "list" else objects[0]
    if len(objects) % 2 or not _are_texts(objects[::2]):
        raise damaged("a dict's items are not keys and values in turn")
    return dict(zip(objects[::2], objects[1::2], strict=True))


def _are_texts(keys: Iterable[Any]) -> bool:
    return {str}.issuperset(map(type, keys))


def follow(old: LiveValue | None, value: Any, codec: Codec) -> tuple[LiveValue, Change | None]:
    """What `value` is stored as, after `old`. An object that `old` has is not looked into."""
    if type(value) is list:
        kind, objects = "list", value.copy()
    elif type(value) is dict and _are_texts(value):
        kind, objects = "dict", [*chain.from_iterable(value.items())]
    else:
        kind, objects = "text", [value]
    if old is not None and old.stored.kind != kind:
        old = None
    if kind == "text":
        stored, change = _follow_text(old, value, codec)
    else:
        stored, change = _follow_items(old, kind, objects, codec)
    return LiveValue(stored, value, objects), change


def _follow_text(old: LiveValue | None, value: Any, codec: Codec) -> tuple[Value, Change | None]:
    if old is not None and old.objects[0] is value:
        return old.stored, None
    text, before = codec.dumps(value), old.stored.items[0].text if old else ""
    if old is not None and text == before:
        return old.stored, None
    item, kept = Item(text).keep(value, codec), _shared_start(before, text)
    kept = kept if kept >= LARGE else 0  # a whole item is stored once, and a part is not
    return Value("text", [item], len(text)), Change(
        "text", (kept, Item(text[kept:]) if kept else item)
    )


def _follow_items(
    old: LiveValue | None, kind: str, objects: list[Any], codec: Codec
) -> tuple[Value, Change | None]:
    (_, before, size), _, were = old or (Value(kind, [], 0), None, [])
    same = map(is_not, were, objects, strict=False)
    kept = next(compress(count(), same), min(len(were), len(objects)))
    by_identity = dict(zip(map(id, were[kept:]), count(kept), strict=False))
    by_text = {item.text: at for at, item in enumerate(before[kept:], kept)}
    pieces: list[Any] = [[0, kept]] if kept else []
    items, due = before[:kept], kept
    for it in objects[kept:]:
        # Equal items are many in a list of numbers, so the one that is due comes first.
        at = due if due < len(were) and were[due] is it else by_identity.get(id(it))
        if at is None:
            text = codec.dumps([it])[1:-1]  # in a list, as its depth counts from there
            at = due if due < len(before) and before[due].text == text else by_text.get(text)
            if at is None:
                items.append(Item(text).keep(it, codec))
                pieces.append(items[-1])
                continue
        items.append(before[at])
        if pieces and at == due and type(pieces[-1]) is list:
            pieces[-1][1] += 1
        else:
            pieces.append([at, at + 1])
        due = at + 1
    if old is not None and pieces == ([[0, len(before)]] if before else []):
        return old.stored, None
    size += _size(items[kept:]) - _size(before[kept:])
    return Value(kind, items, size), Change(kind, pieces)


def _shared_start(old: str, new: str) -> int:
    if old and new.startswith(old[:-1]):  # all but the closing quote, as when a string grows
        return len(old) - 1
    low, high = 0, min(len(old), len(new))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if new.startswith(old[low:middle], low) else (low, middle - 1)
    return low
