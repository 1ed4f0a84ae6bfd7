"""Plain LangGraph graphs through the bridge: state, subgraphs, tools and inputs."""

import asyncio
import operator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, TypedDict

import anyio
import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic import BaseModel

import anabranch
from anabranch.integrations.langgraph import from_langgraph


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]


def side_by_side(schema=State, name=None, output_schema=None, **nodes):
    builder = StateGraph(schema, output_schema=output_schema)
    for node, function in nodes.items():
        builder.add_node(node, function).add_edge(START, node)
    return builder.compile(name=name)


async def work(state):
    get_stream_writer()("working")
    return {"log": ["work"]}


async def fail(state):
    raise KeyError("broken")


async def outcomes(graph, input=None):
    ends = {}
    with suppress(KeyError):
        async with from_langgraph(graph).stream_events(input or {"log": []}) as run:
            async for event in run.lifecycle:
                if event["namespace"]:
                    ends[event["graph_name"]] = event["event"]
    return ends


async def test_subgraphs_to_any_depth_have_names_and_their_own_streams():
    graph = side_by_side(middle=side_by_side(inner=side_by_side(name="leaf", work=work)))
    async with from_langgraph(graph).stream_events({"log": []}) as run:
        assert await run.output == {"log": ["work"]}
        (middle,) = [child async for child in run.subgraphs]
        (leaf,) = [child async for child in middle.subgraphs]
        assert (middle.graph_name, leaf.graph_name, leaf.status) == ("middle", "leaf", "completed")
        assert [state async for state in leaf.values] == [{"log": []}, {"log": ["work"]}]
        assert [item async for item in leaf.custom] == ["working"]
        assert [item async for item in run.custom] == []


async def test_a_failing_child_s_sibling_is_cancelled():
    async def wait(state):
        await anyio.sleep_forever()

    pair = side_by_side(bad=side_by_side(fail=fail), slow=side_by_side(wait=wait))
    assert await outcomes(pair) == {"bad": "failed", "slow": "cancelled"}
    expected = {"pair": "failed", "bad": "failed", "slow": "cancelled"}
    assert await outcomes(side_by_side(pair=pair)) == expected


async def test_a_child_s_status_is_its_own_and_not_its_node_s():
    async def forgiving(state):
        with suppress(KeyError):
            await side_by_side(name="bad", fail=fail).ainvoke(state)

    def careless(state):
        side_by_side(name="good", work=lambda state: None).invoke(state)
        side_by_side(name="again", work=lambda state: None).invoke(state)
        raise KeyError("later")

    assert await outcomes(side_by_side(node=forgiving)) == {"bad": "failed"}
    assert await outcomes(side_by_side(node=careless)) == {
        "good": "completed",
        "again": "completed",
    }


class Model(BaseModel):
    log: list
    unset: int = 7


@dataclass
class Record:
    log: list
    unset: int = 7


class Answer(BaseModel):
    answer: int


class Both(TypedDict):
    log: list
    answer: int


async def call_other_schema(state):
    await side_by_side(Answer, node=lambda state: None).ainvoke({"answer": 1})
    return {"log": ["called"]}


@task
async def double(log):
    return log * 2


@entrypoint()
async def functional(state):
    return await double(state["log"]), await side_by_side(work=work).ainvoke(state)


@pytest.mark.parametrize(
    "graph",
    [
        side_by_side(Model, node=call_other_schema),
        side_by_side(Record, node=call_other_schema),
        side_by_side(Both, output_schema=Answer, node=lambda state: {"answer": 4}),
        side_by_side(
            Both, output_schema=TypedDict("Out", {"answer": int}), n=lambda s: {"answer": 4}
        ),
        functional,
    ],
)
async def test_the_output_equals_ainvoke(graph):
    bridge = from_langgraph(graph)
    async with bridge.stream_events({"log": ["in"]}) as run:
        assert await run.output == await bridge.ainvoke({"log": ["in"]})


async def test_a_failure_arrives_as_itself_and_as_text_in_its_task():
    bridge = from_langgraph(side_by_side(fail=fail), [anabranch.TasksTransformer])
    tasks = []
    with pytest.raises(KeyError, match="broken") as caught:
        async with bridge.stream_events({}) as run:
            async for item in run.tasks:
                tasks.append(item)
    assert (tasks[-1]["error"], tasks[-1]["error"].exception) == ("'broken'", caught.value)


