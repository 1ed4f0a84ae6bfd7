"""The process that runs the agent, and the moment at which a run in it breaks off."""

import threading
from contextlib import asynccontextmanager
from typing import NamedTuple

import anyio
from anyio.lowlevel import checkpoint

from anabranch.checkpoint import Saver

HOLDS = ("chunk", "before effect", "after effect")
"""The moments at which the work can wait, so that a cut lands exactly there."""


class Cut(NamedTuple):
    how: str
    """stop (the button), leave (hang up), kill, or take over (a second client's message)."""
    moment: str
    """One of `HOLDS`, a write to the store, or an event that the client reads."""
    count: int
    """How many such moments pass first."""


class World:
    """A server's thread and LangGraph's both use it, so its signal is a `threading.Event`."""

    def __init__(self, ledger):
        self.ledger = ledger
        self.stored_a_result = threading.Event()
        self.begin(None)

    def begin(self, cut):
        self.cut, self.passed = cut, 0
        self.reached = threading.Event()
        self.was_cut = self.dead = False

    def passes(self, moment):
        """Whether the cut falls here."""
        if self.cut is None or moment != self.cut.moment:
            return False
        self.passed += 1
        if self.passed != self.cut.count + 1:
            return False
        self.was_cut, self.dead = True, self.cut.how == "kill"
        self.reached.set()
        return True

    async def go_past(self, moment):
        await checkpoint()
        if self.dead or self.passes(moment):
            await anyio.sleep_forever()

    def takes_write(self, text):
        """A killed process lingers until it is stopped, but nothing that it does counts."""
        self.passes("write")
        if not self.dead:
            self.ledger.stored |= self.ledger.receipts_in(text)
        return not self.dead

    async def transfer(self, ref, amount):
        """The effect of both tools."""
        await self.go_past("before effect")
        call = self.ledger.take_effect(ref, amount)
        await self.go_past("after effect")
        return self.ledger.finish(call)


class MortalSaver(Saver):
    """Passes writes on to `store` while the world's process lives."""

    def __init__(self, store, world):
        self._store, self._world = store, world

    @asynccontextmanager
    async def claim(self, thread_id):
        async with self._store.claim(thread_id) as claim:
            yield _MortalClaim(claim, self._world)

    async def read(self, thread_id, *, history=False):
        return await self._store.read(thread_id, history=history)

    async def alist_threads(self, *, after=None, limit=100):
        return await self._store.alist_threads(after=after, limit=limit)

    async def adelete_thread(self, thread_id):
        await self._store.adelete_thread(thread_id)


class _MortalClaim(NamedTuple):
    claim: object
    world: World

    async def append(self, record, **options):
        if self.world.takes_write(record.body):
            await self.claim.append(record, **options)
            if "receipt" in record.body:
                self.world.stored_a_result.set()
