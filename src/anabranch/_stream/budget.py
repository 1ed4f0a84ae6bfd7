"""One budget for all that a run keeps for readers who have not come yet.

Each unopened projection has an account. What it keeps goes on one scale for the whole run, so a
document that is in fifty snapshots, an update and the raw log counts once. It is charged to the
account that brought it first.

Past `Limits.keep_bytes`, the largest accounts let go until a quarter of the budget is free. That
may free nothing, if others hold the same objects, so the rest are weighed afresh and it repeats.

The budget holds projections weakly: those of a subgraph whose handle was dropped cost nothing.
"""

from operator import attrgetter
from typing import Any, Protocol
from weakref import ref

from anabranch._protocol.values import Scale

_FEW_PARTS, _SHORT_TEXT = 32, 128
_CONTAINERS = frozenset({dict, list, tuple})
_NUMBERS = frozenset({int, float, bool, type(None)})


class Keeper(Protocol):
    def _lapse(self, limit: str) -> None:
        """Let go of all that is kept, and close the account."""


class Account:
    """What one projection keeps: values on the scale, and bytes that it estimates itself."""

    __slots__ = ("estimated", "keeper", "values", "weighed")

    def __init__(self, keeper: ref[Keeper]) -> None:
        self.keeper = keeper
        self.values: list[Any] = []
        self.estimated = self.weighed = 0

    @property
    def size(self) -> int:
        return self.estimated + self.weighed


class Budget:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._room = limit
        self.tab = min(limit / 16_384, 2048)
        """The bytes that a projection may run up before it is charged. Most never get there."""
        self._scale = Scale()
        self._last_small: Any = None
        self._last_size = 0
        self._accounts: dict[ref[Keeper], Account] = {}
        self.dropped: list[ref[Keeper]] = []
        """Keepers can be freed in any thread, so their accounts are closed later, on the loop."""

    def size_if_small(self, value: Any) -> int:
        """The bytes of a few numbers and short texts, or else 0.

        The scale's record of such a value would take more memory than the value does.
        """
        if value is self._last_small:  # a projection and each raw log ask in turn
            return self._last_size
        size, parts = 0, [value]
        for part in parts:
            kind = type(part)
            if kind is str and len(part) < _SHORT_TEXT:
                size += len(part)
            elif kind in _CONTAINERS and len(parts) + len(part) <= _FEW_PARTS:
                size += 150
                parts += part.values() if kind is dict else part
            elif kind not in _NUMBERS:
                return 0
        self._last_small, self._last_size = value, size + 45 * len(parts)
        return self._last_size

    def open(self, keeper: Keeper) -> Account:
        account = Account(ref(keeper, self.dropped.append))
        self._accounts[account.keeper] = account
        return account

    def charge(self, account: Account, size: int, value: Any = None) -> None:
        """Count `size` bytes, and whatever `value` holds that is not counted yet."""
        account.estimated += size
        if value is not None:
            if self.dropped:
                self.close_dropped()
            account.values.append(value)
            added = self._scale.add(value)
            account.weighed += added
            size += added
        self._room -= size
        if self._room < 0:
            self._make_room()

    def close(self, account: Account | None) -> None:
        if account is not None and self._accounts.pop(account.keeper, None) is not None:
            self._room += account.estimated + sum(map(self._scale.remove, account.values))

    def end(self) -> None:
        """The run is over, so nothing grows any more."""
        self._accounts.clear()
        self._scale = Scale()

    def close_dropped(self) -> None:
        while self.dropped:
            self.close(self._accounts.get(self.dropped.pop()))

    def _make_room(self) -> None:
        self.close_dropped()
        wanted = self._limit // 4 if self._room < 0 else 0
        while self._room < wanted and self._accounts:
            missing = wanted - self._room
            for account in sorted(self._accounts.values(), key=attrgetter("size"), reverse=True):
                if (keeper := account.keeper()) is not None:
                    keeper._lapse(f"the run kept more than {self._limit} bytes")
                if (missing := missing - account.size) <= 0:
                    break
            self.close_dropped()
            self._weigh_afresh()

    def _weigh_afresh(self) -> None:
        self._scale, self._room = Scale(), self._limit
        for account in self._accounts.values():
            account.weighed = sum(map(self._scale.add, account.values))
            self._room -= account.size
