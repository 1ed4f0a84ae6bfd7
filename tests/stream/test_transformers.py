"""The transformer contract."""

import anyio
import pytest
from support import chain, collect

from anabranch import (
    RunAborted,
    StreamChannel,
    StreamTransformer,
    TasksTransformer,
    get_stream_writer,
)


async def speak(state):
    for word in "ab":
        get_stream_writer()(word)
    return {"n": 1}


FLAT = chain(speak=speak).compile()
NESTED = chain(speak=speak, child=FLAT).compile()


class Quiet(StreamTransformer):
    def init(self):
        return {}

    def process(self, event):
        return True


class Echo(Quiet):
    routed_methods = ("custom",)
    key, name = "echo", None

    def init(self):
        self.out = StreamChannel(self.name)
        return {self.key: self.out}

    def process(self, event):
        self.out.push(event["params"]["data"])
        return True


class Awaiting(Quiet):
    async def aprocess(self, event):
        await anyio.lowlevel.checkpoint()
        return self.process(event)


def variant(*bases, **members):
    return type("Variant", bases, members)


@pytest.fixture(params=[(), (Awaiting,)], ids=["process", "aprocess"])
def lane(request):
    return request.param


async def logged(run, method):
    return [event["params"]["data"] async for event in run if event["method"] == method]


BAD = [
    (variant(Quiet, init=lambda self: []), TypeError, r"Variant.init\(\).*list"),
    (variant(Echo, key="values"), ValueError, "Variant.*'values'.*ValuesTransformer"),
    (variant(Echo), ValueError, "Variant.*'echo'.*Echo"),
    (variant(Echo, key="output", _native=True), ValueError, "Variant.*'output'.*the run"),
    (variant(Quiet, required_stream_modes=("nope",)), ValueError, "Variant.*'nope'"),
    (variant(Quiet, process=Awaiting.aprocess), TypeError, "Variant.process.*aprocess"),
    (variant(StreamTransformer), TypeError, "abstract.*init"),
    (lambda scope: 3, TypeError, "returned int"),
    (Quiet(), TypeError, "instance of Quiet"),
    (3, TypeError, "classes or factories"),
]


@pytest.mark.parametrize(("factory", "kind", "text"), BAD)
async def test_a_bad_transformer_is_refused_on_entry(factory, kind, text):
    with pytest.raises(kind, match=text):
        async with FLAT.stream_events({}, transformers=[Echo, factory]):
            pytest.fail("entered")


async def test_one_instance_cannot_serve_two_scopes():
    shared = Quiet()
    async with NESTED.stream_events({}, transformers=[lambda scope: shared]) as run:
        with pytest.raises(TypeError, match="already in use"):
            await run.output


async def test_an_init_error_in_a_subgraph_is_the_only_error(lane):
    class HalfBuilt(*lane, Quiet):
        def init(self):
            if self.scope:
                raise KeyError("init")
            self.seen = []
            return {}

        def process(self, event):
            self.seen.append(event)

        def fail(self, err):
            self.seen.clear()

    async with NESTED.stream_events({}, transformers=[HalfBuilt]) as run:
        with pytest.raises(KeyError, match="init"):
            await run.output


async def test_process_must_be_written():
    lazy = variant(StreamTransformer, init=lambda self: {})
    async with FLAT.stream_events({}, transformers=[lazy]) as run:
        with pytest.raises(NotImplementedError, match="Variant must override"):
            await run.output


@pytest.mark.parametrize(("depth", "expected"), [(None, "abab"), (0, "ab"), (1, "abab")])
async def test_routing(lane, depth, expected):
    echo = variant(*lane, Echo, routed_depth=depth)
    async with NESTED.stream_events({}, transformers=[echo]) as run:
        assert "".join(await collect(run.extensions["echo"])) == expected


async def test_by_default_a_transformer_sees_the_whole_raw_log(lane):
    def process(self, event):
        self.out.push((event["method"], event["params"]))

    spy = variant(*lane, Echo, routed_methods=None, process=process)
    async with NESTED.stream_events({}, transformers=[spy]) as run:
        log = await collect(run)
        seen = await collect(run.extensions["echo"])
    assert [(m, p["data"]) for m, p in seen] == [(e["method"], e["params"]["data"]) for e in log]
    assert [event["seq"] for event in log] == list(range(1, len(log) + 1))


async def test_false_hides_an_event_from_the_raw_log_alone(lane):
    hide = variant(*lane, Quiet, process=lambda self, event: event["params"]["data"] != "a")
    async with FLAT.stream_events({}, transformers=[hide, Echo]) as run:
        assert await logged(run, "custom") == ["b"]
        assert await collect(run.custom) == await collect(run.extensions["echo"]) == ["a", "b"]


