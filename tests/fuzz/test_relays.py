"""A provider's stream, cut anywhere or damaged, through the real SDKs' responses."""

import json
from contextlib import suppress
from itertools import pairwise

import anthropic as anthropic_sdk
import httpx2
import openai as openai_sdk
import pytest
from anyio.lowlevel import checkpoint
from fuzz.mutations import TIME_CAP, byte_edits, corrupted, edited, edits, search
from hypothesis import strategies as st
from integrations.test_formats import CALLING
from model_server import chat_call, chat_chunk
from support import chain

from anabranch import CheckpointError, Message, MessagesState, SourceError
from anabranch.checkpoint import InMemorySaver
from anabranch.integrations import anthropic, openai

pytestmark = [TIME_CAP, pytest.mark.filterwarnings("ignore:Async generator .* was garbage")]

APIS = st.sampled_from(sorted(CALLING))
REQUESTS = openai.chat_request, openai.responses_request, anthropic.messages_request
REFUSALS = (
    *(SourceError, CheckpointError, ValueError, ConnectionError),
    *(openai_sdk.OpenAIError, anthropic_sdk.AnthropicError),
)
THREAD = {"configurable": {"thread_id": "t"}}


def body_of(events):
    return b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events)


def text_of(message):
    """Unlike the blocks themselves, it is equal where they hold a NaN."""
    return json.dumps(message.blocks, sort_keys=True)


def check_it_can_go_on(history):
    for request in REQUESTS:
        try:
            json.dumps(request([*history, "Go on"]))
        except Exception as error:  # so that it is not taken for a refusal of the stream
            raise AssertionError(f"{request.__name__} cannot send this thread") from error


async def reply_to(api, chunks):
    """The reply, once readers, the state and the store have been seen to agree on it."""

    async def body():
        for chunk in chunks:
            if chunk is None:
                await checkpoint()
            else:
                yield chunk

    response = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body())
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda _: response))
    where = {"base_url": "http://127.0.0.1", "api_key": "none", "http_client": http}

    async def model(state):
        asked = {"model": "m", "stream": True}
        if api == "anthropic":
            messages = anthropic_sdk.AsyncAnthropic(**where).messages
            reply = anthropic.relay(messages.create(messages=[], max_tokens=9, **asked))
        elif api == "chat":
            chat = openai_sdk.AsyncOpenAI(**where).chat.completions
            reply = openai.relay(chat.create(messages=[], **asked))
        else:
            reply = openai.relay(openai_sdk.AsyncOpenAI(**where).responses.create(**asked))
        return {"messages": [await reply]}

    graph = chain(MessagesState, model=model).compile(InMemorySaver())
    try:
        async with http, graph.stream_events({"messages": ["Hi"]}, THREAD) as run:
            [streamed] = [await message.output async for message in run.messages]
            reply = (await run.output)["messages"][-1]
    finally:
        history = (await graph.aget_state(THREAD)).values["messages"]
        check_it_can_go_on(history)
    copies = streamed, history[-1], Message.from_dict(reply.to_dict())
    assert {*map(text_of, copies)} == {text_of(reply)}
    return reply


def test_any_cuts_and_waits_give_the_same_reply():
    async def cut(api, end, places, waits):
        body = body_of(CALLING[api]).replace(b"\n", end)
        edges = sorted({0, len(body), *(place % len(body) for place in places)})
        chunks = []
        for at, (start, stop) in enumerate(pairwise(edges)):
            chunks += [body[start:stop], None][: 1 + (waits >> at & 1)]
        assert await reply_to(api, chunks) == await reply_to(api, [body_of(CALLING[api])])

    ends, places = st.sampled_from([b"\n", b"\r", b"\r\n"]), st.lists(st.integers(0, 9999))
    search(cut, APIS, ends, places, st.integers(0), cases=40)


async def survives(api, body):
    with suppress(*REFUSALS):
        await reply_to(api, [body])


@pytest.mark.parametrize(
    "event",
    [
        chat_call(name={"x": 1}),
        chat_call(id=7),
        chat_chunk(usage={"prompt_tokens": "7"}),
        {"choices": 1},
    ],
)
async def test_a_malformed_event_is_named_and_spoils_no_thread(event):
    with pytest.raises(SourceError, match="The model sent a malformed event"):
        await reply_to("chat", [body_of([chat_chunk({"content": "Hi"}), event])])


def test_damaged_events():
    async def damaged_events(api, edits):
        await survives(api, body_of(edited(CALLING[api], edits)))

    search(damaged_events, APIS, edits(), cases=100)


def test_damaged_bytes():
    async def damaged_bytes(api, edits):
        await survives(api, corrupted(body_of(CALLING[api]), edits))

    search(damaged_bytes, APIS, byte_edits, cases=60)
