"""The same random graphs, run here and on LangGraph."""

import asyncio
import operator
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from random import Random
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.errors import InvalidUpdateError
from langgraph.graph import StateGraph, add_messages
from langgraph.prebuilt import InjectedState, ToolNode
from langgraph.types import Command, Overwrite, Send
from support import collect

import anabranch
from anabranch import END, START

LANGGRAPH = SimpleNamespace(
    StateGraph=StateGraph,
    Command=Command,
    Send=Send,
    Overwrite=Overwrite,
    ToolNode=ToolNode,
    add_messages=add_messages,
)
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


# Steering. In a random wiring these features meet the intended differences, so each gets a stage.


@dataclass
class Salt:
    salt: int
    pepper: int = 7


class Pipeline:
    """Random stages in a row. Each is a method that wires its nodes from `first` to `then`."""

    STAGES = ("defer", "overwrite", "commands", "parent", "context", "tool")

    def __init__(self, api, rng):
        self.api, self.rng = api, rng
        fields = {**Wide.__annotations__, "messages": Annotated[list, api.add_messages]}
        self.builder = api.StateGraph(TypedDict("Chat", fields), context_schema=Salt)
        kinds = rng.choices(self.STAGES, k=4)
        names = [f"{kind}{at}" for at, kind in enumerate(kinds)]
        self.builder.add_edge(START, names[0])
        then = self.node("final")
        for kind, first in reversed([*zip(kinds, names, strict=True)]):
            getattr(self, kind)(first, then)
            then = first

    def node(self, name, finish=lambda update: update, **options):
        async def action(state, runtime):
            number = mix({key: state[key] for key in ("digest", "log")}, (name, runtime.context))
            return finish({"digest": number, "log": [name]})

        self.builder.add_node(name, action, **options)
        return name

    def defer(self, first, then):
        """Branches of uneven length, of which a router takes some."""
        gather, heads = self.node(f"{first}_gather", defer=True), []
        for branch in "abc":
            names = [self.node(f"{first}{branch}{n}") for n in range(self.rng.randint(1, 3))]
            heads.append(names[0])
            for source, target in zip(names, [*names[1:], gather], strict=True):
                self.builder.add_edge(source, target)
        taken = self.rng.sample(heads, self.rng.randint(1, 3))
        self.builder.add_conditional_edges(self.node(first), lambda state: taken)
        self.builder.add_edge(gather, then)

    def overwrite(self, first, then):
        key = self.rng.choice(["digest", "log"])
        self.node(first, lambda update: update | {key: self.api.Overwrite(update[key])})
        self.builder.add_edge(first, then)

    def commands(self, first, then):
        targets = [self.node(f"{first}{branch}") for branch in self.rng.sample("abc", 2)]
        self.node(first, lambda u: [self.api.Command(update=u, goto=to) for to in targets])
        self.builder.add_edge(targets, then)

    def parent(self, first, then):
        """The subgraph writes nothing else, which LangGraph would drop."""
        command = self.api.Command

        async def leave(state, runtime):
            update = {"digest": mix(state, runtime.context)}
            return command(graph=command.PARENT, update=update, goto=then)

        below = self.api.StateGraph(Narrow).add_node("leave", leave).add_edge(START, "leave")
        self.builder.add_node(first, below.compile())

    def context(self, first, then):
        targets = [self.node(f"{first}{branch}") for branch in "ab"]
        for target in targets:
            self.builder.add_edge(target, then)
        self.builder.add_conditional_edges(
            self.node(first), lambda state, runtime: targets[runtime.context.salt % 2]
        )

    def tool(self, first, then):
        command = self.api.Command

        @tool
        def count(
            n: int,
            digest: Annotated[int, InjectedState("digest")],
            call_id: Annotated[str, InjectedToolCallId],
        ):
            """Counts."""
            result = ToolMessage(f"{n} {digest}", tool_call_id=call_id)
            return command(update={"messages": [result], "digest": n}, goto=then)

        calls = [
            {"id": f"{first}-{n}", "name": "count", "args": {"n": n}}
            for n in self.rng.sample(range(99), self.rng.randint(1, 3))
        ]
        reply = {"role": "ai", "content": "", "tool_calls": calls}
        self.node(first, lambda update: update | {"messages": [reply]})
        self.builder.add_node(f"{first}_tools", self.api.ToolNode([count]))
        self.builder.add_edge(first, f"{first}_tools")


def comparable(states):
    return [state | {"messages": [m.text for m in state["messages"]]} for state in states]


@cache
def steered_on_langgraph(seed):
    graph = Pipeline(LANGGRAPH, Random(seed)).builder.compile()
    states = graph.astream(INPUT, stream_mode="values", context={"salt": seed})
    return comparable(asyncio.run(collect(states)))


@pytest.fixture(params=range(25))
def steered(request):
    return request.param, steered_on_langgraph(request.param)


async def test_a_steered_graph_runs_as_on_langgraph(steered):
    seed, expected = steered
    graph = Pipeline(anabranch, Random(seed)).builder.compile()
    async with graph.stream(INPUT, stream_mode="values", context={"salt": seed}) as states:
        assert comparable(await collect(states)) == expected
    assert expected[-1]["log"][-1] == "final"
