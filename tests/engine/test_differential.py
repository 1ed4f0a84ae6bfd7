"""The same random graphs, run here and on LangGraph."""

import asyncio
import operator
from collections import defaultdict
from functools import cache
from random import Random
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest
from langgraph.errors import InvalidUpdateError
from langgraph.graph import StateGraph
from langgraph.types import Command, Send
from support import collect

import anabranch
from anabranch import END, START

LANGGRAPH = SimpleNamespace(StateGraph=StateGraph, Command=Command, Send=Send)
SEEDS = range(150)
INPUT = {"log": ["input"], "digest": 1, "last": "input", "unknown": 0}


def fold(left, right):
    """Any change in the order of writes changes the result."""
    return (left * 31 + right) % 1_000_003


def recent(left, right):
    return (left + right)[-12:]


class Narrow(TypedDict, total=False):
    ticks: Annotated[int, operator.add]
    digest: Annotated[int, fold]


class Private(Narrow, total=False):
    secret: Annotated[list | None, recent]


class Wide(Narrow, total=False):
    log: Annotated[list, recent]
    last: str


def mix(state, salt):
    """A number that depends on all that a node or router can see."""
    return Random(repr((sorted(state.items()), salt))).randrange(1_000_000)


def calling(graph):
    """A graph that is a node hands back its whole state on LangGraph, and here only its effect."""

    async def node(state):
        output = await graph.ainvoke(state)
        return {key: value for key, value in output.items() if key in Wide.__annotations__}

    return node


class RandomGraph:
    def __init__(self, api, rng, depth=0):
        self.api, self.rng = api, rng
        self.names = rng.sample(["a", "b", "B", "c2", "c10", "_d", "e"], rng.randint(2, 6 - depth))
        self.builder = api.StateGraph(
            Wide,
            input_schema=rng.choice([None, None, Narrow, Private]),
            output_schema=rng.choice([None, None, Narrow, Private]),
        )
        for index, name in enumerate(self.names):
            self.add_node(name, self.names[index + 1 :], depth, private=index == 0)
        self.add_edges()

    def add_node(self, name, later, depth, private):
        api, rng = self.api, self.rng
        schema = Private if private else rng.choice([None, None, None, Narrow])
        kind = rng.choice(["async", "async", "plain", "command", "silent", "graph"])
        keys = ["ticks", "digest", *rng.sample(["log", "secret"], rng.randint(0, 2))]
        keys += ["last"] * (rng.random() < 0.15)

        def plain(state):
            number = mix(state, name)
            writes = {"ticks": 1, "digest": number, "log": [name], "secret": [number], "last": name}
            update = {key: writes[key] for key in keys}
            if kind == "command":
                return api.Command(update=update, goto=self.choose(number, later))
            return [None, {}][number % 2] if kind == "silent" else update

        async def asynchronous(state):
            return plain(state)

        action = plain if kind == "plain" else asynchronous
        if kind == "graph" and depth < 2:
            action = RandomGraph(api, rng, depth + 1).builder.compile()
            action = action if getattr(api, "graphs_as_nodes", False) else calling(action)
        self.builder.add_node(name, action, input_schema=schema)
        if rng.random() < 0.4:
            self.add_router(name, later, loops=kind not in ("silent", "graph"))

    def choose(self, number, names):
        rng = Random(number)
        chosen = rng.choices(names, k=rng.randint(0, 2)) if names else []
        send = self.api.Send
        return [rng.choice([name, send(name, {"digest": rng.randrange(99)})]) for name in chosen]

    def add_router(self, source, later, loops):
        def route(state):
            names = self.names if loops and state["ticks"] < 4 else later
            return self.choose(mix(state, source), names) or END

        def pick(state):
            return mix(state, source) % (len(later) + 1)

        if self.rng.random() < 0.3:
            self.builder.add_conditional_edges(source, pick, dict(enumerate([*later, END])))
        else:
            self.builder.add_conditional_edges(source, route)

    def add_edges(self):
        rng, names = self.rng, self.names
        self.builder.add_edge(START, names[0])
        if rng.random() < 0.3:
            self.add_router(START, names, loops=False)
        for index, name in enumerate(names[1:], 1):
            if index > 1 and rng.random() < 0.4:
                self.builder.add_edge(rng.sample(names[:index], 2), name)
            elif rng.random() < 0.9:
                self.builder.add_edge(rng.choice([START, *names[:index]]), name)


def build(api, seed):
    return RandomGraph(api, Random(seed)).builder.compile()


def canonical(value):
    if isinstance(value, dict):
        return sorted((key, canonical(item)) for key, item in value.items())
    return value


def story(chunks):
    """Each graph's snapshots in order, and its updates, whose order in a step is a race."""
    scopes = defaultdict(lambda: {"values": [], "updates": []})
    for namespace, mode, data in chunks:
        scopes[namespace][mode].append(repr(canonical(data)))
    return sorted(
        ([segment.partition(":")[0] for segment in path], seen["values"], sorted(seen["updates"]))
        for path, seen in scopes.items()
    )


@cache
def on_langgraph(seed):
    """The chunks and the output, or None if two writes collide."""
    graph = build(LANGGRAPH, seed)

    async def run():
        chunks = graph.astream(INPUT, stream_mode=["values", "updates"], subgraphs=True)
        return await collect(chunks), await graph.ainvoke(INPUT)

    try:
        return asyncio.run(run())
    except InvalidUpdateError:
        return None


@pytest.fixture(params=SEEDS)
def case(request):
    return build(anabranch, request.param), on_langgraph(request.param)


async def test_a_random_graph_runs_as_on_langgraph(case):
    graph, expected = case
    if expected is None:
        with pytest.raises((anabranch.InvalidUpdateError, ExceptionGroup)) as raised:
            await graph.ainvoke(INPUT)
        assert "both wrote 'last'" in repr(raised.value)
        return
    chunks, output = expected
    async with graph.stream(INPUT, stream_mode=["values", "updates"], subgraphs=True) as ours:
        assert story(await collect(ours)) == story(chunks)
    async with graph.stream_events(INPUT) as run:
        snapshots = [data for path, mode, data in chunks if (path, mode) == ((), "values")]
        assert await collect(run.values) == snapshots
        assert await run.output == await graph.ainvoke(INPUT) == output
