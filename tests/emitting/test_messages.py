"""`stream_message()`, and what `run.messages`, `run.tokens` and `run.usage` make of it."""

import anyio
import pytest
from support import chain, collect, parallel

from anabranch import Message, MessagesState, RetryPolicy, RunAborted, StateGraph, stream_message


def async_node(write, **options):
    async def node(state):
        async with stream_message(**options) as reply:
            write(reply)
            return {"messages": [reply.message]}

    return node


def plain_node(write, **options):
    def node(state):
        with stream_message(**options) as reply:
            write(reply)
        return {"messages": [reply.message]}

    return node


either_node = pytest.mark.parametrize("make_node", [async_node, plain_node])


def chat(**nodes):
    return chain(MessagesState, **nodes).compile()


def hello(reply):
    reply.text("Hel")
    reply.text("")
    reply.text("lo")
    reply.usage(1, 2, input_token_details={"cache_read": 1})


async def read_until(error, stream):
    items = []
    with pytest.raises(error):
        async for item in stream:
            items.append(item)
    return items


@either_node
async def test_a_whole_reply(make_node):
    def write(reply):
        reply.reasoning("hm")
        reply.reasoning("m", signature="s")
        hello(reply)
        reply.tool_call('{"a"', id="c", name="f")
        reply.tool_call(": 1}")
        reply.finish_reason("tool_calls", "tool_call")

    async with chat(model=make_node(write, id="m")).stream_events({"messages": []}) as run:
        (message,) = await collect(run.messages)
        assert (message.message_id, message.node, message.namespace) == ("m", "model", [])
        assert await collect(message.text) == await collect(message.text) == ["Hel", "lo"]
        assert (await message.text, await message.reasoning) == ("Hello", "hmm")
        chunks = [(c["id"], c["name"], c["args"]) for c in await collect(message.tool_calls)]
        assert chunks == [("c", "f", '{"a"'), ("c", "f", ": 1}")]
        assert [call["args"] for call in await message.tool_calls] == [{"a": 1}]
        output = await message.output
        assert (await run.output)["messages"] == [output]
        assert output.reasoning_blocks[0]["signature"] == "s"
        assert output.normalized_finish_reason == "tool_call"
        assert await message.usage == await run.usage == output.usage
        assert output.usage["total_tokens"] == 3


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (
            [("{", "1", "f", 0), ("{", "2", "g", 1), ('"a":1}', None, None, 0), ("}", "2", "", 1)],
            [("f", {"a": 1}), ("g", {})],
        ),
        ([("{}", "1", "f", 0), ("{}", "2", "g", 0)], [("f", {}), ("g", {})]),
        ([({"a": 1}, None, "f", None), ("", None, "g", None)], [("f", {"a": 1}), ("g", {})]),
        ([("{", None, None, 0), ("}", "1", "f", 0)], [("f", {})]),
        ([("{", "1", "f", 0), ("[]", "2", "g", 1)], [("f", "{"), ("g", "[]")]),
    ],
    ids=["interleaved", "one index", "no ids", "late name", "invalid"],
)
async def test_tool_call_chunks(pieces, expected):
    def write(reply):
        for args, id, name, index in pieces:
            reply.tool_call(args, id=id, name=name, index=index)

    async with chat(model=async_node(write)).stream_events({"messages": []}) as run:
        (message,) = await collect(run.messages)
        output = await message
        assert (await run.output)["messages"] == [output]
    calls = output.tool_calls + output.invalid_tool_calls
    assert [(call["name"], call["args"]) for call in calls] == expected
    assert len({call["id"] for call in calls} - {None}) == len(calls)


async def test_a_hidden_reply_shows_nothing_but_counts():
    def node(state):
        with stream_message(hidden=True) as reply:
            hello(reply)
        return {"log": [reply.message.text]}

    async with chain(node=node).compile().stream_events({}) as run:
        assert await collect(run.messages) == await collect(run.tokens) == []
        logged = [event for event in await collect(run) if event["method"] == "messages"]
        assert logged and "Hel" not in repr(logged)
        assert (await run.usage)["total_tokens"] == 3
        assert (await run.output)["log"] == ["Hello"]


