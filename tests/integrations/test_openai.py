import pytest
from model_server import chat_chunk, chat_reply, model_server
from openai import AsyncOpenAI
from support import chain, collect

from anabranch import MessagesState
from anabranch.integrations.openai import relay

pytestmark = pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected")


def ask(url):
    async def model(state):
        async with AsyncOpenAI(base_url=url, api_key="none") as client:
            stream = client.chat.completions.create(model="m", messages=[], stream=True)
            return {"messages": [await relay(stream)]}

    return chain(MessagesState, model=model).compile().stream_events({"messages": ["hi"]})


async def test_text_and_the_usage_after_the_finish_reason():
    with model_server(chat_reply("Hel", "lo")) as url:
        async with ask(url) as run:
            assert [token.text async for token in run.tokens] == ["Hel", "lo"]
            message = (await run.output)["messages"][-1]
            assert (message.text, message.finish_reason) == ("Hello", "stop")
            assert (await run.usage)["total_tokens"] == 7


async def test_tool_call_pieces_are_joined():
    first = {"index": 0, "id": "c1", "function": {"name": "add", "arguments": '{"a":'}}
    second = {"index": 0, "function": {"arguments": " 1}"}}
    events = [chat_chunk({"tool_calls": [piece]}) for piece in (first, second)]
    with model_server([*events, chat_chunk(finish_reason="tool_calls")]) as url:
        async with ask(url) as run:
            (message,) = await collect(run.messages)
            (call,) = await message.tool_calls
            assert (call["id"], call["name"], call["args"]) == ("c1", "add", {"a": 1})


async def test_a_stream_cut_short_fails():
    with model_server(chat_reply("Hel", "lo")[:2]) as url:
        async with ask(url) as run:
            with pytest.raises(ConnectionError, match="before its finish reason"):
                await run.output
