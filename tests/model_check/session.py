"""Plays a reader program against a run, async or from threads, and notes all that it gets."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import anyio
from anyio import to_thread
from anyio.lowlevel import checkpoint

from anabranch import OpenedTooLate

END, CLOSED = "end", "closed"


class CallersOwn(Exception):
    pass


@dataclass
class Reading:
    graph: str
    name: str
    reader: object
    late: bool
    items: list = field(default_factory=list)
    ending: object = None
    busy: bool = False


class Async:
    def enter(self, context):
        return context

    async def next(self, reader):
        return await anext(reader, END)

    async def output(self, run):
        return await run.output

    async def call(self, function, *args):
        return function(*args)


class FromThreads:
    """A sync run, with every call made on some thread that anyio does not know."""

    async def call(self, function, *args):
        def hop():
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(function, *args).result()

        with anyio.CancelScope(shield=True):
            return await to_thread.run_sync(hop)

    @asynccontextmanager
    async def enter(self, context):
        run = await self.call(context.__enter__)
        try:
            yield run
        except BaseException as error:
            own = error if isinstance(error, Exception) else None
            await self.call(context.__exit__, own and type(own), own, None)
            raise
        await self.call(context.__exit__, None, None, None)

    async def next(self, reader):
        return await self.call(next, reader, END)

    async def output(self, run):
        return await self.call(getattr, run, "output")


class Session:
    def __init__(self, world, way):
        self.world, self.way = world, way
        self.readings = []
        self.opened = set()
        self.too_late = []
        self.seen = []
        """The exceptions that reads raised inside the block."""
        self.ran_unread = False
        self.left_with = self.own_error = None
        self.handles = []

    async def play(self):
        case = self.world.case
        context = self.world.graph.stream_events(
            {"n": 0}, transformers=self.world.factories(), limits=case.limits
        )
        async with anyio.create_task_group() as self.aside:
            try:
                with anyio.CancelScope() as outer:
                    async with self.way.enter(context) as self.run:
                        await self.stall(3)
                        self.ran_unread = self.world.started
                        for operation, *arguments in case.program:
                            await getattr(self, operation)(*arguments)
                        await self.leave(case.leave, outer)
            except Exception as error:
                self.left_with = error
            self.still_running = len(self.world.running)
            self.seen = list(self.seen)
        await self.read_the_rest(self.run)
        try:
            self.output = await self.way.output(self.run)
        except Exception as error:
            self.output = error

    async def leave(self, how, outer):
        if how == "output":
            try:
                with self.reading():
                    await self.way.output(self.run)
            except Exception as error:
                self.seen.append(error)
        elif how == "linger":  # ask for a little, then let the run go on unread
            await self.open("updates", 1)
            await self.time_out(-1, 6)
            await self.stall(20)
        elif how == "abort":
            await self.way.call(self.run.abort)
        elif how == "raise":
            self.own_error = CallersOwn()
            raise self.own_error
        elif how == "cancel":
            outer.cancel()
            await checkpoint()

    @contextmanager
    def reading(self):
        token = object()
        self.world.reads.add(token)
        try:
            yield
        finally:
            self.world.reads.discard(token)
            self.world.unread = 0

    async def open(self, name, branches, run=None):
        run = run or self.run
        if (run.graph_name, name) not in self.opened:
            await self._open(run, [name], getattr(run, name).tee, branches)

    async def interleave(self):
        if not {("root", "custom"), ("root", "values")} & self.opened:
            await self._open(
                self.run, ["custom", "values"], lambda: [self.run.interleave("custom", "values")]
            )

    async def _open(self, run, names, opener, *arguments):
        late = run.status != "started"
        try:
            readers = await self.way.call(opener, *arguments)
        except OpenedTooLate:
            self.too_late.append((run.graph_name, names))
        else:
            self.opened |= {(run.graph_name, name) for name in names}
            self.readings += [Reading(run.graph_name, "+".join(names), r, late) for r in readers]

    def pick(self, number):
        free = [r for r in self.readings if r.ending is None and not r.busy]
        return free[number % len(free)] if free else None

    async def read(self, reading):
        try:
            with self.reading():
                item = await self.way.next(reading.reader)
        except Exception as error:
            reading.ending = error
            self.seen.append(error)
            return
        if item is END:
            reading.ending = END
        elif reading.name == "values":
            reading.items.append(list(item["log"]))
            item["log"].append("a reader's edit")
        else:
            reading.items.append(item)

    async def take(self, number, times):
        reading = self.pick(number)
        for _ in range(times):
            if reading and reading.ending is None:
                await self.read(reading)

    async def time_out(self, number, turns):
        async def give_up(scope):
            await self.stall(turns - 1)
            scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(give_up, group.cancel_scope)
            await self.take(number, 50)

    async def drain(self, number):
        await self.take(number, 10**4)

    async def drain_aside(self, number):
        async def drain(reading):
            while reading.ending is None:
                await self.read(reading)

        if reading := self.pick(number):
            reading.busy = True
            self.aside.start_soon(drain, reading)

    async def close(self, number):
        if reading := self.pick(number):
            await self.way.call(reading.reader.close)
            reading.ending = CLOSED

    async def stall(self, turns):
        for _ in range(turns):
            await checkpoint()

    async def read_the_rest(self, run):
        """After the block: open what is left, and read it all, one after another."""
        seen, self.seen = self.seen, []
        for name in ("custom", "values", "tokens", "messages", "subgraphs", "lifecycle"):
            await self.open(name, 1, run)
        mine = [reading for reading in self.readings if reading.graph == run.graph_name]
        for reading in mine:
            while reading.ending is None:
                await self.read(reading)
        children = {h.path: h for r in mine if r.name == "subgraphs" for h in r.items}
        for handle in children.values():
            self.handles.append(handle)
            await self.read_the_rest(handle)
        self.seen = seen
