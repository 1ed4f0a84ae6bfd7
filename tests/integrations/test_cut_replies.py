"""No call runs from a reply that was cut off, refused or filtered, and the model is told why."""

import json

import pytest
from model_server import (
    anthropic_block,
    anthropic_message,
    chat_call,
    chat_chunk,
    event,
    langchain_model,
    model_server,
    response_end,
    response_item,
)

from anabranch import START, MessagesState, StateGraph, ToolNode, stream_message, tools_condition
from anabranch.integrations.langchain import relay_sync, to_langchain

pytestmark = pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected")

ARGS = '{"days": 3}'
PLACE = {"output_index": 0, "content_index": 0, "item_id": "msg_1"}
REFUSAL = [
    event("response.refusal.delta", delta="No", **PLACE),
    event("response.refusal.done", refusal="No", **PLACE),
]


def chat(reason, *before, args=ARGS):
    opening = chat_chunk({"role": "assistant"})
    return "chat", [opening, *before, chat_call(args, "c1", "purge"), chat_chunk(None, reason)]


def responses(status, reason=None, before=()):
    call = {"id": "fc_1", "call_id": "c1", "name": "purge"}
    details = reason and {"reason": reason}
    return "responses", [
        *before,
        response_item("added", 1, "function_call", arguments="", **call),
        event("response.function_call_arguments.delta", output_index=1, delta=ARGS),
        response_end(status, incomplete_details=details, created_at=1, model="m"),
    ]


def anthropic(reason):
    call = event("tool_use", id="c1", name="purge", input={})
    block = anthropic_block(0, call, event("input_json_delta", partial_json=ARGS))
    return "anthropic", anthropic_message(block, reason, output_tokens=3)


ENDINGS = {
    "chat length": (*chat("length"), "token limit"),
    "chat length, no arguments yet": (*chat("length", args=""), "token limit"),
    "chat model_length": (*chat("model_length"), "token limit"),
    "chat content_filter": (*chat("content_filter"), "content filter"),
    "chat error": (*chat("error"), "broke off"),
    "chat refusal": (*chat("tool_calls", chat_chunk({"refusal": "No"})), "refused"),
    "responses max_output_tokens": (*responses("incomplete", "max_output_tokens"), "token limit"),
    "responses content_filter": (*responses("incomplete", "content_filter"), "content filter"),
    "responses max_messages": (*responses("incomplete", "max_messages"), "broke off"),
    "responses incomplete": (*responses("incomplete"), "broke off"),
    "responses refusal": (*responses("completed", before=REFUSAL), "refused"),
    "anthropic max_tokens": (*anthropic("max_tokens"), "token limit"),
    "anthropic context": (*anthropic("model_context_window_exceeded"), "token limit"),
    "anthropic refusal": (*anthropic("refusal"), "refused"),
    "anthropic schema": (*anthropic("schema_enforcement_failed"), "schema"),
}


def agent(model, ran):
    def purge(days: int = 0):
        """Delete old drafts."""
        ran.append(days)

    builder = StateGraph(MessagesState).add_node("model", model).add_node(ToolNode([purge]))
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition).compile()


def through_langchain(name, url):
    tool = {"name": "purge", "description": "Delete old drafts.", "parameters": {"type": "object"}}
    model = langchain_model(name, url).bind_tools([tool])
    return lambda state: {"messages": [relay_sync(model.stream(to_langchain(state["messages"])))]}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_the_call_does_not_run_and_the_model_is_told(apis, ending):
    name, events, why = ENDINGS[ending]
    ran, requests = [], []
    with model_server(events, apis[name].reply("Sorry"), requests=requests) as url:
        async with agent(apis[name].node(url), ran).stream_events({"messages": ["Hi"]}) as run:
            shown = [await message async for message in run.messages]
            _, asked, answer, last = (await run.output)["messages"]
    assert (ran, asked.tool_calls, shown) == ([], [], [asked, last])
    assert why in asked.invalid_tool_calls[0]["error"]
    assert (answer.status, answer.tool_call_id) == ("error", "c1")
    sent = json.dumps(requests[1])
    assert why in sent and sent.count('"c1"') == 2 and "invalid_json" not in sent


# ChatOpenAI drops a refusal that is streamed through Chat Completions.
@pytest.mark.parametrize("ending", [ending for ending in ENDINGS if ending != "chat refusal"])
def test_the_same_through_langchain(ending):
    name, events, why = ENDINGS[ending]
    ran, requests = [], []
    with model_server(events, requests=requests) as url:
        graph = agent(through_langchain(name, url), ran)
        with graph.stream_events({"messages": ["Hi"]}) as run:
            next(state for state in run.values if len(state["messages"]) == 4)
    assert ran == []
    assert why in json.dumps(requests[1])


@pytest.mark.parametrize(
    "ending", [chat("tool_calls"), responses("completed"), anthropic("tool_use")]
)
def test_a_whole_reply_through_langchain_keeps_its_call(ending):
    with model_server(ending[1]) as url:
        builder = StateGraph(MessagesState).add_node("model", through_langchain(ending[0], url))
        reply = (
            builder.add_edge(START, "model").compile().invoke({"messages": ["Hi"]})["messages"][1]
        )
    assert (reply.tool_calls[0]["args"], reply.normalized_finish_reason) == (
        {"days": 3},
        "tool_call",
    )


@pytest.mark.parametrize("hidden", [False, True])
async def test_a_reply_written_by_hand(hidden):
    async def model(state):
        async with stream_message(hidden=hidden) as reply:
            if len(state["messages"]) == 1:
                await reply.tool_call(ARGS, id="c1", name="purge")
                await reply.finish_reason("length")
            return {"messages": [reply.message]}

    ran = []
    async with agent(model, ran).stream_events({"messages": ["Hi"]}) as run:
        assert [await message.tool_calls async for message in run.messages] == [[], []]
        assert "token limit" in (await run.output)["messages"][2].text
    assert ran == []
