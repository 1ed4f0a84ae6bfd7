"""The frames of the LangGraph format, and its answers to bad requests."""

import json

import httpx
import pytest
from langchain_core.messages import AIMessageChunk
from serving import serving
from starlette.applications import Starlette
from starlette.routing import Route

from anabranch import (
    START,
    Message,
    MessagesState,
    StateGraph,
    StreamChannel,
    StreamTransformer,
    ToolNode,
    get_stream_writer,
    get_tool_writer,
)
from anabranch.server import LangGraphEncoder, RunResponse, create_app
from anabranch.testing import ScriptedModel, ScriptedReply

FORGERY = 'a\n\nevent: end\ndata: {"status": "success"}\n\n\u2028'


def chain(**nodes):
    builder, last = StateGraph(MessagesState), START
    for name, action in nodes.items():
        builder.add_node(name, action).add_edge(last, name)
        last = name
    return builder.compile()


async def frames(graph, encoder, messages=("Hi",), **options):
    async def endpoint(request):
        return RunResponse(graph.stream_events({"messages": list(messages)}, **options), encoder)

    transport = httpx.ASGITransport(Starlette(routes=[Route("/", endpoint)]))
    async with httpx.AsyncClient(transport=transport) as http:
        body = (await http.get("http://localhost/")).text
    lines = [block.split("\n") for block in body.split("\n\n")[:-1]]
    found = [
        (event[len("event: ") :], json.loads(data[len("data: ") :])) for event, data, _ in lines
    ]
    assert (found[0][0], found[-1][0]) == ("metadata", "end")
    return found[1:-1]


async def test_chunks_add_up_to_the_message():
    calls = [{"id": f"c{n}", "name": "add", "args": {"a": n, "b": "x y"}} for n in range(2)]
    usage = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}
    reply = ScriptedReply(FORGERY, reasoning="Let me see.", tool_calls=calls, usage=usage)
    found = await frames(chain(model=ScriptedModel(reply)), LangGraphEncoder())
    assert {event for event, _ in found} == {"values", "messages", "updates"}
    first, *rest = [AIMessageChunk(**data[0]) for event, data in found if event == "messages"]
    whole = first + rest
    assert (whole.id, whole.content) == (found[-1][1]["messages"][-1]["id"], FORGERY)
    assert whole.tool_calls == [{**call, "type": "tool_call"} for call in calls]
    assert whole.additional_kwargs == {"reasoning_content": "Let me see."}
    assert (whole.usage_metadata, whole.chunk_position) == (usage, "last")


@pytest.mark.parametrize("subgraphs", [False, True])
async def test_subgraphs_and_their_tool_results(subgraphs):
    async def work():
        await get_tool_writer().send("half")
        return "done"

    model = ScriptedModel(ScriptedReply(tool_calls=[{"id": "c", "name": "work"}]))
    graph = chain(child=chain(model=model, tools=ToolNode([work])))
    encoder = LangGraphEncoder(["messages-tuple", "tools", "lifecycle"], subgraphs=subgraphs)
    found = await frames(graph, encoder, [Message("tool", "old", tool_call_id="b")])
    inner = [(event.split("|")[0], data) for event, data in found if "|child:" in event]
    assert [data["event"] for mode, data in inner if mode == "lifecycle"] == [
        "started",
        "completed",
    ]
    results = [d[0] for e, d in found if e.startswith("messages") and d[0]["type"] == "tool"]
    assert [result["content"] for result in results] == ["done"]
    call = {"toolCallId": "c", "name": "work"}
    tools = [
        {"event": "on_tool_start", **call, "input": {}},
        {"event": "on_tool_event", **call, "data": "half"},
        {"event": "on_tool_end", **call, "output": results[0]},
    ]
    assert [data for mode, data in inner if mode == "tools"] == (tools if subgraphs else [])


