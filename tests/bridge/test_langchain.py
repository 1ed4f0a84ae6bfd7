"""Real LangChain chat models in our own nodes."""

import anyio
import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.output_parsers import StrOutputParser
from model_server import (
    Hold,
    anthropic_block,
    anthropic_message,
    anthropic_reply,
    anthropic_thinking,
    chat_call,
    chat_chunk,
    chat_reply,
    event,
    langchain_model,
    model_server,
    response_item,
    responses_reply,
)
from support import chain, collect

from anabranch import Message, MessagesState, ToolNode
from anabranch.integrations.langchain import relay, relay_sync, to_langchain

REPLIES = {"chat": chat_reply, "responses": responses_reply, "anthropic": anthropic_reply}
HELLO = {"messages": ["Hello"]}


@pytest.fixture(params=["async on asyncio", "plain on asyncio", "plain on trio"])
def way(request):
    return request.param


@pytest.fixture
def anyio_backend(way):
    return way.split()[-1]


@pytest.fixture
def node(way):
    def make(model, **options):
        async def call(state):
            stream = model.astream(to_langchain(state["messages"]))
            return {"messages": [await relay(stream, **options)]}

        def plain_call(state):
            stream = model.stream(to_langchain(state["messages"]))
            return {"messages": [relay_sync(stream, **options)]}

        return call if way.startswith("async") else plain_call

    return make


def graph(**nodes):
    return chain(MessagesState, **nodes).compile()


@pytest.mark.parametrize("api", REPLIES)
@pytest.mark.parametrize("hidden", [False, True])
async def test_a_model_streams_and_returns_our_message(node, api, hidden):
    with model_server(REPLIES[api]("Hel", "lo")) as url:
        model = node(langchain_model(api, url), hidden=hidden)
        async with graph(model=model).stream_events(HELLO) as run:
            tokens = [token.text async for token in run.tokens]
            message = (await run.output)["messages"][-1]
            assert (await run.usage)["output_tokens"] == 2
    assert tokens == (["Hello"] if hidden else ["Hel", "lo"])  # the node returned it
    assert (type(message), message.text) == (Message, "Hello")
    assert message.normalized_finish_reason == "stop"


async def test_calls_and_results_go_back_in_the_next_turn(node):
    def double(n: int):
        return 2 * n

    calls = [chat_call('{"n"', "c1", "double"), chat_call(": 2}"), chat_chunk({}, "tool_calls")]
    requests = []
    with model_server([chat_reply()[0], *calls], chat_reply("4"), requests=requests) as url:
        model = node(langchain_model("chat", url))
        await graph(ask=model, tools=ToolNode([double]), answer=model).ainvoke(HELLO)
    _, asked, result = requests[1]["messages"]
    assert asked["tool_calls"][0]["function"] == {"name": "double", "arguments": '{"n": 2}'}
    assert result == {"role": "tool", "tool_call_id": "c1", "content": "4"}


REDACTED = event("redacted_thinking", data="opaque")
SIGNED = event("thinking", thinking="Let me think.", signature="sig")


@pytest.mark.parametrize(
    ("reply", "blocks"),
    [
        (anthropic_thinking("Hi"), [SIGNED, event("text", text="Hi")]),
        (
            anthropic_message(
                [*anthropic_block(0, REDACTED), *anthropic_thinking("Hi")[6:-2]], output_tokens=1
            ),
            [REDACTED, event("text", text="Hi")],
        ),
    ],
)
async def test_reasoning_goes_back_to_its_provider(node, reply, blocks):
    requests = []
    with model_server(reply, requests=requests) as url:
        model = node(langchain_model("anthropic", url, thinking={"type": "adaptive"}))
        await graph(a=model, b=lambda _: {"messages": ["More"]}, c=model).ainvoke(HELLO)
    assert requests[1]["messages"][1]["content"] == blocks


async def test_encrypted_reasoning_goes_back_to_responses(node):
    place = {"item_id": "rs_1", "output_index": 1, "summary_index": 0}
    part = event("summary_text", text="Hm.")
    item = {"id": "rs_1", "encrypted_content": "opaque"}
    created, *answer = responses_reply("Hi")
    thought = [
        response_item("added", 1, "reasoning", id="rs_1", summary=[]),
        event("response.reasoning_summary_part.added", part={**part, "text": ""}, **place),
        event("response.reasoning_summary_text.delta", delta="Hm.", **place),
        response_item("done", 1, "reasoning", summary=[part], **item),
    ]
    requests = []
    with model_server([created, *thought, *answer], requests=requests) as url:
        model = node(langchain_model("responses", url))
        await graph(a=model, b=model).ainvoke(HELLO)
    sent = [turn for turn in requests[1]["input"] if turn.get("type") == "reasoning"]
    assert sent == [event("reasoning", summary=[part], **item)]