async def test_tool_calls_and_the_graphs_that_they_cause():
    @tool
    async def delegate(name: str) -> str:
        """Run a graph."""
        await side_by_side(name=name, work=work).ainvoke({})
        return name

    @tool
    async def broken(name: str) -> str:
        """Fail."""
        raise KeyError(name)

    names = {"a": "delegate", "b": "delegate", "c": "broken", "d": "unknown"}
    calls = [{"id": id, "name": name, "args": {"name": id}} for id, name in names.items()]
    graph = side_by_side(MessagesState, tools=ToolNode([delegate, broken], handle_tool_errors=True))
    input = {"messages": [anabranch.Message("ai", tool_calls=calls)]}
    async with from_langgraph(graph).stream_events(input) as run:
        await run.output
        causes = {c.graph_name: c.cause["tool_call_id"] async for c in run.subgraphs}
        handles = [call async for call in run.tool_calls]
        by_id = {call.tool_call_id: call for call in handles}
        assert (await by_id["a"].output).content == "a"
        with pytest.raises(KeyError):
            await by_id["c"].output
    assert causes == {"a": "a", "b": "b"}
    assert sorted(call.status for call in handles) == ["completed"] * 2 + ["failed"] * 2


async def test_redact_covers_langchain_s_messages_and_leaves_them_usable():
    async def reply(state):
        model = GenericFakeChatModel(messages=iter(["it is tool 12"]))
        call = {"id": "call_12", "name": "f", "args": {"key": "12"}}
        return {
            "messages": [
                await model.ainvoke("hi"),
                AIMessage([{"type": "text", "text": "12"}], tool_calls=[call], id="m12"),
                ToolMessage("12", tool_call_id="call_12", artifact={"raw": "12"}),
            ]
        }

    hide = anabranch.redact("12", "tool", replacement="#")
    bridge = from_langgraph(side_by_side(MessagesState, reply=reply), [hide])
    question = HumanMessage("is it 12?")
    async with bridge.stream_events({"messages": [question]}) as run:
        human, streamed, ai, result = (await run.output)["messages"]
        assert "".join([token.text async for token in run.tokens]) == "it is # ##"
    assert (type(human), human.content, question.content) == (HumanMessage, "is it #?", "is it 12?")
    assert (streamed.text, ai.text, ai.tool_calls[0]["args"]) == ("it is # #", "#", {"key": "#"})
    assert (result.content, result.artifact) == ("#", {"raw": "#"})
    assert (ai.id, result.type, ai.tool_calls[0]["type"]) == ("m12", "tool", "tool_call")
    assert result.tool_call_id == ai.tool_calls[0]["id"] == "call_12"


async def test_raw_chunks_have_only_the_modes_asked_for():
    bridge = from_langgraph(side_by_side(child=side_by_side(work=work)))
    async with bridge.stream({}, stream_mode="custom", subgraphs=True) as chunks:
        assert [data async for _, data in chunks] == ["working"]


@pytest.mark.parametrize("place", ["graph", "config", "caller"])
def test_the_user_s_callbacks_still_run(place):
    names = []

    class Handler(BaseCallbackHandler):
        def on_chain_start(self, *args, name, **kwargs):
            names.append(name)

    config, graph = {"callbacks": [Handler()]}, side_by_side(work=work)
    bridge = from_langgraph(graph.with_config(config) if place == "graph" else graph)

    def read(input):
        with bridge.stream_events(input, config if place == "config" else None) as run:
            return run.output

    assert RunnableLambda(read).invoke({}, config if place == "caller" else None)["log"] == ["work"]
    assert names.count("work") == 1


def test_a_graph_that_is_not_compiled_is_refused():
    with pytest.raises(TypeError, match="compiled LangGraph graph"):
        from_langgraph(StateGraph(State))


@pytest.mark.parametrize("pass_config", [False, True])
async def test_a_bridge_inside_a_langgraph_node_is_a_run_of_its_own(pass_config):
    async def node(state, config):
        inner = from_langgraph(side_by_side(work=work))
        async with inner.stream_events({}, config if pass_config else None) as run:
            assert [item async for item in run.custom] == ["working"]
            return await run.output

    async with from_langgraph(side_by_side(node=node)).stream_events({}) as run:
        assert await run.output == {"log": ["work"]}
        assert [child async for child in run.subgraphs] == []


@pytest.mark.parametrize("version", ["v1", "v2"])
async def test_flat_events(version):
    bridge = from_langgraph(side_by_side(name="top", work=work))
    async with bridge.stream_events({"log": []}, version=version) as events:
        ends = [event["name"] async for event in events if event["event"] == "on_chain_end"]
    assert ends == ["work", "top"]


