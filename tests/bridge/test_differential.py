"""Real LangGraph graphs, read through LangGraph's own v3 and through `from_langgraph`.

The differences allowed here are those that docs/migration.md lists.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise

import anyio
import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.tools import tool
from langgraph import stream as theirs
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config, get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolCallTransformer, ToolNode, ToolRuntime
from langgraph.types import Command, RetryPolicy, interrupt
from model_server import (
    DROP,
    anthropic_thinking,
    chat_call,
    chat_reply,
    langchain_model,
    model_server,
    responses_reply,
)

import anabranch as ours
from anabranch.integrations.langgraph import from_langgraph

pytestmark = pytest.mark.filterwarnings("ignore:.*(v3|beta|experimental)")

HELLO = {"messages": [("user", "Hello")]}
PROJECTIONS = ("values", "updates", "custom", "messages", "tool_calls", "lifecycle", "text_log")
READING = defaultdict(anyio.Event)
CONFIG = {"configurable": {"thread_id": "1"}}


@pytest.fixture
def anyio_backend():
    return "asyncio"  # LangGraph's v3 runs on no other


def chain(checkpointer=None, retry=None, **nodes):
    builder = StateGraph(MessagesState)
    for name, node in nodes.items():
        builder.add_node(name, node, retry_policy=retry)
    for source, target in pairwise([START, *nodes]):
        builder.add_edge(source, target)
    return builder.compile(checkpointer=checkpointer)


async def readers():
    """Waits until this node's graph is being read: v3 drops what comes before that."""
    *path, _ = get_config()["metadata"]["langgraph_checkpoint_ns"].split("|")
    await READING[tuple(path)].wait()


def ask(url, api="chat", **options):
    async def node(state):
        await readers()
        reply = await langchain_model(api, url, **options).ainvoke(state["messages"])
        get_stream_writer()({"asked": api})
        return {"messages": [reply]}

    return node


@tool
def weather(city: str, runtime: ToolRuntime) -> str:
    """The weather in a city."""
    runtime.emit_output_delta("looking")
    return f"Sunny in {city}"


def calls_then_answers(body):
    if body["messages"][-1]["role"] == "tool" or body["model"] == "inner":
        return chat_reply("Sun", "ny")
    first, *ending = chat_reply()
    return [first, chat_call('{"city"', "c1", "weather"), chat_call(': "Oslo"}'), *ending]


def with_tool(action, checkpointer=None):
    def build(url):
        @tool
        async def weather(city: str) -> str:
            """The weather in a city."""
            return await action(url)

        tools = ToolNode([weather], handle_tool_errors=True)
        return chain(checkpointer, a=ask(url), tools=tools, b=ask(url))

    return build


async def delegate(url):
    agent = create_agent(langchain_model("chat", url, model="inner"), name="met")
    return (await agent.ainvoke(HELLO))["messages"][-1].text


async def refuse(url):
    raise ValueError("boom")


async def confirm(url):
    return interrupt("Go on?")


def parallel(url):
    builder = StateGraph(MessagesState)
    for name in "ab":
        builder.add_node(name, chain(model=ask(url))).add_edge(START, name)
    return builder.compile()


def called_in_a_node(url):
    async def caller(state):
        return await chain(model=ask(url)).ainvoke(state)

    return chain(caller=caller)


def plain_node(url):
    model = langchain_model("chat", url, streaming=True)
    return chain(model=lambda state: {"messages": [model.invoke(state["messages"])]})


def returns(message):
    return lambda url: chain(node=lambda state: {"messages": [message.model_copy()]})


async def approve(state):
    await readers()
    return {"messages": [AIMessage(interrupt("Go on?"))]}


def fail(state):
    raise ValueError("boom")


WORDS = [chat_reply("Hel", "lo")]
CUT = [*chat_reply("Hel")[:2], DROP]
CASES = {
    "plain": (WORDS, lambda url: chain(a=ask(url), b=ask(url))),
    "plain node": (WORDS, plain_node),
    "responses": ([responses_reply("Hel", "lo")], lambda url: chain(a=ask(url, "responses"))),
    "reasoning": (
        [anthropic_thinking("Hel", "lo")],
        lambda url: chain(a=ask(url, "anthropic", thinking={"type": "adaptive"})),
    ),
    "returned reply": (WORDS, returns(AIMessage("Hi"))),
    "returned question": (WORDS, returns(HumanMessage("Hi"))),
    "parallel": (WORDS, parallel),
    "nested": (WORDS, lambda url: chain(outer=chain(inner=chain(model=ask(url))), b=ask(url))),
    "called in a node": (WORDS, called_in_a_node),
    "tools": (
        [calls_then_answers],
        lambda url: chain(a=ask(url), tools=ToolNode([weather]), b=ask(url)),
    ),
    "agent": (
        [calls_then_answers],
        lambda url: create_agent(langchain_model("chat", url), [weather]),
    ),
    "nested agent": (
        [calls_then_answers],
        lambda url: chain(sub=create_agent(langchain_model("chat", url), [weather], name="met")),
    ),
    "agent in a tool": ([calls_then_answers], with_tool(delegate)),
    "failed tool": ([calls_then_answers], with_tool(refuse)),
    "tool interrupt": ([calls_then_answers], lambda url: with_tool(confirm, InMemorySaver())(url)),
    "interrupt": (WORDS, lambda url: chain(InMemorySaver(), a=ask(url), b=approve)),
    "nested interrupt": (WORDS, lambda url: chain(InMemorySaver(), s=chain(a=ask(url), b=approve))),
    "failure": (WORDS, lambda url: chain(a=ask(url), b=fail)),
    "nested failure": (WORDS, lambda url: chain(sub=chain(a=ask(url), b=fail))),
    "model failure": ([CUT], lambda url: chain(a=ask(url))),
    "retry": (
        [CUT, *WORDS],
        lambda url: chain(retry=RetryPolicy(0, jitter=False, retry_on=Exception), a=ask(url)),
    ),
}


