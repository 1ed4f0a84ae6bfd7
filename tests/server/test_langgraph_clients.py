"""LangGraph's own clients, unmodified, against the real server, mounted under a prefix."""

import json

import anyio
import httpx
import langgraph.graph
import langgraph.prebuilt
import langgraph.types
import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.checkpoint.memory import InMemorySaver as TheirSaver
from langgraph.pregel.remote import RemoteException, RemoteGraph
from langgraph_sdk import get_sync_client
from langgraph_sdk.client import SyncLangGraphClient
from serving import serving
from starlette.applications import Starlette
from starlette.routing import Mount

import anabranch
from anabranch import START, stream_message
from anabranch.checkpoint import InMemorySaver
from anabranch.integrations.langgraph import from_langgraph
from anabranch.server import create_app
from anabranch.testing import ScriptedModel, ScriptedReply

HI = {"messages": [{"role": "user", "content": "Hi", "id": "mine"}]}
CALL = {"id": "c1", "name": "pay", "args": {"amount": 4}}
TURNS = ["human", "ai", "tool", "ai"]


class TheirModel(BaseChatModel):
    _llm_type = "scripted"

    def _generate(self, messages, **_):
        raise NotImplementedError

    def _stream(self, messages, *_, **__):
        asks = messages[-1].type == "human"
        for word in ["One ", "moment."] if asks else ["All ", "done."]:
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        if asks:
            for piece in [{**CALL, "args": '{"amount"'}, {"args": ": 4}"}]:
                chunk = AIMessageChunk("", tool_call_chunks=[{**piece, "index": 0}])
                yield ChatGenerationChunk(message=chunk)


async def our_model(state):
    asks = state["messages"][-1].role == "human"
    reply = ScriptedReply("One moment.", tool_calls=[CALL]) if asks else "All done."
    return await ScriptedModel(reply)(state)


def their_model(state):
    return {"messages": [TheirModel().invoke(state["messages"])]}


def agent(engine):
    ours = engine == "ours"
    graphs, tools = (anabranch, anabranch) if ours else (langgraph.graph, langgraph.prebuilt)

    def pay(amount: int):
        """Pay."""
        return f"Paid: {(anabranch if ours else langgraph.types).interrupt(f'Pay {amount}?')}"

    builder = graphs.StateGraph(graphs.MessagesState)
    builder.add_node("model", our_model if ours else their_model).add_edge(START, "model")
    builder.add_node("tools", tools.ToolNode([pay])).add_edge("tools", "model")
    builder.add_conditional_edges("model", tools.tools_condition)
    return (
        builder.compile(InMemorySaver()) if ours else from_langgraph(builder.compile(TheirSaver()))
    )


async def endless(state):
    async with stream_message() as reply:
        await reply.text("Wait")
        await anyio.sleep_forever()


async def failing(state):
    raise KeyError("a secret")


class TheirEndlessModel(TheirModel):
    async def _astream(self, messages, *_, **__):
        yield ChatGenerationChunk(message=AIMessageChunk("Wait"))
        await anyio.sleep_forever()


async def their_endless(state):
    await TheirEndlessModel().ainvoke(state["messages"])


def one_node(engine, action):
    graphs = anabranch if engine == "ours" else langgraph.graph
    builder = graphs.StateGraph(graphs.MessagesState).add_node("node", action)
    return builder.add_edge(START, "node").compile()


@pytest.fixture(params=["ours-uvicorn", "ours-hypercorn", "bridged-uvicorn"])
def url(request):
    engine, server = request.param.split("-")
    graphs = {
        "agent": agent(engine),
        "endless": one_node(engine, endless if engine == "ours" else their_endless),
        "failing": one_node(engine, failing),
    }
    with serving(Starlette(routes=[Mount("/api", create_app(graphs))]), server) as base:
        yield base + "/api"


@pytest.fixture
def client(url):
    with get_sync_client(url=url, api_key=None) as client:
        yield client


def of(parts, event):
    return [part[1] for part in parts if part[0] == event]


def text(parts):
    return "".join(m["content"] for m, _ in of(parts, "messages") if m["type"] == "AIMessageChunk")


