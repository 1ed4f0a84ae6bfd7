"""A reader gets every item, or an error that says why it cannot."""

from itertools import permutations

import anyio
import pytest
from support import chain, collect, parallel

from anabranch import Limits, OpenedTooLate, get_stream_writer, stream_message


def speaker(name):
    async def node(state):
        await get_stream_writer().send(name)
        async with stream_message() as reply:
            for piece in (name, "!"):
                await reply.text(piece)
                await anyio.lowlevel.checkpoint()
        return {"log": [name]}

    return node


GRAPH = chain(a=speaker("a"), b=speaker("b")).compile()
EXPECTED = {
    "messages": [["a", "!"], ["b", "!"]],
    "values": [{"log": []}, {"log": ["a"]}, {"log": ["a", "b"]}],
    "updates": [{"a": {"log": ["a"]}}, {"b": {"log": ["b"]}}],
    "custom": ["a", "b"],
}


async def read(run, name):
    if name == "messages":
        return [await collect(message.text) async for message in run.messages]
    return await collect(getattr(run, name))


@pytest.mark.parametrize("order", list(permutations(["messages", "values", "updates"])), ids=str)
async def test_projections_one_after_another(order):
    async with GRAPH.stream_events({"log": []}) as run:
        assert {name: await read(run, name) for name in (*order, "custom")} == EXPECTED


async def test_projections_together():
    got = {}

    async def into(name):
        got[name] = await read(run, name)

    async with GRAPH.stream_events({"log": []}) as run, anyio.create_task_group() as group:
        for name in EXPECTED:
            group.start_soon(into, name)
    assert got == EXPECTED


async def test_projections_after_the_block():
    async with GRAPH.stream_events({"log": []}) as run:
        await run.output
    assert {name: await read(run, name) for name in EXPECTED} == EXPECTED
    assert [token.text for token in await collect(run.tokens)] == ["a", "!", "b", "!"]


@pytest.mark.parametrize("late", [False, True])
async def test_parallel_subgraph_handles_one_after_another(late):
    graph = parallel(**{name: chain(say=speaker(name)).compile() for name in "xyz"}).compile()
    got = {}
    async with graph.stream_events({"log": []}) as run:
        if late:
            await run.output
        async for child in run.subgraphs:
            got[child.graph_name] = await read(child, "messages"), await child.output
    assert got == {name: ([[name, "!"]], {"log": [name]}) for name in "xyz"}


async def test_tee_branches_one_after_another():
    async def flood(state):
        for n in range(3000):
            await get_stream_writer().send(n)

    async with chain(flood=flood).compile().stream_events({}) as run:
        assert [await collect(branch) for branch in run.custom.tee(3)] == [list(range(3000))] * 3


async def test_a_reader_that_is_too_late_is_told_so():
    async with GRAPH.stream_events({"log": []}, limits=Limits(keep=2)) as run:
        assert await read(run, "updates") == EXPECTED["updates"]
        with pytest.raises(OpenedTooLate, match=r"`values`.*2 items.*aiter.*Limits\(keep="):
            aiter(run.values)


async def test_text_is_replayable_whatever_the_limits():
    async with GRAPH.stream_events({}, limits=Limits(keep=0, keep_bytes=0)) as run:
        first, _ = await collect(run.messages)
        assert await collect(first.text) == ["a", "!"]
        await first.text.aclose()
        assert await collect(first.text) == ["a", "!"]
        assert await first.text == "a!"


@pytest.mark.parametrize(
    ("error", "take"),
    [(StopAsyncIteration(), anext), (anyio.EndOfStream(), lambda reader: reader.receive())],
)
async def test_a_failure_never_looks_like_the_end(error, take):
    async def fail(state):
        raise error

    async with chain(fail=fail).compile().stream_events({}) as run:
        with pytest.raises(RuntimeError, match=type(error).__name__) as caught:
            await take(aiter(run.custom))
    assert caught.value.__cause__ is error
