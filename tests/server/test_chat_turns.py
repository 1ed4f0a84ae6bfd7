"""What the chat routes make of a request that repeats a client's chat and state."""

import json
import operator
from typing import Annotated

import anyio
import httpx
import langgraph.graph
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from serving import serving

from anabranch import (
    START,
    Message,
    MessagesState,
    RemoveMessage,
    StateGraph,
    get_stream_writer,
)
from anabranch.server import ServerLimits, create_app

pytestmark = pytest.mark.anyio
engines = pytest.mark.parametrize("engine", ["ours", "bridged"])
formats = pytest.mark.parametrize("format", ["ag-ui", "ai-sdk"])


def graph_of(node, engine="ours"):
    class Shop(MessagesState if engine == "ours" else langgraph.graph.MessagesState):
        spent: Annotated[int, operator.add]
        bought: Annotated[list, operator.add]
        tools: list

    builder = (StateGraph if engine == "ours" else langgraph.graph.StateGraph)(Shop)
    return builder.add_node("node", node).add_edge(START, "node").compile()


def client(graph, **options):
    transport = httpx.ASGITransport(create_app({"g": graph}, **options))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost")


def said(id, text, role="user"):
    return {"id": id, "role": role, "content": text, "parts": [{"type": "text", "text": text}]}


def post(http, format, *messages, **more):
    body = {"id": "t", "threadId": "t", "runId": "r", "messages": messages, **more}
    return http.post(f"/{format}/g", json=body)


def events(response, kind):
    lines = response.raise_for_status().text.split("\n")
    found = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    return [event for event in found if event["type"] == kind]


async def values(http):
    return (await http.get("/threads/t/state")).json()["values"]


def buy(state):
    return {"spent": 10, "bought": ["hat"], "messages": [("ai", "Bought.")]}


@engines
async def test_an_echoed_state_is_not_added_to_itself(engine):
    async with client(graph_of(buy, engine)) as http:
        for turn, echoed in enumerate([{}, {"spent": 10}, {"spent": 10}]):
            response = await post(http, "ag-ui", said(str(turn), "buy"), state=echoed)
        assert events(response, "TEXT_MESSAGE_CONTENT")[0]["delta"] == "Bought."
        assert events(response, "STATE_SNAPSHOT")[0]["snapshot"]["spent"] == 20
        assert sorted(events(response, "STATE_DELTA")[0]["delta"], key=str) == [
            {"op": "add", "path": "/bought/-", "value": "hat"},
            {"op": "add", "path": "/spent", "value": 30},
        ]
        await post(http, "ag-ui", said("3", "buy"), forwardedProps={"input": {"spent": 1}})
        assert (await values(http))["spent"] == 41


@engines
async def test_an_empty_run_only_shows_the_thread(engine):
    async with client(graph_of(buy, engine)) as http:
        await post(http, "ag-ui", said("u", "buy"))
        response = await post(http, "ag-ui", state={"spent": 0})
        chat = events(response, "MESSAGES_SNAPSHOT")[0]["messages"]
        assert [m["role"] + m["content"] for m in chat] == ["userbuy", "assistantBought."]
        assert (await values(http))["spent"] == 10


@engines
async def test_front_end_tools_and_context_reach_the_graph(engine):
    seen = []

    def node(state, config):
        seen.extend([state["tools"], config["configurable"]["ag_ui"]])

    tool = {"name": "locate", "description": "Where?", "parameters": {"type": "object"}}
    context = [{"description": "page", "value": "cart"}]
    async with client(graph_of(node, engine)) as http:
        await post(http, "ag-ui", said("u", "hi"), tools=[tool], context=context)
    tools = [{"type": "function", "function": tool}]
    assert seen == [tools, {"tools": tools, "context": context}]


@engines
@formats
async def test_an_edit_goes_back_past_a_summary(engine, format):
    def node(state):
        chat = state["messages"]
        if len(chat) < 5:
            return {"messages": [("ai", "ok")]}
        gone = [{"type": "remove", "id": m.id, "content": ""} for m in chat]
        gone = [RemoveMessage(m.id) for m in chat] if engine == "ours" else gone
        return {"messages": [*gone, ("user", "Summary."), ("ai", "ok")]}

    async with client(graph_of(node, engine)) as http:
        chat = []
        for text in "abc":
            await post(http, format, *chat, said(text, text))
            chat += said(text, text), said(f"{text}!", "ok", "assistant")
        await post(http, format, *chat[:2], said("b", "B"), messageId="b")
        assert [m["content"] for m in (await values(http))["messages"]] == ["a", "ok", "B", "ok"]


