"""An item: a value that is stored as one text, such as one message of a chat.

An item is encoded once and decoded once. It keeps a private copy of its value, which shares the
value's strings. Comparing with that copy shows, far quicker than encoding would, whether anyone
has edited the value in place, and copying it is quicker than decoding. A message is given out
sealed, and needs neither the copy nor the comparison unless someone looks at its content.

No object is given out twice, so nothing that one run or reader edits can reach another.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.messages import Message
from anabranch._protocol.sealed import Sealable
from anabranch.checkpoint._codec import Codec
from anabranch.checkpoint._records import damaged

NOTHING: Any = sentinel("NOTHING")
"""Stands for an object that is not at hand. It is equal to no value."""

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
_EDITABLE = ("blocks", "metadata", "usage")
_MESSAGE_SLOTS = [vars(Message)[name] for name in Message.__slots__]
_fixed_parts = attrgetter(
    "role", "id", "name", "tool_call_id", "status", "finish_reason", "normalized_finish_reason"
)


class _Unfrozen(Sealable):
    """Laid out as a `Message` is, to become one. Filling a frozen one takes ten times as long."""

    __slots__ = Message.__slots__


class Item:
    __slots__ = ("fingerprint", "fixed", "is_stored", "look", "path", "private", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self.path: str | None = None
        """That of its own record, if it is to have one."""
        self.is_stored = False
        """Whether the thread is known to have that record."""
        self.private: Any = NOTHING
        self.look: Any = NOTHING
        """The parts of `private` that can be edited."""
        self.fixed: tuple[Any, ...] | None = None
        """The other parts, if it is a message that can be given out sealed."""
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
        if is_message and _ATOMS.issuperset(map(type, fixed := _fixed_parts(private))):
            self.fixed = fixed

    def editable_parts(self) -> dict[str, Any]:
        return {name: _copy_data(getattr(self.private, name), _decoded) for name in _EDITABLE}


def fresh_copies(items: Sequence[Item], codec: Codec) -> tuple[list[Any], list[int]]:
    """The values of `items`, which nobody else has, and the places of those that were decoded.

    Messages and plain data are decoded only the first time.
    """
    copies, new = list[Any](), list[int]()
    for item in items:  # each turn runs this over a whole chat
        if (fixed := item.fixed) is not None:
            it: Any = _Unfrozen()
            (
                it.role,
                it.id,
                it.name,
                it.tool_call_id,
                it.status,
                it.finish_reason,
                it.normalized_finish_reason,
            ) = fixed
            it._source = item
            it.__class__ = Message
        elif (it := _copy(item.private, _decoded)) is NOTHING:
            new.append(len(copies))
        copies.append(it)
    values = codec.loads(f"[{','.join([items[at].text for at in new])}]") if new else []
    if len(values) != len(new):
        raise damaged("an item is not one value")
    for at, value in zip(new, values, strict=True):
        with suppress(_NotPlain):
            items[at]._keep(_copy(value, _refuse))
        copies[at] = fresh_copies([items[at]], codec)[0][0] if items[at].fixed else value
    return copies, new


def is_up_to_date(item: Item, value: Any, codec: Codec) -> bool:
    """Whether a fresh copy would be stored as `item` is. It is not if its class has changed."""
    if item.private is NOTHING:
        with suppress(CheckpointError):
            if codec.dumps(value) == item.text:
                item.keep(value, codec)
    return item.private is not NOTHING


def edited(items: Sequence[Item], objects: Sequence[Any]) -> list[int]:
    """The places of the objects that may no longer be what their items hold."""
    unsealed = [
        at for at, it in enumerate(objects) if type(it) is not Message or it._source is None
    ]
    try:
        return [
            at
            for at in unsealed
            if (it := objects[at]) is NOTHING
            or items[at].look != ((it.blocks, it.metadata, it.usage) if type(it) is Message else it)
        ]
    except Exception:  # an edit has put in something that cannot be compared, such as an array
        return unsealed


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