async def test_custom_events_and_named_channels():
    class Echo(StreamTransformer):
        routed_methods = ("custom",)

        def init(self):
            self.channel = StreamChannel("echo")
            return {"echo": self.channel}

        def process(self, event):
            self.channel.push(event["params"]["data"])
            return True

    graph = chain(node=lambda state: get_stream_writer()(7))
    found = await frames(graph, LangGraphEncoder("custom"), transformers=[Echo])
    assert sorted(found, key=str) == [("custom", 7), ("custom", {"name": "echo", "payload": 7})]


async def test_a_reply_that_fails_is_closed_before_the_error():
    model = ScriptedModel(ScriptedReply("Half", error=KeyError("a secret")))
    found = await frames(chain(model=model), LangGraphEncoder(["messages-tuple", "lifecycle"]))
    assert [event for event, _ in found] == [
        "lifecycle",
        "messages",
        "messages",
        "lifecycle",
        "error",
    ]
    assert found[2][1][0]["response_metadata"] == {"finish_reason": "error"}
    assert found[3][1]["error"].keys() == {"error", "message"}
    assert "secret" not in str(found)


@pytest.fixture(scope="module")
def http():
    app = create_app({"graph": chain(node=lambda state: None)})
    with serving(app) as url, httpx.Client(base_url=url) as http:
        http.post("/threads", json={"thread_id": "t"}).raise_for_status()
        yield http


BAD_FIELDS = {
    "/threads": {"thread_id": [1], "metadata": [[]], "if_exists": ["x"], "supersteps": [[{}]]},
    "/threads/search": {
        "limit": [-1, True, "1", 10**30],
        "offset": [-1, "1"],
        "status": ["odd", ""],
    },
    "/threads/t/history": {"limit": [1.5], "before": [1], "checkpoint": [[], "c"]},
    "/threads/t/runs/stream": {
        "assistant_id": [None, []],
        "input": ["Hi", []],
        "command": ["go"],
        "stream_mode": [1, "tokens", [[]], [{}]],
        "stream_subgraphs": ["yes"],
        "stream_resumable": [1],
        "on_disconnect": ["stay", []],
        "multitask_strategy": ["undo"],
        "config": [[]],
        "metadata": ["x"],
        "checkpoint": [1],
        "checkpoint_id": [{}],
        "interrupt_before": [["none"], "node", [[]]],
        "context": [[1]],
    },
}


@pytest.mark.parametrize("path", BAD_FIELDS)
def test_a_bad_field_is_named(http, path):
    for name, values in BAD_FIELDS[path].items():
        for value in values:
            response = http.post(path, json={"assistant_id": "graph", name: value})
            assert (response.status_code, name in response.text) == (422, True), (name, value)


@pytest.mark.parametrize(
    ("method", "path", "body", "code"),
    [
        ("GET", "/info", None, 200),
        ("GET", "/threads/t/state", None, 200),
        ("GET", "/threads/none/state", None, 404),
        ("DELETE", "/threads/none", None, 404),
        ("GET", "/threads/t/runs/none/stream", None, 404),
        ("POST", "/threads/t/runs/none/cancel", None, 404),
        ("POST", "/threads/t/runs/none/cancel?action=rollback", None, 404),
        ("POST", "/threads", {"thread_id": "t", "if_exists": "raise"}, 409),
        ("POST", "/runs/stream", {"assistant_id": "none"}, 404),
        ("POST", "/threads/none/runs/stream", {"if_not_exists": "reject"}, 404),
        ("POST", "/threads/t/runs/stream", {"command": {"goto": [{"node": "node"}]}}, 422),
        ("POST", "/threads/t/runs/stream", {"command": {"update": []}}, 422),
        ("POST", "/threads/t/runs/stream", {"command": {"resume": 1}, "input": {"a": 1}}, 422),
    ],
)
def test_status_codes(http, method, path, body, code):
    body = body and {"assistant_id": "graph", **body}
    assert http.request(method, path, json=body).status_code == code
