"""A graph that another engine runs, as a node of ours or called inside one."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain_core import messages as lc
from langchain_core.language_models import GenericFakeChatModel
from langgraph import graph as lg
from langgraph import types
from langgraph.checkpoint import memory

import anabranch as ab
from anabranch.checkpoint import InMemorySaver
from anabranch.integrations.langgraph import from_langgraph

HI = {"messages": ["hi"]}
THREAD = {"configurable": {"thread_id": "1"}}


def build(library, node, schema=None, name="n", **options):
    builder = library.StateGraph(schema or library.MessagesState, **options)
    return builder.add_node(name, node).add_edge(library.START, name)


def bridged(node, schema=None, saver=None, **options):
    return from_langgraph(build(lg, node, schema, **options).compile(saver, name="inner"))


def with_notes(library):
    chat = Annotated[list, library.add_messages]
    return TypedDict("Whole", {"messages": chat, "notes": chat})


async def talk(state):
    assert all(isinstance(message, lc.BaseMessage) for message in state["messages"])
    return {"messages": [await GenericFakeChatModel(messages=iter(["a b"])).ainvoke("hi")]}


async def replies(graph, input=HI, config=None):
    async with graph.stream_events(input, config) as run:
        texts = {}
        async for token in run.tokens:
            texts[token.message_id] = texts.get(token.message_id, "") + token.text
        return list(texts.values())


def called(inner, how):
    async def awaiting(state):
        return {"messages": (await inner.ainvoke(state))["messages"][-1:]}

    async def streaming(state):
        async with inner.stream_events(state) as run:
            assert [token.text async for token in run.tokens] == ["a", " ", "b"]
            return await run.output

    ways = {"node": inner, "await": awaiting, "stream": streaming}
    return ways.get(how, lambda state: inner.invoke(state))


@pytest.mark.parametrize("how", ["node", "await", "stream", "plain"])
async def test_it_is_a_subgraph_whose_tokens_reach_the_outer_run(how):
    graph = build(ab, called(bridged(talk), how)).compile()
    async with graph.stream_events(HI) as run:
        assert [token.text async for token in run.tokens] == ["a", " ", "b"]
        [child] = [child async for child in run.subgraphs]
        assert (child.graph_name, child.status) == ("inner", "completed")
        chat = (await run.output)["messages"]
    assert chat == [ab.Message("human", "hi"), ab.Message("ai", "a b")]
    assert (await graph.ainvoke(HI))["messages"] == chat


async def test_in_a_tool_its_own_subgraphs_are_below_the_call():
    inner = bridged(build(lg, talk).compile(name="deep"))

    async def ask() -> str:
        """Ask."""
        return (await inner.ainvoke(HI))["messages"][-1].text

    call = ab.Message("ai", "", tool_calls=[{"id": "c", "name": "ask", "args": {}}])
    graph = build(ab, ab.ToolNode([ask])).compile()
    async with graph.stream_events({"messages": [call]}) as run:
        [child] = [child async for child in run.subgraphs]
        [deep] = [deep async for deep in child.subgraphs]
        assert child.cause["tool_call_id"] == "c"
        assert (deep.graph_name, deep.path[:1], len(deep.path)) == ("deep", child.path, 2)
        assert (await run.output)["messages"][-1].text == "a b"


@pytest.mark.parametrize("saver", [None, memory.InMemorySaver()])
@pytest.mark.parametrize("how", ["node", "stream", "plain"])
async def test_a_chat_stays_whole_and_is_not_said_again(how, saver):
    graph = build(ab, called(bridged(talk, saver=saver), how)).compile(InMemorySaver())
    old = ab.Message("ai", "old", metadata={"mine": 1}, finish_reason="stop")
    assert await replies(graph, {"messages": [old, "hi"]}, THREAD) == ["a b"]
    assert await replies(graph, HI, THREAD) == ["a b"]
    chat = (await graph.aget_state(THREAD)).values["messages"]
    assert (chat[0], len(chat)) == (old, 5)


def test_langchains_messages_become_ours():
    call = {"id": "c", "name": "f", "args": {"x": 1}}
    usage = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}
    theirs = [
        lc.SystemMessage("gone", id="s"),
        lc.AIMessageChunk("so", id="a", tool_calls=[call], usage_metadata=usage),
        lc.ToolMessage("no", tool_call_id="c", status="error", artifact=[1]),
        lc.RemoveMessage("s"),
    ]
    reply, result = ab.add_messages([], theirs)
    assert (reply, reply.id) == (ab.Message("ai", "so", tool_calls=[call], usage=usage), "a")
    assert result == ab.Message(
        "tool", "no", tool_call_id="c", status="error", metadata={"artifact": [1]}
    )


def ask(state):
    return {"messages": [("ai", types.interrupt("sure?"))]}


@pytest.mark.parametrize("saver", [None, memory.InMemorySaver()])
@pytest.mark.parametrize("how", ["node", "await", "plain"])
async def test_a_pause_that_cannot_be_resumed_is_an_error(how, saver):
    graph = build(ab, called(bridged(ask, saver=saver), how)).compile(InMemorySaver())
    with pytest.raises(ab.CheckpointError, match="node 'n' paused"):
        await graph.ainvoke(HI, THREAD)


async def test_a_pause_on_a_thread_of_its_own_goes_to_the_caller():
    inner, own = bridged(ask, saver=memory.InMemorySaver()), {"configurable": {"thread_id": "2"}}

    async def node(state):
        assert (await inner.ainvoke(state, own))["__interrupt__"][0].value == "sure?"
        return await inner.ainvoke(ab.Command(resume="yes"), own)

    output = await build(ab, node).compile(InMemorySaver()).ainvoke(HI, THREAD)
    assert output["messages"][-1].text == "yes"


async def test_its_error_arrives_as_itself():
    with pytest.raises(ZeroDivisionError):
        await replies(build(ab, bridged(lambda state: 1 / 0)).compile())


async def test_any_external_graph_is_a_node():
    @dataclass
    class Count:
        n: int

    class Doubler(ab.ExternalGraph):
        async def parts(self, input, config, modes):
            yield {"type": "custom", "ns": (), "data": config["configurable"]["who"]}
            yield {"type": "values", "ns": (), "data": {"n": input["n"] * 2, "own": 1}}

    graph = build(ab, Doubler(), Count).compile()
    async with graph.stream_events({"n": 2}, {"configurable": {"who": "me"}}) as run:
        assert [[item async for item in child.custom] async for child in run.subgraphs] == [["me"]]
        assert await run.output == {"n": 4}


def jot(state):
    return {"notes": [lc.AIMessage("PRIVATE"), ("ai", "too")], "messages": [lc.AIMessage("public")]}


@pytest.mark.parametrize("owner", ["root", "parent", "child", "our parent"])
async def test_a_message_in_a_private_key_is_not_streamed(owner):
    whole, public = with_notes(lg), {"output_schema": lg.MessagesState}
    graph = {
        "root": bridged(jot, whole, **public),
        "parent": bridged(build(lg, jot, whole).compile(), whole, **public),
        "child": bridged(build(lg, jot, whole, **public).compile()),
        "our parent": build(
            ab, bridged(jot, whole), with_notes(ab), output_schema=ab.MessagesState
        ).compile(),
    }[owner]
    assert await replies(graph) == ["public"]


async def test_a_private_message_is_streamed_once_it_is_made_public():
    builder = build(lg, jot, with_notes(lg), output_schema=lg.MessagesState)
    builder.add_node("publish", lambda state: {"messages": state["notes"]})
    builder.add_node("review", build(lg, lambda state: None, with_notes(lg)).compile())
    builder.add_edge("n", "review").add_edge("review", "publish")
    assert await replies(from_langgraph(builder.compile())) == ["public", "PRIVATE", "too"]


@pytest.mark.parametrize(
    "say",
    [lc.AIMessage, lambda text: ("ai", text), lambda text: {"role": "assistant", "content": text}],
)
async def test_a_reply_beside_a_removal_is_streamed(say):
    def sum_up(state):
        return {"messages": [lc.RemoveMessage(state["messages"][0].id), say("summary")]}

    assert await replies(bridged(sum_up)) == ["summary"]
    assert await replies(bridged(build(lg, sum_up).compile())) == ["summary"]


async def test_leaving_the_outer_run_stops_the_inner_one():
    stopped = []

    async def hang(state):
        try:
            await talk(state)
            await asyncio.Event().wait()
        finally:
            stopped.append(True)

    async with build(ab, bridged(hang)).compile().stream_events(HI) as run:
        child = await anext(aiter(run.subgraphs))
        await (await anext(aiter(child.messages))).output
    assert (stopped, child.status) == ([True], "cancelled")
