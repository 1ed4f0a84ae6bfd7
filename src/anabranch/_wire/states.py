"""States, each written as what it adds to those before it.

A run shows its state many times: after each step, as each task's input, and in each subgraph.
So the value of each key is cut into pieces (a list's items, a dict's pairs, a long text's
chunks), and the pieces of all states form one tree, whose nodes both sides number alike:

    [a, b]  then  [a, b, c]  then  [b, c]        0 ─ 1:a ─ 2:b ─ 3:c
                                                  └─ 4:b ─ 5:c

A value is written as `[kind, node, piece, ...]`: the longest path that the tree has already, then
the pieces that grow from its end. A new piece is `[its JSON]`, and a known one a node's number.

A reader may hold pieces from an earlier run. It offers the digests of some paths through them, and
the writer puts one of those in place of `node`. A digest names its content, so it cannot go stale.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from copy import copy
from hashlib import blake2b
from math import inf
from typing import Any

from anabranch import Message
from anabranch.recording import from_json, to_json

_CHUNK = 1024
_LEAST_KEPT = 2**20
_WORTH_HOLDING = 256
_ATOMS = frozenset({str, int, float, bool, type(None)})
MAX_OFFERED = 64


class StatePacker:
    def __init__(self, offered: Collection[str] = ()) -> None:
        self._offered = frozenset(offered)
        self._nodes: dict[tuple[int, str], int] = {}
        self._pieces: dict[str, int] = {}
        self._texts: dict[int, tuple[Message | str, str, Any]] = {}
        """By the `id()` of a message or a long text: itself, its JSON, and a copy of its
        `_editable` parts. The JSON is made again only if a node has edited those in place."""
        self._size = self._largest = 0

    @property
    def is_stale(self) -> bool:
        """Whether most of the tree is old states, so that both sides should start a new one."""
        return self._size > _LEAST_KEPT + 8 * self._largest

    def pack(self, state: Any) -> str:
        """JSON that a `StateUnpacker` turns into the state again."""
        if not isinstance(state, Mapping) or not all(type(key) is str for key in state):
            return f"[{to_json(state)}]"
        fields, size = [], 0
        for key, value in state.items():
            kind, pieces = _cut(value, self._text)
            size += _weight(pieces)
            fields.append(f'[{to_json(key)},"{kind}",{self._path(pieces)}]')
        self._largest = max(self._largest, size)
        return f"[null,{','.join(fields)}]" if fields else "[{}]"

    def _text(self, item: Any) -> str:
        if type(item) is not Message and not (type(item) is str and len(item) > _CHUNK):
            return to_json(item)
        try:
            known = self._texts.get(id(item))
            if known is None or known[2] != _editable(item):
                parts = _copy_plain(_editable(item))
                known = self._texts[id(item)] = item, to_json(item), parts
                self._size += len(known[1])
        except Exception:  # it holds an object whose edits no comparison would show, or a cycle
            return to_json(item)
        return known[1]

    def _path(self, pieces: list[str]) -> str:
        node = shared = 0
        for piece in pieces:
            if (child := self._nodes.get((node, piece))) is None:
                break
            node, shared = child, shared + 1
        written, new = [str(node)], pieces[shared:]
        held = 0
        if self._offered and not shared:
            for count, digest in enumerate(_digests(pieces), 1):
                if digest in self._offered:
                    held, written = count, [f'"{digest}"']
        for at, piece in enumerate(new):
            child = self._nodes[node, piece] = len(self._nodes) + 1
            first = self._pieces.setdefault(piece, child)
            if at >= held:
                written.append(f"[{piece}]" if first == child else str(first))
            node = child
        self._size += _weight(new)
        return ",".join(written)


def _editable(item: Message | str) -> Any:
    return None if isinstance(item, str) else [item.blocks, item.metadata, item.usage]


def _copy_plain(value: Any) -> Any:
    """It shares the strings, which makes comparing quick. Raises for all but JSON's own types."""
    if type(value) is dict:
        return {k: v if type(v) in _ATOMS else _copy_plain(v) for k, v in value.items()}
    if type(value) is list:
        return [v if type(v) in _ATOMS else _copy_plain(v) for v in value]
    if value is not None:
        raise TypeError
    return None


