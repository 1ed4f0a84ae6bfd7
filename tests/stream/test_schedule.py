"""`schedule()`: a transformer's tasks live as long as its scope."""

import asyncio

import anyio
import pytest
from support import chain, collect

from anabranch import RunAborted, StreamChannel, StreamTransformer


async def done(state):
    return {"n": 1}


async def forever(state=None):
    await anyio.sleep_forever()


async def explode(transformer):
    raise KeyError("task")


def start(job, node=done, **options):
    """A run whose transformer schedules `job(transformer)` as the run starts."""

    class Scheduler(StreamTransformer):
        routed_methods = ("lifecycle",)

        def init(self):
            self.out, self.story = StreamChannel(), []
            return {"out": self.out, "self": self}

        def process(self, event):
            if event["params"]["data"]["event"] == "started":
                self.handle = self.schedule(job(self), **options)

        def finalize(self):
            self.story.append("finalize")

        def fail(self, err):
            self.story.append("fail")

    return chain(a=node, b=node).compile().stream_events({}, transformers=[Scheduler])


async def test_a_task_is_joined_before_the_end_and_delays_no_item():
    go_on = anyio.Event()

    async def job(transformer):
        await go_on.wait()
        transformer.out.push("late")
        transformer.story.append("task")
        return 42

    async with start(job) as run:
        assert [list(await run.updates.receive()) for _ in "ab"] == [["a"], ["b"]]
        await anyio.wait_all_tasks_blocked()
        assert run.status == "started"
        go_on.set()
        assert await collect(run.extensions["out"]) == ["late"]
    transformer = run.extensions["self"]
    assert (transformer.story, await transformer.handle) == (["task", "finalize"], 42)


@pytest.mark.parametrize("end", [ValueError, RunAborted])
async def test_a_task_is_cancelled_before_fail(end):
    async def job(transformer):
        try:
            await forever()
        finally:
            transformer.story.append("task")

    async def node(state):
        if end is ValueError:
            raise ValueError
        run.abort()

    async with start(job, node) as run:
        with pytest.raises(end):
            await run.output
    assert run.extensions["self"].story == ["task", "fail"]


async def test_by_default_an_error_is_logged(caplog):
    async with start(explode) as run:
        assert (await run.output)["n"] == 1
    [record] = caplog.records
    assert "Scheduler" in record.getMessage()
    assert record.exc_info[0] is KeyError


async def test_raise_fails_the_run_at_once():
    async with start(explode, forever, on_error="raise") as run:
        with pytest.raises(KeyError, match="task"):
            await run.output
    assert (run.status, run.extensions["self"].story) == ("failed", ["fail"])


async def test_raise_fails_a_run_whose_graph_has_finished():
    async def job(transformer):
        await anyio.wait_all_tasks_blocked()
        await explode(transformer)

    async with start(job, on_error="raise") as run:
        with pytest.raises(KeyError, match="task"):
            await run.output


async def test_cancelling_a_handle_leaves_the_run_alone():
    async with start(forever, on_error="raise") as run:
        await run.updates.receive()
        run.extensions["self"].handle.cancel()
        assert (await run.output)["n"] == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_awaiting_a_cancelled_future_leaves_the_run_alone(anyio_backend):
    async def job(transformer):
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    async with start(job) as run:
        assert (await run.output)["n"] == 1


async def test_a_task_may_schedule_another():
    async def second(transformer):
        await anyio.wait_all_tasks_blocked()
        transformer.out.push("second")

    async def first(transformer):
        await anyio.wait_all_tasks_blocked()
        transformer.schedule(second(transformer))

    async with start(first) as run:
        assert await collect(run.extensions["out"]) == ["second"]


async def test_misuse():
    async with start(forever, on_error="ignore") as run:
        with pytest.raises(ValueError, match="'log' or 'raise', not 'ignore'"):
            await run.output
    with pytest.raises(RuntimeError, match="only while its run lasts"):
        run.extensions["self"].schedule(forever())
