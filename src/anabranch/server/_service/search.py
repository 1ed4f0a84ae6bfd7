"""Finds threads through the saver's catalog, and first lists the records that it lacks."""

from collections.abc import AsyncIterator, Sequence
from time import time
from typing import Any, NamedTuple

from anyio import Lock, create_task_group

from anabranch import StateSnapshot
from anabranch.checkpoint import Catalog, MemoryCatalog, Record, Search
from anabranch.server._http.paced import Pace
from anabranch.server._log.interface import RunInfo
from anabranch.server._runner.setup import Setup
from anabranch.server._runner.states import load_state, thread_status, time_of
from anabranch.server._runner.threads import (
    ThreadRecord,
    changing,
    keys_under,
    kind_of,
    owner_and_id,
    passing_over,
    stored_key,
)

_ALL_LISTED = "catalog/complete"
"""A record under this key says that every thread is in the catalog."""
_AT_ONCE, _PAGE, _SUSPECTS = 32, 1000, 20


class Standing(NamedTuple):
    """A thread as it is now. Its `state` is unfiltered."""

    record: ThreadRecord
    state: Any
    status: str

    @property
    def updated_at(self) -> float:
        return max(time_of(self.state), self.record.created_at, self.record.updated_at)


def ran_on(run: RunInfo, record: ThreadRecord | None) -> bool:
    """The log outlasts a deleted thread, whose id may be in use again."""
    return record is not None and run.thread == record.key and run.created_at >= record.created_at


class Index:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._kinds = [kind_of(name) for name in (None, *setup.graphs)]
        self._complete = False
        self._listing = Lock()

    async def standing(self, record: ThreadRecord) -> Standing:
        state = StateSnapshot({}, (), {})
        if record.graph is not None:
            state = await load_state(self._setup.graph(record.graph), record.key)
        run = await self._setup.log.latest(record.key)
        run_status = run.status if run is not None and ran_on(run, record) else None
        return Standing(record, state, thread_status(state, run_status))

    async def look_up(self, key: str) -> Standing | None:
        """None for a record that is gone or unreadable. An unreadable state is an `error`."""
        record = None
        with passing_over(key):
            if (record := await self._setup.threads.get(*owner_and_id(key))) is not None:
                served = record.graph in self._setup.graphs
                standing = await self.standing(record if served else record._replace(graph=None))
                return standing._replace(record=record)
        return record and Standing(record, StateSnapshot({}, (), {}), "error")

    async def count(self, search: Search) -> int:
        return await (await self._catalog(search)).count(search._replace(kinds=self._kinds))

    async def keys(self, search: Search, offset: int = 0, page: int = _PAGE) -> Keys:
        """The keys of the records that fit, of the graphs that are served."""
        return Keys(await self._catalog(search), search._replace(kinds=self._kinds), offset, page)

    async def _catalog(self, search: Search) -> Catalog:
        if (catalog := self._setup.saver.catalog) is None:
            return await self._read_all(search.shelf)
        await self.complete()
        if search.status is not None:
            await self._correct_busy(catalog, search.shelf)
        return catalog

    async def _read_all(self, shelf: str | None) -> Catalog:
        catalog, pace = MemoryCatalog(), Pace()
        prefix = "record/" if shelf is None else stored_key("record", shelf, "_")[:-1]
        async for key in keys_under(self._setup.saver, prefix):
            if (found := await self.look_up(key)) is not None:
                catalog.put(found.record.listing(found.status, found.updated_at))
            await pace.rest()
        return catalog

    async def _correct_busy(self, catalog: Catalog, shelf: str | None) -> None:
        """A run whose worker died has left its thread listed as busy."""
        oldest = Search(shelf, status="busy", order="updated_at", descending=False)
        for key in await catalog.find(oldest, _SUSPECTS):
            now = time()
            run = await self._setup.log.latest(stored_key("thread", *owner_and_id(key)))
            if not (run and run.is_live) and (found := await self.look_up(key)):
                await catalog.touch(key, found.status, now)

    async def complete(self) -> None:
        """List the records of version 0.1, each in one transaction. It can stop at any point."""
        saver = self._setup.saver
        if self._complete or (catalog := saver.catalog) is None:
            return
        async with self._listing:
            if not self._complete and not await saver.read(_ALL_LISTED):
                keys = [key async for key in keys_under(saver, "record/")]
                for at in range(0, len(keys), _AT_ONCE):
                    await self._list(catalog, keys[at : at + _AT_ONCE])
                async with changing(saver, _ALL_LISTED) as claim:
                    await claim.append(Record("", "", base=True))
            self._complete = True

    async def _list(self, catalog: Catalog, keys: Sequence[str]) -> None:
        failures: list[Exception] = []

        async def list_one(key: str) -> None:
            try:
                if (found := await self.look_up(key)) is not None:
                    record, status, at = found.record, found.status, found.updated_at
                    del found  # and with it the state, which may be large
                    await self._setup.threads.rewrite(record, lambda same: same, status, at)
            except Exception as error:  # which is raised as it is, in no group
                failures.append(error)

        pace, listed = Pace(), await catalog.find(Search(None, thread_ids=keys), len(keys))
        async with create_task_group() as group:
            for key in set(keys).difference(listed):
                group.start_soon(list_one, key)
                await pace.rest()
        if failures:
            raise failures[0]


class Keys(AsyncIterator[str]):
    """Asks for a page at a time. A class, so that leaving a loop over it needs no cleaning up."""

    def __init__(self, catalog: Catalog, search: Search, offset: int, page: int) -> None:
        self._catalog = catalog
        self._search = search
        self._offset: int | None = offset
        self._size = page
        self._page: list[str] = []

    async def __anext__(self) -> str:
        if not self._page and self._offset is not None:
            self._page = (await self._catalog.find(self._search, self._size, self._offset))[::-1]
            self._offset = self._offset + self._size if len(self._page) == self._size else None
        if not self._page:
            raise StopAsyncIteration
        return self._page.pop()