async def flat_parents(graph, input):
    async with from_langgraph(graph).stream_events(input, version="v2") as stream:
        events = [event async for event in stream]
    names = {event["run_id"]: event["name"] for event in events}
    return {event["name"]: [names[id] for id in event["parent_ids"]] for event in events}


async def test_graphs_that_one_node_calls_together_are_siblings():
    async def node(state):
        barrier = asyncio.Barrier(2)

        async def meet(state):
            await barrier.wait()

        await asyncio.gather(*(side_by_side(name=name, meet=meet).ainvoke({}) for name in "ab"))

    parents = await flat_parents(side_by_side(node=node), {})
    assert parents["a"] == parents["b"] == ["graph", "node"]


def calling(name):
    return {"messages": [AIMessage("", tool_calls=[{"id": "c", "name": name, "args": {}}])]}


async def test_a_tool_call_belongs_to_its_node_while_another_runs():
    ran = asyncio.Event()

    @tool
    async def ping() -> None:
        """Ping."""
        ran.set()

    async def other(state):
        await ran.wait()

    graph = side_by_side(MessagesState, tools=ToolNode([ping]), other=other)
    assert (await flat_parents(graph, calling("ping")))["ping"] == ["graph", "tools"]


async def test_parallel_subgraphs_may_use_the_same_call_id():
    barrier = asyncio.Barrier(2)

    def failing(name):
        @tool
        async def broken() -> None:
            """Fail."""
            await barrier.wait()
            raise KeyError(name)

        return side_by_side(MessagesState, tools=ToolNode([broken], handle_tool_errors=True))

    graph = side_by_side(MessagesState, a=failing("a"), b=failing("b"))
    async with from_langgraph(graph).stream_events(calling("broken")) as run:
        await run.output
        assert [call async for call in run.tool_calls] == []
        async for child in run.subgraphs:
            (call,) = [call async for call in child.tool_calls]
            with pytest.raises(KeyError, match=child.graph_name):
                await call.output


async def test_our_message_keeps_its_signed_reasoning_as_an_input():
    block = {"type": "reasoning", "reasoning": "Hm.", "extras": {"signature": "s"}}
    ours = anabranch.Message("ai", "Hi", reasoning_blocks=[block | {"model_provider": "anthropic"}])
    bridge = from_langgraph(side_by_side(MessagesState, node=lambda state: None))
    (theirs,) = (await bridge.ainvoke({"messages": [ours]}))["messages"]
    assert (theirs.id, theirs.text, theirs.content_blocks[0]) == (ours.id, "Hi", block)


@pytest.mark.parametrize("block", [str, lambda text: {"type": "text", "text": text}])
async def test_redact_covers_a_reply_that_keeps_each_token_in_a_block(block):
    reply = AIMessage([*map(block, ["my sk", "-12", "3 is it"])])
    graph = side_by_side(MessagesState, node=lambda state: {"messages": [reply]})
    async with from_langgraph(graph, [anabranch.redact(r"sk-\d+")]).stream_events({}) as run:
        assert (await run.output)["messages"][0].text == "my [REDACTED] is it"


async def test_redact_covers_the_config_in_checkpoints():
    builder = side_by_side(child=side_by_side(work=work)).builder
    modes = [anabranch.CheckpointsTransformer, anabranch.DebugTransformer]
    bridge = from_langgraph(builder.compile(InMemorySaver()), [anabranch.redact("sk-1"), *modes])
    async with bridge.stream_events({}, {"configurable": {"thread_id": "t", "key": "sk-1"}}) as run:
        log = repr([event async for event in run])
    assert "sk-1" not in log and "'key': '[REDACTED]'" in log


async def test_a_finish_reason_or_a_call_id_that_is_not_text():
    @tool
    def double(n: int):
        """Doubles."""
        return 2 * n

    def node(state):
        double.invoke({"type": "tool_call", "name": "double", "args": {"n": 1}, "id": 5})
        return {"messages": [AIMessageChunk("Done", response_metadata={"finish_reason": 1})]}

    graph = from_langgraph(side_by_side(MessagesState, node=node))
    async with graph.stream_events({"messages": ["Go"]}) as run:
        assert [call.tool_call_id async for call in run.tool_calls] == ["5"]
        assert [(await message).finish_reason async for message in run.messages] == ["1"]
