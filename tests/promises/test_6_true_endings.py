"""Promise 6: everything that starts ends once, with a true status."""

from contextlib import suppress

import anyio
import pytest
from support import chain, collect, parallel

from anabranch import RunAborted, StreamTransformer, get_stream_writer, project, stream_message


class Awaiting(StreamTransformer):
    def init(self):
        return {}

    async def aprocess(self, event):
        await anyio.lowlevel.checkpoint()
        return True


@pytest.fixture(params=[[], [Awaiting]], ids=["process", "aprocess"])
def transformers(request):
    return request.param


async def done(state):
    return {"n": 1}


async def boom(state):
    raise ValueError("boom")


async def stuck(state):
    async with stream_message() as reply:
        await reply.text("Hel")
        await anyio.sleep_forever()


def stories(events):
    told = {}
    for event in events:
        told.setdefault(event.get("graph_name", "root"), []).append(event["event"])
    return told


async def until_failure(stream):
    items = []
    with pytest.raises(ValueError, match="boom"):
        async for item in stream:
            items.append(item)
    return items


async def test_a_whole_run_completes_from_the_inside_out(transformers):
    graph = chain(middle=chain(inner=chain(a=done).compile()).compile()).compile(name="top")
    async with graph.stream_events({}, transformers=transformers) as run:
        assert run.status == "started"
        events = [(e["graph_name"], e["event"]) async for e in run.lifecycle]
        await run.abort()  # too late to change anything
    names = ["top", "middle", "inner"]
    assert events == [(n, "started") for n in names] + [(n, "completed") for n in names[::-1]]
    assert (run.status, run.error, await run.output) == ("completed", None, {"n": 1, "log": []})


async def test_after_an_early_exit_all_is_cancelled(transformers):
    graph = chain(a=done, child=chain(inner=chain(b=stuck).compile()).compile()).compile()
    async with graph.stream_events({}, transformers=transformers) as run:
        child = await anext(aiter(run.subgraphs))
        inner = await anext(aiter(child.subgraphs))
        message = await anext(aiter(inner.messages))
    assert [x.status for x in (run, child, inner, message)] == ["cancelled"] * 4
    for result in (run.output, run.usage, run.interrupted, child.output, message.output):
        with pytest.raises(RunAborted):
            await result
    assert stories(await collect(run.lifecycle)) == {
        name: ["started", "cancelled"] for name in ("root", "child", "inner")
    }
    assert await run.updates.receive() == {"a": {"n": 1}}
    with pytest.raises(RunAborted):
        await run.updates.receive()


async def test_a_run_that_nobody_read_is_cancelled(transformers):
    async with chain(a=boom).compile().stream_events({}, transformers=transformers) as run:
        pass
    assert stories(await collect(run.lifecycle)) == {"root": ["started", "cancelled"]}
    with pytest.raises(RunAborted):
        await run.output


async def test_an_abort_in_the_last_step_is_no_success(transformers):
    async def last(state):
        run.abort()
        return {"n": 1}

    async with chain(last=last).compile().stream_events({}, transformers=transformers) as run:
        with pytest.raises(RunAborted):
            await run.output


async def test_the_sibling_of_a_failing_child_is_cancelled(transformers, place):
    running = anyio.Event()

    async def wait(state):
        get_stream_writer()("kept")
        running.set()
        await anyio.sleep_forever()

    async def fail(state):
        await running.wait()
        raise ValueError("boom")

    graph = parallel(bad=chain(a=fail).compile(), good=chain(a=wait).compile()).compile()
    async with graph.stream_events({}, transformers=transformers) as run:
        children = {child.graph_name: child for child in await until_failure(run.subgraphs)}
        assert await until_failure(children["good"].custom) == ["kept"]
        assert stories(await until_failure(run.lifecycle)) == {
            "root": ["started", "failed"],
            "bad": ["started", "failed"],
            "good": ["started", "cancelled"],
        }
    assert children["bad"].status == "failed"
    assert (children["bad"].error == "boom") == (place == "local")  # a server hides the text
    assert (children["good"].status, children["good"].error) == ("cancelled", None)


async def test_a_child_that_finished_before_its_parent_failed_is_completed(transformers):
    async def parent(state):
        await chain(a=done).compile().ainvoke({})
        raise ValueError("boom")

    async with chain(parent=parent).compile().stream_events({}, transformers=transformers) as run:
        [child] = await until_failure(run.subgraphs)
    assert (child.status, (await child.output)["n"]) == ("completed", 1)


async def test_a_node_may_outlive_its_child(transformers):
    async def parent(state):
        with pytest.raises(ValueError, match="boom"):
            await chain(a=boom).compile(name="bad").ainvoke({})
        with anyio.CancelScope() as scope:

            async def give_up(state):
                scope.cancel()
                await anyio.sleep_forever()

            await chain(a=give_up).compile(name="slow").ainvoke({})

    async with chain(parent=parent).compile().stream_events({}, transformers=transformers) as run:
        assert stories(await collect(run.lifecycle)) == {
            "root": ["started", "completed"],
            "bad": ["started", "failed"],
            "slow": ["started", "cancelled"],
        }


async def test_a_handle_agrees_with_the_lifecycle_event(transformers):
    graph = chain(child=chain(a=done).compile()).compile()
    async with graph.stream_events({}, transformers=transformers) as run:
        child = await anext(aiter(run.subgraphs))
        statuses = [child.status async for e in run.lifecycle if e["event"] == "completed"]
    assert statuses == ["completed", "completed"]


async def test_a_message_fails_with_its_node(transformers):
    async def model(state):
        async with stream_message() as reply:
            await reply.text("Hel")
            raise ValueError("boom")

    async with chain(model=model).compile().stream_events({}, transformers=transformers) as run:
        [message] = await until_failure(run.messages)
        assert await until_failure(message.text) == ["Hel"]
    assert message.status == "failed"


async def test_an_interrupted_source(transformers):
    async def source():
        yield {"type": "values", "ns": (), "data": {"n": 1}, "interrupts": ("why?",)}

    async with project(source(), transformers) as run:
        assert stories(await collect(run.lifecycle)) == {"root": ["started", "interrupted"]}
        assert (await run.interrupted, await run.interrupts) == (True, ["why?"])


@pytest.mark.parametrize("way", ["abort", "cancel"])
async def test_a_stop_at_any_moment_ends_each_scope_once(transformers, way):
    class Busy(StreamTransformer):
        def init(self):
            self.endings = []
            return {"endings": self.endings}

        def process(self, event):
            self.schedule(anyio.lowlevel.checkpoint())

        async def afinalize(self):
            await self.afail(None)

        async def afail(self, err):
            self.endings.append(err)
            await anyio.lowlevel.checkpoint()

    async def stop_after(turns):
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        run.abort() if way == "abort" else group.cancel_scope.cancel()

    child = chain(a=done).compile()
    graph, statuses = chain(one=child, two=child).compile(), []
    while "completed" not in statuses:
        async with (
            anyio.create_task_group() as group,
            graph.stream_events({}, transformers=[*transformers, Busy]) as run,
        ):
            group.start_soon(stop_after, len(statuses))
            with suppress(RunAborted):
                await run.output
        statuses.append(run.status)
        handles = [run]
        with suppress(RunAborted):
            async for handle in run.subgraphs:
                handles.append(handle)
        assert stories(await collect(run.lifecycle)) == {
            handle.graph_name or "root": ["started", handle.status] for handle in handles
        }
        assert all(len(handle.extensions["endings"]) == 1 for handle in handles)
    assert set(statuses) == {"cancelled", "completed"}
