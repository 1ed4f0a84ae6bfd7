"""The state of one graph call, and how writes reach it."""

from collections.abc import Callable, Iterable, Mapping, Set
from threading import Lock
from typing import Any

from anabranch._engine.add_messages import MessageMerger, add_messages
from anabranch._engine.schema import Reducer
from anabranch._protocol.errors import InvalidUpdateError
from anabranch._protocol.snapshot import detach, snapshot


class State:
    def __init__(self, reducers: Mapping[str, Reducer], visible: Set[str] | None) -> None:
        self._visible = visible
        self._previewing = Lock()
        self.values: dict[str, Any] = {}
        self._combine: dict[str, Callable[[Any, Any], Any]] = {}
        for key, (combine, empty) in reducers.items():
            self._combine[key] = MessageMerger() if combine is add_messages else combine
            if empty is not None:
                self.values[key] = empty()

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

    def apply(self, step: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
        """Apply the writes of a whole step, in order."""
        writers: dict[str, str] = {}
        for node, writes in step:
            for key in writes:
                if key in writers and key not in self._combine:
                    raise InvalidUpdateError(
                        f"Nodes {writers[key]!r} and {node!r} both wrote {key!r} in one step. "
                        f"Give the key a reducer, as in `{key}: Annotated[list, operator.add]`."
                    )
                writers[key] = node
            self._write(self.values, node, writes)

    def _write(self, values: dict[str, Any], node: str, writes: Mapping[str, Any]) -> None:
        if not self._combine:
            values.update(writes)
            return
        for key, value in writes.items():
            combine = self._combine.get(key)
            try:
                if combine is not None and key in values:
                    value = combine(values[key], value)
                elif combine is not None:
                    value = detach(value)
            except Exception as error:
                error.add_note(f"In the reducer of {key!r}, on the write from {node!r}.")
                raise
            values[key] = value
