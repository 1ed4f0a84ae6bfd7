"""Carries events from a node's threads to the event loop.

A crossing costs about as much as fifty events. The first event after a pause crosses at
once; while more keep coming, the loop collects them every millisecond.
"""

from collections import deque
from typing import Any

from anyio import from_thread, sleep
from anyio.lowlevel import EventLoopToken

from anabranch._protocol.sink import Sink

_COLLECT_EVERY = 0.001


class Outbox:
    def __init__(self, sink: Sink, token: EventLoopToken) -> None:
        self._sink = sink
        self._token = token
        self._events: deque[tuple[str, Any]] = deque()
        self._collecting = False
        self._full = False
        self._room = 1

    def post(self, method: str, data: Any, *, wait: bool) -> None:
        """Called in a thread. With `wait`, blocks while that thread is too far ahead."""
        self._events.append((method, data))
        if self._full or not self._collecting or len(self._events) >= self._room:
            from_thread.run_sync(self._arrive, token=self._token)
            if self._full and wait:
                from_thread.run(self._wait_for_demand, token=self._token)

    def flush(self) -> None:
        events, sink = self._events, self._sink
        while events:
            self._full |= sink.emit(*events.popleft())
        self._room = min(sink.credit, 512)

    def _arrive(self) -> None:
        self.flush()
        if not self._collecting:
            self._collecting = True
            self._sink.spawn(self._collect())

    async def _wait_for_demand(self) -> None:
        await self._sink.ready()
        self._full = False
        self.flush()

    async def _collect(self) -> None:
        while self._collecting:
            try:
                await sleep(_COLLECT_EVERY)
            finally:
                # In this order, a thread either sees the flag down or has its event seen here.
                self._collecting = False
            if self._events:
                self._collecting = True
                self.flush()
