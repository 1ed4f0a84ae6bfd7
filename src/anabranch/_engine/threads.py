"""Opens the thread that a config names, to run on it, update it or look at it."""

from collections.abc import Iterator
from typing import Any

from anabranch._emitting.context import GraphContext
from anabranch._engine.blueprint import Blueprint
from anabranch._engine.commands import RunConfig
from anabranch._engine.sinks import Unwatched
from anabranch._engine.snapshots import StateSnapshot
from anabranch._engine.thread_steps import ThreadSteps
from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.sink import Outcome
from anabranch.checkpoint._codec import Codec
from anabranch.checkpoint._saver import Claim, Record, Saver
from anabranch.checkpoint._steps import read_body
from anabranch.checkpoint._thread import Journal, Thread


def thread_id_of(config: RunConfig) -> str:
    thread_id = config["configurable"].get("thread_id")
    if thread_id is None or thread_id == "":
        raise CheckpointError(
            "A graph with a checkpointer needs a thread_id: "
            "config={'configurable': {'thread_id': ...}}."
        )
    return str(thread_id)


class Threads:
    """The threads of one graph in one store."""

    def __init__(self, blueprint: Blueprint, saver: Saver) -> None:
        if not isinstance(saver, Saver):
            raise TypeError(
                "checkpointer= takes a saver from anabranch.checkpoint, such as InMemorySaver(), "
                f"not {saver!r:.80}."
            )
        self.saver = saver
        self._blueprint = blueprint
        self._codec = Codec(blueprint.schemas)

    async def run(self, context: GraphContext, given: Any) -> Outcome:
        async with self.saver.claim(thread_id_of(context.config)) as claim:
            return await (await self._open(context, claim)).run(given)

    async def update(self, config: RunConfig, values: Any, as_node: str | None) -> RunConfig:
        async with self.saver.claim(thread_id_of(config)) as claim:
            return await (await self._open(_unwatched(config), claim)).update(values, as_node)

    async def state(self, config: RunConfig) -> StateSnapshot:
        return (await self._open(_unwatched(config), None)).state()

    async def history(self, config: RunConfig, before: RunConfig | None) -> Iterator[StateSnapshot]:
        """Newest first. Each state is decoded only when its turn comes."""
        context = _unwatched(config)
        records = await self.saver.read(thread_id_of(config), history=True)
        thread = Thread(thread_id_of(config), records, self._codec, None)
        steps = thread.stored.get("", [])
        end = _count_up_to(steps, config)
        if before is not None:
            end = min(end, _count_up_to(steps, before) - 1)
        return (self._stand_on(context, thread, steps, n).state() for n in range(end, 0, -1))

    async def _open(self, context: GraphContext, claim: Claim | None) -> ThreadSteps:
        config = context.config
        thread_id, chosen = thread_id_of(config), config["configurable"].get("checkpoint_id")
        records = await self.saver.read(thread_id, history=bool(chosen))
        thread = Thread(thread_id, records, self._codec, claim)
        steps = thread.stored.get("", [])
        return self._stand_on(context, thread, steps, _count_up_to(steps, config))

    def _stand_on(
        self, context: GraphContext, thread: Thread, steps: list[Record], count: int
    ) -> ThreadSteps:
        start = count - 1
        while start > 0 and not steps[start].base:
            start -= 1
        if forking := count < len(steps):
            thread = thread.without_progress()
        opened = ThreadSteps(self._blueprint, context, Journal(thread, ""), output_only=False)
        opened.open(steps[max(start, 0) : count], forking=forking)
        return opened


def _unwatched(config: RunConfig) -> GraphContext:
    return GraphContext(Unwatched(), (), config, None)


def _count_up_to(steps: list[Record], config: RunConfig) -> int:
    """How many steps there are up to the checkpoint that `config` names, or else in all."""
    chosen = config.get("configurable", {}).get("checkpoint_id")
    if not chosen:
        return len(steps)
    for count in range(len(steps), 0, -1):
        if read_body(steps[count - 1]).get("id") == chosen:
            return count
    raise CheckpointError(f"This thread has no checkpoint {chosen!r}.")
