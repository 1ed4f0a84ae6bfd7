"""Values as JSON text and back, with their types. docs/checkpoint-format.md has the tags.

An object whose first key starts with `$` is a tagged value. All other JSON stands for itself.
"""

import dataclasses
import json
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from functools import cache
from json.encoder import encode_basestring_ascii as _quote
from math import isfinite
from typing import Any

from anabranch._protocol.blocks import BlockView, checked_blocks
from anabranch._protocol.commands import Command, Overwrite, Send, Writes
from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.interrupts import Interrupt
from anabranch._protocol.messages import OPTIONS, Message, RemoveMessage
from anabranch.checkpoint import _codec_libraries as libraries
from anabranch.checkpoint._codec_builtins import (
    PLAIN_FACTORIES,
    READERS,
    check_hashes,
    expect,
    form_of,
)
from anabranch.checkpoint._codec_classes import Classes
from anabranch.checkpoint._codec_shapes import Misfit, shape_of, shape_type

_MAX_DEPTH = 100
_INT_LIMIT = 2**63
# JSON would read a high surrogate and a low one after it as a single character.
_WITHIN_PAIR = re.compile("(?<=[\ud800-\udbff])(?=[\udc00-\udfff])")
_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_CLASS_TAGS = frozenset({"$dataclass", "$model", "$enum", "$namedtuple"})


_OWN_CLASSES: dict[str, Any] = {
    "$remove": RemoveMessage,
    "$interrupt": Interrupt,
    "$send": Send,
    "$command": Command,
    "$overwrite": Overwrite,
    "$writes": Writes,
}
"""Stored by tag, so that they can move."""


@cache
def _own_layouts() -> dict[type, tuple[str, list[tuple[str, Any]]]]:
    """The tag of each, and its fields with the default that is left out."""
    return {
        cls: (
            tag,
            [
                (f.name, [] if f.default_factory is list else f.default)
                for f in dataclasses.fields(cls)
            ],
        )
        for tag, cls in _OWN_CLASSES.items()
    }


def _read_message(fields: dict[str, Any]) -> Message:
    if "role" not in fields:
        raise ValueError("a Message has no 'role'")
    if unknown := fields.keys() - {"role", "content", "layout", *OPTIONS}:
        raise ValueError(f"a Message has no field {min(unknown)!r:.80}")
    try:
        hash(fields.get("id"))
        return Message.from_dict(fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"a Message has a bad role, content or id: {error}") from None


def _as_plain(value: Any) -> Any:
    """The str or number that an instance of a subclass stands for, if it holds nothing else."""
    kind = type(value)
    if not isinstance(value, str | int | float) or getattr(value, "__dict__", None):
        return None
    has_own_form = kind in libraries.by_class or libraries.library_form_of(kind) or shape_type(kind)
    if has_own_form or hasattr(kind, "get_secret_value"):
        return None
    if isinstance(value, str):
        return str.__str__(value)
    return int.__int__(value) if isinstance(value, int) else float.__float__(value)


def _read_custom(name: str, stored: Any) -> Any:
    if (registered := libraries.by_name.get(name)) is None:
        raise CheckpointError(
            f"Cannot load a stored {name!r:.200}: call anabranch.checkpoint.register_type() for it "
            "before the thread is read."
        )
    return registered.from_stored(stored)


_READERS = READERS | {
    "$custom": (list, lambda content: _read_custom(*content)),
    **{f"${form.tag}": (form.stored_as, form.read) for form in libraries.LIBRARY_FORMS},
}


class _Refusal(Exception):
    """Gathers the path to a value that cannot be stored, from the inside out."""

    def __init__(self, value: Any, reason: str) -> None:
        self.value = value
        self.reason = reason
        self.trail: list[tuple[Any, str]] = []

    def explain(self) -> str:
        value, reason, path, seen = self.value, self.reason, "", set()
        for holder, step in reversed(self.trail):
            if id(holder) in seen:
                value, reason = holder, "it contains itself"
                break
            seen.add(id(holder))
            path += step
        kind = type(value)
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        place = f" at {path[:200]}{'...' * (len(path) > 200)}" if path else ""
        return f"The value of type {name}{place} cannot be stored: {reason}."


