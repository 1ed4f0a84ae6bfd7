"""The newest frames of a run, which all of its clients on one worker share."""

import json
from collections.abc import Sequence
from sys import getsizeof
from threading import Lock
from typing import Any

from anabranch.server._log.interface import Frames
from anabranch.waking import Signal


def decode(entries: Sequence[Any], after: int) -> Frames | None:
    """What stream entries hold beyond frame number `after`. None if any frame is missing."""
    frames: list[str] = []
    for entry_id, (kind, value) in entries:
        wanted = int(entry_id.partition("-")[0]) - after - len(frames)
        if kind == "end":
            return None if wanted else Frames(frames, True, value == "lost")
        batch = json.loads(value)
        if wanted > len(batch):
            return None
        frames += batch[len(batch) - wanted :]
    return Frames(frames, False)


class Tail:
    """Holds only what Redis has accepted, so every worker gives a frame the same number.

    A thread adds to it, and is handed the signals to send. Tasks read it.
    """

    def __init__(self, count: int, max_bytes: int) -> None:
        self.count = count
        self.closed = False
        self.error: str | None = None
        self._max_bytes = max_bytes
        self._frames: list[str] = []
        self._size = 0
        self.ended = self._lost = False
        self._waiting: dict[Signal, float] = {}
        self._used = True
        self._lock = Lock()

    def add(self, new: Frames) -> list[Signal]:
        with self._lock:
            if self.closed:
                return []
            if new.frames:
                while self._size > self._max_bytes:
                    del self._frames[: len(self._frames) * 3 // 4 + 1]
                    self._size = sum(map(getsizeof, self._frames))
                self._frames += new.frames
                self._size += sum(map(getsizeof, new.frames))
                self.count += len(new.frames)
            self.closed, self.ended, self._lost = new.last, new.last, new.lost
            return self._due()

    def close(self, error: str | None = None) -> list[Signal]:
        """Stop short of the end. Unless there is an error to give them, readers ask Redis."""
        with self._lock:
            if not self.closed:
                self.closed, self.error = True, error
            return self._due()

    def _due(self) -> list[Signal]:
        due = [key for key, after in self._waiting.items() if self.closed or after < self.count]
        for signal in due:
            del self._waiting[signal]
        return due

    def read(self, after: int) -> Frames | None:
        """None if it has nothing to say about what follows `after`."""
        with self._lock:
            self._used = True
            wanted = self.count - after
            if not 0 <= wanted <= len(self._frames) or not (wanted or self.ended):
                return None
            return Frames(self._frames[len(self._frames) - wanted :], self.ended, self._lost)

    async def wait(self, after: float) -> None:
        """Until it has a frame beyond `after`, or is closed."""
        signal = Signal()
        with self._lock:
            if self.closed or after < self.count:
                return
            self._waiting[signal] = after
        try:
            await signal.event.wait()
        finally:
            with self._lock:
                self._waiting.pop(signal, None)

    def idle(self) -> bool:
        """Whether nobody has wanted it since this was last asked."""
        with self._lock:
            used, self._used = self._used, False
            return not used and not self._waiting
