"""Who has lately had the page open. Their runs are logged, whichever client starts them.

A run that nobody may join goes straight to its client, which is cheaper. So the page costs
nothing until somebody opens it.
"""

from collections import OrderedDict
from time import monotonic

_MEMORY = 3600
"""Seconds. A tab in the background holds no connection, and its user expects to miss nothing."""


class Audience:
    def __init__(self) -> None:
        self._last_seen: OrderedDict[str | None, float] = OrderedDict()

    def note(self, owner: str | None) -> None:
        self._last_seen[owner] = monotonic()
        self._last_seen.move_to_end(owner)

    def __contains__(self, owner: str | None) -> bool:
        while self._last_seen and next(iter(self._last_seen.values())) < monotonic() - _MEMORY:
            self._last_seen.popitem(last=False)
        return owner in self._last_seen
