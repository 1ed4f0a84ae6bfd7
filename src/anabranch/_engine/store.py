"""Opens the thread that a config names, to run on it, update it or look at it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from anabranch._emitting.context import GraphContext
from anabranch._engine.blueprint import Blueprint
from anabranch._engine.sinks import Unwatched
from anabranch._engine.snapshots import StateSnapshot
from anabranch._engine.thread_steps import ThreadSteps
from anabranch._protocol.commands import RunConfig
from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.sink import Outcome
from anabranch.checkpoint._codec import Codec
from anabranch.checkpoint._journal import Journal
from anabranch.checkpoint._records import read_body
from anabranch.checkpoint._saver import Claim, Record, Saver
from anabranch.checkpoint._steps import pauses_before, since_last_base
from anabranch.checkpoint._thread import Thread


def _thread_id_of(config: RunConfig) -> str:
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
        async with self.saver.claim(_thread_id_of(context.config)) as claim:
            return await (await self._open(context, claim)).run(given)

    async def update(
        self, config: RunConfig, values: Any, as_node: str | None, dependencies: Any
    ) -> RunConfig:
        async with self.saver.claim(_thread_id_of(config)) as claim:
            return await (await self._open(_unwatched(config, dependencies), claim)).update(
                values, as_node
            )

    async def recover(self, config: RunConfig, *, repeat_all: bool) -> bool:
        async with self.saver.claim(_thread_id_of(config)) as claim:
            return await (await self._open(_unwatched(config), claim)).recover(
                repeat_all=repeat_all
            )

    async def settle(self, config: RunConfig) -> None:
        async with self.saver.claim(_thread_id_of(config)) as claim:
            await (await self._open(_unwatched(config), claim)).settle()

    async def state(self, config: RunConfig, *, subgraphs: bool = False) -> StateSnapshot:
        return (await self._open(_unwatched(config), None)).state(subgraphs=subgraphs)

    async def history(self, config: RunConfig, before: RunConfig | None) -> Iterator[StateSnapshot]:
        """Newest first. Each state is decoded only when its turn comes."""
        context = _unwatched(config)
        records = await self.saver.read(_thread_id_of(config), history=True)
        steps = _steps_in(records)
        end = _count_up_to(steps, config)
        if before is not None:
            end = min(end, _count_up_to(steps, before) - 1)
        return (self._stand_on(context, records, steps, n).state() for n in range(end, 0, -1))

    async def _open(self, context: GraphContext, claim: Claim | None) -> ThreadSteps:
        config = context.config
        thread_id, chosen = _thread_id_of(config), config["configurable"].get("checkpoint_id")
        records = await self.saver.read(thread_id, history=bool(chosen))
        steps = _steps_in(records)
        return self._stand_on(context, records, steps, _count_up_to(steps, config), claim)

    def _stand_on(
        self,
        context: GraphContext,
        records: list[Record],
        steps: list[Record],
        count: int,
        claim: Claim | None = None,
    ) -> ThreadSteps:
        """What is stored below the last step does not belong to an earlier one."""

        def thread_of(found: Iterable[Record]) -> Thread:
            return Thread(_thread_id_of(context.config), found, self._codec, claim)

        old_pauses = None
        if count == len(steps):
            thread = thread_of(records)
            if claim is not None and thread.mid_step:
                thread.pauses_left = thread.pauses_at(read_body(steps[-1]).get("id"))
        else:
            thread, old_pauses = thread_of(()), []
            # Damage further on must not bar the way to this step.
            with suppress(CheckpointError):
                old_pauses = [
                    thread_of([steps[count - 1], *p]) for p in pauses_before(steps[count])
                ]
            with suppress(CheckpointError):
                if claim is not None:
                    thread.pauses_left = thread_of(records).pauses_at(
                        read_body(steps[-1]).get("id")
                    )
        opened = ThreadSteps(self._blueprint, context, Journal(thread, ""), output_only=False)
        opened.open(since_last_base(steps, count), old_pauses)
        return opened


def _steps_in(records: list[Record]) -> list[Record]:
    return [record for record in records if record.path == ""]


def _unwatched(config: RunConfig, dependencies: Any = None) -> GraphContext:
    return GraphContext(Unwatched(), (), config, None, dependencies)


def _count_up_to(steps: list[Record], config: RunConfig) -> int:
    """How many steps there are up to the checkpoint that `config` names, or else in all."""
    chosen = config.get("configurable", {}).get("checkpoint_id")
    if not chosen:
        return len(steps)
    failure = CheckpointError(f"This thread has no checkpoint {chosen!r}.")
    for count in range(len(steps), 0, -1):
        try:
            if read_body(steps[count - 1]).get("id") == chosen:
                return count
        except CheckpointError as damage:  # which must not bar the way to an earlier step
            failure = damage
    raise failure
