"""What a graph that is a node hands back to its parent: only the effect of what its nodes wrote.

A key that no node wrote is left out. For one that was written, it depends on the two reducers:

| The subgraph's | The parent's   | Handed back                                      |
|----------------|----------------|--------------------------------------------------|
| any            | none           | the last value                                   |
| none           | any            | the last value, which the parent's reducer takes |
| `add_messages` | `add_messages` | the messages that were added, changed or removed |
| any other      | the same       | each write, in turn                              |
| any other      | another        | the writes, combined by the subgraph's reducer   |
"""

from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from operator import add, is_
from typing import Any

from anabranch._engine.add_messages import add_messages
from anabranch._engine.blueprint import Blueprint
from anabranch._engine.state import State, as_one_write
from anabranch._protocol.commands import Overwrite, Writes
from anabranch._protocol.messages import Message, RemoveMessage


class Effect:
    def __init__(self, own: Blueprint, parent: Blueprint) -> None:
        self._own, self._parent = own.reducers, parent.reducers
        self._shared = own.output_keys & parent.keys.keys()
        self._chats = {*own.message_keys} & {*parent.message_keys}
        self._replayed = (self._own.keys() & self._parent.keys()) - self._chats
        self._written: set[str] = set()
        self.log: list[dict[str, Any]] = []
        """Each write that will be replayed, and the first of any other key, as None."""
        self.start: Mapping[str, Any] = {}
        """The subgraph's state before its first node ran."""

    def as_input(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The parent's values as an input. A reducer that both have does not take them again."""
        same = {
            key for key in self._replayed if self._own[key].combine == self._parent[key].combine
        }
        return {key: Overwrite(value) if key in same else value for key, value in values.items()}

    def record(self, step: Iterable[Mapping[str, Any]]) -> None:
        for writes in step:
            entry = {
                key: value if key in self._replayed else None
                for key, value in writes.items()
                if key in self._shared and (key in self._replayed or key not in self._written)
            }
            if entry:
                self._written.update(entry)
                self.log.append(entry)

    def forget(self, keys: Set[str]) -> set[str]:
        """Leave the writes to `keys` out of the log, and give those that had any."""
        self.log = [{k: v for k, v in entry.items() if k not in keys} for entry in self.log]
        return self._written & keys

    def infer(self, values: Mapping[str, Any]) -> None:
        """Record what has changed since the start, for a subgraph that was stored with no log."""
        changed = {k: v for k, v in values.items() if k not in self.start or self.start[k] != v}
        for key in self._replayed & changed.keys() & self.start.keys():
            before, now = self.start[key], changed[key]
            if (
                type(before) in (list, str)
                and type(now) is type(before)
                and now[: len(before)] == before
                and self._own[key].combine is add
            ):
                changed[key] = now[len(before) :]
            elif type(before) is type(now) is int and self._own[key].combine is add:
                changed[key] = now - before
            else:
                changed[key] = Overwrite(now)
        self.record([changed])

    def update(self, values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """The node's update. `given` is its input now, which an update may have changed."""
        writes: dict[str, list[Any]] = {}
        for entry in self.log:
            for key, value in entry.items():
                writes.setdefault(key, []).append(value)
        update = {}
        for key in self._shared & values.keys():
            if key in self._chats:  # by what they hold, as an update can edit a waiting subgraph's
                if changes := _changes(self.start.get(key, []), values[key], given.get(key)):
                    update[key] = changes
            elif key in writes:
                update[key] = (
                    self._replay(key, writes[key]) if key in self._replayed else values[key]
                )
        return {key: update[key] for key in values if key in update}

    def _replay(self, key: str, writes: list[Any]) -> Any:
        own, whole = self._own[key], Writes(tuple(writes))
        if own.combine != self._parent[key].combine and Overwrite not in map(type, writes):
            with suppress(Exception):  # such as a removal of something that it was given
                alone = State({key: own}, None)
                alone.apply([("", {key: whole})])
                return alone.values[key]
        return as_one_write(own, writes)


def _changes(before: list[Message], after: list[Message], given: Any) -> Any:
    if len(before) <= len(after) and all(map(is_, before, after, strict=False)):
        return after[len(before) :]
    known, kept = {message.id: message for message in before}, {message.id for message in after}
    changes: list[Any] = [m for m in after if known.get(m.id) is not m and known.get(m.id) != m]
    if [message.id for message in add_messages(before, changes) if message.id in kept] != [
        m.id for m in after
    ]:
        return Overwrite(after)  # no update could give this order
    if gone := known.keys() - kept:
        changes += (RemoveMessage(m.id) for m in add_messages([], given or []) if m.id in gone)
    return changes
