"""Readers: one per projection, tee, batches, closing, interleave and the raw log."""

import anyio
import pytest
from anyio.abc import ObjectReceiveStream
from support import chain, collect

from anabranch import (
    Limits,
    MessagesState,
    ReplayChannel,
    RunAborted,
    StreamChannel,
    StreamTransformer,
    get_stream_writer,
    stream_message,
)


def counting(count=3, error=None, **options):
    async def node(state):
        for n in range(count):
            await get_stream_writer().send(n)
        if error:
            raise error
        return {"n": count}

    return chain(node=node).compile().stream_events({"n": 0}, **options)


OPENERS = [
    lambda run: aiter(run.custom),
    lambda run: run.custom.tee(),
    lambda run: run.custom.batches(),
    lambda run: run.interleave("custom", "values"),
]


@pytest.mark.parametrize("first", OPENERS)
async def test_a_second_reader_is_pointed_to_tee(first):
    async with counting() as run:
        first(run)
        for second in OPENERS:
            with pytest.raises(RuntimeError, match=r"`custom`.*tee"):
                second(run)


@pytest.mark.parametrize("n", [0, -1, 1.5, "2"])
async def test_a_bad_tee_leaves_the_projection_unopened(n):
    async with counting() as run:
        with pytest.raises(ValueError, match="1 or more"):
            run.custom.tee(n)
        assert await collect(run.custom) == [0, 1, 2]


async def test_every_branch_gets_the_items_then_the_error():
    error = KeyError("boom")
    async with counting(600, error) as run:
        for branch in run.custom.tee(3):
            assert [await anext(branch) for _ in range(600)] == list(range(600))
            with pytest.raises(KeyError) as caught:
                await anext(branch)
            assert caught.value is error


def test_every_sync_branch_gets_the_items_then_the_error():
    with counting(600, KeyError("boom")) as run:
        for branch in run.custom.tee(3):
            assert [next(branch) for _ in range(600)] == list(range(600))
            with pytest.raises(KeyError, match="boom"):
                next(branch)


async def test_after_an_early_exit_a_reader_gets_its_items_then_the_reason():
    async with counting(100, limits=Limits(read_ahead=10)) as run:
        reader, got = aiter(run.custom), []
        await anext(reader)
    with pytest.raises(RunAborted):
        while True:
            got.append(await anext(reader))
    assert got and got == list(range(1, len(got) + 1))


async def test_batches_hold_all_that_is_ready():
    async with counting(3000) as run:
        live, late = run.custom.tee()
        batches = await collect(live.batches())
        assert [n for batch in batches for n in batch] == list(range(3000))
        assert all(batches) and len(batches) <= 4
        assert await anext(late) == 0
        assert await collect(late.batches()) == [list(range(1, 3000))]


def test_sync_batches():
    with counting(3000) as run:
        assert [n for batch in run.custom.batches() for n in batch] == list(range(3000))


async def test_receive_follows_anyio():
    async with counting() as run:
        assert isinstance(run.custom, ObjectReceiveStream)
        assert await run.custom.receive() == 0
        reader = aiter(run.custom)
        assert isinstance(reader, ObjectReceiveStream)
        assert [await reader.receive(), await reader.receive()] == [1, 2]
        for _ in range(2):
            with pytest.raises(anyio.EndOfStream):
                await reader.receive()


@pytest.mark.parametrize("ended", [False, True])
async def test_closing_one_branch_leaves_the_other(ended):
    async with counting(600) as run:
        closed, other = run.custom.tee()
        async with closed:
            await (run.output if ended else anext(closed))
        await closed.aclose()
        with pytest.raises(anyio.ClosedResourceError):
            await closed.receive()
        assert await collect(other) == list(range(600))


async def test_closing_an_unopened_projection():
    async with counting() as run:
        await run.custom.aclose()
        assert (await run.output)["n"] == 3
        with pytest.raises(anyio.ClosedResourceError):
            await run.custom.receive()


async def test_closing_wakes_a_waiting_read():
    async def forever(state):
        await anyio.sleep_forever()

    async def close():
        await anyio.wait_all_tasks_blocked()
        await reader.aclose()

    async with chain(f=forever).compile().stream_events({}) as run:
        reader = aiter(run.custom)
        async with anyio.create_task_group() as group:
            group.start_soon(close)
            with pytest.raises(anyio.ClosedResourceError):
                await reader.receive()


def test_a_sync_reader_can_be_closed_after_the_block():
    with counting() as run:
        reader = iter(run.custom)
        assert next(reader) == 0
    reader.close()
    with pytest.raises(anyio.ClosedResourceError):
        next(reader)