def _weight(pieces: list[str]) -> int:
    return sum(map(len, pieces)) + 100 * len(pieces)  # a node costs about that much memory


def _cut(value: Any, text_of: Callable[[Any], str] = to_json) -> tuple[str, list[str]]:
    if type(value) is list:
        return "list", [*map(text_of, value)]
    if type(value) is dict and all(type(key) is str for key in value):
        return "dict", [*map(to_json, value.items())]
    if type(value) is str:
        return "text", [to_json(value[at : at + _CHUNK]) for at in range(0, len(value), _CHUNK)]
    return "one", [to_json(value)]


def _digests(pieces: list[str]) -> Iterator[str]:
    """Of the first piece, of the first two, and so on."""
    running = blake2b(digest_size=16)
    for piece in pieces:
        running.update(f"{piece}\n".encode())
        yield running.hexdigest()


class Held:
    """The pieces of a state that a reader keeps. They are text, so that nobody can edit them."""

    def __init__(self, state: Any = None) -> None:
        values = state.values() if isinstance(state, Mapping) else ()
        large = [cut for value in values if _weight(cut := _cut(value)[1]) > _WORTH_HOLDING]
        self.size = sum(map(_weight, large))
        # Each whole value, and ever shorter starts of it, in case its end has been rewritten.
        paths = [
            (back, digest, pieces, count)
            for pieces in sorted(large, key=_weight, reverse=True)
            for count, digest in enumerate(_digests(pieces), 1)
            if (back := len(pieces) - count).bit_count() <= 1
        ]
        paths.sort(key=lambda path: path[0])
        self._paths = {digest: (pieces, count) for _, digest, pieces, count in paths[:MAX_OFFERED]}

    @property
    def offer(self) -> list[str]:
        return [*self._paths]

    def weight(self, digest: str) -> int:
        pieces, count = self._paths[digest]
        return _weight(pieces[:count])

    def pieces(self, digest: str) -> list[Any]:
        pieces, count = self._paths[digest]
        return [*map(from_json, pieces[:count])]


class StateUnpacker:
    """Must be given every state that the packer wrote, in order.

    A few bytes can name a long path many times, so one call makes at most about `max_size` bytes.
    """

    def __init__(self, held: Held | None = None, max_size: float = inf) -> None:
        self._held = held or Held()
        self._max_size = self._room = max_size
        self._nodes: list[tuple[int, Any]] = [(0, None)]

    def unpack(self, states: list[Any]) -> list[Any]:
        self._room = self._max_size
        return [
            self._unshared({key: self._value(*rest) for key, *rest in fields}) if fields else whole
            for whole, *fields in states
        ]

    def _unshared(self, state: dict[str, Any]) -> dict[str, Any]:
        """Equal pieces are sent once, but an edit of one must not show in another."""
        seen: set[int] = set()
        for value in state.values():
            if type(value) not in (list, dict):
                continue
            for at, part in enumerate(value) if type(value) is list else value.items():
                if type(part) is list or type(part) is dict:
                    if id(part) in seen:
                        self._spend(len(text := to_json(part)))
                        value[at] = from_json(text)
                    seen.add(id(part))
        return state

    def _value(self, kind: str, start: int | str, *new: Any) -> Any:
        nodes, pieces = self._nodes, []
        node = self._grow_held(start) if isinstance(start, str) else start
        if not 0 <= node < len(nodes):
            raise ValueError("a state refers to one that was never sent")
        for piece in new:
            nodes.append((node, nodes[piece][1] if type(piece) is int else piece[0]))
            node = len(nodes) - 1
        while node:
            node, piece = nodes[node]
            pieces.append(piece)
        pieces.reverse()
        self._spend(8 * len(pieces) + (sum(map(len, pieces)) if kind == "text" else 0))
        if kind == "list":
            return pieces
        if kind == "one":  # such as a set, which each snapshot must have its own copy of
            return copy(pieces[0]) if type(pieces[0]) in (list, dict) else pieces[0]
        return dict(pieces) if kind == "dict" else "".join(pieces)

    def _grow_held(self, digest: str) -> int:
        self._spend(self._held.weight(digest))
        node = 0
        for piece in self._held.pieces(digest):
            self._nodes.append((node, piece))
            node = len(self._nodes) - 1
        return node

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueError(f"a state is larger than {self._max_size} bytes")
