"""What every relay promises, with the real SDKs."""

import os
from operator import attrgetter

import pytest
from anyio import to_thread
from model_server import DROP, Hold, event, model_server
from support import chain, collect

from anabranch import START, MessagesState, RetryPolicy, StateGraph

pytestmark = pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected")

WAYS = ["raw", "helper", "opened helper", "sync raw", "sync helper"]
ERRORS = {
    "chat": {"error": {"message": "Overloaded"}},
    "responses": event("error", message="Overloaded", code="server_error"),
    "anthropic": event("error", error={"type": "overloaded_error", "message": "Overloaded"}),
}


def ask(node):
    return chain(MessagesState, model=node).compile().stream_events({"messages": ["Hi"]})


def up_to_hel(api):
    events = api.reply("Hel", "lo")
    return events[: next(n for n, event in enumerate(events) if "'lo'" in str(event))]


@pytest.mark.parametrize("way", WAYS)
async def test_text_reason_and_usage(api, way):
    with model_server(api.reply("Hel", "lo")) as url:
        async with ask(api.node(url, way)) as run:
            assert [token.text async for token in run.tokens] == ["Hel", "lo"]
            message = (await run.output)["messages"][-1]
            assert (message.text, message.normalized_finish_reason) == ("Hello", "stop")
            assert await run.usage == {"input_tokens": 5, "output_tokens": 2, "total_tokens": 7}


async def test_a_hidden_reply_only_counts(api):
    async def model(state):
        await api.node(url, hidden=True)(state)

    with model_server(api.reply("Hel", "lo")) as url:
        async with ask(model) as run:
            assert await collect(run.tokens) == []
            assert (await run.usage)["total_tokens"] == 7


@pytest.mark.parametrize("way", ["raw", "helper"])
async def test_a_refused_request_raises_as_itself_and_starts_no_message(api, way):
    with model_server(401) as url:
        async with ask(api.node(url, way)) as run:
            with pytest.raises(Exception) as caught:
                await anext(aiter(run.messages))
    assert caught.typename == "AuthenticationError"


@pytest.mark.parametrize("way", ["raw", "sync helper"])
@pytest.mark.parametrize("fault", ["cut", "drop", "error"])
async def test_a_broken_attempt_fails_before_its_retry(api, way, fault):
    ending, text = {
        "cut": ([], "ended before its reply"),
        "drop": ([DROP], "(?i)connection"),
        "error": ([ERRORS[api.name]], "Overloaded"),
    }[fault]
    retry = RetryPolicy(initial_interval=0)
    with model_server(503, up_to_hel(api) + ending, api.reply("Hello")) as url:
        builder = StateGraph(MessagesState).add_node("m", api.node(url, way), retry_policy=retry)
        async with builder.add_edge(START, "m").compile().stream_events({"messages": "Hi"}) as run:
            handles = aiter(run.messages)
            first, second = await anext(handles), await anext(handles)
            assert (first.status, str(first.text)) == ("failed", "Hel")
            with pytest.raises(Exception, match=text):
                await first.output
            assert await second.text == "Hello"
            assert [m.text for m in (await run.output)["messages"]] == ["Hi", "Hello"]


@pytest.mark.parametrize("way", ["raw", "helper"])
async def test_leaving_closes_the_connection_while_the_client_lives(api, way):
    async def model(state):
        await api.module.relay(api.call(client, way, state["messages"]))

    hold = Hold()
    with model_server([*up_to_hel(api), hold]) as url:
        async with api.client(url) as client:
            async with ask(model) as run:
                message = await anext(aiter(run.messages))
                assert await anext(aiter(message.text)) == "Hel"
            assert message.status == "cancelled"
            assert await to_thread.run_sync(hold.closed.wait, 20)


async def test_leaving_closes_a_sync_stream_at_its_next_token(api):
    def endless():
        events = up_to_hel(api)
        yield from events
        while True:
            yield events[-1]

    def model(state):
        streams.append(api.call(client, "raw", state["messages"]))
        api.module.relay_sync(streams[0])

    streams = []
    with model_server(endless()) as url, api.client(url, sync=True) as client:
        async with ask(model) as run:
            assert (await anext(aiter(run.tokens))).text == "Hel"
        assert streams[0].response.is_closed


async def test_the_wrong_thing_is_refused_by_name(api):
    with pytest.raises(TypeError, match=r"Cannot relay a dict.*stream=True"):
        await api.module.relay({})
    with model_server(500) as url, pytest.raises(TypeError, match="await relay"):
        async with api.client(url) as client:
            api.module.relay_sync(api.call(client, "raw", ["Hi"]))


@pytest.mark.skipif("ANABRANCH_MODEL_URL" not in os.environ, reason="needs a model server")
@pytest.mark.parametrize("way", ["raw", "helper", "sync raw"])
async def test_two_turns_with_a_real_model(api, way):
    node = api.node(os.environ["ANABRANCH_MODEL_URL"], way)
    graph = chain(MessagesState, a=node, user=lambda _: {"messages": ["Name a fruit."]}, b=node)
    question = [("system", "Be brief."), "Name a colour."]
    async with graph.compile().stream_events({"messages": question}) as run:
        streamed = ["".join(await collect(message.text)) async for message in run.messages]
        replies = (await run.output)["messages"][2::2]
    assert streamed == [reply.text for reply in replies]
    for reply in replies:
        assert reply.text
        assert reply.normalized_finish_reason in ("stop", "length")
        assert reply.usage["input_tokens"] > 0 < reply.usage["output_tokens"]


@pytest.mark.parametrize("way", ["create", "stream"])
@pytest.mark.parametrize(("name", "field"), [("chat", "messages"), ("responses", "input")])
def test_a_request_in_extra_body_is_the_same_request(apis, name, field, way):
    api, sent = apis[name], []
    request = api.request(["Hi", ("ai", "Hello"), "Again"])
    options = {"model": "m", "stream": True} if way == "create" else {"model": "m"}

    def model(state):
        call = attrgetter(f"{api.resource}.{way}")(client)
        ways = request, {field: [], "extra_body": request}
        return {"messages": [api.module.relay_sync(call(**options, **given)) for given in ways]}

    with model_server(api.reply("Yes"), requests=sent) as url, api.client(url, True) as client:
        graph = StateGraph(MessagesState).add_node(model).add_edge(START, "model").compile()
        assert [reply.text for reply in graph.invoke({"messages": []})["messages"]] == ["Yes"] * 2
    assert sent[0] == sent[1]
    assert len(sent[1][field]) == 3
