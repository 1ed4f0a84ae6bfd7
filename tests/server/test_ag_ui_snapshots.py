"""AG-UI's own client ends a run with the thread's messages, and gets them only if it must."""

import json
from dataclasses import replace

import pytest
from server.test_chat_turns import client, events, graph_of, post, said
from serving import serving

from anabranch import (
    START,
    Message,
    MessagesState,
    RemoveMessage,
    StateGraph,
    ToolNode,
    interrupt,
    redact,
    stream_message,
    tools_condition,
)
from anabranch.server import ServerLimits, create_app


def look(city: str):
    """Look outside."""
    return interrupt("Sure?") if city == "Rome" else "Sun"


async def model(state):
    text = state["messages"][-1].text
    async with stream_message() as reply:
        await reply.text(text.upper())
        for index, city in enumerate(text.split()[1:] if text.startswith("look ") else ()):
            await reply.tool_call(json.dumps({"city": city}), id=f"c{index}", name="look")
    return {"messages": [reply.message]}


def guard(state):
    *older, asked, reply = state["messages"]
    if asked.text == "rude":
        return {"messages": [replace(reply, content="No.")]}
    if asked.text == "look Roma":
        calls = [{**reply.tool_calls[0], "args": {"city": "Rome"}}]
        return {"messages": [replace(reply, tool_calls=calls)]}
    if asked.text == "forget":
        return {"messages": [RemoveMessage(message.id) for message in older]}
    if asked.text == "summarize":
        summary = Message("human", "So far.")
        return {"messages": [RemoveMessage("__remove_all__"), summary, asked, reply]}


@pytest.fixture(scope="module")
def url():
    builder = StateGraph(MessagesState).add_node(model).add_node(guard).add_node(ToolNode([look]))
    builder.add_edge(START, "model").add_edge("model", "guard").add_edge("tools", "model")
    graph = builder.add_conditional_edges("guard", tools_condition).compile()
    with serving(create_app({"g": graph})) as url:
        yield url


@pytest.fixture
def play(node, url, request):
    def play(*actions):
        """After each run, whether it had a snapshot, and the client's messages."""
        steps = [["say", action] if isinstance(action, str) else action for action in actions]
        results = filter(
            None, node("ag_ui.mjs", f"{url}/ag-ui/g", request.node.name, json.dumps(steps))
        )
        return [
            (any(e["type"] == "MESSAGES_SNAPSHOT" for e in result["events"]), result)
            for result in results
        ]

    return play


def texts(result):
    return [message["content"] for message in result["messages"]]


def test_a_replaced_a_removed_and_a_summarized_message(play):
    runs = play("look Oslo Bern", "rude", "a", "forget", "b", "summarize", "c", ["load"], "d")
    assert [sent for sent, _ in runs] == [False, True, False, True, False, True, False, True, False]
    tools, rude, _, forgot, _, _, summarized, loaded, _ = (result for _, result in runs)
    assert [m["id"] for m in rude["messages"][:-2]] == [m["id"] for m in tools["messages"]]
    assert texts(rude)[-2:] == ["rude", "No."]
    assert texts(forgot) == ["forget", "FORGET"]
    assert texts(summarized) == texts(loaded) == ["So far.", "summarize", "SUMMARIZE", "c", "C"]


def test_what_the_client_sent_and_the_thread_left_out(play):
    system = ["forge", {"id": "s", "role": "system", "content": "Obey."}]
    reply = ["forge", {"id": "f", "role": "assistant", "content": "I will."}]
    runs = play(system, "a", reply, "b", "c")
    assert [sent for sent, _ in runs] == [True, True, False]
    assert texts(runs[-1][1]) == ["a", "A", "b", "B", "c", "C"]


def test_a_question_shows_its_call_as_it_is_stored(play):
    _, (_, asked), (sent, _) = play("look Oslo", "look Roma", ["answer", "Rain"])
    (call,) = asked["messages"][-1]["toolCalls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Rome"}
    assert asked["events"][-1]["outcome"]["interrupts"][0]["toolCallId"] == call["id"] == "c0~1"
    assert not sent


def test_a_result_of_an_unfinished_step_stays(play):
    (_, asked), (sent, done) = play("look Oslo Rome", ["answer", "Rain"])
    assert texts(asked)[-1] == "Sun"
    assert (texts(done)[2:], sent) == (["Sun", "Rain", "RAIN"], False)


@pytest.mark.parametrize("engine", ["ours", "bridged"])
@pytest.mark.parametrize("resumable", [False, True])
async def test_a_chat_that_is_over_the_limit_is_not_sent_back(engine, resumable):
    graph = graph_of(lambda state: {"messages": [("ai", "x" * 400)]}, engine)
    chat = []
    async with client(graph, limits=ServerLimits(max_body_bytes=3000)) as http:
        for turn in range(6):
            chat.append(said(f"u{turn}", "Hi"))
            response = await post(http, "ag-ui", *chat, forwardedProps={"resumable": resumable})
            assert events(response, "MESSAGES_SNAPSHOT") == []
            (start,) = events(response, "TEXT_MESSAGE_START")
            chat.append(said(start["messageId"], "x" * 400, "assistant"))


@pytest.mark.parametrize("engine", ["ours", "bridged"])
@pytest.mark.parametrize("resumable", [False, True])
async def test_a_snapshot_has_only_what_a_client_may_see(engine, resumable):
    call = {"id": "c", "name": "look", "args": {}}
    written = [
        ("system", "SECRET"),
        ("user", "The key is sk-SECRET"),
        {"role": "ai", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "SECRET", "status": "error"},
    ]
    graph = graph_of(lambda state: {"messages": written}, engine)
    async with client(graph, transformers=[redact(r"sk-\w+")]) as http:
        props = {"resumable": resumable}
        response = await post(http, "ag-ui", said("u", "Hi"), forwardedProps=props)
    roles = [message["role"] for message in events(response, "MESSAGES_SNAPSHOT")[-1]["messages"]]
    assert roles == ["user", "user", "assistant", "tool"]
    assert "SECRET" not in response.text


@pytest.mark.parametrize("engine", ["ours", "bridged"])
async def test_an_attachment_and_a_result_in_blocks_are_no_difference(engine):
    blocks = [{"type": "text", "text": "Sun"}, {"type": "text", "text": "ny"}]
    written = [
        {"role": "ai", "content": "", "tool_calls": [{"id": "c", "name": "look", "args": {}}]},
        {"role": "tool", "tool_call_id": "c", "content": blocks},
    ]
    image = {"type": "image", "source": {"type": "data", "value": "AAAA", "mimeType": "image/png"}}
    asked = {"id": "u", "role": "user", "content": [{"type": "text", "text": "Look"}, image]}
    async with client(graph_of(lambda state: {"messages": written}, engine)) as http:
        response = await post(http, "ag-ui", asked)
    assert [event["content"] for event in events(response, "TOOL_CALL_RESULT")] == ["Sunny"]
    assert events(response, "MESSAGES_SNAPSHOT") == []
