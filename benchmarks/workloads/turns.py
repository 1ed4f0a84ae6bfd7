"""A whole turn of an agent through a real SDK: a question, a tool call, then a streamed answer."""

import atexit
import time
from contextlib import ExitStack
from functools import cache

import anyio
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult

from anabranch.integrations import anthropic, openai
from anabranch.integrations.otel import trace
from benchmarks import agents
from benchmarks.harness import Workload
from benchmarks.provider import WORD, provider, question


def floor(api, client):
    """The two requests of our turn through the SDK, with their bytes only read and dropped."""
    build, field = {
        "chat": (openai.chat_request, "messages"),
        "responses": (openai.responses_request, "input"),
        "anthropic": (anthropic.messages_request, "messages"),
    }[api]
    sample = {}  # the request that would follow a real turn

    async def ask(messages):
        request, options = sample | {field: messages}, {"model": "m", "stream": True}
        if api == "anthropic":
            stream = await client.messages.create(max_tokens=1000, **options, **request)
        else:
            resource = client.chat.completions if api == "chat" else client.responses
            stream = await resource.create(**options, **{field: []}, extra_body=request)
        return b"".join([chunk async for chunk in stream.response.aiter_bytes()])

    async def turn(history, question):
        if not sample:
            _, messages = await agents.anabranch_agent(api, client)([], question)
            sample.update(build(messages, [agents.weather]))
        added = [{"role": "user", "content": question}, *sample[field][1:]]
        await ask([*history, added[0]])
        return (await ask([*history, *added[:3]])).count(f'"{WORD}"'.encode()), added

    return turn


TITLE = "Whole turns"
AGENTS_SDK = "OpenAI Agents SDK"
APIS = {"chat": "Chat Completions", "responses": "Responses", "anthropic": "Anthropic"}
PEERS = {
    AGENTS_SDK: agents.openai_agent,
    "LangGraph create_agent": agents.langgraph_agent,
    "pydantic-ai": agents.pydantic_agent,
    "the SDK, bare": agents.bare_sdk,
    "the floor: bytes only": floor,
}
MESSAGES_IN_A_TURN = 4

_running = ExitStack()
atexit.register(_running.close)


@cache
def address():
    return _running.enter_context(provider())


def contestant(agent, api, tokens, gap, earlier):
    """Counts the CPU of the turns alone: the client is open, and has made a turn before them."""
    history = []

    async def turns(size):
        whole = []

        async def take_turn():
            arrived, added = await turn(history, question(tokens, gap))
            whole.append((arrived, len(added)) == (tokens, MESSAGES_IN_A_TURN))

        sdk, path = (AsyncAnthropic, "") if api == "anthropic" else (AsyncOpenAI, "/v1")
        async with sdk(base_url=address() + path, api_key="none") as client:
            turn = agent(api, client)
            await turn([], question(20))
            while len(history) < earlier:  # each library's own messages, from its own turns
                history.extend((await turn([], question(20)))[1])
            start = time.process_time()
            async with anyio.create_task_group() as group:
                for _ in range(size):
                    if gap:
                        group.start_soon(take_turn)
                        await anyio.sleep(gap / size)
                    else:
                        await take_turn()
            return sum(whole), (time.process_time() - start) * 1e6 / size

    return turns


def workload(api, name, size, goal, tokens=300, gap=0, earlier=0):
    ours, *peers = (
        contestant(agent, api, tokens, gap, earlier)
        for agent in (agents.anabranch_agent, *PEERS.values())
    )
    return Workload(
        f"{APIS[api]}: {name}",
        size,
        ours,
        dict(zip(PEERS, peers, strict=True)),
        "own",
        {AGENTS_SDK: goal},
        on_trio=not gap,
        warm_up=False,
    )


WORKLOADS = [
    row
    for api in APIS
    for row in (
        workload(api, "300 tokens, burst", 8, goal=4),
        workload(api, "300 tokens 10 ms apart, 30 turns at once", 30, goal=2, gap=0.01),
        workload(api, "300 tokens after 200 messages", 3, goal=2.5, earlier=200),
        workload(api, "20 tokens after 20 messages", 10, goal=2, tokens=20, earlier=20),
    )
]


class Discard(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


def traced_agent(api, client):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(Discard()))
    return agents.anabranch_agent(api, client, [trace(provider)])


WORKLOADS.append(
    Workload(
        "Chat Completions: 300 tokens, burst, traced",
        40,
        contestant(traced_agent, "chat", 300, 0, 0),
        {"anabranch untraced": contestant(agents.anabranch_agent, "chat", 300, 0, 0)},
        "own",
        {"anabranch untraced": 0.91},
        warm_up=False,
    )
)
