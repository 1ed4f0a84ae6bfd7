"""An item: a value that is stored as one text, such as one message of a chat.

An item is encoded once and decoded once. It keeps a private copy of its value, which shares the
value's strings. Comparing with that copy shows, far quicker than encoding would, whether anyone
has edited the value in place, and copying it is quicker than decoding. A message is given out
sealed, and needs neither the copy nor the comparison unless someone looks at its content.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.messages import Message
from anabranch._protocol.sealed import is_sealed
from anabranch.checkpoint._codec import Codec
from anabranch.checkpoint._records import damaged

NOTHING: Any = sentinel("NOTHING")
"""Stands for an object that is not at hand. It is equal to no value."""

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
_EDITABLE = ("blocks", "metadata", "usage")
_MESSAGE_SLOTS = [vars(Message)[name] for name in Message.__slots__]
_FIXED_SLOTS = [slot for slot in _MESSAGE_SLOTS if slot.__name__ not in _EDITABLE]


class Item:
    __slots__ = ("fingerprint", "lent", "look", "private", "sealed", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self.private: Any = NOTHING
        self.look: Any = NOTHING
        """The parts of `private` that can be edited."""
        self.lent: Any = NOTHING
        """The copy that runs are given, for as long as it is found unedited."""
        self.sealed: Any = NOTHING
        """The same, for a copy that cannot have been edited: an atom, or an unopened message."""
        self.fingerprint: str | None = None

    def keep(self, value: Any, codec: Codec) -> Item:
        """Take the private copy from a value whose text is this item's."""
        self._keep(
            _copy(value, lambda it: _Encoded(codec, self.text if it is value else codec.dumps(it)))
        )
        return self

    def _keep(self, private: Any) -> None:
        is_message = type(private) is Message
        self.look = (private.blocks, private.metadata, private.usage) if is_message else private
        self.private = private

    def copy(self) -> Any:
        """A value that nobody else has, or NOTHING if it must be decoded."""
        private = self.private
        if type(private) is not Message:
            return _copy_data(private, _decoded)
        message = object.__new__(Message)
        for slot in _FIXED_SLOTS:
            if type(part := slot.__get__(private)) not in _ATOMS:
                return _copy(private, _decoded)
            slot.__set__(message, part)
        object.__setattr__(message, "_open", self._open)
        return message

    def _open(self, message: Message) -> dict[str, Any]:
        if message is self.sealed:
            self.sealed = NOTHING
        return {name: _copy_data(getattr(self.private, name), _decoded) for name in _EDITABLE}

    def lend(self, fresh: Any) -> None:
        """Let later runs have a copy too. A message is theirs only while it stays sealed."""
        if type(fresh) in _ATOMS or (type(fresh) is Message and is_sealed(fresh)):
            self.sealed = fresh
        elif type(fresh) is not Message:
            self.lent = fresh


def fresh_copies(items: Sequence[Item], codec: Codec) -> list[Any]:
    """The values of `items`, which nobody else has. Plain data is decoded only the first time."""
    copies = [item.copy() for item in items]
    if new := [at for at, value in enumerate(copies) if value is NOTHING]:
        values = codec.loads(f"[{','.join([items[at].text for at in new])}]")
        if len(values) != len(new):
            raise damaged("an item is not one value")
        for at, value in zip(new, values, strict=True):
            try:
                items[at]._keep(_copy(value, _refuse))
            except _NotPlain:
                copies[at] = value
            else:
                copies[at] = items[at].copy() if type(value) is Message else value
    return copies


def is_up_to_date(item: Item, value: Any, codec: Codec) -> bool:
    """Whether a fresh copy would be stored as `item` is. It is not if its class has changed."""
    if item.private is NOTHING:
        with suppress(CheckpointError):
            if codec.dumps(value) == item.text:
                item.keep(value, codec)
    return item.private is not NOTHING


def edited(items: Sequence[Item], objects: Sequence[Any]) -> list[int]:
    """The places of the objects that may no longer be what their items hold."""
    try:
        return [
            at
            for at, item in enumerate(items)
            if (it := objects[at]) is NOTHING
            or (
                it is not item.sealed
                and item.look != ((it.blocks, it.metadata, it.usage) if type(it) is Message else it)
            )
        ]
    except Exception:  # an edit has put in something that cannot be compared, such as an array
        return [*range(len(items))]


class _Encoded:
    """In a private copy, a part that is not plain data. Only its text can be relied on."""

    __slots__ = ("_codec", "text")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, codec: Codec, text: str) -> None:
        self._codec = codec
        self.text = text

    def __eq__(self, other: object) -> bool:
        try:
            return self._codec.dumps(other) == self.text
        except CheckpointError:
            return False

    def decode(self) -> Any:
        return self._codec.loads(self.text)


def _decoded(part: Any) -> Any:
    return part if part is NOTHING else part.decode()


class _NotPlain(Exception):
    pass


def _refuse(part: Any) -> Any:
    raise _NotPlain


def _copy(value: Any, other: Callable[[Any], Any]) -> Any:
    """Copy a message or plain data. `other` makes the copy of any part of another type."""
    if type(value) is not Message:
        return _copy_data(value, other)
    message = object.__new__(Message)
    for slot in _MESSAGE_SLOTS:
        part = getattr(value, slot.__name__)
        slot.__set__(message, part if type(part) in _ATOMS else _copy_data(part, other))
    return message


def _copy_data(value: Any, other: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind is dict:
        return {k: v if type(v) in _ATOMS else _copy_data(v, other) for k, v in value.items()}
    if kind is list or kind is tuple:
        return kind([v if type(v) in _ATOMS else _copy_data(v, other) for v in value])
    return value if kind in _ATOMS else other(value)