async def test_server_tools_and_citations_go_back_to_their_provider_alone(node):
    source = {"cited_text": "High.", "url": "https://example.com", "title": "Tides"}
    cited = event("web_search_result_location", encrypted_index="i", **source)
    search = event("server_tool_use", id="s1", name="web_search", input={})
    page = event("web_search_result", url="u", title="Tides", encrypted_content="e")
    found = event("web_search_tool_result", tool_use_id="s1", content=[page])
    pieces = [event("input_json_delta", partial_json=piece) for piece in ('{"q"', ": 1}")]
    start, high = event("text", text=""), event("text_delta", text="High")
    reply = anthropic_message(
        [
            *anthropic_block(0, start, event("text_delta", text="Looking.")),
            *anthropic_block(1, search, *pieces),
            *anthropic_block(2, found),
            *anthropic_block(3, start, event("citations_delta", citation=cited), high),
            *anthropic_block(4, start, event("text_delta", text=", it says.")),
        ],
        output_tokens=1,
    )
    requests = []
    with model_server(reply, requests=requests) as url:
        model = node(langchain_model("anthropic", url, thinking={"type": "adaptive"}))
        more = graph(a=model, b=lambda _: {"messages": ["More"]}, c=model)
        chat = (await more.ainvoke(HELLO))["messages"]
    assert chat[1].text == "Looking.\n\nHigh, it says."
    looking, searched, result, claim, _ = requests[1]["messages"][1]["content"]
    assert (looking["text"], searched) == ("Looking.", search | {"input": {"q": 1}})
    assert (result["content"][0]["url"], claim["citations"]) == ("u", [cited])
    assert to_langchain(chat, provider="openai")[1].content == chat[1].text


async def test_a_running_total_of_usage_is_not_summed(node):
    def counted(word, made):
        usage = {"prompt_tokens": 5, "completion_tokens": made, "total_tokens": 5 + made}
        return chat_chunk({"role": "assistant", "content": word}) | {"usage": usage}

    with model_server([counted("a", 1), counted("b", 2), chat_chunk({}, "stop")]) as url:
        state = await graph(m=node(langchain_model("chat", url))).ainvoke(HELLO)
    assert state["messages"][-1].usage == {"input_tokens": 5, "output_tokens": 2, "total_tokens": 7}


async def test_chat_openai_does_not_pass_on_a_streamed_refusal(node):
    """The manual says so. When this fails, it can stop."""
    with model_server([chat_chunk({"role": "assistant", "refusal": "No."}, "stop")]) as url:
        reply = (await graph(m=node(langchain_model("chat", url))).ainvoke(HELLO))["messages"][-1]
    assert (reply.text, reply.normalized_finish_reason) == ("", "stop")


async def test_a_failed_request_fails_the_message_with_the_models_error(node):
    with model_server(500) as url:
        async with graph(m=node(langchain_model("chat", url))).stream_events(HELLO) as run:
            message = await anext(run.messages)
            with pytest.raises(Exception, match="500") as caught:
                await run.output
    assert (message.status, caught.value.status_code) == ("failed", 500)


@pytest.mark.parametrize("way", ["async on asyncio"])
async def test_leaving_closes_the_connection(node):
    hold = Hold()
    with model_server([*chat_reply("Hel")[:2], hold]) as url:
        async with graph(m=node(langchain_model("chat", url))).stream_events(HELLO) as run:
            message = await anext(run.messages)
            assert await anext(aiter(message.text)) == "Hel"
        assert await anyio.to_thread.run_sync(hold.closed.wait, 10)
    assert message.status == "cancelled"


@pytest.mark.parametrize("way", ["async on trio"])
async def test_on_trio_the_error_names_the_way_that_works(node):
    with pytest.raises(RuntimeError, match="relay_sync"):
        await graph(m=node(FakeListChatModel(responses=["x"]))).ainvoke(HELLO)


async def test_what_is_no_stream_of_messages_is_refused(node):
    model = FakeListChatModel(responses=["x"])
    with pytest.raises(TypeError, match="output parser"):
        async with graph(m=node(model | StrOutputParser())).stream_events(HELLO) as run:
            await collect(run.tokens)
    with pytest.raises(TypeError, match="astream"):
        await relay(model.ainvoke("x"))
    with pytest.raises(TypeError, match="astream"):
        relay_sync(model.astream("x"))