@formats
@pytest.mark.parametrize("limit", [{"max_body_bytes": 200_000}, {"max_values": 100}])
async def test_no_chat_outgrows_the_limits(format, limit):
    async with client(graph_of(buy), limits=ServerLimits(**limit)) as http:
        roles = ["user", "assistant"] * 100
        chat = [said(str(n), "é" * 2000, role) for n, role in enumerate(roles)]
        assert (await post(http, format, *chat, said("u", "more"))).status_code == 413
        await post(http, format, chat[0])
        assert "Bought." in (await post(http, format, *chat, said("u", "more"))).text
        assert len((await values(http))["messages"]) == 4


@pytest.mark.parametrize(("ours", "theirs"), [("length", "length"), ("refusal", "content-filter")])
async def test_the_ai_sdk_gets_the_finish_reason(ours, theirs):
    reply = Message("ai", "Half", finish_reason="x", normalized_finish_reason=ours)
    async with client(graph_of(lambda state: {"messages": [reply]})) as http:
        response = await post(http, "ai-sdk", said("u", "hi"))
    assert events(response, "finish")[0]["finishReason"] == theirs
    assert "no-transform" in response.headers["cache-control"]


async def test_private_metadata_and_a_failed_tools_artifact_stay_on_the_server():
    reply = Message("ai", "ok", metadata={"_score": "secret", "shown": 1})
    result = Message("tool", "", tool_call_id="c", status="error", metadata={"artifact": "secret"})
    async with client(graph_of(lambda state: {"messages": [reply, result]})) as http:
        modes = ["values", "updates", "messages-tuple"]
        body = {"assistant_id": "g", "input": {"messages": ["hi"]}, "stream_mode": modes}
        text = (await http.post("/threads/t/runs/stream", json=body)).text + str(await values(http))
    assert ("shown" in text, "secret" in text) == (True, False)


def reviewed(paid, mode):
    def pay(amount: int):
        """Pay."""
        paid.append(amount)

    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

    calls = [{"id": f"c{n}", "name": "pay", "args": {"amount": n}} for n in (1, 2)]
    replies = iter([AIMessage("", tool_calls=calls), "Done."])
    review = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
    return create_agent(Model(messages=replies, disable_streaming=True), [pay], middleware=[review])


@pytest.mark.parametrize("mode", ["batched", "per_call"])
class TestLangChainsReview:
    async def test_cancelling_over_ag_ui_rejects(self, mode):
        async with client(reviewed(paid := [], mode)) as http:
            (end,) = events(await post(http, "ag-ui", said("u", "pay")), "RUN_FINISHED")
            asked = end["outcome"]["interrupts"]
            resume = [{"interruptId": item["id"], "status": "cancelled"} for item in asked]
            reloaded = await post(http, "ag-ui")
            chat = events(reloaded, "MESSAGES_SNAPSHOT")[0]["messages"]
            assert len(events(reloaded, "RUN_FINISHED")[0]["outcome"]["interrupts"]) == len(asked)
            response = await post(http, "ag-ui", *chat, resume=resume)
        results = [event["content"][:13] for event in events(response, "TOOL_CALL_RESULT")]
        assert (results, paid, "Done." in response.text) == (["User rejected"] * 2, [], True)

    async def test_the_ai_sdk_approves_each_call(self, mode):
        async with client(reviewed(paid := [], mode)) as http:
            asked = events(await post(http, "ai-sdk", said("u", "pay")), "tool-approval-request")
            answers = {item["approvalId"]: item["toolCallId"] == "c2" for item in asked}
            response = await post(http, "ai-sdk", said("u", "pay"), resume=answers)
        assert (len(asked), paid, "Done." in response.text) == (2, [2], True)


async def test_a_turn_of_a_9_mb_chat_can_be_joined():
    async with client(graph_of(buy)) as http:
        long = {"messages": [f"{n}" + "x" * 50_000 for n in range(180)]}
        await http.post("/threads/t/runs/stream", json={"assistant_id": "g", "input": long})
        await post(http, "ag-ui", said("u", "buy"), forwardedProps={"resumable": True})
        assert "Bought." in (await http.get("/ag-ui/g/t/stream")).text


def test_a_client_that_stops_reading_lets_go_of_its_thread():
    async def node(state):
        while state["messages"][-1].text == "flood":
            await get_stream_writer().send("x" * 100_000)
            await anyio.lowlevel.checkpoint()
        return {"messages": [("ai", "Free.")]}

    app = create_app({"g": graph_of(node)}, limits=ServerLimits(max_stall=1))
    body = {"assistant_id": "g", "input": {"messages": ["hi"]}, "multitask_strategy": "enqueue"}
    with (
        serving(app) as url,
        httpx.Client(base_url=url, timeout=20) as http,
        http.stream("POST", "/ai-sdk/g", json={"id": "t", "messages": [said("u", "flood")]}),
    ):
        assert "Free." in http.post("/threads/t/runs/stream", json=body).text
