"""The thread that follows other workers' runs, and this worker's inbox, in one blocking XREAD."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from threading import Event, Lock, Thread
from time import monotonic
from typing import Any
from uuid import uuid4

from redis import exceptions

from anabranch.server.redis._address import Address, is_failover
from anabranch.server.redis._errors import LogUnavailable
from anabranch.server.redis._link import CLOSED, RETRY_AFTER, Link, RedisCall, to_bytes
from anabranch.server.redis._tail import Tail, decode
from anabranch.waking import Signal, send

_BLOCK_MS, _ENTRIES_PER_READ = 500, 64
_XREAD = f"XREAD COUNT {_ENTRIES_PER_READ} BLOCK {_BLOCK_MS} STREAMS".encode().split()
_AWAY = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.MasterDownError)


@dataclass(slots=True)
class _Watch:
    tail: Tail
    confirmed: float = field(default_factory=monotonic)
    """When Redis last said that the run is alive."""


class Watcher:
    def __init__(
        self, address: Address, link: Link, prefix: str, on_cancel: Callable[[str], list[Signal]]
    ) -> None:
        self._address = address
        self._link = link
        self._on_cancel = on_cancel
        self._frames_prefix = f"{prefix}frames:"
        self._inbox_prefix = f"{prefix}inbox:{uuid4().hex}"
        self._inbox_cursor = "0-0"
        self._watches: dict[str, _Watch] = {}
        self._lock = Lock()
        self._closed = Event()
        self._thread: Thread | None = None

    @property
    def inbox(self) -> str:
        return f"{self._inbox_prefix}:{os.getpid()}"  # workers may be forks of one process

    def start(self) -> None:
        with self._lock:
            if self._closed.is_set():
                raise LogUnavailable(CLOSED)
            if self._thread is None or not self._thread.is_alive():  # as after a fork
                self._thread = Thread(target=self._serve, name="anabranch redis read", daemon=True)
                self._thread.start()

    def tail(self, run_id: str) -> Tail | None:
        watch = self._watches.get(run_id)
        return None if watch is None or watch.tail.closed else watch.tail

    def watch(self, run_id: str, fresh: Tail) -> Tail:
        """The run's tail, which is `fresh` unless it has one."""
        self.start()
        with self._lock:
            if tail := self.tail(run_id):
                return tail
            self._watches[run_id] = _Watch(fresh)
        if not self._link.submit(RedisCall(("wake", self.inbox))):
            raise LogUnavailable(CLOSED)
        return fresh

    def check(self, timeout: float) -> None:
        """A dead worker writes no entry, nor does a Redis that lost its data. So ask."""
        for run_id, watch in self._live().items():
            if watch.tail.idle():
                send(watch.tail.close())
            else:
                checked = partial(_checked, watch, watch.tail.count, timeout)
                self._link.submit(RedisCall(("progress", run_id), checked))

    def close(self) -> None:
        """Closes the link too, which has to carry the last wake."""
        with self._lock:
            self._closed.set()
        if self._thread is not None:
            self._link.submit(RedisCall(("wake", self.inbox)))
        self._link.close()
        for watch in self._live().values():
            send(watch.tail.close(CLOSED))
        if self._thread is not None:
            self._thread.join()

    def _live(self) -> dict[str, _Watch]:
        with self._lock:
            live = {key: watch for key, watch in self._watches.items() if not watch.tail.closed}
            self._watches = live
            return live.copy()

    def _serve(self) -> None:
        connection = self._address.connection()
        while not self._closed.is_set():
            tails = {self._frames_prefix + key: watch.tail for key, watch in self._live().items()}
            keys = [*map(to_bytes, (self.inbox, *tails))]
            cursors = [self._inbox_cursor.encode(), *[b"%d-0" % t.count for t in tails.values()]]
            try:
                connection.connect()
                connection.send_packed_command([_packed([*_XREAD, *keys, *cursors])])
                self._deliver(connection.read_response() or (), tails)
            except Exception as error:
                connection.disconnect()
                # Otherwise `check` tells the readers, if Redis stays away.
                if not isinstance(error, _AWAY) and not is_failover(error):
                    send(signal for tail in tails.values() for signal in tail.close())
                self._closed.wait(RETRY_AFTER)
        connection.disconnect()

    def _deliver(self, reply: Any, tails: dict[str, Tail]) -> None:
        signals: list[Signal] = []
        for key, entries in reply:
            if (tail := tails.get(key)) is not None:
                frames = decode(entries, tail.count)
                signals += tail.close() if frames is None else tail.add(frames)
            else:
                self._inbox_cursor = entries[-1][0]
                for _, (_, run_id) in entries:
                    signals += self._on_cancel(run_id)
        send(signals)


def _packed(command: list[bytes]) -> bytes:
    """Each read names every run, and redis-py takes several times as long to pack so many."""
    parts = [b"$%d\r\n%b\r\n" % (len(part), part) for part in command]
    return b"*%d\r\n%b" % (len(parts), b"".join(parts))


def _checked(watch: _Watch, count: int, timeout: float, call: RedisCall) -> list[Signal]:
    if call.error is None and call.result is not False and call.result >= count:
        watch.confirmed = monotonic()
    elif call.error is None or monotonic() > watch.confirmed + timeout:
        return watch.tail.close(call.error)
    return []
