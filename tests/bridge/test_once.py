"""Each reply reaches readers once, in the run that it belongs to, and its usage counts once."""

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from model_server import (
    anthropic_thinking,
    chat_reply,
    langchain_model,
    model_server,
    responses_reply,
)
from support import collect

import anabranch as ours
from anabranch.integrations.langgraph import from_langgraph

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(deprecated|beta)")

HI = {"messages": ["Hi"]}
USAGE = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}


def chain(*nodes, schema=MessagesState, output=None, **options):
    builder = StateGraph(schema, output_schema=output)
    builder.add_sequence([(f"n{index}", node) for index, node in enumerate(nodes)])
    return builder.add_edge(START, "n0").compile(**options)


async def summed(model):
    first, *rest = [chunk async for chunk in model.astream("Hi")]
    return first + rest


async def joined(model):
    return AIMessage("".join([chunk.text async for chunk in model.astream("Hi")]))


async def as_pair(model):
    return "ai", (await model.ainvoke("Hi")).text


async def by_events(model):
    return await (await model.astream_events("Hi", version="v3")).output


@pytest.mark.parametrize("read", [summed, joined, as_pair, by_events])
@pytest.mark.parametrize(
    ("api", "reply", "tokens"),
    [
        ("chat", chat_reply, 7),
        ("responses", responses_reply, 7),
        ("anthropic", anthropic_thinking, 14),
    ],
)
async def test_a_reply_comes_once_however_its_node_reads_the_model(read, api, reply, tokens):
    async def node(state):
        return {"messages": [await read(langchain_model(api, url))]}

    with model_server(reply("Hel", "lo")) as url:
        async with from_langgraph(chain(node)).stream_events(HI) as run:
            [message] = await collect(run.messages)
            assert (await collect(message.text), message.status) == (["Hel", "lo"], "completed")
            assert (await run.usage)["total_tokens"] == tokens
            stored = (await run.output)["messages"][-1]
    if read is by_events and api != "responses":
        assert message.message_id == stored.id


async def test_a_later_node_may_say_the_same_again():
    def ask(state):
        return {"messages": [GenericFakeChatModel(messages=iter(["Yes"])).invoke("Hi")]}

    graph = chain(ask, lambda state: {"messages": [AIMessage("Yes")]})
    async with from_langgraph(graph).stream_events(HI) as run:
        assert [token.node for token in await collect(run.tokens)] == ["n0", "n1"]


@pytest.mark.parametrize("returns_it", [False, True])
async def test_a_child_on_its_own_thread_stays_out_of_the_stream(returns_it):
    @tool
    def look() -> str:
        """Looks."""
        return "seen"

    def call(state):
        return {"messages": [AIMessage("", tool_calls=[{"id": "c", "name": "look", "args": {}}])]}

    async def answer(state):
        return {"messages": [await langchain_model("chat", url).ainvoke("Hi")]}

    async def parent(state):
        child = chain(call, ToolNode([look]), chain(answer), checkpointer=InMemorySaver())
        result = await child.ainvoke(HI, {"configurable": {"thread_id": "own"}})
        return {"messages": result["messages"][-1:] if returns_it else []}

    with model_server(chat_reply("Hel", "lo")) as url:
        async with from_langgraph(chain(parent)).stream_events(HI) as run:
            assert [token.text for token in await collect(run.tokens)] == ["Hello"] * returns_it
            assert await collect(run.tool_calls) == await collect(run.subgraphs) == []
            assert (await run.usage)["total_tokens"] == 7


@pytest.mark.parametrize("published", [False, True])
async def test_a_reply_in_a_private_key_counts_once(published):
    class State(MessagesState):
        draft: AIMessage

    graph = chain(
        lambda state: {"draft": AIMessage("secret", usage_metadata=USAGE)},
        lambda state: {"messages": [state["draft"]] if published else []},
        schema=State,
        output=MessagesState,
    )
    async with from_langgraph(graph).stream_events(HI) as run:
        assert [await each.usage for each in await collect(run.messages)] == [USAGE] * published
        assert await run.usage == USAGE


def test_subagents_are_the_agents_that_have_a_name():
    def agent(name):
        return create_agent(GenericFakeChatModel(messages=iter(["Done"])), name=name)

    graph = chain(agent("clerk"), agent(None), chain(lambda state: {}, name="plain"))
    with from_langgraph(graph).stream_events(HI) as run:
        [clerk] = run.subagents
        assert (clerk.name, [token.text for token in clerk.tokens]) == ("clerk", ["Done"])
        assert [child.name for child in run.subgraphs] == ["clerk", None, None]


def test_a_native_subagent_is_a_graph_with_a_name_that_a_tool_calls():
    def graph_of(node, name=None):
        builder = ours.StateGraph(ours.MessagesState).add_node("n", node)
        return builder.add_edge(START, "n").compile(name=name)

    async def delegate() -> str:
        """Asks two graphs."""
        for name in ("clerk", None):
            await graph_of(lambda state: {}, name).ainvoke(HI)
        return "done"

    call = ours.Message("ai", "", tool_calls=[{"id": "c", "name": "delegate", "args": {}}])
    with graph_of(ours.ToolNode([delegate])).stream_events({"messages": [call]}) as run:
        assert [(each.name, each.cause["tool_call_id"]) for each in run.subagents] == [
            ("clerk", "c")
        ]
