"""`invoke` and `with` inside a node run on that node's loop, as subgraphs."""

import threading
from functools import partial

import anyio
import pytest
from support import chain, collect, parallel

from anabranch import RunAborted


def invoke(graph, state):
    return graph.invoke(state)


def stream(graph, state):
    with graph.stream_events(state) as run:
        return run.output


def in_own_thread(call, graph):
    async def node(state):
        return await anyio.to_thread.run_sync(call, graph, state)

    return node


either_way = pytest.mark.parametrize("call", [invoke, stream])
either_thread = pytest.mark.parametrize("make_node", [partial, in_own_thread])


@either_way
@either_thread
async def test_it_is_a_subgraph_on_the_same_loop(call, make_node):
    async def leaf(state, writer):
        await writer.send(threading.get_ident())
        return {"n": 1}

    graph = chain(outer=make_node(call, chain(leaf=leaf).compile())).compile()
    async with graph.stream_events({}) as run:
        (child,) = await collect(run.subgraphs)
        assert await collect(child.custom) == [threading.get_ident()]
        assert (await run.output)["n"] == 1


@either_way
async def test_a_failure_arrives_as_itself(call):
    inner = chain(leaf=lambda state: 1 / 0).compile()
    with pytest.raises(ZeroDivisionError):
        await chain(outer=partial(call, inner)).compile().ainvoke({})


@either_way
@either_thread
async def test_leaving_cancels_it(call, make_node):
    unwound = []

    async def leaf(state, writer):
        try:
            writer("here")
            await anyio.sleep_forever()
        finally:
            unwound.append(True)

    graph = chain(outer=make_node(call, chain(leaf=leaf).compile())).compile()
    async with graph.stream_events({}) as run:
        child = await anext(aiter(run.subgraphs))
        assert await anext(aiter(child.custom)) == "here"
    assert (unwound, child.status, run.status) == ([True], "cancelled", "cancelled")


@either_way
async def test_a_call_made_after_the_cancellation_raises(call):
    async def leaf(state):
        await anyio.sleep_forever()

    def outer(state):
        anyio.from_thread.run_sync(scope.cancel)
        for _ in range(3):
            anyio.from_thread.run_sync(int)  # lets the loop finish delivering it
        with pytest.raises(RunAborted) as caught:
            call(chain(leaf=leaf).compile(), state)
        errors.append(caught.value)

    errors = []
    with anyio.CancelScope() as scope:
        await chain(outer=outer).compile().ainvoke({})
    assert len(errors) == 1


@either_way
async def test_blocking_the_loop_is_refused(call):
    async def outer(state):
        call(chain(leaf=lambda state: None).compile(), state)

    with pytest.raises(RuntimeError, match="ainvoke"):
        await chain(outer=outer).compile().ainvoke({})


@either_way
async def test_deep_nesting_does_not_starve(call):
    graph = chain(leaf=lambda state: {"n": 1}).compile()
    for _ in range(45):  # anyio's default limiter has 40 threads
        graph = chain(outer=partial(call, graph)).compile()
    assert (await graph.ainvoke({}))["n"] == 1


async def test_a_full_pool_of_nodes_can_all_nest():
    inner = chain(leaf=lambda state: {"log": [1]}).compile()
    barrier = threading.Barrier(128, timeout=30)

    def outer(state):
        barrier.wait()
        return inner.invoke({})

    graph = parallel(**{f"n{i}": outer for i in range(128)}).compile()
    assert (await graph.ainvoke({}))["log"] == [1] * 128