def status(parts):
    assert (parts[0][0], parts[-1][0]) == ("metadata", "end")
    assert parts[0][1]["run_id"] == parts[-1][1]["run_id"]
    return parts[-1][1]["status"]


def check_approval(paused, state, resumed):
    assert (status(paused), text(paused)) == ("success", "One moment.")
    chunks = [AIMessageChunk(**message) for message, _ in of(paused, "messages")]
    whole = sum(chunks[1:], chunks[0])
    assert whole.tool_calls == [{**CALL, "type": "tool_call"}]
    assert [message["id"] for message in state["values"]["messages"]][1:] == [whole.id]
    assert of(paused, "values")[-1]["__interrupt__"] == state["interrupts"]
    assert (state["next"], state["interrupts"][0]["value"]) == (["tools"], "Pay 4?")

    assert (status(resumed), text(resumed)) == ("success", "All done.")
    messages = of(resumed, "values")[-1]["messages"]
    assert [message["type"] for message in messages] == TURNS
    assert [m for m, _ in of(resumed, "messages") if m["type"] == "tool"] == [messages[2]]
    assert messages[2]["content"] == "Paid: yes"
    tools = [(tool["event"], tool["name"], tool["toolCallId"]) for tool in of(resumed, "tools")]
    assert tools == [("on_tool_start", "pay", "c1"), ("on_tool_end", "pay", "c1")]


def test_an_interrupt_and_its_answer(client):
    thread, created = client.threads.create(metadata={"topic": "a"})["thread_id"], []
    assert client.threads.get(thread)["status"] == "idle"
    modes = {"stream_mode": ["values", "messages-tuple", "tools"], "on_run_created": created.append}
    paused = list(client.runs.stream(thread, "agent", input=HI, **modes))
    state = client.threads.get_state(thread)
    assert client.threads.get(thread)["status"] == "interrupted"
    resumed = list(client.runs.stream(thread, "agent", command={"resume": "yes"}, **modes))
    check_approval(paused, state, resumed)
    assert state["values"]["messages"][0]["id"] == "mine"
    assert created[0] == {"run_id": paused[0].data["run_id"], "thread_id": thread}
    assert client.runs.get(thread, created[0]["run_id"])["status"] == "success"

    history = client.threads.get_history(thread)
    assert history[0]["values"] == of(resumed, "values")[-1]
    assert history[0]["parent_checkpoint"] == history[1]["checkpoint"]
    assert (
        client.threads.get_history(thread, limit=1, before=history[0]["checkpoint"]) == history[1:2]
    )
    for at in (
        {"checkpoint": history[1]["checkpoint"]},
        {"checkpoint_id": history[1]["checkpoint"]["checkpoint_id"]},
    ):
        assert client.threads.get_state(thread, **at)["values"] == history[1]["values"]

    client.threads.create(metadata={"topic": "b"})
    [found] = client.threads.search(metadata={"graph_id": "agent", "topic": "a"})
    assert (found["thread_id"], found["status"], found["values"]) == (
        thread,
        "idle",
        history[0]["values"],
    )
    client.threads.delete(thread)
    with pytest.raises(httpx.HTTPStatusError, match="thread"):
        client.threads.get(thread)


@pytest.mark.parametrize("mode", ["updates", "tasks", "checkpoints", "debug", "lifecycle"])
def test_a_mode_gives_only_its_events_and_none_of_the_config(client, mode):
    config = {"configurable": {"mine": "not echoed"}}
    parts = list(client.runs.stream("t", "agent", input=HI, stream_mode=mode, config=config))
    assert (status(parts), {part.event for part in parts[1:-1]}) == ("success", {mode})
    assert "not echoed" not in json.dumps(parts)


def test_an_answer_that_names_the_latest_checkpoint_as_the_react_hook_does(client):
    list(client.runs.stream("t", "agent", input=HI))
    latest = client.threads.get_history("t")[0]["checkpoint"]
    parts = list(client.runs.stream("t", "agent", command={"resume": False}, checkpoint=latest))
    assert status(parts) == "success"
    assert of(parts, "values")[-1]["messages"][2]["content"] == "Paid: False"


