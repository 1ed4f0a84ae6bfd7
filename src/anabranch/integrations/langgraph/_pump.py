"""Reads `astream` on LangGraph's loop, and feeds the run as far as there is demand."""

import asyncio  # noqa: TID251
from contextlib import aclosing
from functools import partial
from typing import Any

from langgraph.pregel import Pregel

from anabranch import PartFeeder, StreamPart
from anabranch.integrations.langgraph._astream import astream
from anabranch.integrations.langgraph._loop import Job, on_asyncio, on_loop
from anabranch.integrations.langgraph._translator import Translator
from anabranch.integrations.langgraph._watcher import Watcher

MAX_BATCH = 1024
# The output, the pauses, the steps and the watcher's notes come by these, asked for or not.
_NEEDED_MODES = ("values", "updates", "tasks", "custom")


class Pump:
    """One run. LangGraph starts a step only when `astream` is read, so that is where it waits.

    On asyncio the pump feeds each part itself. From trio, parts cross over in batches.
    """

    def __init__(
        self,
        graph: Pregel[Any, Any, Any, Any],
        input: Any,
        config: Any,
        feeder: PartFeeder,
        options: dict[str, Any],
    ) -> None:
        self._feeder = feeder
        self._batch: list[StreamPart] = []
        watcher, modes = Watcher(), [*{*_NEEDED_MODES, *feeder.modes}]
        self._astream = partial(
            astream, graph, input, config, watcher, stream_mode=modes, **options
        )
        self._direct = on_asyncio()
        put = feeder.feed if self._direct else self._gather
        self._translator = Translator(put, watcher, feeder.modes)
        self._job = Job(self._pump)
        self._news, self._resumed = asyncio.Event(), asyncio.Event()
        self._paused = self._ended = False

    async def run(self) -> None:
        feeder, ended = self._feeder, False
        try:
            resume = False
            while not ended:
                batch, resume, ended = await on_loop(self._take(resume))
                for part in batch:
                    if feeder.feed(part):
                        await feeder.ready()
                if resume:
                    await feeder.ready()
        finally:
            await self._job.stop()
        self._job.result()

    async def _take(self, resume: bool) -> tuple[list[StreamPart], bool, bool]:
        """The parts that have gathered, whether the pump has paused, and whether it has ended."""
        self._job.start()
        if resume:
            self._paused = False
            self._resumed.set()
        await self._news.wait()
        self._news.clear()
        batch, self._batch = self._batch, []
        return batch, self._paused, self._ended

    def _gather(self, part: StreamPart) -> bool:
        self._batch.append(part)
        self._news.set()
        return len(self._batch) >= MAX_BATCH

    async def _pump(self) -> None:
        translator = self._translator
        try:
            async with aclosing(self._astream()) as stream:
                await translator.read(stream, self._pause)
            translator.finish(None)
        except Exception as error:
            translator.finish(error)
            raise
        finally:
            self._ended = True
            self._news.set()

    async def _pause(self) -> None:
        if self._direct:
            await self._feeder.ready()
            if not self._feeder.stopping:
                return
        self._paused = True
        self._resumed.clear()
        self._news.set()
        await self._resumed.wait()
