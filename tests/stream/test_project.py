"""`project()`: a run over any async iterable of stream parts."""

import anyio
import pytest
from support import chain, collect

from anabranch import Limits, RunAborted, SourceError, get_stream_writer, project, stream_message


def part(kind, data, *ns, **extra):
    return {"type": kind, "ns": ns, "data": data, **extra}


def lifecycle(event, *ns, **data):
    return part("lifecycle", {"event": event, **data}, *ns)


async def source(*parts):
    for item in parts:
        if isinstance(item, Exception):
            raise item
        yield item


async def history(run):
    return [("/".join(item["namespace"]), item["event"]) async for item in run.lifecycle]


async def test_parts_reach_their_projections():
    parts = part("values", {"n": 0}), part("custom", "hi"), part("values", {"n": 1}), part("x", 1)
    async with project(source(*parts)) as run:
        assert await collect(run.values) == [{"n": 0}, {"n": 1}]
        assert await collect(run.custom) == ["hi"]
        assert await run.output == {"n": 1}
        assert "x" in [event["method"] async for event in run]


def test_a_sync_run():
    with project(source(part("custom", "hi"), part("values", {"n": 1}))) as run:
        assert (list(run.custom), run.output) == (["hi"], {"n": 1})


async def test_an_empty_source():
    async with project(source()) as run:
        assert await run.output is None
        assert await history(run) == [("", "started"), ("", "completed")]


async def test_interrupts():
    async with project(source(part("values", {"n": 1}, interrupts=["why?"]))) as run:
        assert (await run.interrupted, await run.interrupts) == (True, ["why?"])


async def test_a_graphs_own_parts_give_the_same_run():
    async def speak(state):
        await get_stream_writer().send("note")
        async with stream_message() as reply:
            await reply.text("hi")
        return {"n": 1}

    async def summary(run):
        return (
            [await collect(projection) for projection in (run.values, run.updates, run.custom)],
            [await message.text async for message in run.messages],
            [(child.graph_name, await summary(child)) async for child in run.subgraphs],
            await run.output,
            run.status,
        )

    graph = chain(outer=chain(inner=chain(speak=speak).compile()).compile(), last=speak).compile()
    modes = ["values", "updates", "custom", "messages", "tasks"]
    async with graph.stream_events({"n": 0}) as run:
        direct = await summary(run)
    stream = graph.stream({"n": 0}, stream_mode=modes, subgraphs=True, version="v2")
    async with stream as parts, project(parts) as run:
        assert await summary(run) == direct


async def test_an_announced_subgraph():
    cause = {"type": "toolCall", "tool_call_id": "call"}
    parts = source(
        lifecycle("started", "a:1", graph_name="helper", cause=cause),
        part("values", {"n": 1}, "a:1"),
        part("tasks", {"id": "1", "name": "a", "result": {}}),
        lifecycle("completed", "a:1"),
    )
    async with project(parts) as run:
        (child,) = await collect(run.subgraphs)
        assert (child.path, child.graph_name, child.cause) == (("a:1",), "helper", cause)
        assert (await child.output, child.status) == ({"n": 1}, "completed")


@pytest.mark.parametrize(
    ("ending", "status", "error", "message"),
    [
        ([lifecycle("failed", "a:1", error="boom")], "failed", SourceError, "boom"),
        ([lifecycle("cancelled", "a:1")], "cancelled", RunAborted, "cancelled"),
        ([], "failed", SourceError, "ended before this subgraph"),
    ],
)
async def test_an_announced_subgraph_that_does_not_complete(ending, status, error, message):
    async with project(source(lifecycle("started", "a:1"), *ending)) as run:
        (child,) = await collect(run.subgraphs)
        with pytest.raises(error, match=message):
            await child.output
        assert (child.status, run.status) == (status, "completed")


@pytest.mark.parametrize(
    ("ending", "error", "message"),
    [
        ([lifecycle("failed", error="boom")], SourceError, "boom"),
        ([lifecycle("cancelled")], RunAborted, "cancelled"),
        ([], SourceError, "ended before the run"),
    ],
)
async def test_an_announced_run_that_does_not_complete_has_no_output(ending, error, message):
    async with project(source(lifecycle("started"), part("values", {}), *ending)) as run:
        with pytest.raises(error, match=message):
            await run.output


