"""States in the event log, each written as what it adds to those before it.

A run shows its state many times: after each step, as each task's input, and in each subgraph.
So the value of each key is cut into pieces (a list's items, a dict's pairs, a long text's
chunks), and the pieces of all states form one tree, whose nodes both sides number alike:

    [a, b]  then  [a, b, c]  then  [b, c]        0 ─ 1:a ─ 2:b ─ 3:c
                                                  └─ 4:b ─ 5:c

A value is written as `[kind, node, piece, ...]`: the longest path that the tree has already, then
the pieces that grow from its end. A new piece is `[its JSON]`, and a known one a node's number.
"""

from collections.abc import Mapping
from typing import Any

from anabranch import Message
from anabranch.recording import to_json

_CHUNK = 1024
_LEAST_KEPT = 2**20


class StatePacker:
    def __init__(self) -> None:
        self._nodes: dict[tuple[int, str], int] = {}
        self._pieces: dict[str, int] = {}
        self._texts: dict[int, tuple[Message, str]] = {}
        """By a message's `id()`. It is frozen, so its JSON is made once."""
        self._size = self._largest = 0

    @property
    def is_stale(self) -> bool:
        """Whether most of the tree is old states, so that both sides should start a new one."""
        return self._size > _LEAST_KEPT + 8 * self._largest

    def pack(self, state: Any) -> str:
        """JSON that `StateUnpacker.unpack` turns into the state again."""
        if not isinstance(state, Mapping) or not all(type(key) is str for key in state):
            return f"[{to_json(state)}]"
        fields, size = [], 0
        for key, value in state.items():
            kind, pieces = self._cut(value)
            size += _weight(pieces)
            fields.append(f'[{to_json(key)},"{kind}",{self._path(pieces)}]')
        self._largest = max(self._largest, size)
        return f"[null,{','.join(fields)}]" if fields else "[{}]"

    def _cut(self, value: Any) -> tuple[str, list[str]]:
        if type(value) is list:
            return "list", [*map(self._text, value)]
        if type(value) is dict and all(type(key) is str for key in value):
            return "dict", [*map(to_json, value.items())]
        if type(value) is str:
            return "text", [to_json(value[at : at + _CHUNK]) for at in range(0, len(value), _CHUNK)]
        return "one", [to_json(value)]

    def _text(self, item: Any) -> str:
        if type(item) is not Message:
            return to_json(item)
        if (known := self._texts.get(id(item))) is None:
            known = self._texts[id(item)] = item, to_json(item)
            self._size += len(known[1])
        return known[1]

    def _path(self, pieces: list[str]) -> str:
        node = shared = 0
        for piece in pieces:
            if (child := self._nodes.get((node, piece))) is None:
                break
            node, shared = child, shared + 1
        written, new = [str(node)], pieces[shared:]
        for piece in new:
            child = self._nodes[node, piece] = len(self._nodes) + 1
            first = self._pieces.setdefault(piece, child)
            written.append(f"[{piece}]" if first == child else str(first))
            node = child
        self._size += _weight(new)
        return ",".join(written)


def _weight(pieces: list[str]) -> int:
    return sum(map(len, pieces)) + 100 * len(pieces)  # a node costs about that much memory


class StateUnpacker:
    """Must be given every state that the packer wrote, in order."""

    def __init__(self) -> None:
        self._nodes: list[tuple[int, Any]] = [(0, None)]

    def unpack(self, packed: list[Any]) -> Any:
        whole, *fields = packed
        return {key: self._value(*rest) for key, *rest in fields} if fields else whole

    def _value(self, kind: str, node: int, *new: Any) -> Any:
        nodes, pieces = self._nodes, []
        for piece in new:
            nodes.append((node, nodes[piece][1] if type(piece) is int else piece[0]))
            node = len(nodes) - 1
        while node:
            node, piece = nodes[node]
            pieces.append(piece)
        pieces.reverse()
        if kind == "list":
            return pieces
        return dict(pieces) if kind == "dict" else "".join(pieces) if kind == "text" else pieces[0]
