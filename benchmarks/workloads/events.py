"""One reader of custom events or of tokens, in a burst or at one per turn of the loop."""

from functools import partial

import anyio
from langgraph.stream import CustomTransformer

from benchmarks.graphs import OUR_EVENTS, OUR_TOKENS, THEIR_EVENTS, THEIR_TOKENS, count, loop_turn
from benchmarks.harness import Workload
from benchmarks.workloads import FLOOR, RAW, V3

TITLE = "Events and tokens"


async def our_events(size, paced, graph=OUR_EVENTS):
    async with graph.stream_events({"size": size, "paced": paced}) as run:
        return await count(run.custom)


async def v3_events(size, paced):
    state = {"size": size, "paced": paced}
    run = await THEIR_EVENTS.astream_events(state, version="v3", transformers=[CustomTransformer])
    return await count(run.custom)


async def raw_events(size, paced):
    return await count(THEIR_EVENTS.astream({"size": size, "paced": paced}, stream_mode="custom"))


async def bare_events(size, paced):
    """One envelope per item through one memory object stream, waiting only when it must."""
    send, receive = anyio.create_memory_object_stream(float("inf"))

    async def produce():
        turn = loop_turn()
        with send:
            for n in range(size):
                send.send_nowait({"method": "custom", "params": {"namespace": [], "data": n}})
                if paced or n % 1024 == 0:
                    await turn()

    arrived = 0
    async with anyio.create_task_group() as group, receive:
        group.start_soon(produce)
        async for _ in receive:
            arrived += 1
            try:
                while not paced:
                    receive.receive_nowait()
                    arrived += 1
            except anyio.WouldBlock, anyio.EndOfStream:
                pass
    return arrived


async def our_tokens(size, paced=False, graph=OUR_TOKENS, **options):
    async with graph.stream_events({"size": size, "paced": paced}, **options) as run:
        return sum([await count(message.text) async for message in run.messages])


async def v3_tokens(size, paced=False):
    run = await THEIR_TOKENS.astream_events({"size": size, "paced": paced}, version="v3")
    return sum([await count(message.text) async for message in run.messages])


async def raw_tokens(size, paced=False):
    parts = THEIR_TOKENS.astream({"size": size, "paced": paced}, stream_mode="messages")
    return sum([bool(chunk.content) async for chunk, _ in parts])


def custom_events(name, size, paced, goals):
    peers = {V3: v3_events, RAW: raw_events, FLOOR: bare_events}
    peers = {peer: partial(function, paced=paced) for peer, function in peers.items()}
    return Workload(name, size, partial(our_events, paced=paced), peers, goals=goals)


WORKLOADS = [
    custom_events("Custom events, burst", 50_000, False, {V3: 8, RAW: 2.5}),
    custom_events("Custom events, paced", 20_000, True, {V3: 2, RAW: 1.3}),
    custom_events("Custom events, a burst of only 100", 100, False, {}),
    Workload(
        "Tokens to `message.text`",
        10_000,
        our_tokens,
        {V3: v3_tokens, RAW: raw_tokens},
        goals={V3: 15},
    ),
]
