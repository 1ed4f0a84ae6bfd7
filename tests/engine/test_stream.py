"""The chunks of `graph.stream()`."""

import pytest
from support import chain, collect

from anabranch import get_stream_writer, stream_message


async def inside(state):
    get_stream_writer()("deep")
    return {"n": 1}


async def after(state):
    get_stream_writer()("top")
    return {"n": 2}


GRAPH = chain(child=chain(inside=inside).compile(), after=after).compile()
EVENTS = [
    ((), "values", {"n": 0, "log": []}),
    (("child",), "values", {"n": 0, "log": []}),
    (("child",), "custom", "deep"),
    (("child",), "updates", {"inside": {"n": 1}}),
    (("child",), "values", {"n": 1, "log": []}),
    ((), "updates", {"child": {"n": 1}}),
    ((), "values", {"n": 1, "log": []}),
    ((), "custom", "top"),
    ((), "updates", {"after": {"n": 2}}),
    ((), "values", {"n": 2, "log": []}),
]


class Path(tuple):
    """Equal to a namespace with these nodes, whatever its task ids."""

    def __eq__(self, other):
        return type(other) is tuple and [s.partition(":")[0] for s in other] == list(self)


def expected(stream_mode, subgraphs, version):
    several = isinstance(stream_mode, list)
    for path, mode, data in EVENTS:
        if mode not in (stream_mode if several else [stream_mode]) or (path and not subgraphs):
            continue
        if version == "v2":
            extra = {"interrupts": ()} if mode == "values" else {}
            yield {"type": mode, "ns": Path(path), "data": data, **extra}
        elif subgraphs:
            yield (Path(path), mode, data) if several else (Path(path), data)
        else:
            yield (mode, data) if several else data


@pytest.fixture(params=["v1", "v2"])
def version(request):
    return request.param


@pytest.fixture(params=["values", "updates", "custom", ["custom"], ["updates", "values", "custom"]])
def options(request, version):
    return {"stream_mode": request.param, "version": version}


@pytest.mark.parametrize("subgraphs", [False, True])
async def test_every_shape(options, subgraphs):
    async with GRAPH.stream({"n": 0}, subgraphs=subgraphs, **options) as chunks:
        assert await collect(chunks) == list(expected(subgraphs=subgraphs, **options))


@pytest.mark.parametrize("subgraphs", [False, True])
def test_every_shape_in_sync_code(options, subgraphs):
    with GRAPH.stream({"n": 0}, subgraphs=subgraphs, **options) as chunks:
        assert list(chunks) == list(expected(subgraphs=subgraphs, **options))


async def test_the_default_is_updates():
    async with chain(idle=lambda _: None, after=after).compile().stream({}) as chunks:
        assert await collect(chunks) == [{"idle": None}, {"after": {"n": 2}}]


async def test_messages_come_with_their_metadata():
    async def talk(state):
        async with stream_message() as reply:
            await reply.text("Hi")

    async with chain(talk=talk).compile().stream({}, stream_mode="messages") as chunks:
        events = [
            payload["event"] async for payload, metadata in chunks if "talk" in metadata.values()
        ]
    assert (events[0], events[-1]) == ("message-start", "message-finish")
    assert "content-block-delta" in events


async def test_tasks_start_and_end_before_an_error_arrives():
    graph = chain(after=after, broken=lambda _: 1 / 0).compile()
    async with graph.stream({"n": 0}, stream_mode="tasks") as chunks:
        start, end, _, failure = [await anext(chunks) for _ in range(4)]
        with pytest.raises(ZeroDivisionError):
            await anext(chunks)
    assert (start["name"], start["input"]) == ("after", {"n": 0, "log": []})
    assert (end["id"], end["result"], end["error"]) == (start["id"], {"n": 2}, None)
    assert (failure["name"], failure["error"]) == ("broken", "division by zero")