async def test_a_held_reader_goes_on_after_break():
    async with counting(600) as run:
        reader = aiter(run.custom)
        async for _ in reader:
            break
        assert await collect(reader) == list(range(1, 600))


async def test_a_plain_for_on_an_async_run_is_refused():
    async with counting() as run:
        with pytest.raises(TypeError, match="async for"):
            iter(run.custom)
        assert await collect(run.custom) == [0, 1, 2]


@pytest.mark.parametrize("opened", ["early", "midway", "late"])
async def test_interleave_gives_arrival_order(opened):
    async with counting(limits=Limits(read_ahead=1)) as run:
        if opened == "midway":
            async for event in run:
                if event["method"] == "custom":
                    break
        elif opened == "late":
            await run.output
        pairs = await collect(run.interleave("custom", "values"))
    order = [(name, item if name == "custom" else item["n"]) for name, item in pairs]
    assert order == [("values", 0), ("custom", 0), ("custom", 1), ("custom", 2), ("values", 3)]


async def test_interleave_gives_the_items_then_the_error():
    async with counting(1, KeyError("boom")) as run:
        reader = run.interleave("custom", "updates")
        assert await anext(reader) == ("custom", 0)
        with pytest.raises(KeyError, match="boom"):
            await anext(reader)


async def test_closing_an_interleaved_projection_takes_nothing_from_the_merge():
    async def speak(state):
        async with stream_message() as reply:
            await reply.text("hi")

    async with chain(speak=speak).compile().stream_events({}) as run:
        reader = run.interleave("tokens")
        await run.tokens.aclose()
        assert [token.text async for _, token in reader] == ["hi"]


class Odd(StreamTransformer):
    def init(self):
        twice = StreamChannel()
        return {"one": twice, "two": twice, "replay": ReplayChannel()}

    def process(self, event):
        return True


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ((), "names of projections"),
        (("custom", "valeus"), "'valeus' is none of: values"),
        (("custom", "one", "two"), "one projection under two"),
        (("custom", "replay"), "'replay'"),
    ],
)
async def test_a_refused_interleave_opens_nothing(names, message):
    async with counting(transformers=[Odd]) as run:
        with pytest.raises(ValueError, match=message):
            run.interleave(*names)
        assert await collect(run.custom) == [0, 1, 2]


async def test_the_raw_log_has_every_depth_in_order():
    async def inner(state):
        await get_stream_writer().send("deep")

    async with chain(child=chain(inner=inner).compile()).compile().stream_events({}) as run:
        events = await collect(run)
        (child,) = await collect(run.subgraphs)
        assert await collect(child) == [e for e in events if e["params"]["namespace"]]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert {*events[0]} == {"type", "seq", "method", "params"}
    assert [events[at]["params"]["data"]["event"] for at in (0, -1)] == ["started", "completed"]
    (custom,) = [event["params"] for event in events if event["method"] == "custom"]
    assert (custom["namespace"], custom["data"]) == ([*child.path], "deep")


def progress():
    async def node(state):
        payload = {"done": 0}
        for _ in range(3):
            payload["done"] += 1
            await get_stream_writer().send(payload)

    return chain(node=node).compile().stream_events({})


def done(event):
    return event["params"]["data"]["done"] if event["method"] == "custom" else None


async def test_map_sees_a_payload_before_the_node_changes_it():
    async with progress() as run:
        assert list(filter(None, await collect(run.map(done)))) == [1, 2, 3]
        with pytest.raises(RuntimeError, match="one reader"):
            aiter(run)


def test_map_in_sync_code():
    with progress() as run:
        assert list(filter(None, run.map(done))) == [1, 2, 3]


async def test_a_late_map_gets_what_the_raw_log_has_kept():
    async def talk(state):
        async with stream_message() as reply:
            await reply.text("Hello")

    async with chain(talk=talk).compile().stream_events({}, limits=Limits(max_backlog=2)) as run:
        await run.output
    assert await collect(run.map(lambda event: event["seq"])) == list(range(1, 11))


async def test_a_map_that_raises_ends_only_its_reader():
    async with progress() as run:
        reader = run.map(lambda event: 1 / (2 - (done(event) or 0)))
        with pytest.raises(ZeroDivisionError):
            await collect(reader)
        assert len(await collect(run.custom)) == 3
        assert run.status == "completed"


async def test_interleave_takes_a_projection_in_place_of_its_name():
    graph = chain(MessagesState, model=lambda _: {"messages": [("ai", "Hi")]}).compile()
    async with graph.stream_events({"messages": []}) as run:
        with pytest.raises(ValueError, match="is none of"):
            run.interleave(StreamChannel())
        names = [name async for name, _ in run.interleave(run.messages, "values")]
    assert names == ["values", "messages", "values"]
