"""Reads `astream` on LangGraph's loop, and feeds the run as far as there is demand."""

import asyncio  # noqa: TID251
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from itertools import count
from typing import Any

from langgraph.errors import GraphDrained
from langgraph.pregel import Pregel

from anabranch import PartFeeder, StreamPart
from anabranch.integrations.langgraph._astream import astream
from anabranch.integrations.langgraph._loop import LoopTask, on_asyncio, on_loop
from anabranch.integrations.langgraph._origins import Origins
from anabranch.integrations.langgraph._returned import Returned
from anabranch.integrations.langgraph._translator import Translator
from anabranch.integrations.langgraph._watcher import Watcher
from anabranch.integrations.langgraph._witness import Witness

MAX_BATCH = 1024
WIDE = 16
"""More starts and ends of subgraphs than this, with no pause between, are a wide fan-out."""
# The output, the pauses, the steps and the watcher's notes come by these, asked for or not.
# A run that nobody watches needs only the root's output and pauses, and its feeder asks for those.
_NEEDED_MODES = ("values", "updates", "tasks", "custom")


class BridgedRun:
    """One run. LangGraph starts a step only when `astream` is read, so that is where it waits.

    On asyncio the pump feeds each part itself. From trio, parts cross over in batches. So they do
    in a wide fan-out: `run` then lets readers in between subgraphs, which the pump cannot do, as
    LangGraph's nodes would meanwhile edit the states that it has yet to copy.
    """

    def __init__(
        self,
        graph: Pregel[Any, Any, Any, Any],
        input: Any,
        config: Any,
        feeder: PartFeeder,
        witness: Witness,
        returned: Returned,
        origins: Origins,
        options: dict[str, Any],
    ) -> None:
        self._feeder, self._witness = feeder, witness
        self._batch: list[StreamPart] = []
        watcher, modes = Watcher(), [*{*(_NEEDED_MODES if feeder.watched else ()), *feeder.modes}]
        self._astream = partial(
            astream,
            graph,
            input,
            config,
            watcher,
            stream_mode=modes,
            subgraphs=feeder.watched,
            **options,
        )
        self._on_asyncio = on_asyncio()
        self._start_afresh()
        self._translator = Translator(self, watcher, witness, returned, origins, feeder.modes)
        self._job = LoopTask(self._pump)
        self._news, self._resumed = asyncio.Event(), asyncio.Event()
        self._paused = self._ended = False

    async def run(self) -> None:
        feeder, ended, announced = self._feeder, False, count(1)
        try:
            resume = False
            while not ended:
                batch, resume, ended = await on_loop(self._take(resume))
                for part in batch:
                    # Each lifecycle part asks to wait, but a turn of the loop for each is dear.
                    if feeder.feed(part) and (
                        part["type"] != "lifecycle" or next(announced) % WIDE == 0
                    ):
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

    def _start_afresh(self) -> None:
        self._announced = 0
        self.put: Callable[[StreamPart], bool] = (
            self._feeder.feed if self._on_asyncio else self._gather
        )

    def announce(self, part: StreamPart) -> None:
        self._announced += 1
        if self._announced > WIDE:
            self.put = self._gather
        self.put(part)

    def _gather(self, part: StreamPart) -> bool:
        self._batch.append(part)
        self._news.set()
        return len(self._batch) >= MAX_BATCH

    async def _pump(self) -> None:
        translator = self._translator
        try:
            async with aclosing(self._astream()) as stream:
                await translator.read(stream)
            translator.finish(None)
        except GraphDrained:
            self._witness.drained = True
            translator.finish(None)
        except Exception as error:
            translator.finish(error)
            raise
        except asyncio.CancelledError:
            translator.stop()
            raise
        finally:
            self._ended = True
            self._news.set()

    async def pause(self) -> None:
        if direct := self.put != self._gather:
            await self._feeder.ready()
        if not direct or self._feeder.stopping:
            self._paused = True
            self._resumed.clear()
            self._news.set()
            await self._resumed.wait()
        self._start_afresh()
