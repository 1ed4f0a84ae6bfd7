"""Who has which thread. The records are kept in the saver, beside the threads' states."""

import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from hashlib import blake2b
from time import time
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from anyio import sleep

from anabranch import ThreadBusy
from anabranch.checkpoint import Claim, ListedRecord, Listing, Saver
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
    updated_at: float = 0
    """When its metadata was last changed."""

    @property
    def key(self) -> str:
        return state_key(self.owner, self.thread_id)

    @property
    def info(self) -> ThreadInfo:
        graph = {} if self.graph is None else {"graph_id": self.graph}
        return ThreadInfo(self.thread_id, self.created_at, {**self.metadata, **graph})

    def listing(self, status: str, updated_at: float) -> Listing:
        key, labels = record_key(self.owner, self.thread_id), labels_of(self.info.metadata)
        kind = kind_of(self.graph)
        return Listing(key, self.owner or "", kind, labels, status, self.created_at, updated_at)


def kind_of(graph: str | None) -> str:
    return json.dumps(graph)


def labels_of(metadata: Mapping[str, Any]) -> frozenset[str]:
    """One for each value, and each item of a list, with the keys that lead to it.

    So some JSON contains other JSON if it has all of its labels.
    """
    return frozenset(_labels(metadata, ""))


def _labels(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from [f"{path}{{"] if path else ()
        for key, part in value.items():
            # A digest, or a long key would be repeated for every value below it.
            yield from _labels(
                part, blake2b(f"{path} {key!a}".encode(), digest_size=12).hexdigest()
            )
    elif isinstance(value, list):
        yield f"{path}["
        yield from (f"{path}[{_text(item)}" for item in value)
    else:
        yield f"{path}={_text(value)}"


def _text(value: Any) -> str:
    whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if whole else value, sort_keys=True, default=str)


def record_key(owner: str | None, thread_id: str) -> str:
    return stored_key("record", owner, thread_id)


def owner_and_id(key: str) -> tuple[str | None, str]:
    """What `stored_key` was given."""
    _, owner, thread_id = key.split("/", 2)
    return unquote(owner) or None, thread_id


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
    after, limit = prefix, 100
    while keys := await saver.alist_threads(after=after, limit=limit):
        limit = min(2 * limit, 20_000)  # a saver in memory looks at all its threads for each page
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


async def _write(claim: Claim, record: ThreadRecord, status: str, updated_at: float) -> None:
    body = json.dumps(record._asdict())
    await claim.append(ListedRecord.of(body, record.listing(status, updated_at)))


class ThreadRecords:
    def __init__(self, saver: Saver) -> None:
        self._saver = saver

    async def get(self, owner: str | None, thread_id: str) -> ThreadRecord | None:
        return await self._read(record_key(owner, thread_id))

    async def ensure(
        self, owner: str | None, thread_id: str, metadata: Mapping[str, Any], graph: str | None
    ) -> ThreadRecord:
        """Create the record if there is none, and give it `graph` if it has none."""
        key = record_key(owner, thread_id)
        found = await self._read(key)
        if found is not None and (found.graph or not graph):
            return found
        async with changing(self._saver, key) as claim:
            new = ThreadRecord(owner, thread_id, time(), dict(metadata), None)
            record = await self._read(key) or new
            record = record._replace(graph=record.graph or graph)
            await _write(claim, record, "idle", max(time(), record.created_at))
        return record

    async def rewrite(
        self,
        record: ThreadRecord,
        change: Callable[[ThreadRecord], ThreadRecord],
        status: str,
        updated_at: float,
    ) -> ThreadRecord | None:
        """Change and list the record as it is by now. None if it has been deleted."""
        key = record_key(record.owner, record.thread_id)
        async with changing(self._saver, key) as claim:
            if (found := await self._read(key)) is not None:
                await _write(claim, found := change(found), status, updated_at)
        return found

    async def touch(self, owner: str | None, thread_id: str, status: str, at: float) -> None:
        """Tell the saver's catalog of a thread's new status."""
        if (catalog := self._saver.catalog) is not None:
            await catalog.touch(record_key(owner, thread_id), status, at)

    async def delete(self, record: ThreadRecord) -> None:
        await self._saver.adelete_thread(record_key(record.owner, record.thread_id))

    async def _read(self, key: str) -> ThreadRecord | None:
        records = await self._saver.read(key)
        return ThreadRecord(**json.loads(records[-1].body)) if records else None
