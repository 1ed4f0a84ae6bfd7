"""LangGraph's own graphs: through the bridge, through its v3, and raw with the same modes."""

from functools import partial

import langgraph.graph

from anabranch.integrations.langgraph import from_langgraph
from benchmarks.graphs import NO_LIMIT, THEIR_EVENTS, THEIR_LOOP, THEIR_TOKENS, count, fan_out
from benchmarks.harness import Workload
from benchmarks.workloads import RAW, V3, events, steps, tee

TITLE = "LangGraph's graphs, through the bridge"
MODES = ["values", "updates", "messages", "tools", "custom", "tasks"]
FAN_OUT = fan_out(langgraph.graph)
TOKEN_GOALS = {V3: 1}


def raw(graph, counts, **state):
    async def contestant(size):
        parts = graph.astream(
            {"size": size, **state}, NO_LIMIT, stream_mode=MODES, subgraphs=True, version="v2"
        )
        return sum([counts(part) async for part in parts])

    return contestant


def is_token(part):
    return part["type"] == "messages" and bool(part["data"][0].content)


def is_custom(part):
    return part["type"] == "custom"


def is_root_update(part):
    return part["type"] == "updates" and not part["ns"]


async def our_steps(size):
    async with from_langgraph(THEIR_LOOP).stream_events({"n": 0, "size": size}, NO_LIMIT) as run:
        return await count(run.updates)


def tokens(name, size, paced, goals):
    return Workload(
        name,
        size,
        partial(events.our_tokens, paced=paced, graph=from_langgraph(THEIR_TOKENS)),
        {V3: partial(events.v3_tokens, paced=paced), RAW: raw(THEIR_TOKENS, is_token, paced=paced)},
        goals=goals,
    )


RAW_STEPS = raw(THEIR_LOOP, is_root_update, n=0)
WORKLOADS = [
    tokens("Bridge: tokens", 5_000, False, TOKEN_GOALS),
    tokens("Bridge: tokens, paced", 2_000, True, TOKEN_GOALS),
    tokens("Bridge: a paced reply of only 300 tokens", 300, True, {}),
    Workload(
        "Bridge: `tee(8)`, burst",
        20_000,
        partial(tee.ours, n=8, paced=False, graph=from_langgraph(THEIR_EVENTS)),
        {V3: partial(tee.v3, n=8, paced=False)},
        goals={V3: 4},
    ),
    Workload(
        "Bridge: custom events, burst",
        20_000,
        partial(events.our_events, paced=False, graph=from_langgraph(THEIR_EVENTS)),
        {V3: partial(events.v3_events, paced=False), RAW: raw(THEIR_EVENTS, is_custom)},
    ),
    Workload(
        "Bridge: supersteps",
        500,
        our_steps,
        {RAW: RAW_STEPS},
    ),
    Workload(
        "Bridge: three-step runs, set-up included",
        100,
        steps.three_steps(our_steps),
        {V3: steps.three_steps(steps.v3_values), RAW: steps.three_steps(RAW_STEPS)},
    ),
    Workload(
        "Bridge: parallel subgraphs",
        1000,
        steps.our_subgraphs(False, from_langgraph(FAN_OUT)),
        {RAW: raw(FAN_OUT, is_root_update)},
    ),
    Workload(
        "Bridge: parallel subgraphs, a reader task on each",
        1000,
        steps.our_subgraphs(True, from_langgraph(FAN_OUT)),
        {V3: steps.v3_subgraphs(True), RAW: raw(FAN_OUT, is_root_update)},
        goals={V3: 5},
    ),
]
