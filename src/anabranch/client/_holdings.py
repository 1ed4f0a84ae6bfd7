"""The last state that a client saw of each recent thread, so that it is not sent again."""

from threading import Lock
from typing import Any

from anabranch._wire.states import Held

_MOST_BYTES = 64 * 2**20
_PER_THREAD = 2**14
"""About what the digests of one take, beside its pieces."""


class Holdings:
    """Shared by the copies of a graph, on any threads. The least recently kept give way."""

    def __init__(self) -> None:
        self._held: dict[str, Held] = {}
        self._size = 0
        self._lock = Lock()

    def of(self, thread: str) -> Held:
        return self._held.get(thread) or Held()

    def keep(self, thread: str, state: Any) -> None:
        held = Held(state)
        with self._lock:
            self._drop(thread)
            if 0 < held.size < _MOST_BYTES - _PER_THREAD:
                self._held[thread] = held
                self._size += held.size + _PER_THREAD
            while self._size > _MOST_BYTES:
                self._drop(next(iter(self._held)))

    def _drop(self, thread: str) -> None:
        if (held := self._held.pop(thread, None)) is not None:
            self._size -= held.size + _PER_THREAD
