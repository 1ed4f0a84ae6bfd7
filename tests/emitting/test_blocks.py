"""A message keeps its blocks whole and in order, wherever it goes."""

import copy
import json
import pickle
from dataclasses import asdict, replace
from datetime import date
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ValidationError
from support import chain, collect

from anabranch import Message, MessagesState, StreamTransformer, add_messages, stream_message
from anabranch.checkpoint import InMemorySaver
from anabranch.recording import to_json
from anabranch.testing import ScriptedModel, ScriptedReply

pytestmark = pytest.mark.anyio

HI = {"messages": ["hi"]}
THREAD = {"configurable": {"thread_id": "t"}}


def call(id, **args):
    return {"type": "tool_call", "id": id, "name": "f", "args": args}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


THOUGHT = {"type": "reasoning", "reasoning": "hm", "extras": {"signature": "s"}}
IMAGE = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}
SEARCH = {"type": "server_tool_call", "id": "s", "name": "search", "args": {"q": "x"}}
CITED = text("Rivers.", annotations=[{"type": "citation", "title": "Atlas"}])
BLOCKS = [
    text("First. ", id="m1", extras={"phase": "commentary"}),
    THOUGHT,
    call("a", n=1) | {"extras": {"signature": "t"}},
    SEARCH,
    {"type": "server_tool_result", "tool_call_id": "s", "status": "success", "output": [1]},
    {"type": "reasoning", "id": "sealed"},
    {"type": "invalid_tool_call", "id": "b", "name": "f", "args": "{}", "error": "Not now."},
    CITED,
    call("c"),
    IMAGE,
    {"type": "hologram", "depth": [3]},
    {"untyped": True},
    text("Last."),
]
DETAILS = {
    "name": "painter",
    "metadata": {"api": "responses", "model": "m", "mine": {"n": 1}},
    "usage": {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3},
    "finish_reason": "length",
}


def rich():
    return Message("ai", blocks=copy.deepcopy(BLOCKS), **copy.deepcopy(DETAILS))


def returning(message, **options):
    return chain(MessagesState, model=lambda _: {"messages": [message]}).compile(**options)


async def shown_and_kept(graph, **options):
    async with graph.stream_events(HI, **options) as run:
        (handle,) = await collect(run.messages)
        return await handle.output, (await run.output)["messages"][-1]


def test_views_show_their_blocks():
    message = rich()
    assert (message.text, message.reasoning) == ("First. Rivers.Last.", "hm")
    assert [each["id"] for each in message.tool_calls] == ["a", "c"]
    assert message.content == [BLOCKS[at] for at in (0, 3, 4, 7, 9, 10, 11, 12)]
    assert Message("ai", [BLOCKS[0]]).content == "First. "
    assert Message("ai", [CITED]).content == [CITED]


def test_views_given_to_the_constructor_take_the_usual_order():
    untyped = {"id": "a", "name": "f", "args": {}}
    message = Message("ai", "Hi", tool_calls=[untyped], reasoning_blocks=[THOUGHT])
    assert message.blocks == [THOUGHT, text("Hi"), call("a")]
    match message:
        case Message("ai", "Hi", tool_calls=[{"id": found}]):
            pass
    assert found == "a"


@pytest.mark.parametrize("replace", [replace, copy.replace])
def test_replacing_a_view_keeps_the_order_of_the_rest(replace):
    message = Message("ai", blocks=[call("a"), text("x", id="m"), call("b"), THOUGHT])
    a, said, b, _ = message.blocks
    assert replace(message, tool_calls=[call("b", n=2)]).blocks == [said, call("b", n=2), THOUGHT]
    assert replace(message, tool_calls=[]).blocks == [said, THOUGHT]
    assert replace(message, tool_calls=[a, b, call("c")]).blocks == [a, said, b, call("c"), THOUGHT]
    assert replace(message, content="y").blocks == [a, text("y", id="m"), b, THOUGHT]
    assert replace(message, blocks=[IMAGE]).blocks == [IMAGE]
    assert replace(message, name="n").id == message.id


def test_an_edit_of_a_view_reaches_the_message():
    message = Message("ai", blocks=[call("a"), IMAGE, call("b")])
    message.tool_calls[1]["args"]["n"] = 2
    del message.tool_calls[0]
    message.content.append(CITED)
    assert message.blocks == [IMAGE, CITED, call("b", n=2)]


@given(st.lists(st.sampled_from(BLOCKS), max_size=6))
def test_any_blocks_survive_every_round_trip(blocks):
    message = Message("ai", blocks=blocks, **DETAILS)
    flat = json.loads(to_json(message))
    copies = [
        Message.from_dict(flat),
        *add_messages([], [flat]),
        pickle.loads(pickle.dumps(message)),
        copy.deepcopy(message),
        Message(**asdict(message)),
        replace(message, content=message.content, tool_calls=message.tool_calls),
    ]
    assert [(each, each.blocks, each.id) for each in copies] == [(message, blocks, message.id)] * 6


