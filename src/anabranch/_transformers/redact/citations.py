"""Keeps a citation's `start_index` and `end_index` true when the text that it cites is redacted."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from anabranch._transformers.redact.text import Rules

_INDEXES = ("start_index", "end_index")


def with_text(block: Mapping[str, Any], name: str, text: str) -> dict[str, Any]:
    """A redacted block with other text, as a match that spans blocks has left it.

    If that differs, its citations lose their indexes, and so stand for the whole block.
    """
    changed = block if text == block.get(name) else _reindexed(block, lambda _: {})
    return {**changed, name: text}


def moved(block: Mapping[str, Any], original: str, rules: Rules) -> dict[str, Any]:
    """A redacted block whose citations counted in `original`, with indexes for its own text."""
    if block["text"] != rules.apply(original):  # escapes hid a match, so its place is unknown
        return _reindexed(block, lambda _: {})
    spans = rules.replaced(original)
    ends, shifts = [end for _, end in spans], [0]
    for begin, end in spans:
        shifts.append(shifts[-1] + len(rules.replacement) - (end - begin))

    def place(key: str, index: int) -> int:
        before = bisect_right(ends, index)
        if before < len(spans) and spans[before][0] < index:  # inside a match: take in all of it
            return spans[before][0] + shifts[before] + len(rules.replacement) * (key == "end_index")
        return index + shifts[before]

    return _reindexed(block, lambda old: {key: place(key, index) for key, index in old.items()})


def settled(fields: Mapping[str, Any], intact: int) -> Mapping[str, Any]:
    """The fields of an open block, of whose text `intact` characters have gone out unchanged.

    A citation that reaches further waits for the block's finish, and so do those after it.
    """
    if not (notes := _notes(fields)):
        return fields
    ready = takewhile(lambda note: max(_indexes(note).values(), default=0) <= intact, notes)
    return {**fields, "annotations": list(ready)}


def _notes(block: Mapping[str, Any]) -> Sequence[Any]:
    return notes if isinstance(notes := block.get("annotations"), list) else ()


def _indexes(note: Any) -> dict[str, int]:
    fields = note if isinstance(note, Mapping) else {}
    return {key: fields[key] for key in _INDEXES if isinstance(fields.get(key), int)}


def _reindexed(
    block: Mapping[str, Any], change: Callable[[dict[str, int]], dict[str, int]]
) -> dict[str, Any]:
    def changed(note: Any) -> Any:
        if not (old := _indexes(note)):
            return note
        return {key: value for key, value in note.items() if key not in old} | change(old)

    notes = _notes(block)
    return {**block, "annotations": [*map(changed, notes)]} if notes else dict(block)