def text_log(library):
    """One transformer class, on either base."""

    class TextLog(library.StreamTransformer):
        required_stream_modes = ("messages", "custom")

        def init(self):
            self.log = library.StreamChannel()
            return {"text_log": self.log}

        def process(self, event):
            depth, data = len(event["params"]["namespace"]), event["params"]["data"]
            if event["method"] == "custom":
                self.log.push((depth, data))
            elif event["method"] == "messages" and isinstance(data[0], AIMessage):
                self.log.push((depth, data[1]["langgraph_node"], str(data[0].text)))
            elif event["method"] == "messages" and isinstance(data[0], dict):
                delta = data[0].get("delta", {})
                if delta.get("type") == "text-delta":
                    self.log.push((depth, data[1]["langgraph_node"], delta["text"]))
            return True

    return TextLog


def plain(value):
    """Comparable data, without the ids that are new in each run."""
    match value:
        case BaseMessage():
            calls = [(c["id"], c["name"], c["args"]) for c in getattr(value, "tool_calls", ())]
            return {"type": value.type, "text": str(value.text), "calls": calls}
        case dict():
            return {key: plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case str():
            return re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "ID", value)
    return {"interrupt": value.value} if type(value).__name__ == "Interrupt" else value


async def drain(stream, read=None):
    """Every item, read as it comes, and then the error if there is one."""
    items = []
    try:
        async for item in stream:
            items.append(await read(item) if read else plain(item))
    except Exception as error:
        items.append(type(error).__name__)
    return items


async def together(**reads):
    results = {}

    async def read(name):
        results[name] = await reads[name]

    async with anyio.create_task_group() as group:
        for name in reads:
            group.start_soon(read, name)
    return results


async def outcome(result):
    try:
        return plain(await result)
    except Exception as error:
        return type(error).__name__


async def read_message(message):
    async def whole():
        output = await message.output
        if output is None:
            return None
        is_ours = isinstance(output, ours.Message)
        usage = (output.usage if is_ours else output.usage_metadata) or {}
        reason = output.finish_reason if is_ours else output.response_metadata.get("finish_reason")
        calls = [(call["id"], call["name"], call["args"]) for call in output.tool_calls]
        counts = [usage.get(f"{kind}_tokens") for kind in ("input", "output", "total")]
        return {"text": str(output.text), "calls": calls, "usage": counts, "reason": reason}

    async def arguments(chunk):
        return chunk["args"]

    return {"node": message.node, "namespace": plain(message.namespace)} | await together(
        text=drain(message.text),
        reasoning=drain(message.reasoning),
        arguments=drain(message.tool_calls, arguments),
        output=outcome(whole()),
    )


async def read_call(call):
    deltas = await drain(call.output_deltas)
    output = await outcome(call.output) if isinstance(call, ours.ToolCallStream) else call.output
    return plain([call.tool_call_id, call.tool_name, call.input, deltas, output, call.error])


async def read_subgraph(child):
    seen = await read_scope(child)
    return seen | {"path": plain(child.path), "name": child.graph_name, "status": child.status}


async def read_scope(run):
    children = {}

    async def announce():
        READING[tuple(getattr(run, "path", ()))].set()

    async def start(child):
        async def read():
            children[child.path] = await read_subgraph(child)

        group.start_soon(read)

    async with anyio.create_task_group() as group:
        seen = await together(
            values=drain(run.values),
            updates=drain(run.updates),
            custom=drain(run.custom),
            messages=drain(run.messages, read_message),
            tool_calls=drain(run.tool_calls, read_call),
            lifecycle=drain(run.lifecycle),
            text_log=drain(run.extensions["text_log"]),
            subgraphs=drain(run.subgraphs, start),
            announced=announce(),
        )
    return seen | {"subgraphs": [children[path] for path in sorted(children)]}


