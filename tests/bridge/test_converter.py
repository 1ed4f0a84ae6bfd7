import asyncio

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from support import collect

from anabranch import MessageWriter, RunAborted, SourceError, project, redact
from anabranch.integrations.langchain import MessageConverter

MODEL = {"langgraph_node": "n", "langgraph_checkpoint_ns": "n:t1", "ls_model_type": "chat"}
USAGE = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}


def chunk(content="", id="m", **fields):
    return AIMessageChunk(content, id=id, **fields)


def last(id="m"):
    return chunk(id=id, chunk_position="last")


def piece(index, args, id=None, name=None):
    return chunk(tool_call_chunks=[{"index": index, "args": args, "id": id, "name": name}])


async def handles(events, **options):
    async def parts():
        for data in events:
            yield {"type": "messages", "ns": (), "data": data}

    async with project(parts(), **options) as run:
        return await collect(run.messages)


async def convert(*messages, **options):
    converter = MessageConverter()
    events = [data for message in messages for data in converter.feed((), message, MODEL)]
    assert converter.end_all() == []
    return [await handle for handle in await handles(events, **options)]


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


async def test_usage_adds_up_even_after_the_finish_reason():
    counted = chunk(usage_metadata={**USAGE, "input_token_details": {"cache_read": 1}})
    stop = chunk(response_metadata={"finish_reason": "stop"})
    [message] = await convert(counted, stop, counted, last())
    doubled = {key: 2 * count for key, count in USAGE.items()}
    assert message.usage == {**doubled, "input_token_details": {"cache_read": 2}}
    assert message.finish_reason == "stop"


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
        (lambda c: c.end_task("t1", None), "failed", SourceError),
        (lambda c: c.end_task("t1", KeyError()), "failed", KeyError),
        (lambda c: c.end_task("t1", asyncio.CancelledError()), "cancelled", RunAborted),
        (lambda c: c.end_all(None), "failed", SourceError),
        (lambda c: c.end_all(KeyError()), "cancelled", KeyError),
    ],
)
async def test_a_leftover_ends_once_and_truthfully(end, status, raised):
    converter = MessageConverter()
    events = converter.feed((), chunk("a"), MODEL)
    assert converter.end_task("another", None) == []
    events += [data for _, data in end(converter)]
    assert converter.end_all(None) == []
    [handle] = await handles(events)
    assert handle.status == status
    with pytest.raises(raised):
        await handle


def test_a_chunk_that_a_node_returns_is_finished_with_its_task():
    converter = MessageConverter()
    converter.feed(("s:0",), chunk("a"), {"langgraph_checkpoint_ns": "s:0|n:t1"})
    namespace, (payload, metadata) = converter.end_task("t1", None)[-1]
    assert (namespace, payload["event"], metadata["task_id"]) == (("s:0",), "message-finish", "t1")


def test_a_writer_takes_nothing_after_its_end():
    writer = MessageWriter()
    writer.finish()
    with pytest.raises(RuntimeError, match="has ended"):
        writer.text("late")
    assert [payload["event"] for payload, _ in writer.take()] == ["message-start", "message-finish"]
