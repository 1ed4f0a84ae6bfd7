"""A run of this worker: its writes, its heartbeat, and its loss."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from uuid import uuid4

from anyio import move_on_after

from anabranch import ThreadBusy
from anabranch.server._log.interface import BUSY, Frames, RunInfo, RunStatus, id_taken
from anabranch.server.redis._errors import LogUnavailable, RunLost
from anabranch.server.redis._link import Link, RedisCall, to_json
from anabranch.server.redis._tail import Tail
from anabranch.waking import Signal, send

_DISOWNED = "Redis has lost some of its data, or went too long without this worker's heartbeat."


class Writer:
    """A write returns once Redis has it. The run's next events gather meanwhile, or hold it up."""

    def __init__(self, run: RunInfo, link: Link, tail: Tail, timeout: float) -> None:
        self.tail = tail
        self.opened = False
        self._run = run
        self._link = link
        self._timeout = timeout
        self._claim = (run.run_id, uuid4().hex)
        self._deadline = monotonic() + timeout
        self._submitted = 0
        self._beating = self._ending = False
        self._loss: str | None = None
        self.stop = Signal()

    async def open(self, inbox: str) -> None:
        run = self._run
        thread = run.thread is not None and run.thread
        fields = inbox, to_json(run), thread, run.status, run.durable
        outcome = await self._link.ask(RedisCall(("open", *self._claim, *fields)))
        if outcome == "busy":
            raise ThreadBusy(BUSY)
        if outcome == "exists":
            raise id_taken(run)
        self.opened = True

    async def reopen(self, inbox: str) -> None:
        count = await self._link.ask(RedisCall(("reopen", *self._claim, inbox)))
        if count is False:
            raise ThreadBusy(BUSY)
        self._submitted = self.tail.count = count
        self.opened = True

    async def begin(self) -> None:
        outcome = await self._link.ask(RedisCall(("begin", *self._claim), retry=self._held))
        if outcome == "busy":
            raise ThreadBusy(BUSY)
        if outcome == "lost":
            send(self.lose(_DISOWNED))
        self._check_held()

    async def append(self, frames: Sequence[str]) -> None:
        if frames and self._run.logged:
            await self._write(frames, None)
        self._check_held()

    async def hand_over(self) -> None:
        send(self.tail.close())  # its readers go on from Redis
        await self._link.ask(RedisCall(("abandon", *self._claim, True), retry=self._held))

    async def finish(self, status: RunStatus, frames: Sequence[str]) -> None:
        await self._write(frames if self._run.logged else (), status)

    async def cancelled(self) -> None:
        await self.stop.event.wait()

    async def leave(self) -> None:
        """Free the thread now if the run is unfinished, rather than at its deadline."""
        if self.tail.closed:
            return
        if not self.opened:  # though Redis may have opened it, unheard
            self._link.submit(RedisCall(("abandon", *self._claim)))
            return
        try:
            with move_on_after(self._timeout / 10, shield=True), suppress(LogUnavailable):
                await self._link.ask(RedisCall(("abandon", *self._claim)))
        finally:
            send(self.lose("It was left unfinished."))

    async def _write(self, frames: Sequence[str], status: RunStatus | None) -> None:
        if self._loss is None:
            text, after = to_json(frames), self._submitted
            self._submitted += len(frames)
            self._ending = status is not None
            operation = ("write", *self._claim, after, self._submitted, text, status or False)
            written = partial(self._written, Frames(tuple(frames), self._ending))
            try:
                await self._link.ask(RedisCall(operation, written, self._held, len(text)))
            except LogUnavailable as error:
                send(self.lose(str(error)))
        self._check_held()

    def _check_held(self) -> None:
        if self._loss is not None:
            raise RunLost(f"This worker has lost the run. {self._loss}")

    def _written(self, frames: Frames, call: RedisCall) -> list[Signal]:
        return self.tail.add(frames) if call.result else self.lose(call.error or _DISOWNED)

    def _held(self) -> bool:
        return self._loss is None and monotonic() < self._deadline

    def beat(self) -> None:
        if not self.opened or self.tail.closed:
            return
        if not self._held():
            send(self.lose(f"No heartbeat reached Redis for {self._timeout:g} seconds."))
        elif not self._beating:
            self._beating = True
            beaten = partial(self._beaten, monotonic())
            self._link.submit(
                RedisCall(("beat", *self._claim, self.tail.count), beaten, self._held)
            )

    def _beaten(self, sent: float, call: RedisCall) -> list[Signal]:
        self._beating = False
        if call.result == "lost":  # or just ended, in which case the last write has the answer
            return [] if self._ending else self.lose(_DISOWNED)
        if call.error is None:
            self._deadline = sent + self._timeout  # never later than the one in Redis
        return [self.stop] if call.result == "cancel" else []

    def lose(self, reason: str) -> list[Signal]:
        if self.tail.closed:
            return []
        self._loss = reason
        if self.opened:
            self._link.submit(RedisCall(("abandon", *self._claim)))
        if self._run.durable:  # Redis tells its readers whether another worker goes on with it
            return [*self.tail.close(), self.stop]
        return [*self.tail.add(Frames((), True, True)), self.stop]
