"""Who has which thread. The records are kept in the saver, beside the threads' states."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from time import time
from typing import Any, NamedTuple
from urllib.parse import quote

from anyio import sleep

from anabranch import ThreadBusy
from anabranch.checkpoint import Claim, Record, Saver
from anabranch.server._errors import Conflict, Invalid, is_outage, logger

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
    return stored_key("thread", owner, thread_id)


def stored_key(kind: str, owner: str | None, thread_id: str) -> str:
    if not (0 < len(thread_id) <= _MAX_ID_LENGTH and thread_id.isprintable()):
        raise Invalid(f"A thread's id is 1 to {_MAX_ID_LENGTH} printable characters.")
    return _prefix(kind, owner) + thread_id


def _prefix(kind: str, owner: str | None) -> str:
    # The owner has no slash once quoted, so no id can reach into another's keys.
    return f"{kind}/{quote(owner or '', safe='')}/"


async def keys_under(saver: Saver, prefix: str) -> AsyncIterator[str]:
    after = prefix
    while keys := await saver.alist_threads(after=after):
        for after in keys:
            if not after.startswith(prefix):
                return
            yield after


@asynccontextmanager
async def changing(saver: Saver, key: str) -> AsyncIterator[Claim]:
    """A claim on a record that others hold only for a moment."""
    async with AsyncExitStack() as stack:
        for _ in range(_ATTEMPTS):
            try:
                claim = await stack.enter_async_context(saver.claim(key))
                break
            except ThreadBusy:  # another request is writing it, perhaps on another worker
                await sleep(_PAUSE)
        else:
            raise Conflict("Another request is changing this thread.")
        yield claim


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
        return await self._read(stored_key("record", owner, thread_id))

    async def ensure(
        self, owner: str | None, thread_id: str, metadata: Mapping[str, Any], graph: str | None
    ) -> ThreadRecord:
        """Create the record if there is none, and give it `graph` if it has none."""
        key = stored_key("record", owner, thread_id)
        found = await self._read(key)
        if found is not None and (found.graph or not graph):
            return found
        async with changing(self._saver, key) as claim:
            new = ThreadRecord(owner, thread_id, time(), dict(metadata), None)
            record = await self._read(key) or new
            record = record._replace(graph=record.graph or graph)
            await claim.append(Record("", json.dumps(record._asdict()), base=True))
        return record

    async def of(self, owner: str | None) -> AsyncIterator[ThreadRecord]:
        async for key in keys_under(self._saver, _prefix("record", owner)):
            record = None
            with passing_over(key):
                record = await self._read(key)
            if record is not None:
                yield record

    async def delete(self, record: ThreadRecord) -> None:
        await self._saver.adelete_thread(stored_key("record", record.owner, record.thread_id))

    async def _read(self, key: str) -> ThreadRecord | None:
        records = await self._saver.read(key)
        return ThreadRecord(**json.loads(records[-1].body)) if records else None
