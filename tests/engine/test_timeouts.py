"""A node's time limit. The clock is trio's test clock, which jumps when all tasks wait."""

from typing import TypedDict

import anyio
import pytest
from trio.testing import MockClock

from anabranch import (
    START,
    ExternalGraph,
    InvalidGraphError,
    Limits,
    NodeTimeoutError,
    RetryPolicy,
    StateGraph,
    get_stream_writer,
)


class Count(TypedDict, total=False):
    n: int


def only(node, **options):
    return StateGraph(Count).add_node("a", node, **options).add_edge(START, "a").compile()


def on_a_test_clock(main):
    return anyio.run(
        main, backend="trio", backend_options={"clock": MockClock(autojump_threshold=0)}
    )


async def test_an_attempt_that_takes_too_long_is_cancelled_and_retried():
    attempts = []

    async def hang(state):
        attempts.append(1)
        await anyio.sleep_forever()

    policy = RetryPolicy(initial_interval=0, max_attempts=2)
    with pytest.raises(NodeTimeoutError, match=r"'a' did not finish within 0\.01 seconds"):
        await only(hang, timeout=0.01, retry_policy=policy).ainvoke({})
    assert attempts == [1, 1]


async def chatter(state):
    for n in range(5):
        await anyio.sleep(1)
        await get_stream_writer().send(n)
    return {"n": 5}


class Chatter(ExternalGraph):
    async def parts(self, input, config, modes):
        for n in range(5):
            await anyio.sleep(1)
            yield {"type": "custom", "ns": (), "data": n}


@pytest.mark.parametrize(
    "node", [chatter, only(chatter), Chatter()], ids=["node", "subgraph", "another engine"]
)
@pytest.mark.parametrize("timeout", [4.5, 5.5])
def test_only_the_nodes_own_time_counts(node, timeout):
    async def main():
        graph = only(node, timeout=timeout)
        async with graph.stream(
            {}, stream_mode="custom", subgraphs=True, limits=Limits(read_ahead=1)
        ) as chunks:
            async for _ in chunks:
                await anyio.sleep(60)
        return "finished"

    if timeout > 5:
        assert on_a_test_clock(main) == "finished"
    else:
        with pytest.raises(NodeTimeoutError):
            on_a_test_clock(main)


def test_a_node_that_is_itself_the_slow_reader_times_out():
    async def read(state):
        async with only(chatter).stream_events({}, limits=Limits(read_ahead=1)) as run:
            async for _ in run.custom:
                await anyio.sleep(60)

    with pytest.raises(NodeTimeoutError):
        on_a_test_clock(lambda: only(read, timeout=30).ainvoke({}))


def test_a_plain_node_cannot_have_a_timeout():
    with pytest.raises(InvalidGraphError, match="plain function, which nothing can stop"):
        only(lambda _: None, timeout=1)
    with pytest.raises(ValueError, match="above 0"):
        only(chatter, timeout=0)
