"""The event log of several workers."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from math import ceil, inf
from typing import Any, Self

from anyio.lowlevel import checkpoint

from anabranch.server._log.interface import EventLog, Frames, FramesGone, LogWriter, RunInfo
from anabranch.server.redis._address import Address
from anabranch.server.redis._errors import LogUnavailable
from anabranch.server.redis._link import CLOSED, Link, RedisCall
from anabranch.server.redis._tail import Tail, decode
from anabranch.server.redis._watcher import Watcher
from anabranch.server.redis._writer import Writer
from anabranch.waking import Signal, send

_TAIL_BYTES = _READ_BYTES = 2**16


class RedisLog(EventLog):
    """An event log in Redis, through which several workers share their runs.

    It needs Redis 6.2 or later, and not a cluster. It connects when it is first used. To
    disconnect, call `close`, or use it in a `with` block.

    Args:
        url: A `redis://` or `rediss://` URL. To go through Sentinel, write
            `redis+sentinel://:password@host1,host2/name`.
        ttl: Seconds that a run is kept after its end.
        max_run_bytes: The most that one run keeps. Past it, the run's oldest events go.
        worker_timeout: Seconds that a worker may fail to reach Redis before it loses its runs.
        prefix: What its keys start with. Deployments that share a database each need their own.

    Raises:
        ValueError: The URL cannot be used, or a number is out of range.
    """

    shared = True

    def __init__(
        self,
        url: str,
        *,
        ttl: float = 600,
        max_run_bytes: int = 32 * 2**20,
        worker_timeout: float = 10,
        prefix: str = "anabranch:",
    ) -> None:
        if not all(0 < limit < 1e10 for limit in (ttl, max_run_bytes, worker_timeout)):
            raise ValueError("ttl, max_run_bytes and worker_timeout must be between 0 and 1e10.")
        self._address = Address(url, patience=max(1, worker_timeout / 5))
        self._timeout = worker_timeout
        self._tail_bytes = min(_TAIL_BYTES, max_run_bytes)
        self._writers: dict[str, Writer] = {}
        settings = [prefix, ceil(worker_timeout * 1000), ceil(ttl * 1000), max_run_bytes]
        self._link = Link(self._address, settings, self._tick, worker_timeout / 10)
        self._watcher = Watcher(self._address, self._link, prefix, self._on_cancel)

    def __repr__(self) -> str:
        return f"<RedisLog at {self._address.name}>"

    def close(self) -> None:
        """Stop its threads and disconnect. This worker's unfinished runs are lost."""
        for writer in self._writers.copy().values():
            send(writer.lose(CLOSED))
        self._watcher.close()
        self._address.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def open(self, run: RunInfo) -> AbstractAsyncContextManager[LogWriter]:
        return self._writing(run, Writer.open)

    async def orphans(self, limit: int) -> Sequence[str]:
        return await self._link.ask(RedisCall(("orphans", limit))) or ()

    def reopen(self, run: RunInfo) -> AbstractAsyncContextManager[LogWriter]:
        return self._writing(run, Writer.reopen)

    @asynccontextmanager
    async def _writing(
        self, run: RunInfo, start: Callable[[Writer, str], Awaitable[None]]
    ) -> AsyncIterator[LogWriter]:
        self._watcher.start()
        writer = Writer(run, self._link, Tail(0, self._tail_bytes), self._timeout)
        self._writers.setdefault(run.run_id, writer)  # first, so that no cancel is missed
        try:
            await start(writer, self._watcher.inbox)
            yield writer
        finally:
            if self._writers.get(run.run_id) is writer:
                del self._writers[run.run_id]
            await writer.leave()

    async def get(self, run_id: str) -> RunInfo | None:
        return _info(await self._link.ask(RedisCall(("get", run_id))))

    async def latest(self, thread: str) -> RunInfo | None:
        return _info(await self._link.ask(RedisCall(("latest", thread))))

    async def read(self, run_id: str, after: int, *, wait: bool = True) -> Frames:
        while True:
            tail = self._tail(run_id)
            if tail is not None and (frames := tail.read(after)):
                await checkpoint()
                return frames
            if tail is None or tail.count != after or not wait:
                frames = await self._fetch(run_id, after)
                if frames.frames or frames.last or not wait:
                    return frames
            tail = await self._follow(run_id, after, until=after)
            if frames := tail.read(after):
                return frames

    async def cancel(self, run_id: str) -> None:
        await self._link.ask(RedisCall(("cancel", run_id)))

    async def wait(self, run_id: str) -> None:
        while (count := await self._link.ask(RedisCall(("progress", run_id)))) is not False:
            tail = await self._follow(run_id, count, until=inf)
            if tail.ended:
                return

    def _tail(self, run_id: str) -> Tail | None:
        writer = self._writers.get(run_id)
        if writer and writer.opened and (writer.tail.ended or not writer.tail.closed):
            return writer.tail
        return self._watcher.tail(run_id)

    async def _follow(self, run_id: str, count: int, until: float) -> Tail:
        tail = self._tail(run_id) or self._watcher.watch(run_id, Tail(count, self._tail_bytes))
        await tail.wait(until)
        if tail.error is not None:
            raise LogUnavailable(tail.error)
        return tail

    async def _fetch(self, run_id: str, after: int) -> Frames:
        if reply := await self._link.ask(RedisCall(("read", run_id, str(after)), size=_READ_BYTES)):
            level, *entries = reply
            if (level or entries) and (frames := decode(entries, after)):
                return frames
        raise FramesGone(f"The log of this run does not have the events after {after}.")

    def _tick(self) -> None:
        for writer in self._writers.copy().values():
            writer.beat()
        self._watcher.check(self._timeout)

    def _on_cancel(self, run_id: str) -> list[Signal]:
        writer = self._writers.get(run_id)
        return [] if writer is None else [writer.stop]


def _info(reply: Any) -> RunInfo | None:
    if not reply:
        return None
    info, status, cancelled = reply
    run = RunInfo(*json.loads(info))._replace(status=status)
    return run._replace(stopping=bool(cancelled) and run.is_live)
