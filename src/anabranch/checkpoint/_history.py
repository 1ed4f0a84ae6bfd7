"""Finding a thread's checkpoints: from a cache where it can, and otherwise a page at a time.

The cache holds a thread's latest checkpoint, which leads back to its base. It is believed only
after the store's last record has been read and found to be that one, as no two steps are alike.
"""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from threading import Lock
from typing import NamedTuple

from anabranch._protocol.errors import CheckpointError
from anabranch.checkpoint._item_records import MissingItem, items_of
from anabranch.checkpoint._records import damaged, read_body
from anabranch.checkpoint._saver import ITEM, Record, Saver
from anabranch.checkpoint._steps import Checkpoint, Pause, read_steps

_MOST_CACHED = 64 * 2**20
_CATCH_UP = 32
"""How many steps of another worker are looked for before the whole state is read."""
_PAGE = 100


class Latest(NamedTuple):
    """What a thread holds now."""

    checkpoint: Checkpoint | None
    within: Sequence[Record]
    """The records below that step."""


class Cache:
    """The latest checkpoints of the threads that one graph has used last."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._lock = Lock()
        self._threads: OrderedDict[str, Checkpoint] = OrderedDict()
        self._weight = 0

    async def read(self, thread_id: str) -> Latest:
        try:
            return await self._read(thread_id)
        except MissingItem:  # items are read after steps, and a deletion may have come between
            return await self._read(thread_id)

    async def _read(self, thread_id: str) -> Latest:
        known = self._threads.get(thread_id)
        for count in (1, _CATCH_UP) if known else ():
            steps, within = _split(await self._saver.read_latest(thread_id, count))
            if known and (len(steps) != count or any(r.base or known.is_in(r) for r in steps)):
                break
        else:
            steps, within = _split(await self._saver.read(thread_id))
        latest = None
        for at in reversed(range(len(steps))):
            if known is not None and known.is_in(steps[at]):
                latest = await _load(self._saver, thread_id, steps[at + 1 :], known)
                break
            if steps[at].base or not at:
                latest = await _load(self._saver, thread_id, steps[at:])
                break
        self.keep(thread_id, latest)
        return Latest(latest, within)

    def keep(self, thread_id: str, latest: Checkpoint | None) -> None:
        with self._lock:
            if (old := self._threads.pop(thread_id, None)) is not None:
                self._weight -= old.weight
            if latest is not None and latest.weight <= _MOST_CACHED:
                self._threads[thread_id] = latest
                self._weight += latest.weight
            while self._weight > _MOST_CACHED:
                self._weight -= self._threads.popitem(last=False)[1].weight


def _split(records: Sequence[Record]) -> tuple[list[Record], list[Record]]:
    return [r for r in records if r.path == ""], [r for r in records if _is_within(r)]


def _is_within(record: Record) -> bool:
    """A saver that knows nothing of items gives those that were copied into it with the rest."""
    return record.path != "" and not str(record.path).startswith(ITEM)


async def _load(
    saver: Saver, thread_id: str, steps: Sequence[Record], known: Checkpoint | None = None
) -> Checkpoint:
    return read_steps(steps, await items_of(saver, thread_id, steps), known)


class Walk:
    """Goes back through a thread's checkpoints, in the order that they were stored in."""

    def __init__(self, saver: Saver, thread_id: str, latest: Checkpoint | None) -> None:
        self.at = latest
        self.is_recent = latest is not None
        """Whether `at` is among the steps since the thread's last base."""
        self._saver = saver
        self._thread_id = thread_id
        self._after: Checkpoint | Record | None = None
        self._page: list[tuple[int, Record]] = []
        self._position: int | None = None

    def pauses(self) -> list[Pause]:
        """Those of the step `at`, which the one stored after it holds."""
        if isinstance(self._after, Record):
            return Checkpoint.pauses_in(read_body(self._after))
        return self._after.pauses() if self._after else []

    async def back(self) -> None:
        """Go to the step that was stored before this one, or to None."""
        assert self.at is not None
        self._after, self.at = self.at, self.at.previous
        if self.at is None and self._after.step.parent is not None:
            await self._leave_recent()
            self.at = await self._read_to_base([])

    async def go_to(self, checkpoint_id: str) -> bool:
        """Go back to a step. Damage that comes after it does not bar the way."""
        while self.at is not None:
            if self.at.id == checkpoint_id:
                return True
            self._after, self.at = self.at, self.at.previous
        await self._leave_recent()
        if (record := await self._skip_to(checkpoint_id)) is not None:
            self.at = await self._read_to_base([record])
        return record is not None

    async def _leave_recent(self) -> None:
        """Pages start at the end of the log, so pass over the steps that the cache has given."""
        if self.is_recent and isinstance(base := self._after, Checkpoint):
            await self._skip_to(base.id)
            self._after = base
        self.is_recent = False

    async def _skip_to(self, checkpoint_id: str) -> Record | None:
        while (record := await self._next_record()) is not None:
            with suppress(CheckpointError, TypeError):
                if checkpoint_id in record.body and read_body(record).get("id") == checkpoint_id:
                    return record
            self._after = record
        return None

    async def _read_to_base(self, records: list[Record]) -> Checkpoint | None:
        while not (records and records[-1].base):
            if (record := await self._next_record()) is None:
                if records:
                    raise damaged("a step builds on one that is missing or out of place")
                return None
            records.append(record)
        return await _load(self._saver, self._thread_id, records[::-1])

    async def _next_record(self) -> Record | None:
        if not self._page:
            self._page = await self._saver.read_page(self._thread_id, self._position, _PAGE)
        if not self._page:
            return None
        self._position, record = self._page.pop()
        return record
