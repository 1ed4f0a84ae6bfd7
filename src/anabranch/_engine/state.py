"""The state of one graph call, and how writes reach it."""

from collections.abc import Callable, Mapping, Sequence, Set
from itertools import chain
from operator import add, concat, iadd
from threading import Lock
from typing import Any

from anabranch._engine.add_messages import MessageMerger, add_messages, read_messages
from anabranch._engine.schema import Reducer, Schema
from anabranch._protocol.commands import Overwrite, Writes, overwrites
from anabranch._protocol.errors import InvalidUpdateError
from anabranch._protocol.snapshot import detach, snapshot


class State:
    def __init__(self, reducers: Mapping[str, Reducer], visible: Set[str] | None) -> None:
        self._visible = visible
        self._previewing = Lock()
        self.loaded: Set[str] = frozenset()
        """The keys that came from a checkpoint."""
        self.values: dict[str, Any] = {}
        self._combine: dict[str, Callable[[Any, Any], Any]] = {}
        for key, (combine, empty) in reducers.items():
            self._combine[key] = MessageMerger() if combine is add_messages else combine
            if empty is not None:
                self.values[key] = empty()

    def add_defaults(self, schema: Schema, given: Mapping[str, Any]) -> None:
        """As in the schema's constructor, a default stands for a key that was not given."""
        for key, make in schema.defaults.items():
            if key in self.loaded:
                continue
            if key in given:
                # Zero is no neutral start for `min` or `mul`, as a default other than zero shows.
                if isinstance(self.values.get(key), int | float) and make({**self.values, **given}):
                    del self.values[key]
            else:
                value = make({**self.values, **given})
                is_chat = type(self._combine.get(key)) is MessageMerger
                self.values[key] = add_messages([], value or []) if is_chat else detach(value)

    def show(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A copy for watchers, of the keys that they see."""
        visible = self._visible
        shown: dict[str, Any] = snapshot(values if type(values) is dict else dict(values))
        return shown if visible is None else {k: v for k, v in shown.items() if k in visible}

    def is_visible(self, writes: Mapping[str, Any]) -> bool:
        return self._visible is None or not self._visible.isdisjoint(writes)

    def preview(self, node: str, writes: Mapping[str, Any]) -> dict[str, Any]:
        """The values as one task's writes alone would leave them. Its routers see these."""
        values = self.values.copy()
        if self._combine:
            for key in writes:
                combine = self._combine.get(key)
                if combine is not None and key in values and type(combine) is not MessageMerger:
                    values[key] = detach(values[key])  # the reducer may work in place
        with self._previewing:  # threads may, and a `MessageMerger` has state
            self._write(values, node, writes)
        return values

    def apply(self, step: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
        """Apply the writes of a whole step, in order. An `Overwrite` comes before the others."""
        replacers: dict[str, str] = {}
        for node, writes in step if len(step) > 1 else ():
            for key, value in writes.items():
                if key not in self._combine or overwrites(value):
                    if key in replacers:
                        raise collision(
                            f"Nodes {replacers[key]!r} and {node!r}", key, key in self._combine
                        )
                    replacers[key] = node
                    self._write(self.values, node, {key: value})
        for node, writes in step:
            if replacers:
                writes = {
                    key: value
                    for key, value in writes.items()
                    if key in self._combine and not overwrites(value)
                }
            self._write(self.values, node, writes)

    def _write(self, values: dict[str, Any], node: str, writes: Mapping[str, Any]) -> None:
        for key, value in writes.items():
            combine = self._combine.get(key)
            if type(value) is Writes:
                for item in value.items:
                    self._write(values, node, {key: item})
            elif type(value) is Overwrite:
                is_chat = type(combine) is MessageMerger
                values[key] = add_messages([], value.value) if is_chat else detach(value.value)
            elif combine is None:
                values[key] = value
            else:
                try:
                    values[key] = combine(values[key], value) if key in values else detach(value)
                except Exception as error:
                    error.add_note(f"In the reducer of {key!r}, on the write from {node!r}.")
                    raise


def with_writes(
    reducers: Mapping[str, Reducer],
    values: dict[str, Any],
    step: Sequence[tuple[str, Mapping[str, Any]]],
) -> dict[str, Any]:
    """`values` as the writes of `step` would leave them."""
    if not step:
        return values
    trial = State(reducers, None)
    trial.values.update(snapshot(values))
    trial.apply(step)
    return trial.values


def in_turn(updates: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
    """Updates that were made side by side, in the order in which their writes apply."""
    if len(updates) < 2:
        return updates
    parts = (
        {key: value for key, value in update.items() if overwrites(value) is comes_first}
        for comes_first in (True, False)
        for update in updates
    )
    return [part for part in parts if part]


def collision(writers: str, key: str, has_reducer: bool = False) -> InvalidUpdateError:
    if has_reducer:
        return InvalidUpdateError(f"{writers} both gave {key!r} an Overwrite in one step.")
    return InvalidUpdateError(
        f"{writers} both wrote {key!r} in one step. "
        f"Give the key a reducer, as in `{key}: Annotated[list, operator.add]`."
    )


def as_one_write(reducer: Reducer, writes: Sequence[Any]) -> Any:
    """One write that does to a key what `writes` would, in turn."""
    items = [item for w in writes for item in (w.items if type(w) is Writes else (w,))]
    if len(items) == 1:
        return items[0]
    if Overwrite not in map(type, items):
        if reducer.combine is add_messages:
            return [message for item in items for message in read_messages(item)]
        if reducer.combine in (add, concat, iadd) and all(type(item) is list for item in items):
            return [*chain.from_iterable(items)]
    return Writes(tuple(items))
