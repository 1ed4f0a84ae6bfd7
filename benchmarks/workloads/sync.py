"""Sync runs of plain nodes, in wall time. LangGraph runs these in the caller's own thread."""

import langgraph.config
import langgraph.graph
from langgraph.stream import CustomTransformer

import anabranch
from benchmarks.graphs import NO_LIMIT, loop, plain_step, single
from benchmarks.harness import Workload
from benchmarks.workloads import V3

TITLE = "Sync runs"
INVOKE = "LangGraph invoke"


def flood(get_writer):
    def node(state):
        write = get_writer()
        for n in range(state["size"]):
            write(n)

    return node


OUR_FLOOD = single(anabranch, flood(anabranch.get_stream_writer))
THEIR_FLOOD = single(langgraph.graph, flood(langgraph.config.get_stream_writer))
OUR_STEPS, THEIR_STEPS = loop(anabranch, plain_step), loop(langgraph.graph, plain_step)


def our_events(size):
    with OUR_FLOOD.stream_events({"size": size}) as run:
        return sum(1 for _ in run.custom)


def v3_events(size):
    run = THEIR_FLOOD.stream_events({"size": size}, version="v3", transformers=[CustomTransformer])
    return sum(1 for _ in run.custom)


def our_steps(size):
    with OUR_STEPS.stream_events({"n": 0, "size": size}, NO_LIMIT) as run:
        return sum(1 for _ in run.values) - 1


def v3_steps(size):
    run = THEIR_STEPS.stream_events({"n": 0, "size": size}, NO_LIMIT, version="v3")
    return sum(1 for _ in run.values) - 1


def invoked(graph):
    return lambda size: graph.invoke({"n": 0, "size": size}, NO_LIMIT)["n"]


WORKLOADS = [
    Workload(
        "Plain steps under `invoke`",
        2000,
        invoked(OUR_STEPS),
        {INVOKE: invoked(THEIR_STEPS)},
        "wall",
        {INVOKE: 2},
    ),
    Workload("Sync event burst", 50_000, our_events, {V3: v3_events}, "wall", {V3: 3}),
    Workload("Sync steps of plain nodes", 2000, our_steps, {V3: v3_steps}, "wall", {V3: 1}),
]
