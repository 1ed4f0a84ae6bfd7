"""Carries events from a node's threads to the event loop.

A crossing costs about as much as fifty events. The first event after a pause crosses at
once; while more keep coming, the loop collects them every millisecond.
"""

from threading import Lock
from typing import Any

from anyio import CancelScope, from_thread, sleep
from anyio.lowlevel import EventLoopToken

from anabranch._emitting.workers import await_from_thread, probe_worker
from anabranch._protocol.deadline import demand
from anabranch._protocol.sink import Sink

_COLLECT_EVERY = 0.001
_MOST_HELD = 1024


class Outbox:
    """Threads call `cancelled`, `wait_for_room` and `post`. All else runs on the loop."""

    cancelled = staticmethod(probe_worker)

    def __init__(self, sink: Sink, token: EventLoopToken) -> None:
        self._sink = sink
        self._token = token
        self._lock = Lock()
        self._events: list[tuple[str, Any]] = []
        self._waits: set[CancelScope] = set()
        self._closed = False
        self._collecting = False
        self._room = 1
        self.full = False

    def wait_for_room(self) -> None:
        await_from_thread(self._token, self._wait_for_demand)

    def post(self, method: str, data: Any) -> bool:
        """False if the node has ended. Otherwise the event is sure to be emitted."""
        with self._lock:
            if self._closed:
                return False
            self._events.append((method, data))
            cross = not self._collecting or len(self._events) >= self._room
        if cross:
            from_thread.run_sync(self._arrive, token=self._token)
        return True

    def flush(self) -> None:
        with self._lock:
            events, self._events = self._events, []
        for method, data in events:
            self.full |= self._sink.emit(method, data)
        self._room = min(self._sink.credit, _MOST_HELD)

    def close(self) -> None:
        """Emit what is left, take no more, and free the threads that wait."""
        with self._lock:
            self._closed = True
        for wait in self._waits:
            wait.cancel()
        self.flush()

    def _arrive(self) -> None:
        self.flush()
        if not self._collecting and not self._closed:
            self._collecting = True
            self._sink.spawn(self._collect())

    async def _wait_for_demand(self) -> None:
        if self._closed:
            return
        with CancelScope() as wait:
            self._waits.add(wait)
            try:
                await demand(self._sink)
            finally:
                self._waits.discard(wait)
        self.full = False
        self._arrive()  # the thread is about to post

    async def _collect(self) -> None:
        while self._collecting:
            try:
                await sleep(_COLLECT_EVERY)
            finally:
                # A thread either sees the flag down, or has its event seen here.
                with self._lock:
                    self._collecting = bool(self._events)
            self.flush()