async def test_tokens_and_usage_cover_every_depth_and_messages_one():
    graph = chat(top=async_node(hello, id="a"), child=chat(deep=plain_node(hello, id="b")))
    async with graph.stream_events({"messages": []}) as run:
        tokens = [(*token[:3], len(token.namespace)) for token in await collect(run.tokens)]
        assert tokens == [
            (text, *origin)
            for origin in [("a", "top", 0), ("b", "deep", 1)]
            for text in ["Hel", "lo"]
        ]
        (child,) = await collect(run.subgraphs)
        assert [message.message_id for message in await collect(run.messages)] == ["a"]
        assert [message.message_id for message in await collect(child.messages)] == ["b"]
        assert (await child.usage)["total_tokens"] == 3
        usage = await run.usage
        assert (usage["total_tokens"], usage["input_token_details"]) == (6, {"cache_read": 2})


WHOLE = Message(
    "ai",
    "Hello",
    reasoning_blocks=[{"type": "reasoning", "reasoning": "hm", "index": 0}],
    tool_calls=[{"type": "tool_call", "id": "c", "name": "f", "args": {"a": 1}}],
    usage={"input_tokens": 1, "output_tokens": 2, "total_tokens": 3, "cost": 5},
)


@pytest.mark.parametrize(
    "node",
    [
        async_node(hello),
        plain_node(hello),
        plain_node(hello, hidden=True),
        lambda state: {"messages": [("user", "not a reply"), WHOLE]},
    ],
    ids=["async", "plain", "hidden", "whole"],
)
async def test_a_returned_reply_appears_and_counts_once(node):
    graph = chat(model=node, echo=lambda state: state)
    async with graph.stream_events({"messages": [("ai", "history")]}) as run:
        (message,) = await collect(run.messages)
        shown, kept = await message, (await run.output)["messages"][-1]
        assert shown == kept
        assert "".join(token.text for token in await collect(run.tokens)) == "Hello"
        assert (await run.usage)["total_tokens"] == 3


@either_node
async def test_a_failed_attempt_is_a_failed_message_and_the_retry_a_new_one(make_node):
    errors = [ConnectionError("lost")]

    def write(reply):
        hello(reply)
        if errors:
            raise errors.pop()

    builder = StateGraph(MessagesState).add_edge("__start__", "model")
    builder.add_node(
        "model", make_node(write), retry_policy=RetryPolicy(initial_interval=0, jitter=False)
    )
    async with builder.compile().stream_events({"messages": []}) as run:
        first, second = await collect(run.messages)
        assert await collect(first.text) == ["Hel", "lo"]
        with pytest.raises(ConnectionError):
            await first.text
        assert (first.status, second.status) == ("failed", "completed")
        assert (await run.output)["messages"] == [await second]
        assert (await run.usage)["total_tokens"] == 6


async def stalls(state):
    async with stream_message() as reply:
        await reply.text("x")
        await anyio.sleep_forever()


def babbles(state):
    with stream_message() as reply:
        while True:
            reply.text("x")


@pytest.mark.parametrize("node", [stalls, babbles])
@pytest.mark.parametrize("reason", [RunAborted, ValueError])
async def test_a_cancelled_message_gives_its_text_then_the_reason(node, reason):
    go = anyio.Event()

    async def sibling(state):
        await go.wait()
        raise ValueError("boom")

    async with parallel(node=node, sibling=sibling).compile().stream_events({}) as run:
        message = await anext(aiter(run.messages))
        await anext(aiter(message.text))
        run.abort() if reason is RunAborted else go.set()
        assert set(await read_until(reason, message.text)) == {"x"}
        with pytest.raises(reason):
            await run.output
    assert message.status == "cancelled"


async def test_misuse():
    async def node(state):
        async with stream_message() as reply:
            with pytest.raises(TypeError, match="takes a str, not NoneType"):
                reply.text(None)
        with pytest.raises(RuntimeError, match="inside `async with"):
            reply.text("late")
        with pytest.raises(RuntimeError, match="entered once"), reply:
            pass
        return {"n": 1}

    assert (await chain(node=node).compile().ainvoke({}))["n"] == 1
