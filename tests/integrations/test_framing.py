"""A relay reads the response's bytes, and agrees with the SDK on what they say."""

import json
from operator import attrgetter

import httpx2
import pytest
from anyio import to_thread, wait_all_tasks_blocked
from model_server import DROP, Hold, chat_chunk, chat_reply, event, frame, model_server
from openai import AsyncOpenAI, OpenAI
from support import chain, collect

from anabranch import Limits, MessagesState
from anabranch.integrations.openai import relay, relay_sync

pytestmark = pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected")

DONE = b"data: [DONE]\n\n"
HEADERS = {"content-type": "text/event-stream"}
URL = "http://127.0.0.1/v1"


def relayed(chunks, prepare=lambda stream: stream):
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=HEADERS, content=chunks)
    )
    http = httpx2.Client(transport=transport)

    def model(state):
        with OpenAI(base_url=URL, api_key="none", http_client=http) as client:
            stream = client.chat.completions.create(model="m", messages=[], stream=True)
            return {"messages": [relay_sync(prepare(stream))]}

    return chain(MessagesState, model=model).compile().invoke({"messages": []})["messages"][-1]


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_any_line_ending_cut_anywhere(end, size):
    first = json.dumps(chat_chunk({"content": "Å\u2028🌊"}), ensure_ascii=False, indent=1)
    lines = [f"data: {line}" for line in first.split("\n")]
    lines += ["", ": keep alive", "", "retry: 5", "id: 1"]
    lines += [f"data:{json.dumps(chat_chunk({'content': '!'}, 'stop'))}", "", ""]
    body = ("\ufeff" + end.join(lines)).encode()
    assert relayed(body[at : at + size] for at in range(0, len(body), size)).text == "Å\u2028🌊!"


def test_half_a_surrogate_pair_is_read():
    assert relayed(map(frame, chat_reply("\ud83c", "\udf0a"))).text == "\ud83c\udf0a"


def test_a_stream_that_was_half_read_gives_the_rest():
    def skip_two(stream):
        next(stream), next(stream)
        return stream

    assert relayed(map(frame, chat_reply("a", "b", "c")), skip_two).text == "bc"


def test_a_wrapper_sees_every_chunk():
    class Watched:
        def __init__(self, stream):
            self.stream, self.response = stream, stream.response

        def __enter__(self):
            return self

        def __exit__(self, *error):
            self.stream.close()

        def __iter__(self):
            for chunk in self.stream:
                seen.append(chunk)
                yield chunk

    seen = []
    assert relayed(map(frame, chat_reply("a", "b")), Watched).text == "ab"
    assert len(seen) == len(chat_reply("a", "b"))


def test_done_ends_a_reply_that_has_no_finish_reason():
    text = frame(chat_chunk({"content": "Hi"}))
    assert relayed(iter([text, DONE, b"data: rubbish\n\n"])).normalized_finish_reason == "stop"
    for cut in ([text], [text, text[:-9]], [DONE]):
        with pytest.raises(ConnectionError, match="ended before"):
            relayed(iter(cut))
    with pytest.raises(Exception, match="Out of memory") as caught:
        relayed(iter([text, b'error: {"message": "Out of memory"}\n\n', DONE]))
    assert caught.typename == "APIError"


@pytest.mark.parametrize("way", ["raw", "sync raw"])
@pytest.mark.parametrize(
    "fault",
    [DROP, event("error", error={"type": "overloaded_error", "message": "Busy"}), b"data: {\n\n"],
    ids=["drop", "error", "bad JSON"],
)
async def test_a_fault_raises_what_the_sdk_would(api, way, fault):
    if isinstance(fault, bytes):
        fault = b"event: message_delta\n" + fault
    with model_server([*api.reply("Hi")[:2], fault]) as url:
        with api.client(url, sync=True) as client, pytest.raises(Exception) as theirs:
            list(api.call(client, "raw", ["Hi"]))
        graph = chain(MessagesState, model=api.node(url, way)).compile()
        with pytest.raises(Exception) as ours:
            await graph.ainvoke({"messages": ["Hi"]})
    facts = attrgetter("type", "value.args")
    assert facts(ours) == facts(theirs)


def streamed(chunks, **options):
    """A run whose async client has every chunk at hand, and so never waits for one."""

    async def body():
        for chunk in chunks:
            yield chunk

    async def model(state):
        response = httpx2.Response(200, headers=HEADERS, content=body())
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda _: response))
        async with AsyncOpenAI(base_url=URL, api_key="none", http_client=http) as client:
            stream = client.chat.completions.create(model="m", messages=[], stream=True)
            return {"messages": [await relay(stream)]}

    return chain(MessagesState, model=model).compile().stream_events({"messages": []}, **options)


@pytest.mark.parametrize("size", [50, 1_000_000])
async def test_a_burst_keeps_each_token_whole_and_in_order(size):
    words = [*map(str, range(400)), "🌊" * 10_000, "end"]
    body = b"".join(map(frame, chat_reply(*words)))
    async with streamed(body[at : at + size] for at in range(0, len(body), size)) as run:
        assert [token.text for token in await collect(run.tokens)] == words


async def test_a_burst_waits_for_its_reader():
    chunks = iter([frame(chat_chunk({"content": "a"}))] * 5000)
    async with streamed(chunks, limits=Limits(read_ahead=10)) as run:
        await anext(aiter(run.tokens))
        await wait_all_tasks_blocked()
        assert len(list(chunks)) > 4500


@pytest.mark.parametrize(
    ("last", "raised"),
    [
        (DONE, None),
        ({"error": {"message": "Busy"}}, "APIError"),
        ({"choices": [{"index": 1}]}, "ValueError"),
    ],
)
async def test_a_stream_that_is_over_does_not_wait_for_its_server(apis, last, raised):
    hold, text = Hold(), frame(chat_chunk({"content": "Hi"}))
    with model_server([text + frame(last) + text, hold]) as url:
        graph = chain(MessagesState, model=apis["chat"].node(url)).compile()
        async with graph.stream_events({"messages": ["Hi"]}) as run:
            message = await anext(aiter(run.messages))
            if raised:
                with pytest.raises(Exception) as caught:
                    await run.output
                assert caught.typename == raised
            else:
                await run.output
            assert (str(message.text), message.status) == (
                "Hi",
                "failed" if raised else "completed",
            )
        assert await to_thread.run_sync(hold.closed.wait, 20)