class Codec:
    """`schemas` are the types of a graph's state, whose annotations lead to its classes."""

    def __init__(self, schemas: Iterable[type]) -> None:
        self._classes = Classes(schemas)
        self._decode = json.JSONDecoder(object_hook=self._read).decode

    def dumps(self, value: Any) -> str:
        try:
            return self._write(value, 0)
        except _Refusal as refusal:
            raise CheckpointError(refusal.explain()) from refusal.__cause__
        except Exception as error:  # no stack left, or another thread is editing the value
            raise CheckpointError(f"The value cannot be stored: {error}.") from error

    def loads(self, text: str) -> Any:
        try:
            return self._decode(text)
        except CheckpointError:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error!s:.200}"
            raise CheckpointError(f"A stored value is damaged: {problem}") from error

    # Writing

    def _write(self, value: Any, depth: int) -> str:
        kind = type(value)
        if kind is str:
            if value.isascii() or not _PAIR.search(value):
                return _quote(value)
            return f'{{"$str":[{",".join(map(_quote, _WITHIN_PAIR.split(value)))}]}}'
        if kind is int:
            return repr(value) if -_INT_LIMIT <= value < _INT_LIMIT else f'{{"$int":"{value:x}"}}'
        if value is None:
            return "null"
        if kind is bool:
            return "true" if value else "false"
        if kind is float:
            return repr(value) if isfinite(value) else f'{{"$float":"{value}"}}'
        if depth >= _MAX_DEPTH:
            raise _Refusal(value, f"it is nested more than {_MAX_DEPTH} deep")
        if kind is dict:
            return self._write_dict(value, value, depth + 1)
        if kind is list or kind is BlockView:
            return f"[{','.join(self._write_items(value, depth + 1))}]"
        try:
            if kind is Message:
                return self._write_message(value, depth + 1)
            if layout := _own_layouts().get(kind):
                return self._write_own(value, *layout, depth + 1)
            if (plain := _as_plain(value)) is not None:
                return self._write(plain, depth)
            tag, text = self._write_tagged(value, depth + 1)
        except _Refusal, RecursionError:
            raise
        except Exception as error:
            raise _Refusal(value, str(error)) from (None if type(error) is Misfit else error)
        return f'{{"${tag}":{text}}}'

    def _write_items(self, items: Iterable[Any], depth: int) -> list[str]:
        texts: list[str] = []
        try:
            for item in items:
                texts.append(self._write(item, depth))
        except _Refusal as refusal:
            unordered = isinstance(items, set | frozenset)
            refusal.trail.append((items, "{a member}" if unordered else f"[{len(texts)}]"))
            raise
        return texts

    def _write_dict(self, items: dict[Any, Any], holder: Any, depth: int) -> str:
        """`holder` is the mapping itself, or the object that has these attributes."""
        entries: list[tuple[str, str]] = []
        plain = True
        for key, item in items.items():
            key_text = None
            try:
                if type(key) is str and key.isascii():
                    key_text = _quote(key)
                else:
                    key_text = self._write(key, depth)
                    plain = plain and key_text[0] == '"'
                entries.append((key_text, self._write(item, depth)))
            except _Refusal as refusal:
                step = f"[{key!r:.80}]" if holder is items else f".{key}"
                refusal.trail.append((holder, step if key_text else "{a key}"))
                raise
        if plain and not (entries and entries[0][0][1] == "$"):
            return f"{{{','.join(map(':'.join, entries))}}}"
        check_hashes(items)
        return f'{{"$dict":[[{"],[".join(map(",".join, entries))}]]}}'

    def _write_message(self, message: Message, depth: int) -> str:
        checked_blocks(message.blocks)  # a node can edit them in place
        hash(message.id)
        flat = message.to_dict()
        fields = {"role": flat.pop("type"), "content": flat.pop("content"), **flat}
        kept = {
            name: item for name, item in fields.items() if name == "id" or item not in (None, [])
        }
        if not kept["content"]:
            del kept["content"]
        return f'{{"$message":{self._write_dict(kept, message, depth)}}}'

    def _write_own(self, value: Any, tag: str, fields: list[tuple[str, Any]], depth: int) -> str:
        texts = []
        for name, default in fields:
            item = getattr(value, name)
            if item is default or (type(item) is type(default) and item == default):
                continue
            try:
                texts.append(f'"{name}":{self._write(item, depth)}')
            except _Refusal as refusal:
                refusal.trail.append((value, f".{name}"))
                raise
        return f'{{"{tag}":{{{",".join(texts)}}}}}'

    def _write_tagged(self, value: Any, depth: int) -> tuple[str, str]:
        kind: Any = type(value)
        if registered := libraries.by_class.get(kind):
            return (
                "custom",
                f"[{_quote(registered.name)},{self._write(registered.to_stored(value), depth)}]",
            )
        if hasattr(kind, "get_secret_value"):
            raise Misfit(
                "it is a secret, which would be written in the clear. Pass it as context=, or give "
                "anabranch.checkpoint.register_type() functions that encrypt and decrypt it"
            )
        if form := form_of(kind) or libraries.library_form_of(kind):
            try:
                return form.tag, self._write(form.write(value), 0)
            except _Refusal as refusal:
                refusal.trail = [(value, ".tzinfo")]  # the only part that can be of any type
                raise
        if kind in (tuple, set, frozenset, deque):
            texts = self._write_items(value, depth)
            if kind in (set, frozenset):
                check_hashes(value)
                texts.sort()
            text = f"[{','.join(texts)}]"
            return kind.__name__, f"[{json.dumps(value.maxlen)},{text}]" if kind is deque else text
        if kind in (OrderedDict, Counter, frozendict):
            return kind.__name__.lower(), self._write_dict(value, value, depth)
        if kind is defaultdict:
            if (factory := value.default_factory) not in (None, *PLAIN_FACTORIES.values()):
                raise Misfit(f"its factory is none of {', '.join(PLAIN_FACTORIES)}")
            name = json.dumps(factory and factory.__name__)
            return "defaultdict", f"[{name},{self._write_dict(value, value, depth)}]"
        shape = shape_of(kind)
        texts = [self._write(self._classes.remember(kind), depth)]
        for part in shape.split(value):
            is_dict = type(part) is dict
            texts.append(
                self._write_dict(part, value, depth) if is_dict else self._write(part, depth)
            )
        return shape.tag, f"[{','.join(texts)}]"

    # Reading

    def _read(self, found: dict[str, Any]) -> Any:
        """Called for each JSON object, innermost first."""
        tag = next(iter(found), "")
        if not tag.startswith("$"):
            return found
        (content,) = found.values()
        if reader := _READERS.get(tag):
            stored_as, read = reader
            return read(expect(stored_as, content, tag))
        if tag == "$message":
            return _read_message(expect(dict, content, tag))
        if cls := _OWN_CLASSES.get(tag):
            try:
                value = shape_of(cls).build(True, expect(dict, content, tag))
            except Misfit as misfit:
                raise ValueError(f"in a {cls.__name__}, {misfit}") from None
            return value
        if tag not in _CLASS_TAGS:
            raise ValueError(f"there is no tag {tag!r}")
        name, *parts = expect(list, content, tag)
        for part in parts if tag != "$enum" else ():
            expect(dict, part, tag)
        try:
            cls, trusted = self._classes.find(expect(str, name, tag))
            if (shape := shape_of(cls)).tag != tag[1:]:
                raise Misfit(
                    f"it was stored as {tag[1:]}, and the class is of the kind {shape.tag}"
                )
            return shape.build(trusted, *shape.upgraded(parts))
        except Misfit as misfit:
            raise CheckpointError(f"Cannot load a stored {name!r:.200}: {misfit}.") from None
