"""`before_builtins`: a filter upstream of every projection, at every depth."""

import anyio
import pytest
from support import chain, collect

from anabranch import StreamTransformer, get_stream_writer, stream_message


class Filter(StreamTransformer):
    before_builtins = True

    def init(self):
        return {}

    def on_register(self, emitter):
        self.emitter = emitter

    def process(self, event):
        return True


class AwaitingFilter(Filter):
    async def aprocess(self, event):
        await anyio.lowlevel.checkpoint()
        return self.process(event)


@pytest.fixture(params=[Filter, AwaitingFilter])
def base(request):
    return request.param


async def speak(state):
    for piece in ("one t", "wo three f", "our"):
        get_stream_writer()(piece)
    async with stream_message() as reply:
        await reply.text("hi")
    return {"n": 1}


def nested(depth, node=speak):
    graph = chain(node=node).compile()
    for _ in range(depth):
        graph = chain(child=graph).compile()
    return graph


async def descend(run, depth):
    for _ in range(depth):
        run = await anext(aiter(run.subgraphs))
    return run


@pytest.mark.parametrize("depth", [0, 2])
async def test_hold_back_split_and_flush(base, depth):
    class Words(base):
        routed_methods = ("custom",)
        held = ""

        def process(self, event):
            *words, self.held = (self.held + event["params"]["data"]).split(" ")
            for word in words:
                self.emitter.emit("custom", word)
            return False

        def finalize(self):
            if self.held:
                self.emitter.emit("custom", self.held)

    class Shout(base):
        routed_methods = ("custom",)

        def process(self, event):
            event["params"]["data"] = event["params"]["data"].upper()

    words = ["ONE", "TWO", "THREE", "FOUR"]
    async with nested(depth).stream_events({}, transformers=[Words, Shout]) as run:
        assert await collect((await descend(run, depth)).custom) == words
        logged = [event["params"] async for event in run if event["method"] == "custom"]
    assert [(len(p["namespace"]), p["data"]) for p in logged] == [(depth, w) for w in words]


@pytest.mark.parametrize("depth", [0, 2])
async def test_each_event_is_rewritten_once(base, depth):
    class Mark(base):
        def process(self, event):
            params = event["params"]
            assert tuple(params["namespace"]) == self.scope
            if event["method"] == "values":
                params["data"]["n"] += 10
            elif event["method"] == "messages" and "delta" in params["data"][0]:
                params["data"][0]["delta"] = {"type": "text-delta", "text": "hi!"}

    async with nested(depth).stream_events({"n": 0}, transformers=[Mark]) as run:
        assert [token.text async for token in run.tokens] == ["hi!"]
        assert [state["n"] async for state in run.values] == [10, 11]
        assert (await run.output)["n"] == (await (await descend(run, depth)).output)["n"] == 11


async def test_dropping_everything_leaves_the_lifecycle_whole(base):
    class Vandal(base):
        def process(self, event):
            if event["method"] == "lifecycle":
                self.emitter.push(event)
                event["params"]["data"].clear()
                event["params"]["namespace"].append("elsewhere")
            return False

    async with nested(1).stream_events({}, transformers=[Vandal]) as run:
        assert [event["method"] async for event in run] == ["lifecycle"] * 4
        assert [e["event"] async for e in run.lifecycle] == ["started"] * 2 + ["completed"] * 2
        [child] = await collect(run.subgraphs)
        assert (child.status, await collect(child.custom)) == ("completed", [])
        assert await run.output is None


async def test_a_filter_that_raises_lets_nothing_more_through(base):
    class Broken(base):
        routed_methods = ("custom",)

        def process(self, event):
            if "three" in event["params"]["data"]:
                raise KeyError("filter")

    async with nested(0).stream_events({}, transformers=[Broken]) as run:
        assert await run.custom.receive() == "one t"
        with pytest.raises(KeyError, match="filter"):
            await run.custom.receive()


async def test_a_filter_rewrites_error_text(base):
    class Censor(base):
        routed_methods = ("lifecycle",)

        def process(self, event):
            if "error" in event["params"]["data"]:
                event["params"]["data"]["error"] = "censored"

    async def fail(state):
        raise ValueError("secret")

    async with nested(1, fail).stream_events({}, transformers=[Censor]) as run:
        child = await descend(run, 1)
        with pytest.raises(ValueError, match="secret"):
            await run.output
    assert child.error == run.error == "censored"


async def test_a_graph_that_writes_nothing_keeps_its_output(base):
    graph = chain(a=lambda state: None).compile()
    async with graph.stream_events({}, transformers=[base]) as run:
        assert await run.output == await graph.ainvoke({})


def test_a_message_that_a_filter_passed_on_is_readable_on_a_sync_run():
    class Resend(Filter):
        def process(self, event):
            self.emitter.push(event)
            return False

    with nested(0).stream_events({}, transformers=[Resend]) as run:
        assert [list(message.text) for message in run.messages] == [["hi"]]