async def test_only_later_transformers_see_an_injected_event(lane):
    emitters = []

    class Shout(*lane, Quiet):
        routed_methods = ("custom",)

        def on_register(self, emitter):
            emitters.append(emitter)

        def process(self, event):
            emitters[0].emit("custom", event["params"]["data"].upper())

    graph = chain(speak=speak).compile(stream_transformers=[Echo])
    async with graph.stream_events({}, transformers=[Shout, variant(Echo, key="late")]) as run:
        assert await logged(run, "custom") == await collect(run.extensions["late"]) == [*"AaBb"]
        assert await collect(run.custom) == await collect(run.extensions["echo"]) == ["a", "b"]
    with pytest.raises(RuntimeError, match="only while its run lasts"):
        emitters[0].emit("custom", "too late")
    with pytest.raises(RuntimeError, match="only while its run lasts"):
        emitters[0].schedule(anyio.sleep(0), "log")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("end", [None, ValueError, RunAborted])
async def test_exactly_one_ending_in_each_scope(lane, is_async, end):
    endings = []

    class Plain(*lane, Echo):
        def finalize(self):
            self.fail(None)

        def fail(self, err):
            endings.append((len(self.scope), err and type(err)))
            self.out.push("last")

    class Async(Plain):
        async def afinalize(self):
            await self.afail(None)

        async def afail(self, err):
            await anyio.lowlevel.checkpoint()
            self.fail(err)

    async def node(state):
        if end is RunAborted:
            run.abort()
            await anyio.sleep_forever()
        if end is ValueError:
            raise ValueError

    graph = chain(child=chain(node=node).compile()).compile()
    async with graph.stream_events({}, transformers=[Async if is_async else Plain]) as run:
        assert await run.extensions["echo"].receive() == "last"
        with pytest.raises(end or anyio.EndOfStream):
            await run.extensions["echo"].receive()
    assert endings == [(1, end), (0, end)]


@pytest.mark.parametrize("hook", ["finalize", "afinalize"])
async def test_an_ending_that_raises_fails_the_run(lane, hook):
    failed = []

    def finalize(self):
        raise KeyError("ending")

    async def afinalize(self):
        finalize(self)

    first = variant(*lane, Quiet, **{hook: {"finalize": finalize, "afinalize": afinalize}[hook]})
    second = variant(Quiet, fail=lambda self, err: failed.append(type(err)))
    async with FLAT.stream_events({}, transformers=[first, second]) as run:
        with pytest.raises(KeyError, match="ending"):
            await run.output
    assert (run.status, failed) == ("failed", [KeyError])


async def test_required_modes_reach_the_source():
    modes = []

    class Filter(Quiet):
        before_builtins = True
        required_stream_modes = ("custom",)

        def process(self, event):
            modes.append(event["method"])

    graph = chain(speak=speak).compile(stream_transformers=[Filter])
    async with graph.stream({}, stream_mode="updates") as chunks:
        assert await collect(chunks) == [{"speak": {"n": 1}}]
    assert modes.count("custom") == 2


async def test_native_keys_are_attributes():
    native = variant(Echo, key="mine", _native=True)
    async with FLAT.stream_events({}, transformers=[Echo, native, TasksTransformer]) as run:
        assert run.mine is run.extensions["mine"]
        assert [task["name"] async for task in run.tasks] == ["speak", "speak"]
        with pytest.raises(AttributeError, match=r"'echo'.*run\.extensions"):
            _ = run.echo


@pytest.mark.parametrize(("native", "method"), [(False, "custom:said"), (True, "said")])
async def test_a_named_channel_enters_the_raw_log(lane, native, method):
    named = variant(*lane, Echo, name="said", _native=native, routed_depth=0)
    async with NESTED.stream_events({}, transformers=[named]) as run:
        said = [event["params"] async for event in run if event["method"] == method]
    assert [(len(p["namespace"]), p["data"]) for p in said] == [
        (depth, word) for depth in (0, 1) for word in "ab"
    ]


@pytest.mark.parametrize("scheduled", [False, True])
async def test_channels_made_later_end_with_the_run(lane, scheduled):
    class Handles(*lane, Echo):
        def process(self, event):
            word = event["params"]["data"]
            self.schedule(self.later(word)) if scheduled else self.make(word)

        async def later(self, word):
            self.make(word)

        def make(self, word):
            handle = StreamChannel()
            handle.push(word)
            self.out.push(handle)

    async with FLAT.stream_events({}, transformers=[Handles]) as run:
        words = [await collect(handle) async for handle in run.extensions["echo"]]
    assert sorted(words) == [["a"], ["b"]]
