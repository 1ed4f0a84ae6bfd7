"""What can be done to stored threads, other than by a run. The caller has checked who asks."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from time import time
from typing import Any
from uuid import uuid4

from anyio import CancelScope

from anabranch import Command, Graph, InvalidUpdateError, StateSnapshot, ThreadBusy
from anabranch.checkpoint import Search
from anabranch.server._errors import Conflict, Invalid, NotFound
from anabranch.server._http.paced import Pace
from anabranch.server._log.interface import BUSY
from anabranch.server._runner.inputs import check_input, check_values
from anabranch.server._runner.pump import MISFITS
from anabranch.server._runner.setup import Setup
from anabranch.server._runner.shown import shown
from anabranch.server._runner.states import load_state, place, time_of
from anabranch.server._runner.threads import ThreadRecord, labels_of, passing_over, state_key
from anabranch.server._service.search import Index, Standing

type Test = Callable[[Standing], Awaitable[bool]]

_MOST_LABELS = 1000
_NO_THREAD = "There is no such thread."


class ThreadService:
    def __init__(self, setup: Setup) -> None:
        self.index = Index(setup)
        self._setup = setup

    async def record(self, owner: str | None, thread_id: str) -> ThreadRecord:
        if (record := await self._setup.threads.get(owner, thread_id)) is None:
            raise NotFound(_NO_THREAD)
        return record

    async def shown(self, record: ThreadRecord, state: Any) -> StateSnapshot:
        """As a client may see it."""
        if record.graph is None:
            return StateSnapshot({}, (), place(record.thread_id))
        graph = self._setup.graph(record.graph)
        return await shown(graph, self._setup.transformers, state, record.thread_id)

    async def search(
        self, search: Search, test: Test | None, limit: int, offset: int
    ) -> AsyncGenerator[Standing]:
        """`test` is for what the catalog cannot tell. It makes the search read each candidate."""
        if not limit:
            return
        pace, to_skip = Pace(), offset if test else 0
        keys = await (self.index.keys(search) if test else self.index.keys(search, offset, limit))
        async for key in keys:
            await pace.rest()
            found = await self.index.look_up(key)
            fits = found is not None and search.status in (None, found.status)
            if found is not None and fits and test is not None:
                fits = False
                with passing_over(key):
                    fits = await test(found)
            if found is not None and fits and (to_skip := to_skip - 1) < 0:
                yield found
                if not (limit := limit - 1):
                    return

    async def history(
        self, record: ThreadRecord, limit: int, before: str | None, start: str | None = None
    ) -> AsyncGenerator[StateSnapshot]:
        """Newest first, from the checkpoint `start` or else from the latest."""
        if not limit or (graph := self._storing(record)) is None:
            return
        bound = (await load_state(graph, record.key, before)).config if before else None
        config = (await load_state(graph, record.key, start)).config if start else place(record.key)
        async for state in graph.aget_state_history(config, before=bound, limit=limit):
            yield await self.shown(record, state)

    async def create(
        self, owner: str | None, thread_id: str | None, metadata: Mapping[str, Any]
    ) -> ThreadRecord:
        """Gives the existing one if the owner has it already."""
        thread_id = str(uuid4()) if thread_id is None else thread_id
        return await self._setup.threads.ensure(owner, thread_id, indexable(metadata), None)

    async def update(self, record: ThreadRecord, metadata: Mapping[str, Any]) -> Standing:
        standing, now = await self.index.standing(record), time()

        def change(old: ThreadRecord) -> ThreadRecord:
            return old._replace(metadata=indexable(_merged(old.metadata, metadata)), updated_at=now)

        changed = await self._setup.threads.rewrite(record, change, standing.status, now)
        if changed is None:
            raise NotFound(_NO_THREAD)
        return standing._replace(record=changed)

    async def update_state(
        self, record: ThreadRecord, values: Any, as_node: str | None, checkpoint_id: str | None
    ) -> str:
        """Gives the id of the new checkpoint."""
        setup = self._setup
        sole = next(iter(setup.graphs)) if len(setup.graphs) == 1 else None
        if not isinstance(name := record.info.metadata.get("graph_id", sole), str):
            raise Invalid(
                "This thread has no graph yet. Run one, or set `graph_id` in its metadata."
            )
        if (graph := setup.graph(name)).storage == "none":
            raise Invalid(f"The graph {name!r} stores no state.")
        check_input(graph, Command(update=values))
        if as_node is not None and as_node not in ("__start__", *(graph.node_names or [as_node])):
            raise Invalid(f"The graph has no node {as_node!r:.80}.")
        async with self._idle(record):
            await load_state(graph, record.key, checkpoint_id)
            config = place(record.key, checkpoint_id)
            await check_values(graph, Command(update=values), config)
            record = await setup.threads.ensure(record.owner, record.thread_id, {}, name)
            if record.graph != name:
                raise Conflict(f"This thread belongs to the graph {record.graph!r}.")
            try:
                config = await graph.aupdate_state(config, values, as_node)
            except InvalidUpdateError as error:
                raise Invalid(str(error)) from None
            except Exception as error:
                if type(error).__name__ == "InvalidUpdateError":  # LangGraph's
                    raise Invalid("The update does not fit the graph. Give `as_node`.") from None
                if type(error) in MISFITS:
                    raise Invalid("The update does not fit the graph's state.") from None
                raise
        await self.relist(record)
        return str(config["configurable"]["checkpoint_id"])

    async def roll_back(self, record: ThreadRecord, since: float) -> None:
        """Fork the thread from the last checkpoint that it had at this time."""
        if (graph := self._storing(record)) is None:
            return
        async with self._idle(record):
            pace, undone = Pace(), False
            async for state in graph.aget_state_history(place(record.key)):
                if time_of(state) < since:
                    if undone:
                        await graph.afork(state.config)
                    break
                undone = True
                await pace.rest()
            else:
                await graph.adelete_thread(record.key)
        await self.relist(record)

    async def copy(self, record: ThreadRecord, metadata: Mapping[str, Any]) -> ThreadRecord:
        thread_id, graph = str(uuid4()), self._storing(record)
        key = state_key(record.owner, thread_id)
        try:
            async with self._idle(record):
                if graph is not None:
                    await graph.acopy_thread(record.key, key)
            # Last, so that nobody finds half a copy.
            made = await self._setup.threads.ensure(record.owner, thread_id, metadata, record.graph)
        except BaseException:
            with CancelScope(shield=True):
                if graph is not None:
                    await graph.adelete_thread(key)
            raise
        await self.relist(made)
        return made

    async def delete(self, record: ThreadRecord, *, unused_since: float | None = None) -> bool:
        """False if the thread stays, because it has been used since then."""
        async with self._idle(record):
            if unused_since and (await self.index.standing(record)).updated_at >= unused_since:
                return False
            if (graph := self._storing(record)) is not None:
                await graph.adelete_thread(record.key)
            await self._setup.runs.delete(record.owner, record.thread_id)
            await self._setup.threads.delete(record)
        return True

    async def relist(self, record: ThreadRecord) -> None:
        now, status = time(), (await self.index.standing(record)).status
        await self._setup.threads.touch(record.owner, record.thread_id, status, now)

    @asynccontextmanager
    async def _idle(self, record: ThreadRecord) -> AsyncIterator[None]:
        try:
            async with self._setup.admission.turn(record.key, "reject"):
                yield
        except ThreadBusy:
            raise Conflict(BUSY) from None

    def _storing(self, record: ThreadRecord) -> Graph[Any] | None:
        graph = None if record.graph is None else self._setup.graph(record.graph)
        return None if graph is None or graph.storage == "none" else graph


def indexable(metadata: Mapping[str, Any]) -> dict[str, Any]:
    if len(labels_of(metadata)) > _MOST_LABELS:
        raise Invalid(f"`metadata` has more than {_MOST_LABELS} values.")
    return dict(metadata)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}
