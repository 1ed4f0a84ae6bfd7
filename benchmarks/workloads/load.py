"""Many runs at once, delays, and start-up."""

import os
import statistics
import subprocess
import sys
from time import perf_counter

import anyio
import langgraph.config
import langgraph.graph
from langgraph.stream import CustomTransformer

import anabranch
from benchmarks.graphs import OUR_TOKENS, THEIR_TOKENS, single
from benchmarks.harness import Workload
from benchmarks.workloads import RAW, V3
from benchmarks.workloads.events import our_tokens, v3_tokens

TITLE = "Load, delay and start-up"
TOKENS_PER_RUN = 100


def concurrently(read_tokens):
    async def contestant(size):
        counts = []

        async def one_run():
            counts.append(await read_tokens(TOKENS_PER_RUN, paced=True))

        async with anyio.create_task_group() as group:
            for _ in range(size):
                group.start_soon(one_run)
        return counts.count(TOKENS_PER_RUN)

    return contestant


async def delay_to_first_token(start, run):
    arrivals = [perf_counter() async for message in run.messages async for _ in message.text]
    return arrivals[0] - start


async def our_first_token(size):
    delays = []
    for _ in range(size):
        start = perf_counter()
        async with OUR_TOKENS.stream_events({"size": 3, "paced": True}) as run:
            delays.append(await delay_to_first_token(start, run))
    return len(delays), statistics.median(delays) * 1e6


async def v3_first_token(size):
    delays = []
    for _ in range(size):
        start = perf_counter()
        run = await THEIR_TOKENS.astream_events({"size": 3, "paced": True}, version="v3")
        delays.append(await delay_to_first_token(start, run))
    return len(delays), statistics.median(delays) * 1e6


def clock(get_writer):
    async def node(state):
        write = get_writer()
        for _ in range(state["size"]):
            write(perf_counter())
            await anyio.sleep(0.001)

    return node


OUR_CLOCK = single(anabranch, clock(anabranch.get_stream_writer))
THEIR_CLOCK = single(langgraph.graph, clock(langgraph.config.get_stream_writer))


async def p99(stamps):
    delays = sorted([perf_counter() - stamp async for stamp in stamps])
    return len(delays), delays[len(delays) * 99 // 100] * 1e6


async def our_delay(size):
    async with OUR_CLOCK.stream_events({"size": size}) as run:
        return await p99(run.custom)


async def v3_delay(size):
    options = {"version": "v3", "transformers": [CustomTransformer]}
    return await p99((await THEIR_CLOCK.astream_events({"size": size}, **options)).custom)


async def raw_delay(size):
    return await p99(THEIR_CLOCK.astream({"size": size}, stream_mode="custom"))


def importing(module):
    code = (
        "import time; start = time.process_time(); "
        f"from {module} import StateGraph; print(time.process_time() - start)"
    )
    # The warm-up must be able to leave bytecode behind, as an install would.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}

    def contestant(size):
        return size, float(
            subprocess.check_output([sys.executable, "-c", code], env=environment)
        ) * 1e6

    return contestant


MANY = concurrently(our_tokens), {V3: concurrently(v3_tokens)}
WORKLOADS = [
    Workload(f"Concurrent runs of {TOKENS_PER_RUN} paced tokens", 1000, *MANY, goals={V3: 4}),
    Workload("Concurrent runs, peak memory", 1000, *MANY, "memory", {V3: 2}),
    Workload("Time to first token", 200, our_first_token, {V3: v3_first_token}, "own"),
    Workload(
        "p99 delay from emit to reader", 500, our_delay, {V3: v3_delay, RAW: raw_delay}, "own"
    ),
    Workload(
        "Import",
        1,
        importing("anabranch"),
        {"langgraph.graph": importing("langgraph.graph")},
        "own",
        {"langgraph.graph": 15},
    ),
]
