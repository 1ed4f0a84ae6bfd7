"""Opens the thread that a config names, to run on it, update it or look at it."""

from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Iterable, Set
from contextlib import asynccontextmanager, suppress
from functools import partial
from math import inf
from typing import Any

from anabranch._emitting.context import GraphContext
from anabranch._engine.add_messages import has_message
from anabranch._engine.blueprint import Blueprint
from anabranch._engine.schema import fields_of
from anabranch._engine.sinks import Unwatched
from anabranch._engine.snapshots import StateSnapshot
from anabranch._engine.thread_steps import ThreadSteps
from anabranch._protocol.commands import RunConfig
from anabranch._protocol.errors import CheckpointError
from anabranch._protocol.sink import Outcome
from anabranch.checkpoint._codec import Codec
from anabranch.checkpoint._history import Cache, Latest, Walk
from anabranch.checkpoint._journal import Journal
from anabranch.checkpoint._saver import Claim, Record, Saver, check_limit, keeps_items
from anabranch.checkpoint._step_log import StepLog
from anabranch.checkpoint._steps import Checkpoint
from anabranch.checkpoint._thread import Thread
from anabranch.checkpoint._values import peek


def _thread_id_of(config: RunConfig) -> str:
    thread_id = config["configurable"].get("thread_id")
    if thread_id is None or thread_id == "":
        raise CheckpointError(
            "A graph with a checkpointer needs a thread_id: "
            "config={'configurable': {'thread_id': ...}}."
        )
    return str(thread_id)


