"""A relay, alone and read through `run.tokens`, against iterating the same SDK stream bare.

Over loopback, another process sends frames as fast as it can, or with a gap. In memory, the SDK
gets one frame per turn of the event loop and pays for no HTTP. The reader wakes for each token.
"""

import time
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain
from multiprocessing import get_context

import httpx2
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

import anabranch
from anabranch.integrations import anthropic, openai
from benchmarks.graphs import count, loop_turn, single
from benchmarks.harness import Workload
from tests.model_server import anthropic_reply, chat_reply, frame, model_server, responses_reply

TITLE = "Model relays"
BARE = "the SDK's stream, bare"


def events(reply, size):
    """What comes before the tokens, the tokens, and what comes after."""
    short = reply("word ")
    at = next(n for n, event in enumerate(short) if "word " in str(event))
    return short[:at], [short[at]] * size, short[at + 1 :]


def serve(reply, size, gap, pipe):
    def spaced():
        for event in chain(*events(reply, size)):
            yield event
            if gap:
                time.sleep(gap)

    with model_server(spaced()) as url:
        pipe.send(url)
        pipe.recv()


@asynccontextmanager
async def loopback(reply, size, gap=0):
    context = get_context("fork")
    here, there = context.Pipe()
    server = context.Process(target=serve, args=(reply, size, gap, there), daemon=True)
    server.start()
    try:
        yield here.recv(), httpx2.AsyncHTTPTransport(verify=False)  # no TLS: load no certificates
    finally:
        here.send("stop")
        server.join()


@asynccontextmanager
async def in_memory(reply, size):
    before, tokens, after = events(reply, 1)
    frames = [*map(frame, before), *[frame(tokens[0])] * size, *map(frame, after)]

    async def body():
        turn = loop_turn()
        for data in frames:
            await turn()
            yield data

    def respond(request):
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body())

    yield "http://127.0.0.1", httpx2.MockTransport(respond)


def workload(name, wire, sdk, reply, create, relay, size=5000, read=True):
    @asynccontextmanager
    async def request(size):
        async with wire(reply, size) as (url, transport):
            http = httpx2.AsyncClient(transport=transport)
            async with sdk(base_url=url, api_key="none", http_client=http) as client:
                yield create(client)

    async def node(state):
        async with request(state["size"]) as stream:
            return {"n": len((await relay(stream)).text.split())}

    graph = single(anabranch, node)

    async def ours(size):
        if not read:
            return (await graph.ainvoke({"size": size}))["n"]
        async with graph.stream_events({"size": size}) as run:
            return await count(run.tokens)

    async def bare(size):
        async with request(size) as pending, await pending as stream:
            return await count(stream) - sum(map(len, events(reply, 0)))

    return Workload(name, size, ours, {BARE: bare}, goals={BARE: 1 / 1.15}, on_trio=False)


def chat(client):
    return client.chat.completions.create(model="m", messages=[], stream=True)


def responses(client):
    return client.responses.create(model="m", input=[], stream=True)


def messages(client):
    return client.messages.create(model="m", messages=[], max_tokens=1, stream=True)


CHAT = (AsyncOpenAI, chat_reply, chat, openai.relay)
RESPONSES = (AsyncOpenAI, responses_reply, responses, openai.relay)
ANTHROPIC = (AsyncAnthropic, anthropic_reply, messages, anthropic.relay)

WORKLOADS = [
    workload("Chat Completions relay alone, under `ainvoke`", loopback, *CHAT, read=False),
    workload("Responses relay alone", loopback, *RESPONSES, read=False),
    workload("Anthropic relay alone", loopback, *ANTHROPIC, read=False),
    workload("Chat Completions relay, run and reader, loopback", loopback, *CHAT),
    workload("Responses relay, run and reader, loopback", loopback, *RESPONSES),
    workload("Anthropic relay, run and reader, loopback", loopback, *ANTHROPIC),
    workload(
        "Chat Completions relay, run and reader, loopback, 1 ms apart",
        partial(loopback, gap=0.001),
        *CHAT,
        1000,
    ),
    workload("Chat Completions relay, run and reader, paced in memory", in_memory, *CHAT),
]
