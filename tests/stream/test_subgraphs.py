"""Subgraph handles: each is a run with a mini-mux of its own."""

import anyio
from support import chain, collect, parallel

from anabranch import StreamChannel, StreamTransformer, get_stream_writer, stream_message


def say(word):
    async def node(state):
        get_stream_writer()(word)
        async with stream_message() as reply:
            await reply.text(word)
            await reply.usage(1, 2)
        return {"log": [word]}

    return node


class Heard(StreamTransformer):
    _native = True
    routed_methods = ("custom",)

    def init(self):
        self.heard = StreamChannel()
        return {"heard": self.heard}

    def process(self, event):
        self.heard.push(event["params"]["data"])
        return True


def three_levels(**options):
    inner = chain(a=say("inner")).compile(name="named")
    middle = chain(a=say("middle"), down=inner).compile(**options)
    return chain(a=say("top"), child=middle).compile()


async def levels(run):
    [child] = await collect(run.subgraphs)
    [grandchild] = await collect(child.subgraphs)
    return run, child, grandchild


async def test_each_handle_has_its_own_scope():
    async with three_levels().stream_events({}) as run:
        _, child, grandchild = handles = await levels(run)
        assert [await collect(h.custom) for h in handles] == [["top"], ["middle"], ["inner"]]
        assert [len(await collect(h.tokens)) for h in handles] == [3, 2, 1]
        assert [(await h.usage)["total_tokens"] for h in handles] == [9, 6, 3]
        assert [len(await collect(h.lifecycle)) for h in handles] == [6, 4, 2]
        assert {len(event["params"]["namespace"]) async for event in child} == {1, 2}
    assert (child.graph_name, grandchild.graph_name, child.cause) == ("child", "named", None)
    assert [segment.split(":")[0] for segment in grandchild.path] == ["child", "down"]
    assert grandchild.path[:1] == child.path


async def test_transformers_are_built_per_scope_and_see_all_below():
    async with three_levels().stream_events({}, transformers=[Heard]) as run:
        heard = [await collect(handle.heard) for handle in await levels(run)]
    assert heard == [["top", "middle", "inner"], ["middle", "inner"], ["inner"]]


async def test_a_transformer_compiled_into_a_subgraph_applies_from_there_down():
    class Awaiting(Heard):
        async def aprocess(self, event):
            await anyio.lowlevel.checkpoint()
            return self.process(event)

    async with three_levels(stream_transformers=[Awaiting]).stream_events({}) as run:
        _, *below = await levels(run)
        assert [await collect(h.heard) for h in below] == [["middle", "inner"], ["inner"]]
    assert "heard" not in run.extensions


async def test_parallel_handles_are_read_one_after_another():
    graph = parallel(**{word: chain(a=say(word)).compile() for word in "xyz"}).compile()
    async with graph.stream_events({}) as run:
        read = {child.graph_name: await collect(child.custom) async for child in run.subgraphs}
    assert read == {word: [word] for word in "xyz"}


async def test_each_call_inside_a_node_is_a_subgraph():
    async def caller(state):
        for word in "xy":
            await chain(a=say(word)).compile().ainvoke({})

    async with chain(caller=caller).compile().stream_events({}) as run:
        first, second = await collect(run.subgraphs)
        assert [await first.output, await second.output] == [{"log": ["x"]}, {"log": ["y"]}]
    assert first.path != second.path


async def test_a_childs_scheduled_work_does_not_hold_up_its_parent():
    go_on = anyio.Event()

    class Slow(Heard):
        def process(self, event):
            self.schedule(go_on.wait())

    async def release(state):
        go_on.set()

    graph = chain(child=chain(a=say("x")).compile(stream_transformers=[Slow]), release=release)
    async with graph.compile().stream_events({}) as run:
        assert [child.status for child in await collect(run.subgraphs)] == ["completed"]