class StoredThreads:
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
        self._cache = Cache(saver)

    async def run(self, context: GraphContext, given: Any) -> Outcome:
        async with self._claimed(context) as steps:
            return await steps.run(given)

    async def update(
        self, config: RunConfig, values: Any, as_node: str | None, dependencies: Any
    ) -> RunConfig:
        replacing = self._blueprint.keys_replaced_by(fields_of(values) or {})
        async with self._claimed(_unwatched(config, dependencies), replacing) as steps:
            return await steps.update(values, as_node)

    async def recover(self, config: RunConfig, *, repeat_all: bool) -> bool:
        async with self._claimed(_unwatched(config)) as steps:
            return await steps.recover(repeat_all=repeat_all)

    async def settle(self, config: RunConfig) -> None:
        async with self._claimed(_unwatched(config)) as steps:
            await steps.settle()

    async def delete(self, thread_id: str) -> None:
        await self.saver.adelete_thread(thread_id)
        self._cache.keep(thread_id, None)

    async def state(self, config: RunConfig, *, subgraphs: bool = False) -> StateSnapshot:
        return self._look_at(config, *await self._find(config)).state(subgraphs=subgraphs)

    async def history(
        self, config: RunConfig, before: RunConfig | None, limit: int | None
    ) -> AsyncIterator[StateSnapshot]:
        """Newest first. Each state is read and made only when its turn comes."""
        check_limit(limit or 0)
        latest, walk = await self._find(config)
        passed = False
        if before is not None and _checkpoint_id_of(before):
            named = {**before["configurable"], "thread_id": _thread_id_of(config)}
            latest, bound = await self._find({"configurable": named})
            if not _checkpoint_id_of(config) or await self._comes_later(config, bound):
                walk, passed = bound, True
        elif before is not None:
            passed = walk.at is latest.checkpoint
        return _StoredHistory(partial(self._look_at, config, latest), walk, passed, limit)

    async def _comes_later(self, config: RunConfig, bound: Walk) -> bool:
        """Whether the step that `config` names was not stored before the one that `bound` is at."""
        _, walk = await self._find(config)
        return bound.at is not None and await walk.go_to(bound.at.id)

    async def find_message(self, config: RunConfig, message_id: str) -> RunConfig:
        def lacks_it(checkpoint: Checkpoint) -> bool:
            stored = checkpoint.values().get("messages")
            return not has_message(stored and peek(stored, self._codec), message_id)

        _, walk = await self._find(config)
        found = None
        while walk.at is not None and not lacks_it(walk.at):
            line = walk.at.lineage()
            found = line[bisect_left(line, True, key=lambda step: not lacks_it(step))]
            parent = found.step.parent
            if found is not line[0] or parent is None or not await walk.go_to(parent):
                break
        place = {"checkpoint_id": found.id} if found else {}
        return {"configurable": {**config["configurable"], **place}}

    @asynccontextmanager
    async def _claimed(
        self, context: GraphContext, replacing: Set[str] = frozenset()
    ) -> AsyncIterator[ThreadSteps]:
        thread_id = _thread_id_of(context.config)
        log = StepLog(self._codec, writes=True, by_path=keeps_items(self.saver))
        async with self.saver.claim(thread_id) as claim:
            latest, walk = await self._find(context.config)
            try:
                yield self._stand_on(context, latest, walk, log, claim, replacing)
            finally:
                if log.latest is not None:
                    self._cache.keep(thread_id, log.latest)

    async def _find(self, config: RunConfig) -> tuple[Latest, Walk]:
        """What the thread holds now, and the step that `config` names, or else the last."""
        thread_id, chosen = _thread_id_of(config), _checkpoint_id_of(config)
        failure = CheckpointError(f"This thread has no checkpoint {chosen!r}.")
        try:
            latest = await self._cache.read(thread_id)
        except CheckpointError as damage:  # which must not bar the way to an earlier step
            if not chosen:
                raise
            latest, failure = Latest(None, ()), damage
        walk = Walk(self.saver, thread_id, latest.checkpoint)
        if chosen and not await walk.go_to(str(chosen)):
            raise failure
        return latest, walk

    def _look_at(self, config: RunConfig, latest: Latest, walk: Walk) -> ThreadSteps:
        return self._stand_on(_unwatched(config), latest, walk, StepLog(self._codec, writes=False))

    def _stand_on(
        self,
        context: GraphContext,
        latest: Latest,
        walk: Walk,
        log: StepLog,
        claim: Claim | None = None,
        replacing: Set[str] = frozenset(),
    ) -> ThreadSteps:
        """What is stored below the last step does not belong to an earlier one."""

        def thread_of(last: Checkpoint | None, within: Iterable[Record]) -> Thread:
            return Thread(_thread_id_of(context.config), log, last, within, claim)

        last, old_pauses = latest.checkpoint, None
        log.latest = last if walk.is_recent else None
        if walk.at is last:
            thread = thread_of(*latest)
            if claim is not None and last is not None and thread.mid_step:
                thread.pauses_left = thread.pauses_at(last.id)
        else:
            thread, old_pauses = thread_of(None, ()), []
            # Damage further on must not bar the way to this step.
            with suppress(CheckpointError):
                old_pauses = [thread_of(walk.at, pause) for pause in walk.pauses()]
            with suppress(CheckpointError):
                if claim is not None and last is not None:
                    thread.pauses_left = thread_of(*latest).pauses_at(last.id)
        thread.replacing = replacing
        opened = ThreadSteps(self._blueprint, context, Journal(thread, ""), output_only=False)
        opened.open(walk.at, old_pauses)
        return opened


class _StoredHistory(AsyncIterator[StateSnapshot]):
    """A class, so that leaving a loop over it early needs no cleaning up."""

    def __init__(
        self, look: Callable[[Walk], ThreadSteps], walk: Walk, passed: bool, limit: int | None
    ) -> None:
        self._look = look
        self._walk = walk
        self._passed = passed
        """Whether the step that the walk is at is not to be given, or has been."""
        self._left = inf if limit is None else limit

    async def __anext__(self) -> StateSnapshot:
        if self._left > 0 and self._passed and self._walk.at is not None:
            await self._walk.back()
        if self._left <= 0 or self._walk.at is None:
            raise StopAsyncIteration
        self._passed, self._left = True, self._left - 1
        return self._look(self._walk).state()


def _checkpoint_id_of(config: RunConfig) -> Any:
    return config.get("configurable", {}).get("checkpoint_id")


def _unwatched(config: RunConfig, dependencies: Any = None) -> GraphContext:
    return GraphContext(Unwatched(), (), config, None, dependencies)