async def observe(library, case):
    """What a reader of every projection sees of the run, and of its resumption if it pauses."""
    replies, build = CASES[case]
    runs, input = [], HELLO
    with model_server(*replies) as url:
        graph = build(url)
        while input:
            READING.clear()
            async with await start_run(library, graph, input) as run:
                seen = await read_scope(run)
                for name in ("output", "interrupted", "interrupts"):
                    seen[name] = await outcome(getattr(run, name)())
            runs.append(seen)
            input = seen["interrupted"] is True and Command(resume="Yes")
    return runs


async def start_run(library, graph, input):
    transformers = [text_log(library)]
    if library is ours:
        return from_langgraph(graph).stream_events(input, CONFIG, transformers=transformers)
    transformers += [theirs.UpdatesTransformer, theirs.CustomTransformer]
    if ToolCallTransformer not in graph.stream_transformers:
        transformers.append(ToolCallTransformer)
    return await graph.astream_events(input, CONFIG, version="v3", transformers=transformers)


def as_v3_shows_it(scope):
    """Applies each documented difference to what the bridge showed of one scope."""
    path = scope.get("path", [])
    own = [e for e in scope["lifecycle"] if isinstance(e, dict) and e["namespace"] == path]
    assert [event["event"] == "started" for event in own] == [True, False]
    scope["lifecycle"] = [as_v3_lifecycle(e) for e in scope["lifecycle"] if e not in own]
    for message in scope["messages"]:
        if isinstance(message, dict):
            assert message["namespace"] == path
            message["namespace"] = []
    for call in scope["tool_calls"]:
        if isinstance(call, list) and isinstance(call[4], dict):
            call[4] = call[4]["text"]
        elif isinstance(call, list) and call[5] is not None:
            assert call[4] == "ValueError"
            call[4] = None
    if path:
        del scope["values"][0]
    elif scope["interrupted"] is True:
        assert scope["output"].pop("__interrupt__") == scope["interrupts"]
    if scope.get("status") == "failed":
        for name in PROJECTIONS:
            assert scope[name][-1] == "ValueError"
            scope[name][-1] = "RuntimeError"
    for child in scope["subgraphs"]:
        as_v3_shows_it(child)


def as_v3_lifecycle(event):
    if not isinstance(event, dict):
        return event
    assert event.get("agent_name", "met") == "met"
    event = {key: value for key, value in event.items() if key != "agent_name"}
    if event["event"] == "started":
        return event | {"trigger_call_id": "ID"}
    assert event["graph_name"]
    return {key: value for key, value in event.items() if key not in ("graph_name", "cause")}


def allow(case, expected, got):
    for run in got:
        as_v3_shows_it(run)
    if case == "parallel":  # the branches race
        for run in (*expected, *got):
            for name in ("text_log", "updates", "lifecycle"):
                run[name].sort(key=lambda item: json.dumps(item, sort_keys=True))
    if case == "agent in a tool":
        assert got[0]["lifecycle"][0].pop("cause") == {"type": "toolCall", "tool_call_id": "c1"}
    if case == "retry":
        attempt = got[0]["messages"][0]
        assert attempt["output"] == "SourceError"
        attempt["output"] = None
    return expected, got


@pytest.mark.parametrize("case", CASES)
async def test_the_bridge_shows_what_v3_shows(case):
    expected, got = allow(case, await observe(theirs, case), await observe(ours, case))
    assert got == expected
    assert expected[0]["values"][0]["messages"][0]["text"] == "Hello"
    assert len(expected) == (2 if "interrupt" in case else 1)
    assert isinstance(expected[-1]["output"], str) == ("failure" in case)


async def test_state_keeps_a_replys_content_as_ainvoke_does():
    with model_server(*WORDS) as url:
        graph = plain_node(url)
        states = [await graph.ainvoke(HELLO)]
        for library in (ours, theirs):
            async with await start_run(library, graph, HELLO) as run:
                states.append(await run.output())
    invoked, bridged, v3 = (state["messages"][-1].content for state in states)
    assert invoked == bridged == "Hello"
    assert v3 == [{"type": "text", "text": "Hello", "index": 0}]


def catches(state):
    with suppress(ValueError):
        chain(inner=fail).invoke(state)


def calls_twice(state):
    for _ in range(2):
        chain(inner=lambda state: {}).invoke(state)


def named(state):
    builder = StateGraph(MessagesState).add_node("n", lambda state: {}).add_edge(START, "n")
    builder.compile(name="clerk").invoke(state)


@pytest.mark.parametrize(
    ("node", "in_v3", "bridged"),
    [
        (catches, [("a", "completed")], [("a", "failed")]),
        (calls_twice, [("a", "completed")], [("a", "completed")] * 2),
        (named, [("a", "completed")], [("clerk", "completed")]),
    ],
)
async def test_the_listed_differences_in_subgraphs(node, in_v3, bridged):
    for library, expected in ((theirs, in_v3), (ours, bridged)):
        async with await start_run(library, chain(a=node), HELLO) as run:
            children = [child async for child in run.subgraphs]
        assert [(child.graph_name, child.status) for child in children] == expected
