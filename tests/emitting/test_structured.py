"""A reply's JSON, citations and files, read from its handle and from the finished message."""

import json
from datetime import date

import anyio
import pytest
from pydantic import BaseModel, ValidationError
from support import chain

from anabranch import Message, MessagesState, StructuredOutputError, redact, stream_message

CITED = [{"type": "citation", "title": title} for title in "AB"]
IMAGE = {"type": "image", "url": "https://example.com/a.png"}


class Trip(BaseModel, strict=True):
    city: str
    day: date


TRIP = Trip(city="Tromsø", day=date(2030, 1, 2))
JSON = TRIP.model_dump_json()


def writing(write, **options):
    async def model(state):
        async with stream_message() as reply:
            await write(reply)
        return {"messages": [reply.message]}

    return chain(MessagesState, model=model).compile().stream_events({"messages": []}, **options)


async def after_a_remark(reply):
    for letter in "Let me [think].":
        await reply.text(letter)
    for letter in f" {JSON}":
        await reply.text(letter, index=1)


async def among_calls(reply):
    await reply.tool_call(id="b", index=1)
    await reply.tool_call(JSON[:3], index=1)
    await reply.tool_call('{"x":', id="a", name="other", index=0)
    await reply.tool_call(name="book", index=1)
    for letter in JSON[3:]:
        await reply.tool_call(letter, index=1)
    await reply.tool_call("1}", index=0)
    await reply.tool_call('{"city": "Oslo"}', id="c", name="book", index=2)


forms = pytest.mark.parametrize(
    ("write", "tool"), [(after_a_remark, None), (among_calls, "book"), (among_calls, "b")]
)


@forms
async def test_json_grows_and_is_then_validated(write, tool):
    async with writing(write) as run:
        message = await anext(run.messages)
        seen = [partial async for partial in message.partials(tool=tool)]
        assert seen[:3] == [{}, {"city": ""}, {"city": "T"}]
        assert seen[-1] == json.loads(JSON) == (await message).partial(tool=tool)
        assert await message.parse(Trip, tool=tool) == TRIP
        assert [partial async for partial in message.partials(tool=tool)] == seen


@forms
def test_in_a_sync_run(write, tool):
    with writing(write) as run:
        (message,) = run.messages
        assert list(message.partials(tool=tool))[-1] == json.loads(JSON)
        assert message.parse(Trip, tool=tool) == TRIP


async def test_each_item_arrives_before_the_reply_goes_on():
    steps = [anyio.Event() for _ in range(3)]

    async def write(reply):
        await reply.text('{"city": "Tr')
        await steps[0].wait()
        await reply.text(annotations=CITED[:1])
        await steps[1].wait()
        await reply.block({"type": "image"}, index=0)
        await reply.block(IMAGE, index=0)
        await steps[2].wait()
        await reply.text(annotations=[*CITED, {"type": "other"}])

    async with writing(write) as run:
        message = await anext(run.messages)
        views = message.partials(), message.citations, message.files
        for view, item, step in zip(views, [{"city": "Tr"}, CITED[0], IMAGE], steps, strict=True):
            assert await anext(view) == item
            step.set()
        assert [[item async for item in view] for view in views] == [[], [CITED[1]], []]


def test_a_long_reply_is_parsed_less_often_as_it_grows():
    async def write(reply):
        await reply.text('["')
        for _ in range(10_000):
            await reply.text("x" * 20)
        await reply.text('"]')

    with writing(write) as run:
        sizes = [
            len(partial[0]) for message in run.messages for partial in message.partials() if partial
        ]
    assert sizes[-1] == 200_000
    assert sum(sizes) < 70 * sizes[-1]


def test_partials_are_redacted():
    with writing(after_a_remark, transformers=[redact("Troms.")]) as run:
        cities = {each.get("city") for message in run.messages for each in message.partials()}
    assert cities == {None, "", "[REDACTED]"}


@pytest.mark.parametrize(
    ("reason", "words"),
    [("length", "token limit"), ("refusal", "refused"), ("cut_short", "stopped")],
)
async def test_a_reply_that_ended_badly_is_an_error_even_if_it_fits(reason, words):
    async def write(reply):
        await reply.text(JSON)
        await reply.finish_reason(reason)

    async with writing(write) as run:
        message = await anext(run.messages)
        with pytest.raises(StructuredOutputError, match=words):
            await message.parse(Trip)
        assert await message.text == JSON


def test_other_errors_name_their_cause():
    with pytest.raises(StructuredOutputError, match="day") as caught:
        Message("ai", '{"city": "Oslo"}').parse(Trip)
    assert isinstance(caught.value.__cause__, ValidationError)
    broken = Message(
        "ai", invalid_tool_calls=[{"id": "c", "name": "f", "args": '{"a": 1', "error": "Half."}]
    )
    for tool, words in [(None, "no text"), ("g", "no call of 'g'"), ("f", "Half")]:
        with pytest.raises(StructuredOutputError, match=words):
            broken.parse(Trip, tool=tool)
    assert (broken.partial(tool="f"), broken.partial(), broken.partial(tool="g")) == (
        {"a": 1},
        None,
        None,
    )
    assert Message("ai", f"[{JSON}]").parse(list[Trip]) == [TRIP]
