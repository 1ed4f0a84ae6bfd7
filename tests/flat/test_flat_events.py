import subprocess
import sys
from typing import TypedDict

import anyio
import langgraph.graph
import pytest
from langgraph.cache.memory import InMemoryCache
from langgraph.types import CachePolicy
from support import State, chain, collect, parallel

import anabranch
from anabranch import START, MessagesState, StateGraph, StreamTransformer, ToolNode, stream_message
from anabranch.integrations.langgraph import from_langgraph
from anabranch.testing import ScriptedModel, ScriptedReply

HI = {"messages": ["hi"]}


async def flat(graph, given, **options):
    async with graph.stream_events(given, version="v2", **options) as events:
        return await collect(events)


def of(events, kind):
    return [event for event in events if event["event"] == kind]


def parents(events, event):
    names = {other["run_id"]: other["name"] for other in events}
    return [names[run_id] for run_id in event["parent_ids"]]


def test_a_sync_run_with_an_empty_input_and_an_output_schema():
    class Out(TypedDict):
        n: int

    builder = StateGraph(State, output_schema=Out).add_node("a", lambda _: {"n": 1, "log": ["a"]})
    with builder.add_edge(START, "a").compile().stream_events({}, version="v2") as events:
        first, *_, last = events
    assert (first["name"], first["data"]) == ("graph", {"input": {}})
    assert (last["run_id"], last["data"]) == (first["run_id"], {"output": {"n": 1}})


async def test_chunks_carry_reasoning_text_and_arguments():
    reply = ScriptedReply("a", reasoning="r", tool_calls=[{"id": "c", "name": "f"}])
    events = await flat(chain(MessagesState, m=ScriptedModel(reply)).compile(), HI)
    reasoning, text, call = (e["data"]["chunk"] for e in of(events, "on_chat_model_stream"))
    assert (reasoning.reasoning, reasoning.content, text.text) == ("r", "", "a")
    assert call.tool_call_chunks == [{"index": 2, "id": "c", "name": "f", "args": "{}"}]
    assert of(events, "on_chat_model_end")[0]["data"]["output"].id == text.id


async def test_parallel_replies_stay_under_their_nodes_and_a_hidden_one_is_left_out():
    async def quiet(state):
        async with stream_message(hidden=True) as reply:
            await reply.text("c")

    graph = parallel(MessagesState, a=ScriptedModel("a a"), b=ScriptedModel("b b"), c=quiet)
    events = await flat(graph.compile(), HI)
    assert len(of(events, "on_chat_model_start")) == 2
    for event in of(events, "on_chat_model_stream"):
        assert parents(events, event) == ["graph", event["data"]["chunk"].text[0]]


async def test_a_failed_reply_ends_each_span_and_then_raises():
    model = ScriptedModel(ScriptedReply("a", error=OSError("lost")))
    seen = []
    with pytest.raises(OSError, match="lost"):
        async with (
            chain(MessagesState, m=model).compile().stream_events(HI, version="v2") as events
        ):
            async for event in events:
                seen.append((event["event"], event["name"], event["data"].get("error")))
    assert seen[-3:] == [
        ("on_chat_model_error", "model", "lost"),
        ("on_chain_error", "m", "lost"),
        ("on_chain_error", "graph", "lost"),
    ]


async def test_a_graph_in_a_tool_is_below_the_call_and_a_failing_tool_errs():
    inner = chain(a=lambda _: {"n": 1}).compile(name="inner")

    async def nest():
        return str(await inner.ainvoke({}))

    async def crash():
        raise ValueError("no")

    model = ScriptedModel(ScriptedReply(tool_calls=[{"name": "nest"}, {"name": "crash"}]))
    events = await flat(chain(MessagesState, m=model, t=ToolNode([nest, crash])).compile(), HI)
    start = next(event for event in events if event["name"] == "inner")
    assert parents(events, start) == ["graph", "t", "nest"]
    assert [event["name"] for event in of(events, "on_tool_error")] == ["crash"]


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("error", [None, ValueError("bad hunter2")])
async def test_a_filter_covers_everything(version, compiled, error):
    async def echo(word: str):
        return word

    call = {"name": "echo", "args": {"word": "hunter2"}}
    first = ScriptedModel(ScriptedReply(["hun", "ter2"], reasoning="hunter2", tool_calls=[call]))
    inner = chain(MessagesState, m=ScriptedModel(ScriptedReply("hunter2", error=error))).compile()
    filters = [anabranch.redact("hunter2")]
    builder = chain(MessagesState, m=first, t=ToolNode([echo]), inner=inner)
    graph = builder.compile(stream_transformers=filters if compiled else None)
    seen, raised = [], None
    options = {"version": version, "transformers": None if compiled else filters}
    async with graph.stream_events({"messages": ["is it hunter2?"]}, **options) as events:
        try:
            async for event in events:
                seen.append(event)
        except ValueError as caught:
            raised = caught
    assert raised is error
    assert seen[0]["data"]["input"]["messages"][0].text.startswith("is it ")
    assert len(of(seen, "on_tool_end")) == 1
    text = "".join(event["data"]["chunk"].text for event in of(seen, "on_chat_model_stream"))
    assert text
    assert "hunter2" not in repr(seen) + text


async def test_other_transformers_run_too():
    class Veto(StreamTransformer):
        routed_methods = ("updates",)

        def init(self):
            return {}

        def process(self, event):
            raise PermissionError("veto")

    with pytest.raises(PermissionError):
        await flat(chain(a=lambda _: None).compile(), {}, transformers=[Veto])


async def test_leaving_stops_the_graph():
    stopped = []

    async def hang(state):
        try:
            await anyio.sleep_forever()
        finally:
            stopped.append(True)

    async with chain(a=hang).compile().stream_events({}, version="v2") as events:
        async for event in events:
            if event["name"] == "a":
                break
    assert stopped


def test_nothing_is_loaded_until_asked_for():
    code = "import sys, anabranch; assert 'anabranch._transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_calls_that_share_an_id_stay_apart():
    both = anyio.Event()

    async def wait():
        await both.wait()
        return "wait"

    async def wake():
        both.set()
        return "wake"

    calls = [{"id": "c", "name": "wait"}, {"id": "c", "name": "wake"}]
    ask = {"messages": [{"role": "ai", "tool_calls": [call | {"args": {}} for call in calls]}]}
    events = await flat(chain(MessagesState, t=ToolNode([wait, wake])).compile(), ask)
    ends = {event["name"]: event["data"]["output"].text for event in of(events, "on_tool_end")}
    assert ends == {"wait": "wait", "wake": "wake"}


async def test_a_cached_langgraph_node_ends_without_an_error():
    builder = langgraph.graph.StateGraph(State)
    builder.add_node("a", lambda state: {"n": 1}, cache_policy=CachePolicy()).add_edge(START, "a")
    graph = from_langgraph(builder.compile(cache=InMemoryCache()))
    for _ in ("fresh", "cached"):
        async with graph.stream_events({"n": 0}, version="v2") as events:
            kinds = [event["event"] async for event in events if event["name"] == "a"]
        assert (kinds[0], kinds[-1]) == ("on_chain_start", "on_chain_end")