@pytest.mark.parametrize(
    ("result", "inner", "outer"),
    [
        ({}, "completed", "completed"),
        ({"error": "boom"}, "cancelled", "failed"),
        ({"interrupts": [{"value": "why?"}]}, "completed", "interrupted"),
    ],
)
async def test_inferred_subgraphs_end_with_their_task(result, inner, outer):
    parts = source(
        part("custom", 1, "a:1", "b:2"),
        part("tasks", {"id": "1", "name": "a", "result": {}, **result}),
        part("custom", 2, "c:3"),
    )
    async with project(parts) as run:
        assert (await history(run))[1:-1] == [
            ("a:1", "started"),
            ("a:1/b:2", "started"),
            ("a:1/b:2", inner),
            ("a:1", outer),
            ("c:3", "started"),
            ("c:3", "completed"),
        ]


async def test_a_second_call_from_one_task_is_a_sibling():
    async with project(source(part("custom", 1, "a:1"), part("custom", 2, "a:1", "1"))) as run:
        got = [(child.graph_name, await collect(child.custom)) async for child in run.subgraphs]
    assert got == [("a", [1]), ("a", [2])]


async def test_the_sources_own_error_arrives_after_its_items():
    async with project(source(part("custom", 1, "a:1"), KeyError("boom"))) as run:
        child = await run.subgraphs.receive()
        assert await child.custom.receive() == 1
        for read in (child.custom.receive, run.output):
            with pytest.raises(KeyError, match="boom"):
                await read()
    assert (child.status, run.status) == ("cancelled", "failed")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (None, "version='v2'"),
        (("values", {}), "version='v2'"),
        ({"type": "values", "data": {}}, "'ns'"),
        ({"type": "values", "ns": "child", "data": {}}, "'ns'"),
        (part(7, {}), "'type'"),
        (part("values", {}, interrupts=7), "A stream part"),
        (part("custom", 1, 7), "namespace"),
        (part("custom", 1, *["a"] * 101), "up to 100"),
        (part("messages", "hi"), r"\(payload, metadata\)"),
        (part("messages", ({"event": "content-block-delta", "index": 0}, {})), "'delta'"),
        (lifecycle("paused", "a:1"), "status"),
        (lifecycle("started", "a:1", cause="a tool"), "'cause'"),
        (lifecycle("started", "a:1", graph_name=7), "'graph_name'"),
    ],
)
async def test_a_bad_part_fails_the_run(bad, message):
    async with project(source(part("custom", "good"), bad)) as run:
        assert await run.custom.receive() == "good"
        with pytest.raises(SourceError, match=message):
            await run.custom.receive()


def test_a_source_must_be_async_iterable():
    with pytest.raises(TypeError, match=r"async iterable.*not list"):
        project([part("custom", 1)])


@pytest.mark.parametrize("make", [lambda n: part("custom", n), lambda n: lifecycle("started")])
async def test_a_source_that_never_suspends_waits_for_demand(make):
    pulled = []

    async def eager():
        for n in range(1000):
            pulled.append(n)
            yield make(n)
            yield lifecycle("completed", f"a:{n}")

    async with project(eager(), limits=Limits(read_ahead=10)) as run:
        await anyio.wait_all_tasks_blocked()
        assert not pulled
        await run.subgraphs.receive()
        await anyio.wait_all_tasks_blocked()
        assert len(pulled) <= 10


@pytest.mark.parametrize("then", ["floods", "hangs", "breaks the protocol"])
async def test_leaving_the_block_closes_the_source(then):
    closed = []

    async def parts():
        try:
            yield part("custom", 1)
            if then == "hangs":
                await anyio.sleep_forever()
            while True:
                yield part("custom", 2) if then == "floods" else None
        finally:
            with anyio.CancelScope(shield=then == "hangs"):
                await anyio.lowlevel.checkpoint()
            closed.append(True)

    async with project(parts()) as run:
        assert await run.custom.receive() == 1
        if then == "breaks the protocol":
            with pytest.raises(SourceError):
                await run.output
    assert closed


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_source_that_was_never_read_is_closed_too(cancelled):
    send, receive = anyio.create_memory_object_stream()
    with send, anyio.CancelScope() as scope:
        async with project(receive):
            if cancelled:
                scope.cancel()
    assert receive.statistics().open_receive_streams == 0
