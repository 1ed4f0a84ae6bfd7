"""Who has which thread. The records are kept in the saver, beside the threads' states."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from time import time
from typing import Any, NamedTuple
from urllib.parse import quote

from anyio import sleep
from starlette.exceptions import HTTPException

from anabranch import ThreadBusy
from anabranch.checkpoint import Record, Saver
from anabranch.server._http.errors import is_outage, logger

_MAX_ID_LENGTH = 256
_ATTEMPTS, _PAUSE = 100, 0.02


class ThreadInfo(NamedTuple):
    thread_id: str
    created_at: float
    metadata: dict[str, Any]
    """Has `graph_id` once a graph has run on the thread."""


class ThreadRecord(NamedTuple):
    owner: str | None
    thread_id: str
    created_at: float
    metadata: dict[str, Any]
    graph: str | None

    @property
    def key(self) -> str:
        return state_key(self.owner, self.thread_id)

    @property
    def info(self) -> ThreadInfo:
        graph = {} if self.graph is None else {"graph_id": self.graph}
        return ThreadInfo(self.thread_id, self.created_at, {**self.metadata, **graph})


def state_key(owner: str | None, thread_id: str) -> str:
    """The id under which a graph stores this owner's thread."""
    return _key("thread", owner, thread_id)


def _key(kind: str, owner: str | None, thread_id: str) -> str:
    if not (0 < len(thread_id) <= _MAX_ID_LENGTH and thread_id.isprintable()):
        raise HTTPException(422, f"A thread's id is 1 to {_MAX_ID_LENGTH} printable characters.")
    return _prefix(kind, owner) + thread_id


def _prefix(kind: str, owner: str | None) -> str:
    # The owner has no slash once quoted, so no id can reach into another's keys.
    return f"{kind}/{quote(owner or '', safe='')}/"


@contextmanager
def passing_over(thread: str) -> Iterator[None]:
    """One unreadable thread does not fail a search. A store that is down does."""
    try:
        yield
    except Exception as error:
        if is_outage(error):
            raise
        logger.exception("A search could not read %r", thread)


class ThreadRecords:
    def __init__(self, saver: Saver) -> None:
        self._saver = saver

    async def get(self, owner: str | None, thread_id: str) -> ThreadRecord | None:
        return await self._read(_key("record", owner, thread_id))

    async def ensure(
        self, owner: str | None, thread_id: str, metadata: Mapping[str, Any], graph: str | None
    ) -> ThreadRecord:
        """Create the record if there is none, and give it `graph` if it has none."""
        key = _key("record", owner, thread_id)
        for _ in range(_ATTEMPTS):
            found = await self._read(key)
            if found is not None and (found.graph or not graph):
                return found
            try:
                async with self._saver.claim(key) as claim:
                    new = ThreadRecord(owner, thread_id, time(), dict(metadata), None)
                    record = await self._read(key) or new
                    record = record._replace(graph=record.graph or graph)
                    await claim.append(Record("", json.dumps(record._asdict()), base=True))
                    return record
            except ThreadBusy:  # another request is writing it, perhaps on another worker
                await sleep(_PAUSE)
        raise HTTPException(409, "Another request is changing this thread.")

    async def of(self, owner: str | None) -> AsyncIterator[ThreadRecord]:
        after = prefix = _prefix("record", owner)
        while keys := await self._saver.alist_threads(after=after):
            for after in keys:
                if not after.startswith(prefix):
                    return
                record = None
                with passing_over(after):
                    record = await self._read(after)
                if record is not None:
                    yield record

    async def delete(self, record: ThreadRecord) -> None:
        await self._saver.adelete_thread(_key("record", record.owner, record.thread_id))

    async def _read(self, key: str) -> ThreadRecord | None:
        records = await self._saver.read(key)
        return ThreadRecord(**json.loads(records[-1].body)) if records else None
