"""Reading a run from sync code."""

from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from support import chain

from anabranch import (
    Limits,
    RunAborted,
    StreamChannel,
    StreamTransformer,
    TasksTransformer,
    get_stream_writer,
    stream_message,
)


def talk(state):
    get_stream_writer()("note")
    with stream_message(id="m") as reply:
        reply.reasoning("hm")
        reply.text("Hel")
        reply.text("lo")
        reply.tool_call('{"a": 1}', id="c", name="f")
        reply.usage(1, 2)
    return {"n": 1}


def flood(count, error=None):
    async def node(state, writer):
        for i in range(count):
            await writer.send(i)
        if error:
            raise error

    return chain(node=node).compile()


def test_every_projection():
    graph = chain(talk=talk).compile()
    with graph.stream_events({"n": 0}, transformers=[TasksTransformer]) as run:
        (message,) = run.messages
        assert (list(message.text), str(message.text)) == (["Hel", "lo"], "Hello")
        assert message.reasoning.get() == "hm"
        assert message.tool_calls.get() == message.output.tool_calls
        assert message.output.tool_calls[0]["args"] == {"a": 1}
        assert (message.message_id, message.node, message.status) == ("m", "talk", "completed")
        assert [value["n"] for value in run.values] == [0, 1]
        assert list(run.updates) == [{"talk": {"n": 1}}]
        assert list(run.extensions["custom"]) == ["note"]
        assert [token.text for token in run.tokens] == ["Hel", "lo"]
        assert [item["event"] for item in run.lifecycle] == ["started", "completed"]
        assert [task["name"] for task in run.tasks] == ["talk", "talk"]
        seqs = [event["seq"] for event in run]
        assert seqs == list(range(1, len(seqs) + 1)) != []
        assert (run.interrupted, run.interrupts) == (False, [])
        assert run.usage == message.usage
    assert run.output == graph.invoke({"n": 0})
    assert run.usage["total_tokens"] == 3


def test_handles_are_sync_however_they_are_read():
    graph = chain(talk=talk, child=chain(talk=talk).compile()).compile()
    with graph.stream_events({}) as run:
        items = list(run.interleave("subgraphs", "messages", "custom"))
        assert [name for name, _ in items] == ["custom", "messages", "subgraphs"]
        child = items[2][1]
        ((message,),) = child.messages.batches()
        assert message.output.text == items[1][1].output.text == "Hello"
        assert (child.output["n"], child.status) == (1, "completed")


@pytest.mark.parametrize("threads", [1, 3])
def test_every_tee_branch_gets_every_item_then_the_error(threads):
    error = ValueError("boom")

    def read(branch):
        items = []
        with pytest.raises(ValueError) as caught:
            items.extend(branch)
        return items, caught.value

    with flood(3000, error).stream_events({}) as run, ThreadPoolExecutor(threads) as pool:
        assert list(pool.map(read, run.custom.tee(3))) == [(list(range(3000)), error)] * 3


def test_batches():
    with flood(3000).stream_events({}) as run:
        batches = list(run.custom.batches())
    assert [item for batch in batches for item in batch] == list(range(3000))
    assert all(batches) and len(batches) < 3000


def test_stream_chunks():
    with chain(talk=talk).compile().stream({}, stream_mode=["custom", "updates"]) as chunks:
        assert list(chunks) == [("custom", "note"), ("updates", {"talk": {"n": 1}})]


@pytest.mark.parametrize("abort", [False, True])
def test_an_early_exit_stops_the_run(abort):
    with flood(10**9).stream_events({}, limits=Limits(read_ahead=8)) as run:
        reader = iter(run.custom)
        assert next(reader) == 0
        if abort:
            run.abort()
    assert run.status == "cancelled"
    with pytest.raises(RunAborted):
        list(reader)
    with pytest.raises(RunAborted):
        _ = run.output


def test_an_unseen_failure_is_raised_on_leaving():
    with pytest.raises(ValueError, match="boom"):  # noqa: SIM117
        with flood(1, ValueError("boom")).stream_events({}) as run:
            assert next(iter(run.custom)) == 0


def test_the_blocks_own_exception_arrives_as_itself_after_the_node_has_unwound():
    unwound = []

    async def node(state, writer):
        try:
            writer(0)
            await anyio.sleep_forever()
        finally:
            unwound.append(True)

    with pytest.raises(KeyError), chain(node=node).compile().stream_events({}) as run:
        raise KeyError(next(iter(run.custom)))
    assert unwound


class Doubles(StreamTransformer):
    def init(self):
        self.channel = StreamChannel()
        return {"doubles": self.channel}

    def process(self, event):
        if event["method"] == "custom":
            self.channel.push(event["params"]["data"] * 2)
        return True


async def aprocess(self, event):
    await anyio.lowlevel.checkpoint()
    return self.process(event)


async def hook(self, *args):
    pass


ASYNC_MEMBERS = [
    {"aprocess": aprocess},
    {"afinalize": hook},
    {"afail": hook},
    {"requires_async": True},
]


@pytest.mark.parametrize("members", [{}, *ASYNC_MEMBERS])
def test_a_marked_transformer_is_readable(members):
    marked = type("Marked", (Doubles,), {"supports_sync": True, **members})
    with flood(3).stream_events({}, transformers=[marked]) as run:
        assert list(run.extensions["doubles"]) == [0, 2, 4]


@pytest.mark.parametrize("members", ASYNC_MEMBERS)
def test_an_unmarked_async_transformer_is_refused_on_entry(members):
    ran = []
    unmarked = type("Unmarked", (Doubles,), members)
    context = chain(node=ran.append).compile().stream_events({}, transformers=[unmarked])
    with pytest.raises(RuntimeError, match=r"Unmarked.*supports_sync"):
        context.__enter__()
    assert not ran


@pytest.mark.parametrize(
    "open_reader",
    [
        lambda run: run.extensions["doubles"],
        lambda run: run.extensions["doubles"].tee(2)[0],
        lambda run: run.extensions["doubles"].batches(),
        lambda run: run.interleave("doubles", "values"),
    ],
)
def test_an_unmarked_transformer_runs_but_is_not_readable(open_reader):
    with flood(3).stream_events({}, transformers=[Doubles]) as run:
        with pytest.raises(RuntimeError, match="supports_sync = True"):
            list(open_reader(run))
        assert list(run.custom) == [0, 1, 2]
