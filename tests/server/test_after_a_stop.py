"""What LangGraph's clients send after a Stop or a pause, and what the thread makes of it."""

from threading import Event, Timer
from uuid import uuid4

import anyio
import httpx
import pytest
from chat_graphs import chat_server
from serving import serving, sse_frames

from anabranch import START, MessagesState, StateGraph, stream_message
from anabranch.history import IN_DOUBT, NEVER_RAN
from anabranch.server import create_app

both = pytest.mark.parametrize("graph", ["ours", "bridged"])
MADE_UP = {"type": "tool", "tool_call_id": "call_0", "content": "Handled."}


class Chat:
    def __init__(self, client, graph):
        self.client, self.graph, self.path = client, graph, f"/threads/{uuid4().hex[:8]}"

    def run(self, **body):
        body["assistant_id"] = self.graph
        self.client.post(f"{self.path}/runs/stream", json=body).raise_for_status()
        return self.texts()

    def say(self, *messages):
        return self.run(input={"messages": messages})

    def stop(self, text):
        """Leave once the reply has named `wait`. Gives the id of that reply."""
        body = {"assistant_id": self.graph, "input": {"messages": [text]}}
        body |= {"stream_mode": "messages-tuple", "stream_subgraphs": True}
        with self.client.stream("POST", f"{self.path}/runs/stream", json=body) as response:
            for event, data, _ in sse_frames(response):
                if event.startswith("messages") and "wait" in data[0]["content"]:
                    stopped = response.headers["content-location"]
                    self.client.post(f"{stopped}/cancel", json={}).raise_for_status()
                    return data[0]["id"]
        raise AssertionError("The reply never came.")

    def state(self):
        return self.client.get(f"{self.path}/state").json()

    def texts(self):
        return [message["content"] for message in self.state()["values"]["messages"]]


@pytest.fixture(scope="module")
def client():
    with chat_server("uvicorn") as url, httpx.Client(base_url=url, timeout=20) as client:
        yield client


@pytest.fixture
def chat(client, graph):
    return Chat(client, graph)


@both
def test_a_reload_shows_the_half_reply(chat):
    reply = chat.stop("wait")
    (latest,) = chat.client.post(f"{chat.path}/history", json={"limit": 1}).json()
    for state in chat.state(), latest:
        _, cut = state["values"]["messages"]
        assert (cut["id"], cut["content"]) == (reply, "1: wait")


@both
@pytest.mark.parametrize("text", ["wait", "delegate wait"])
def test_a_stop_is_not_a_failure(chat, text):
    chat.stop(text)
    assert [task["error"] for task in chat.state()["tasks"]] == [None]
    assert chat.client.get(chat.path).json()["status"] == "interrupted"


@both
@pytest.mark.parametrize("same_id", [True, False])
def test_a_resent_half_reply_neither_replaces_nor_doubles_ours(chat, same_id):
    reply = chat.stop("wait")
    calls = [{"id": "call_0", "name": "weather", "args": {}}]
    half = {"type": "ai", "id": reply if same_id else "x", "content": "1:", "tool_calls": calls}
    assert chat.say(half, MADE_UP, "B")[:-1] == ["wait", "1: wait", "B"]
    assert chat.say({**half, "id": reply}, "C")[:3] == ["wait", "1: wait", "B"]


@both
@pytest.mark.parametrize("more", [["B"], []], ids=["with_a_message", "alone"])
def test_a_made_up_result_does_not_stand_for_a_stopped_call(chat, more):
    chat.stop("delegate wait")
    assert chat.say(MADE_UP, *more)[:-1] == ["delegate wait", "", IN_DOUBT, *more]
    assert "Handled." not in chat.say(MADE_UP, "C")


@both
def test_typing_past_an_approval(chat):
    chat.say("refund")
    assert chat.say(MADE_UP, "B")[:-1] == ["refund", "", NEVER_RAN, "B"]


@both
def test_a_client_answers_a_paused_call_itself(chat):
    chat.say("refund")
    assert chat.say(MADE_UP) == ["refund", "", "Handled.", "Done."]


@both
def test_a_hidden_error_that_comes_back_does_not_replace_the_real_one(chat):
    chat.say("crash")
    failed = chat.state()["values"]["messages"][2]
    chat.say({**failed, "status": "success"}, "B")
    assert chat.state()["values"]["messages"][2] == failed


@both
def test_an_edit_and_its_approval_in_one_command(chat):
    chat.say("refund")
    reply = chat.state()["values"]["messages"][-1]
    reply["tool_calls"][0]["args"] = {"order": "b"}
    command = {"update": {"messages": [reply]}, "resume": True}
    assert chat.run(command=command) == ["refund", "", "b: True", "Done."]


@both
def test_an_old_pause_answered_again(chat, graph):
    chat.say("refund")
    again = {"command": {"resume": False}, "checkpoint": chat.state()["checkpoint"]}
    assert chat.run(command={"resume": True}) == ["refund", "", "a: True", "Done."]
    if graph == "ours":
        assert chat.run(**again) == ["refund", "", "a: False", "Done."]
    else:
        with pytest.raises(httpx.HTTPStatusError, match="409"):
            chat.run(**again)


@pytest.mark.parametrize("format", ["langgraph", "ai-sdk"])
def test_a_message_waits_for_a_run_that_is_slow_to_stop(format):
    cleaned = Event()

    async def talk(state):
        async with stream_message() as reply:
            await reply.text("wait")
            try:
                if len(state["messages"]) == 1:
                    await anyio.sleep_forever()
            finally:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(cleaned.wait, 20)
        return {"messages": [reply.message]}

    graph = StateGraph(MessagesState).add_node(talk).add_edge(START, "talk").compile()
    with serving(create_app({"slow": graph})) as url, httpx.Client(base_url=url) as client:
        chat = Chat(client, "slow")
        body = {
            "assistant_id": "slow",
            "input": {"messages": ["A"]},
            "stream_mode": "messages-tuple",
        }
        with client.stream("POST", f"{chat.path}/runs/stream", json=body) as response:
            frames = sse_frames(response)
            next(data for event, data, _ in frames if event == "messages" and data[0]["content"])
        Timer(0.4, cleaned.set).start()  # longer than the server waits for news of a Stop
        if format == "langgraph":
            chat.say("B")
        else:
            message = {"id": "b", "role": "user", "parts": [{"type": "text", "text": "B"}]}
            body = {"id": chat.path.rpartition("/")[2], "messages": [message]}
            client.post("/ai-sdk/slow", json=body).raise_for_status()
        assert chat.texts() == ["A", "wait", "B", "wait"]