def test_an_error_on_a_run_with_no_thread(client):
    parts = list(client.runs.stream(None, "failing", input=HI))
    assert (status(parts), parts[-2].event, parts[-2].data["error"]) == (
        "error",
        "error",
        "KeyError",
    )
    assert "secret" not in json.dumps(parts)


class BreaksOnce(httpx.HTTPTransport):
    """Drops the connection of a POST's stream after the first token."""

    def __init__(self, before_reconnect):
        super().__init__()
        self.before_reconnect = before_reconnect

    def handle_request(self, request):
        if request.method == "GET":
            self.before_reconnect(request.headers["last-event-id"])
            return super().handle_request(request)
        response = super().handle_request(request)

        def body():
            for data in response.stream:
                yield data
                if b"AIMessageChunk" in data:
                    response.close()
                    raise httpx.ReadError("Dropped")

        return httpx.Response(200, headers=response.headers, content=body())


def test_a_reconnect_then_a_cancel(url, client):
    parts, cursors = [], []

    def cancel(cursor):
        cursors.append(cursor)
        assert client.threads.get("t")["status"] == "busy"
        client.runs.cancel("t", parts[0].data["run_id"], wait=True)

    with httpx.Client(base_url=url, transport=BreaksOnce(cancel)) as http:
        options = {"input": HI, "stream_mode": "messages-tuple", "stream_resumable": True}
        for part in SyncLangGraphClient(http).runs.stream("t", "endless", **options):
            parts.append(part)
    assert (status(parts), text(parts), cursors) == ("interrupted", "Wait", ["2"])
    assert [part.id for part in parts] == [str(n + 1) for n in range(len(parts))]
    run_id = parts[0].data["run_id"]
    assert list(client.runs.join_stream("t", run_id)) == parts
    assert list(client.runs.join_stream("t", run_id, last_event_id="1")) == parts[1:]


def test_remote_graph(client):
    remote, config = RemoteGraph("agent", sync_client=client), {"configurable": {"thread_id": "t"}}
    chunks = list(remote.stream(HI, config, stream_mode="messages"))
    assert "".join(message["content"] for message, _ in chunks) == "One moment."
    assert {metadata["langgraph_node"] for _, metadata in chunks} == {"model"}
    assert remote.get_state(config).interrupts[0].value == "Pay 4?"
    output = remote.invoke(langgraph.types.Command(resume="yes"), config)
    assert [message["type"] for message in output["messages"]] == TURNS
    assert next(remote.get_state_history(config)).values == output
    with pytest.raises(RemoteException, match="KeyError"):
        RemoteGraph("failing", sync_client=client).invoke(HI)


def test_remote_graph_as_a_node_of_a_langgraph_graph(client):
    builder = langgraph.graph.StateGraph(langgraph.graph.MessagesState).add_edge(START, "remote")
    graph = builder.add_node("remote", RemoteGraph("agent", sync_client=client)).compile(
        TheirSaver()
    )
    output = graph.invoke(HI, {"configurable": {"thread_id": "t"}})
    assert output["__interrupt__"][0].value == "Pay 4?"


def test_the_js_sdk(url, node):
    seen = node("langgraph.mjs", url)
    paused, resumed, failed, cancelled, joined = (
        [(part["event"], part["data"], part["id"]) for part in seen[name]]
        for name in ("paused", "resumed", "failed", "cancelled", "joined")
    )
    check_approval(paused, seen["state"], resumed)
    assert seen["created"] == {
        "run_id": paused[0][1]["run_id"],
        "thread_id": seen["found"][0]["thread_id"],
    }
    assert [len(state["values"]["messages"]) for state in seen["history"]] == [4, 3]
    assert (status(failed), of(failed, "error")[0]["error"]) == ("error", "KeyError")
    assert (status(cancelled), text(cancelled), seen["reconnects"]) == (
        "interrupted",
        "Wait",
        ["3"],
    )
    assert (joined, seen["run"]["status"]) == (cancelled, "interrupted")