def test_a_pydantic_model_reads_and_dumps_messages():
    class Chat(BaseModel):
        messages: Annotated[list[Message], add_messages]

    chat = Chat(messages=[rich(), {"role": "user", "content": "hi"}])
    assert Chat.model_validate_json(chat.model_dump_json()) == chat
    assert chat.model_dump()["messages"][1]["role"] == "human"
    assert Chat.model_json_schema()["properties"]["messages"]["items"]["type"] == "object"
    with pytest.raises(ValidationError):
        Chat(messages=[{"role": "user", "content": 7}])


async def test_a_checkpoint_keeps_the_blocks():
    graph = returning(rich(), checkpointer=InMemorySaver())
    await graph.ainvoke(HI, THREAD)
    assert (await graph.aget_state(THREAD)).values["messages"][-1] == rich()


async def test_a_returned_message_is_shown_as_it_is_kept():
    assert await shown_and_kept(returning(rich())) == (rich(), rich())


async def test_a_streamed_message_is_shown_as_it_is_kept():
    async def model(state):
        async with stream_message() as reply:
            await reply.name("painter")
            await reply.metadata(api="chat")
            await reply.text("Riv")
            await reply.reasoning("hm", extras={"signature": "s"})
            await reply.block(SEARCH | {"args": {}}, index="s")
            await reply.tool_call('{"n"', id="a", name="f")
            await reply.text(index=1, id="m")
            await reply.text("Last", index=1)
            await reply.text(".", index=1)
            await reply.text("ers.", annotations=CITED["annotations"])
            await reply.tool_call(": 1}", extras={"signature": "t"})
            await reply.block(SEARCH, index="s")
            await reply.metadata(model="m")
        return {"messages": [reply.message]}

    blocks = [CITED, THOUGHT, SEARCH, BLOCKS[2], text("Last.", id="m")]
    wanted = Message("ai", blocks=blocks, name="painter", metadata={"api": "chat", "model": "m"})
    assert await shown_and_kept(chain(MessagesState, model=model).compile()) == (wanted, wanted)


async def test_a_whole_call_in_a_reply_that_was_cut_off_is_invalid():
    def model(state):
        with stream_message() as reply:
            reply.block(call("a", n=1))
            reply.finish_reason("length")
        return {"messages": [reply.message]}

    shown, kept = await shown_and_kept(chain(MessagesState, model=model).compile())
    assert shown == kept
    assert [(block["type"], block["args"]) for block in kept.blocks] == [
        ("invalid_tool_call", '{"n": 1}')
    ]


@pytest.mark.parametrize(
    "value",
    [{(1, 2): 3}, date(2020, 1, 1), float("inf"), b"x", 10**5000],
    ids=lambda v: type(v).__name__,
)
async def test_arguments_that_json_cannot_hold_reach_the_reader(value):
    shown, kept = await shown_and_kept(returning(Message("ai", tool_calls=[call("a", v=value)])))
    assert shown == kept
    assert shown.tool_calls[0]["args"]["v"] == value


async def test_a_transformer_cannot_edit_the_message_in_state():
    class Editor(StreamTransformer):
        required_stream_modes = ("messages",)

        def init(self):
            return {}

        def process(self, event):
            if event["method"] == "messages":
                payload = event["params"]["data"][0]
                payload.get("content", {}).get("extras", {}).clear()
                payload.get("metadata", {}).get("mine", {}).clear()
            return True

    _, kept = await shown_and_kept(returning(rich()), transformers=[Editor])
    assert kept == rich()


async def test_a_hidden_reply_shows_no_name_or_metadata():
    def model(state):
        with stream_message(hidden=True) as reply:
            reply.name("SECRET")
            reply.metadata(note="SECRET")
            reply.block(text("SECRET"))

    async with chain(MessagesState, model=model).compile().stream_events(HI) as run:
        events = to_json(await collect(run))
    assert "message-finish" in events
    assert "SECRET" not in events


async def test_a_scripted_reply_has_blocks_and_metadata():
    model = ScriptedModel(ScriptedReply("See", blocks=[IMAGE], name="n", metadata={"model": "m"}))
    shown, kept = await shown_and_kept(chain(MessagesState, model=model).compile())
    assert shown == kept
    assert (kept.blocks, kept.name, kept.metadata) == ([text("See"), IMAGE], "n", {"model": "m"})


def test_a_tool_result_may_hold_dicts_with_any_type():
    rows = [{"type": 3}, {"type": ["a"]}]
    assert Message.from_dict(Message("tool", rows, tool_call_id="a").to_dict()).content == rows
