"""LangGraph's `messages` parts, scripted, as the bridge turns them into replies."""

import asyncio
from contextlib import suppress

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph

from anabranch import MessageWriter, RunAborted, SourceError, redact
from anabranch.integrations.langgraph import from_langgraph

MODEL = {"langgraph_node": "n", "langgraph_checkpoint_ns": "n:t1", "ls_model_type": "chat"}
USAGE = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}


def chunk(content="", id="m", **fields):
    return AIMessageChunk(content, id=id, **fields)


def last(id="m"):
    return chunk(id=id, chunk_position="last")


def piece(index, args, id=None, name=None):
    return chunk(tool_call_chunks=[{"index": index, "args": args, "id": id, "name": name}])


def said(message, metadata=MODEL):
    return {"type": "messages", "ns": (), "data": (message, metadata)}


def task_end(id="t1", error=None):
    data = {"id": id, "name": "n", "result": {}, "error": error, "interrupts": []}
    return {"type": "tasks", "ns": (), "data": data}


async def handles(*script, **options):
    async def astream(*args, **kwargs):
        for step in script:
            if isinstance(step, Exception):
                raise step
            yield step

    graph = StateGraph(MessagesState).add_node("n", lambda _: None).add_edge(START, "n").compile()
    graph.astream = astream
    found = []
    with suppress(KeyError):
        async with from_langgraph(graph).stream_events({}, **options) as run:
            async for handle in run.messages:
                found.append(handle)
    return found


async def convert(*messages, **options):
    return [await handle for handle in await handles(*map(said, messages), **options)]


async def test_two_calls_in_one_node_stay_apart():
    got = await convert(chunk("a"), chunk("x", "o"), chunk("b"), last("o"), last())
    assert [(message.id, message.text) for message in got] == [("m", "ab"), ("o", "x")]


async def test_a_reply_that_its_provider_names_late_is_one_reply():
    got = await convert(chunk("a", "lc_run--1"), chunk("b"), last())
    assert [message.text for message in got] == ["ab"]


async def test_redact_matches_across_the_sources_text_blocks():
    texts = {0: "my sec", "lc_txt_1": "re", None: "t!"}
    chunks = [chunk([{"type": "text", "text": t, "index": i}]) for i, t in texts.items()]
    [message] = await convert(*chunks, last(), transformers=[redact("secret")])
    assert message.text == "my [REDACTED]!"


async def test_interleaved_calls_are_joined_and_parsed_at_the_end():
    pieces = piece(0, '{"a"', "c0", "f"), piece(1, '{"b":', "c1", "g"), piece(0, ": 1}")
    [message] = await convert(*pieces, last())
    assert message.tool_calls == [{"type": "tool_call", "id": "c0", "name": "f", "args": {"a": 1}}]
    assert [(call["id"], call["args"]) for call in message.invalid_tool_calls] == [("c1", '{"b":')]


@pytest.mark.parametrize("input_again", [0, 5], ids=["increment", "running total"])
async def test_usage_is_whole_even_after_the_finish_reason(input_again):
    def counted(given, made):
        usage = {"input_tokens": given, "output_tokens": made, "total_tokens": given + made}
        return chunk(usage_metadata=usage)

    stop = chunk(response_metadata={"finish_reason": "stop"})
    later = counted(input_again, 3 if input_again else 2)
    [message] = await convert(counted(5, 1), stop, later, last())
    assert message.usage == {"input_tokens": 5, "output_tokens": 3, "total_tokens": 8}
    assert message.finish_reason == "stop"


async def test_blocks_of_every_kind_are_streamed_in_order():
    image = {"type": "image", "url": "https://example.com/a.png"}
    search = {"type": "server_tool_call_chunk", "index": 1}
    contents = [
        {"type": "text", "text": "a", "index": 0},
        search | {"id": "s", "name": "search", "args": '{"q"'},
        search | {"args": ": 1}"},
        image,
        {"type": "text", "text": "b", "index": 2},
    ]
    [message] = await convert(*(chunk([block]) for block in contents), last())
    call = {"type": "server_tool_call", "id": "s", "name": "search", "args": {"q": 1}}
    assert message.blocks == [
        {"type": "text", "text": "a"},
        call,
        image,
        {"type": "text", "text": "b"},
    ]


async def test_of_whole_messages_only_replies_are_expanded():
    calls = [{"id": id, "name": "f", "args": {}} for id in ("c0", "c1")]
    thought = {"reasoning_content": "Hm."}
    whole = AIMessage("Hi", tool_calls=calls, usage_metadata=USAGE, additional_kwargs=thought)
    [message] = await convert(HumanMessage("x"), whole, ToolMessage("y", tool_call_id="c0"))
    assert (message.text, message.reasoning, message.usage) == ("Hi", "Hm.", USAGE)
    assert [call["id"] for call in message.tool_calls] == ["c0", "c1"]


@pytest.mark.parametrize(
    ("end", "status", "raised"),
    [
        (task_end(), "failed", SourceError),
        (task_end(error=KeyError()), "failed", KeyError),
        (task_end(error=asyncio.CancelledError()), "cancelled", RunAborted),
        (task_end("another", OSError()), "failed", SourceError),
        (KeyError(), "cancelled", KeyError),
    ],
)
async def test_a_leftover_ends_once_and_truthfully(end, status, raised):
    [handle] = await handles(said(chunk("a")), end)
    assert handle.status == status
    with pytest.raises(raised):
        await handle


async def test_a_chunk_that_a_node_returns_is_finished_with_its_task():
    returned = said(chunk("a"), {"langgraph_checkpoint_ns": "n:t1"})
    [handle] = await handles(returned, task_end(), KeyError())
    assert (handle.status, (await handle).text) == ("completed", "a")


def test_a_writer_takes_nothing_after_its_end():
    writer = MessageWriter()
    writer.finish()
    with pytest.raises(RuntimeError, match="has ended"):
        writer.text("late")
    assert [payload["event"] for payload, _ in writer.take()] == ["message-start", "message-finish"]
