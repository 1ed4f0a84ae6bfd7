import gc
import weakref

from anyio.lowlevel import checkpoint
from support import State, chain, collect

from anabranch import START, Send, StateGraph, get_stream_writer, stream_message


class Payload:
    pass


async def test_finished_subgraphs_that_nobody_holds_are_released():
    payloads = weakref.WeakSet()

    async def work(state):
        payload = Payload()
        payloads.add(payload)
        await get_stream_writer().send(payload)

    async def census(state):
        gc.collect()
        return {"n": len(payloads)}

    child = StateGraph(State).add_node(work).add_edge(START, "work").compile()
    graph = (
        StateGraph(State)
        .add_node("child", child)
        .add_node(census)
        .add_conditional_edges(START, lambda state: [Send("child", {})] * 300)
        .add_edge("child", "census")
        .compile()
    )
    async with graph.stream_events({}) as run:
        assert sum([1 async for _ in run.subgraphs]) == 300
        assert (await run.output)["n"] <= 1  # the loop's own variable holds the last handle


async def test_a_finished_run_is_freed_without_the_garbage_collector():
    payloads = weakref.WeakSet()

    async def work(state):
        payloads.add(payload := Payload())
        async with stream_message() as reply:
            await reply.text("Hello")
        return {"log": [payload]}

    async def read():
        async with chain(work=work).compile().stream_events({}) as run:
            assert [await message.text async for message in run.messages] == ["Hello"]

    gc.disable()
    try:
        await read()
        await checkpoint()
        assert not payloads
    finally:
        gc.enable()


async def test_a_late_raw_log_has_the_same_events_as_an_early_one():
    async def speak(state):
        async with stream_message(id="m") as reply:
            await reply.text("a")
            await reply.reasoning("b")

    def shape(event):
        data = event["params"]["data"]
        payload = data[0] if event["method"] == "messages" else None
        return event["seq"], event["params"]["namespace"], set(event["params"]), payload

    graph = chain(speak=speak).compile()
    async with graph.stream_events({}) as early, graph.stream_events({}) as late:
        await late.output
        assert list(map(shape, await collect(late))) == list(map(shape, await collect(early)))
