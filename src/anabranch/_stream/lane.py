"""The queue that events take once some transformer overrides `aprocess`.

Emitting never suspends, so a task delivers the events, one at a time and in order.
"""

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from anyio import TaskHandle, get_cancelled_exc_class

from anabranch._protocol.events import ProtocolEvent
from anabranch._stream.log import RawLog
from anabranch._stream.stage import Stage, Tier

if TYPE_CHECKING:
    from anabranch._stream.mux import Mux
    from anabranch._stream.scope import Scope


class Delivery(NamedTuple):
    scope: Scope
    event: ProtocolEvent
    stages: tuple[Stage, ...]
    hidden: list[RawLog]
    log: bool


class Lane:
    def __init__(self, mux: Mux) -> None:
        self._mux = mux
        self._from_source: deque[Delivery] = deque()
        self._from_mux: deque[Delivery] = deque()
        self._from_stage: list[Delivery] = []
        self._stage: Stage | None = None
        self._pump: TaskHandle[None] | None = None
        self._cancelled = False

    def submit(self, delivery: Delivery, sender: Stage | Scope | None) -> None:
        """Queue an event. What an earlier event caused goes ahead of the source's next."""
        if sender is None:
            self._from_source.append(delivery)
        elif sender is self._stage:
            self._from_stage.append(delivery)
        else:
            self._from_mux.append(delivery)
        delivery.scope.work.pending += 1
        if self._pump is None:
            mux = self._mux
            mux.flow.hold()
            self._pump = mux.flow.group.create_task(self._drain(), context=mux.context.copy())

    def cancel(self) -> None:
        """Stop awaiting transformers. The queue still drains, through the others."""
        self._cancelled = True
        if self._pump is not None:
            self._pump.cancel()

    async def _drain(self) -> None:
        while queue := self._from_mux or self._from_source:
            await self._deliver(queue.popleft())
        self._pump = None
        self._mux.flow.release()

    async def _deliver(self, delivery: Delivery) -> None:
        scope, event, stages, hidden, log = delivery
        for stage in stages:
            if await self._process(stage, event) is False:
                hidden.append(stage.scope.raw_log)
                if stage.tier == Tier.FRONT:
                    break
        else:
            if log:
                scope.log(event, hidden)
        scope.work.done()

    async def _process(self, stage: Stage, event: ProtocolEvent) -> bool:
        if self._cancelled and stage.awaits:
            return stage.broke(None)
        self._stage = stage
        try:
            verdict = await stage.aprocess(event)
        except get_cancelled_exc_class():
            # Safe to absorb: from here on this task never suspends.
            self._mux.abort()
            verdict = stage.broke(None)
        except BaseException as error:
            verdict = stage.broke(error)
        self._stage = None
        injected, self._from_stage = self._from_stage, []
        for delivery in injected:
            await self._deliver(delivery)
        return verdict
