"""Promise 7: errors arrive as themselves."""

import asyncio

import anyio
import pytest
from support import chain, collect, parallel

from anabranch import StreamTransformer, get_stream_writer


class Fatal(BaseException):
    pass


def failing(error, depth=0):
    async def node(state):
        for item in range(3):
            get_stream_writer()(item)
        raise error

    graph = chain(node=node).compile()
    for _ in range(depth):
        graph = parallel(child=graph, idle=idle).compile()
    return graph


async def idle(state):
    await anyio.sleep_forever()


async def items_before(error, stream):
    items = []
    with pytest.raises(type(error)) as caught:
        async for item in stream:
            items.append(item)
    assert caught.value is error
    return items


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize("kind", [ValueError, Fatal, lambda m: ExceptionGroup(m, [KeyError()])])
async def test_every_projection_gets_the_original(depth, kind):
    error = kind("boom")
    async with failing(error, depth).stream_events({}) as run:
        for stream in (*run.extensions.values(), run):
            await items_before(error, stream)
        with pytest.raises(type(error)) as caught:
            await run.output
    assert caught.value is error


async def test_every_tee_branch_gets_its_items_and_the_error():
    error = ValueError("boom")
    async with failing(error).stream_events({}) as run:
        for branch in run.custom.tee(3):
            assert await items_before(error, branch) == [0, 1, 2]


def test_every_sync_tee_branch_gets_its_items_and_the_error():
    error = ValueError("boom")
    with failing(error).stream_events({}) as run:
        for branch in run.custom.tee(3):
            assert [next(branch) for _ in range(3)] == [0, 1, 2]
            with pytest.raises(ValueError) as caught:
                next(branch)
            assert caught.value is error


async def test_a_failure_that_nobody_saw_is_raised_on_leaving():
    error = ValueError("boom")
    with pytest.raises(ValueError) as caught:
        async with failing(error).stream_events({}) as run:
            await anext(aiter(run.custom))
    assert caught.value is error


async def test_the_callers_own_exception_is_not_wrapped():
    mine = KeyError("mine")
    with pytest.raises(KeyError) as caught:
        async with parallel(a=idle, b=idle).compile().stream_events({"n": 1}) as run:
            await anext(aiter(run.values))
            raise mine
    assert caught.value is mine


async def test_the_callers_exception_and_an_unseen_failure_are_both_raised():
    error, mine = ValueError("boom"), KeyError("mine")
    with pytest.raises(ExceptionGroup) as caught:
        async with failing(error).stream_events({}) as run:
            await anext(aiter(run.custom))
            raise mine
    assert set(caught.value.exceptions) == {error, mine}


def failing_cleanup(error):
    async def node(state):
        try:
            get_stream_writer()("running")
            await anyio.sleep_forever()
        finally:
            raise error

    return node


@pytest.mark.parametrize("cancel", [False, True])
async def test_an_error_in_cleanup_is_raised_on_leaving(cancel):
    error = ValueError("boom")
    with pytest.raises(ValueError) as caught, anyio.CancelScope() as outer:
        async with chain(a=failing_cleanup(error)).compile().stream_events({}) as run:
            await anext(aiter(run.custom))
            if cancel:
                outer.cancel()
                await anyio.sleep_forever()
    assert caught.value is error


async def test_several_failures_stay_a_group():
    first, second = ValueError("first"), KeyError("second")

    async def fail(state):
        await anyio.wait_all_tasks_blocked()
        raise first

    async with parallel(a=fail, b=failing_cleanup(second)).compile().stream_events({}) as run:
        with pytest.raises(ExceptionGroup) as caught:
            await collect(run.values)
    assert set(caught.value.exceptions) == {first, second}


@pytest.mark.parametrize("kind", [ValueError, Fatal])
@pytest.mark.parametrize("hook", ["process", "aprocess", "schedule"])
async def test_a_transformer_that_raises_cancels_the_running_node(hook, kind):
    error, stopped = kind("boom"), []

    async def node(state):
        try:
            get_stream_writer()("now")
            await anyio.sleep_forever()
        except anyio.get_cancelled_exc_class():
            stopped.append(True)
            raise

    async def explode(*args):
        raise error

    class Broken(StreamTransformer):
        routed_methods = ("custom",)

        def init(self):
            return {}

        def process(self, event):
            if hook == "process":
                raise error
            self.schedule(explode(), on_error="raise")

    if hook == "aprocess":
        Broken.aprocess = explode
    async with chain(node=node).compile().stream_events({}, transformers=[Broken]) as run:
        assert await items_before(error, run.custom) == ["now"]
        assert (stopped, run.status) == ([True], "failed")


async def test_no_error_is_listed_twice():
    first, second = ValueError("init"), KeyError("cleanup")

    def refuse(scope):
        raise first

    async def call(state):
        await anyio.wait_all_tasks_blocked()
        await chain(a=idle).compile(stream_transformers=[refuse]).ainvoke({})

    async with parallel(a=call, b=failing_cleanup(second)).compile().stream_events({}) as run:
        with pytest.raises(ExceptionGroup) as caught:
            await run.output
    assert set(caught.value.exceptions) == {first, second}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("fault", ["node", "caller", None])
async def test_only_an_unseen_failure_displaces_a_native_cancellation_while_leaving(fault):
    error, host = ValueError("boom"), asyncio.current_task()

    async def node(state):
        try:
            get_stream_writer()("now")
            await anyio.sleep_forever()
        finally:
            host.cancel()
            if fault == "node":
                raise error

    with pytest.raises(ValueError if fault == "node" else asyncio.CancelledError):
        async with chain(node=node).compile().stream_events({}) as run:
            await run.custom.receive()
            if fault == "caller":
                raise error
    host.uncancel()
    assert run.status == ("failed" if fault == "node" else "cancelled")


@pytest.mark.parametrize("name", ["Cancelled", "CancelledError"])
async def test_an_exception_is_no_cancellation_for_its_name(name):
    error, mine = ValueError("boom"), type(name, (Exception,), {})()
    with pytest.raises(ExceptionGroup) as caught:
        async with failing(error).stream_events({}) as run:
            await anext(aiter(run.custom))
            raise mine
    assert set(caught.value.exceptions) == {error, mine}
