"""The queue that events take once some transformer overrides `aprocess`.

Emitting never suspends, so a task delivers the events, one at a time and in order. It awaits the
stages that need it, and leaves all else to the scope's own loop.
"""

from collections import deque
from typing import NamedTuple, Protocol

from anyio import TaskHandle, get_cancelled_exc_class

from anabranch._protocol.events import ProtocolEvent
from anabranch._stream.channel import RawLog, current_owner
from anabranch._stream.control import Control
from anabranch._stream.stage import Stage
from anabranch._stream.work import Work


class Origin(Protocol):
    """What the lane needs of the scope that an event comes from."""

    work: Work

    def deliver(
        self, event: ProtocolEvent, stages: tuple[Stage, ...], hidden: list[RawLog], log: bool
    ) -> bool: ...

    def refuse(self, stage: Stage, event: ProtocolEvent, hidden: list[RawLog]) -> bool: ...


class Delivery(NamedTuple):
    scope: Origin
    event: ProtocolEvent
    stages: tuple[Stage, ...]
    hidden: list[RawLog]
    log: bool


class Lane:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._from_source: deque[Delivery] = deque()
        self._from_mux: deque[Delivery] = deque()
        self._from_stage: list[Delivery] = []
        self._stage: Stage | None = None
        self._pump: TaskHandle[None] | None = None
        self._cancelled = False
        control.on_stop.append(self._cancel)

    def submit(self, delivery: Delivery, sender: object) -> None:
        """Queue an event. What an earlier event caused goes ahead of the source's next."""
        if sender is None:
            self._from_source.append(delivery)
        elif sender is self._stage:
            self._from_stage.append(delivery)
        else:
            self._from_mux.append(delivery)
        delivery.scope.work.pending += 1
        if self._pump is None:
            flow = self._control.flow
            flow.hold()
            self._pump = flow.group.create_task(self._drain(), context=self._control.context.copy())

    def _cancel(self, reason: BaseException) -> None:
        """Stop awaiting transformers. The queue still drains, through the others."""
        self._cancelled = True
        if self._pump is not None:
            self._pump.cancel()

    async def _drain(self) -> None:
        while queue := self._from_mux or self._from_source:
            await self._deliver(queue.popleft())
        self._pump = None
        self._control.flow.release()

    async def _deliver(self, delivery: Delivery) -> None:
        scope, event, stages, hidden, log = delivery
        for stage in stages:
            self._stage = stage
            if "aprocess" in stage.awaited:
                verdict = await self._await(stage, event)
                dropped = verdict is False and scope.refuse(stage, event, hidden)
            else:
                dropped = not scope.deliver(event, (stage,), hidden, False)
            self._stage = None
            injected, self._from_stage = self._from_stage, []
            for caused in injected:
                await self._deliver(caused)
            if dropped:
                break
        else:
            scope.deliver(event, (), hidden, log)
        scope.work.done()

    async def _await(self, stage: Stage, event: ProtocolEvent) -> bool:
        if self._cancelled or stage.broken:
            return stage.broke(None)
        token = current_owner.set(stage)
        try:
            return await stage.transformer.aprocess(event)
        except get_cancelled_exc_class():
            # Safe to absorb: from here on this task never suspends.
            self._control.abort()
            return stage.broke(None)
        except BaseException as error:
            return stage.broke(error)
        finally:
            current_owner.reset(token)
