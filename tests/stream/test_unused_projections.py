"""A projection is the same whenever it is first asked for, and whatever else the run has."""

import anyio
import pytest
from support import chain, collect

from anabranch import (
    RunAborted,
    StreamTransformer,
    get_stream_writer,
    stream_message,
)

NAMES = [
    "values", "updates", "custom", "messages", "tokens", "tool_calls", "subgraphs", "subagents",
    "lifecycle",
]  # fmt: skip


class Idle(StreamTransformer):
    def init(self):
        return {}

    def process(self, event):
        return True


WITH_AND_WITHOUT = pytest.mark.parametrize("transformers", [[], [Idle]])


async def quiet(state):
    return {"n": 1}


async def speak(state):
    get_stream_writer()("note")
    async with stream_message() as reply:
        await reply.text("word")


def nested(node):
    return chain(child=chain(node=node).compile()).compile()


@WITH_AND_WITHOUT
async def test_after_a_completed_run_they_are_empty(transformers):
    async with nested(quiet).stream_events({}, transformers=transformers) as run:
        [child] = await collect(run.subgraphs)
    for handle in (run, child):
        for name in ("custom", "messages", "tokens", "tool_calls"):
            assert await collect(getattr(handle, name)) == []
        assert list(handle.extensions) == NAMES
    assert await collect(child.subgraphs) == []


@WITH_AND_WITHOUT
@pytest.mark.parametrize("name", ["custom", "messages", "tokens", "tool_calls", "subgraphs"])
async def test_after_a_failure_they_raise_it(name, transformers):
    failure = ValueError("boom")

    async def fail(state):
        raise failure

    async with nested(fail).stream_events({}, transformers=transformers) as run:
        child = await anext(aiter(run.subgraphs))
        with pytest.raises(ValueError, match="boom"):
            await run.output
    with pytest.raises(ValueError, match="boom") as raised:
        await collect(getattr(child, name))
    assert raised.value is failure


@WITH_AND_WITHOUT
async def test_after_an_early_exit_they_say_so(transformers):
    async def stuck(state):
        await anyio.sleep_forever()

    async with nested(stuck).stream_events({}, transformers=transformers) as run:
        child = await anext(aiter(run.subgraphs))
    for handle in (run, child):
        with pytest.raises(RunAborted):
            await collect(handle.tokens)


@pytest.mark.parametrize("first", ["subgraphs", "lifecycle"])
async def test_the_order_of_arrival_does_not_depend_on_the_order_of_asking(first):
    async with nested(quiet).stream_events({}) as run:
        getattr(run, first)
        names = [name async for name, _ in run.interleave("lifecycle", "subgraphs")]
    assert names == ["lifecycle", "subgraphs", "lifecycle", "lifecycle", "lifecycle"]


async def test_a_transformer_of_another_run_does_not_own_the_one_that_it_asks_for():
    async with chain(speak=speak).compile().stream_events({}) as watched:

        class Asks(Idle):
            def init(self):
                assert watched.custom is not None
                return {}

        async with nested(quiet).stream_events({}, transformers=[Asks]) as other:
            await other.output
        assert await collect(watched.custom) == ["note"]


async def test_a_misspelt_name_lists_them_all():
    async with nested(quiet).stream_events({}) as run:
        with pytest.raises(AttributeError) as raised:
            _ = run.mesages
    assert all(name in str(raised.value) for name in NAMES)


@pytest.mark.parametrize("late", [False, True])
async def test_the_raw_log_is_the_same_with_and_without_a_transformer(late):
    async def shapes(transformers):
        async with nested(speak).stream_events({}, transformers=transformers) as run:
            if late:
                await run.output
            events = await collect(run)
        assert all(type(event["params"]["timestamp"]) is int for event in events)
        assert all(type(event["params"]["namespace"]) is list for event in events)
        return [
            (set(e), e["seq"], e["method"], set(e["params"]), len(e["params"]["namespace"]))
            for e in events
        ]

    assert await shapes([]) == await shapes([Idle])


async def test_a_late_raw_log_keeps_what_a_transformer_changed():
    class Marks(Idle):
        def process(self, event):
            event["type"] = "marked"
            return True

    async with nested(speak).stream_events({}, transformers=[Marks]) as run:
        await run.output
        assert {e["type"] async for e in run if e["method"] in ("custom", "messages")} == {"marked"}
