"""The engine: a loop of one trivial node, whole short runs, and parallel subgraphs."""

from dataclasses import dataclass

import anyio
import burr.core
import langgraph.graph
import pydantic_graph

import anabranch
from benchmarks.graphs import NO_LIMIT, OUR_LOOP, THEIR_LOOP, count, fan_out
from benchmarks.harness import Workload
from benchmarks.workloads import RAW, V3

TITLE = "Supersteps and subgraphs"
BURR, PYDANTIC, INVOKE = "Burr", "pydantic-graph", "LangGraph ainvoke"


async def our_values(size):
    async with OUR_LOOP.stream_events({"n": 0, "size": size}, NO_LIMIT) as run:
        return await count(run.values) - 1


async def v3_values(size):
    run = await THEIR_LOOP.astream_events({"n": 0, "size": size}, NO_LIMIT, version="v3")
    return await count(run.values) - 1


async def raw_values(size):
    state = {"n": 0, "size": size}
    return await count(THEIR_LOOP.astream(state, NO_LIMIT, stream_mode="values")) - 1


async def our_invoke(size):
    return (await OUR_LOOP.ainvoke({"n": 0, "size": size}, NO_LIMIT))["n"]


async def their_invoke(size):
    return (await THEIR_LOOP.ainvoke({"n": 0, "size": size}, NO_LIMIT))["n"]


@burr.core.action(reads=["n"], writes=["n"])
async def burr_step(state: burr.core.State) -> burr.core.State:
    return state.update(n=state["n"] + 1)


@burr.core.action(reads=[], writes=[])
async def burr_end(state: burr.core.State) -> burr.core.State:
    return state


def burr_loop(size):
    again = burr.core.Condition.lmda(lambda state: state["n"] < size, ["n"])
    builder = burr.core.ApplicationBuilder().with_actions(step=burr_step, end=burr_end)
    builder = builder.with_transitions(("step", "step", again), ("step", "end"))
    return builder.with_state(n=0).with_entrypoint("step").build()


async def burr_values(size):
    return await count(burr_loop(size).aiterate(halt_after=["end"])) - 1


async def burr_invoke(size):
    return (await burr_loop(size).arun(halt_after=["end"]))[2]["n"]


@dataclass
class Counter:
    size: int
    n: int = 0


@dataclass
class Step(pydantic_graph.BaseNode[Counter, None, int]):
    async def run(self, ctx) -> Step | pydantic_graph.End[int]:
        ctx.state.n += 1
        return self if ctx.state.n < ctx.state.size else pydantic_graph.End(ctx.state.n)


def pydantic_loop():
    builder = pydantic_graph.GraphBuilder(
        state_type=Counter, input_type=Step, output_type=int, auto_instrument=False
    )
    builder.add(builder.node(Step), builder.edge_from(builder.start_node).to(Step))
    return builder.build()


PYDANTIC_LOOP = pydantic_loop()


async def pydantic_values(size):
    async with PYDANTIC_LOOP.iter(state=Counter(size), inputs=Step()) as run:
        await count(run)
        return run.output


def three_steps(contestant):
    async def short_runs(size):
        return sum([await contestant(3) == 3 for _ in range(size)])

    return short_runs


async def read_handles(run, read_each):
    finished = 0

    async def read(handle):
        nonlocal finished
        snapshots = [state async for state in handle.values]
        finished += snapshots[-1]["done"]

    async with anyio.create_task_group() as group:
        async for handle in run.subgraphs:
            if read_each:
                # LangGraph drops what comes before a projection is opened, so open it here.
                group.start_soon(read, Opened(aiter(handle.values)))
            else:
                finished += 1
    return finished


@dataclass
class Opened:
    values: object


def our_subgraphs(read_each, graph=None):
    async def contestant(size):
        async with (graph or fan_out(anabranch)).stream_events({"size": size}) as run:
            return await read_handles(run, read_each)

    return contestant


def v3_subgraphs(read_each):
    async def contestant(size):
        run = await fan_out(langgraph.graph).astream_events({"size": size}, version="v3")
        return await read_handles(run, read_each)

    return contestant


WORKLOADS = [
    Workload(
        "Supersteps, reading `values`",
        3000,
        our_values,
        {V3: v3_values, RAW: raw_values, PYDANTIC: pydantic_values, BURR: burr_values},
        goals={V3: 10, PYDANTIC: 3, BURR: 1.2},
    ),
    Workload(
        "Supersteps of `ainvoke`",
        3000,
        our_invoke,
        {INVOKE: their_invoke, BURR: burr_invoke},
        goals={INVOKE: 15, BURR: 2},
    ),
    Workload(
        "Three-step runs, set-up included",
        300,
        three_steps(our_values),
        {V3: three_steps(v3_values), RAW: three_steps(raw_values)},
        goals={V3: 5},
    ),
    Workload(
        "Parallel subgraphs", 1000, our_subgraphs(False), {V3: v3_subgraphs(False)}, goals={V3: 8}
    ),
    Workload(
        "Parallel subgraphs, a reader task on each",
        1000,
        our_subgraphs(True),
        {V3: v3_subgraphs(True)},
        goals={V3: 30},
    ),
]
