"""Builds a case's graph and transformers, and records what they really do."""

from collections import Counter, defaultdict
from contextlib import contextmanager
from itertools import count

import anyio
from anyio.lowlevel import checkpoint
from support import State

from anabranch import START, StateGraph, StreamTransformer, get_stream_writer, stream_message


class Boom(Exception):
    pass


class World:
    def __init__(self, case):
        self.case = case
        self.names = count()
        self.producers = 0
        self.running = set()
        self.started = False
        self.emitted = defaultdict(list)
        """By (graph name, "custom" or "tokens"): (emitter, number) pairs."""
        self.raised = []
        self.returned = set()
        """The subgraphs whose calls returned."""
        self.failed = set()
        self.transformers = []
        self.lifecycle = []
        self.reads = set()
        self.unread = self.most_unread = 0
        """Sends since some read was last under way."""
        self.graph = self.build(case.steps, "root")

    def boom(self):
        error = Boom()
        self.raised.append(error)
        return error

    @contextmanager
    def work(self):
        token = object()
        self.started = True
        self.running.add(token)
        try:
            yield
        finally:
            self.running.discard(token)

    def build(self, steps, name):
        builder, before = StateGraph(State), None
        for step in steps:
            names = [f"n{next(self.names)}" for _ in step]
            for node_name, node in zip(names, step, strict=True):
                builder.add_node(node_name, self.node(node, node_name, name))
                builder.add_edge(before or START, node_name)
            before = names
        return builder.compile(name=name)

    def node(self, node, name, graph):
        self.producers += 1
        script = [
            (
                kind,
                self.build(what, f"g{next(self.names)}") if kind == "call" else what,
                f"{name}.{i}",
            )
            for i, (kind, what) in enumerate(node.actions)
        ]

        async def act():
            with self.work():
                for kind, what, emitter in script:
                    await getattr(self, kind)(what, emitter, graph, node.plain)
            return {"log": [name]}

        async def async_node(state):
            return await act()

        return (lambda state: finish(act())) if node.plain else async_node

    # The actions. In a plain node none of them suspends, so `finish` can drive them.

    async def send(self, times, emitter, graph, plain):
        if plain:
            return await self.write(times, emitter, graph, plain)
        for n in range(times):
            self.emitted[graph, "custom"].append((emitter, n))
            self.unread = 0 if self.reads else self.unread + 1
            self.most_unread = max(self.most_unread, self.unread)
            await get_stream_writer().send((emitter, n))

    async def write(self, times, emitter, graph, plain):
        for n in range(times):
            get_stream_writer()((emitter, n))
            self.emitted[graph, "custom"].append((emitter, n))

    async def say(self, times, emitter, graph, plain):
        with stream_message() as reply:
            for n in range(times):
                pace = reply.text(f"{emitter} {n}")
                self.emitted[graph, "tokens"].append((emitter, n))
                if not plain:
                    await pace

    async def turns(self, times, emitter, graph, plain):
        for _ in range(0 if plain else times):
            await checkpoint()

    async def call(self, child, emitter, graph, plain):
        child.invoke({}) if plain else await child.ainvoke({})
        self.returned.add(child.name)

    async def fail(self, _, emitter, graph, plain):
        self.failed.add(graph)
        raise self.boom()

    def factories(self):
        return [
            lambda scope, spec=spec: KINDS[spec[0]](scope, self, *spec[1:])
            for spec in self.case.transformers
        ]


def finish(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("A plain node suspended.")


class Watch(StreamTransformer):
    supports_sync = True

    def __init__(self, scope, world, fault, at):
        super().__init__(scope)
        self.world, self.fault, self.left = world, fault, at
        self.endings = Counter()
        world.transformers.append(self)

    def init(self):
        return {}

    def process(self, event):
        self.left -= 1
        if self.left == -1 and self.fault == "process":
            raise self.world.boom()
        if self.left == -1 and self.fault == "scheduled":
            self.schedule(self.chore(fail=True), on_error="raise")
        return True

    async def chore(self, fail):
        with self.world.work():
            for _ in range(3):
                await checkpoint()
            if fail:
                raise self.world.boom()

    def finalize(self):
        self.endings["finalize"] += 1
        if self.fault == "finalize":
            raise self.world.boom()

    def fail(self, err):
        self.endings["fail"] += 1


class Await(Watch):
    async def aprocess(self, event):
        await anyio.sleep(0)
        return self.process(event)


class Schedule(Watch):
    def process(self, event):
        if event["method"] in ("values", "lifecycle"):
            self.schedule(self.chore(fail=False))
        return super().process(event)


class HoldBack(Watch):
    """Lets each custom event go only when the next comes."""

    before_builtins = True
    held = None

    def on_register(self, emitter):
        self.emitter = emitter

    def process(self, event):
        super().process(event)
        if event["method"] != "custom":
            return True
        self.flush()
        self.held = event
        return False

    def flush(self):
        if self.held is not None:
            self.emitter.push(self.held)

    def finalize(self):
        self.flush()
        super().finalize()

    def fail(self, err):
        self.flush()
        super().fail(err)


KINDS = {"watch": Watch, "await": Await, "schedule": Schedule, "hold_back": HoldBack}
