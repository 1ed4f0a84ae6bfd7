"""Each wire format, read into a message and sent back in the next request."""

import pytest
from model_server import (
    anthropic_block,
    anthropic_message,
    chat_call,
    chat_chunk,
    event,
    model_server,
    response_end,
    response_item,
)
from support import chain

from anabranch import Message, MessagesState, ToolNode

pytestmark = pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected")

USAGE = {
    "input_tokens": 10,
    "output_tokens": 7,
    "total_tokens": 17,
    "input_token_details": {"cache_read": 3, "cache_creation": 2},
    "output_token_details": {"reasoning": 4},
}
CACHE, THOUGHT = {"cached_tokens": 3, "cache_write_tokens": 2}, {"reasoning_tokens": 4}
BAD = '{"invalid_json": "{oops"}'


def double(n: int) -> int:
    """Twice a number."""
    return 2 * n


def args_delta(index, delta):
    return event("response.function_call_arguments.delta", output_index=index, delta=delta)


def json_delta(text):
    return event("input_json_delta", partial_json=text)


CALLING = {
    "chat": [
        chat_chunk({"reasoning_content": "Hm", "reasoning": "Hm"}),
        chat_chunk({"content": "On it"}) | {"usage": {"prompt_tokens": 10, "completion_tokens": 1}},
        chat_call('{"n":', "c1", "double"),
        chat_call("{oops", "c2", "double", index=1),
        chat_call(" 2}"),
        chat_chunk(finish_reason="tool_calls"),
        chat_chunk(
            usage={
                "prompt_tokens": 10,
                "completion_tokens": 7,
                "prompt_tokens_details": CACHE,
                "completion_tokens_details": THOUGHT,
            }
        ),
    ],
    "responses": [
        response_item("added", 0, "reasoning", id="rs_1", summary=[]),
        event("response.reasoning_summary_text.delta", output_index=0, delta="Hm"),
        response_item("done", 0, "reasoning", id="rs_1", encrypted_content="e1"),
        response_item("added", 1, "message", id="msg_1"),
        event("response.output_text.delta", output_index=1, delta="On it"),
        response_item("done", 1, "message", id="msg_1"),
        response_item("added", 2, "function_call", id="fc_1", call_id="c1", name="double"),
        args_delta(2, '{"n":'),
        response_item("added", 3, "reasoning", id="rs_2", summary=[]),
        response_item("done", 3, "reasoning", id="rs_2", encrypted_content="e2"),
        response_item("added", 4, "function_call", id="fc_2", call_id="c2", name="double"),
        args_delta(2, " 2}"),
        response_item(
            "done", 2, "function_call", call_id="c1", name="double", arguments='{"n": 2}'
        ),
        response_item("done", 4, "function_call", call_id="c2", name="double", arguments="{oops"),
        response_end(
            usage={
                "input_tokens": 10,
                "output_tokens": 7,
                "input_tokens_details": CACHE,
                "output_tokens_details": THOUGHT,
            }
        ),
    ],
    "anthropic": anthropic_message(
        [
            *anthropic_block(
                0,
                event("thinking", thinking="", signature=""),
                event("thinking_delta", thinking="Hm"),
                event("signature_delta", signature="s1"),
            ),
            *anthropic_block(1, event("redacted_thinking", data="e1")),
            *anthropic_block(2, event("text", text=""), event("text_delta", text="On it")),
            *anthropic_block(
                3,
                event("tool_use", id="c1", name="double", input={}),
                json_delta('{"n":'),
                json_delta(" 2}"),
            ),
            *anthropic_block(
                4, event("tool_use", id="c2", name="double", input={}), json_delta("{oops")
            ),
            *anthropic_block(
                5, event("server_tool_use", id="s", name="web_search", input={}), json_delta("{}")
            ),
        ],
        "tool_use",
        {"cache_read_input_tokens": 3, "cache_creation_input_tokens": 2},
        output_tokens=7,
        output_tokens_details={"thinking_tokens": 4},
    ),
}


def sent_back(name, error):
    good, bad = ({"name": "double", "arguments": args} for args in ('{"n": 2}', BAD))
    marked = error if error.startswith("Error") else f"Error: {error}"
    calls = [event("function", id="c1", function=good), event("function", id="c2", function=bad)]
    text = event("output_text", text="On it", annotations=[])
    reply = [
        event("thinking", thinking="Hm", signature="s1"),
        event("redacted_thinking", data="e1"),
        event("text", text="On it"),
        event("tool_use", id="c1", name="double", input={"n": 2}),
        event("tool_use", id="c2", name="double", input={"invalid_json": "{oops"}),
        event("server_tool_use", id="s", name="web_search", input={}),
    ]
    results = [
        event("tool_result", tool_use_id="c1", content="4"),
        event("tool_result", tool_use_id="c2", content=error, is_error=True),
    ]
    return {
        "chat": [
            {
                "role": "assistant",
                "content": "On it",
                "reasoning_content": "Hm",
                "tool_calls": calls,
            },
            {"role": "tool", "tool_call_id": "c1", "content": "4"},
            {"role": "tool", "tool_call_id": "c2", "content": marked},
        ],
        "responses": [
            event(
                "reasoning",
                id="rs_1",
                summary=[event("summary_text", text="Hm")],
                encrypted_content="e1",
            ),
            event("message", id="msg_1", role="assistant", status="completed", content=[text]),
            event("function_call", id="fc_1", call_id="c1", **good),
            event("reasoning", id="rs_2", summary=[], encrypted_content="e2"),
            event("function_call", id="fc_2", call_id="c2", **bad),
            event("function_call_output", call_id="c1", output="4"),
            event("function_call_output", call_id="c2", output=marked),
        ],
        "anthropic": [
            {"role": "assistant", "content": reply},
            {"role": "user", "content": results},
        ],
    }[name]


def turns(request):
    return request.get("messages") or request["input"]


async def reply_to(api, events):
    with model_server(events) as url:
        graph = chain(MessagesState, model=api.node(url)).compile()
        return (await graph.ainvoke({"messages": ["Hi"]}))["messages"][-1]


@pytest.mark.parametrize("way", ["raw", "helper"])
async def test_a_tool_loop(api, way):
    requests, tools = [], ToolNode([double])
    with model_server(CALLING[api.name], api.reply("Four"), requests=requests) as url:
        model = api.node(url, way, tools)
        graph = chain(MessagesState, ask=model, tools=tools, answer=model).compile()
        _, asked, _, failed, answer = (await graph.ainvoke({"messages": ["Hi"]}))["messages"]
    assert (asked.reasoning, asked.normalized_finish_reason) == ("Hm", "tool_call")
    assert (asked.usage, answer.text) == (USAGE, "Four")
    assert [(call["id"], call["args"]) for call in asked.invalid_tool_calls] == [("c2", "{oops")]
    assert turns(requests[1])[1:] == sent_back(api.name, failed.text)
    (tool,) = requests[0]["tools"]
    tool = tool.get("function", tool)
    assert (tool["name"], tool["description"]) == ("double", "Twice a number.")
    assert tool["input_schema" if api.name == "anthropic" else "parameters"]["required"] == ["n"]


async def test_another_providers_reasoning_is_not_sent(api, apis):
    for name in CALLING.keys() - {api.name}:
        request = str(api.request(["Hi", await reply_to(apis[name], CALLING[name])]))
        assert "On it" in request
        assert "Hm" not in request and "'e1'" not in request


async def test_calls_with_no_index_stay_apart_and_nan_is_invalid(apis):
    pieces = [('{"n":', "c1", "a"), ("1}", None, None), ('{"n": NaN}', "c2", "b")]
    events = [chat_call(*piece, index=None) for piece in pieces]
    message = await reply_to(apis["chat"], [*events, chat_chunk(finish_reason="tool_calls")])
    assert [(call["id"], call["args"]) for call in message.tool_calls] == [("c1", {"n": 1})]
    assert [call["id"] for call in message.invalid_tool_calls] == ["c2"]


@pytest.mark.parametrize(
    ("name", "events", "text", "reason"),
    [
        ("chat", [chat_chunk({"refusal": "No"}, "stop")], "No", "refusal"),
        ("chat", [chat_chunk({"content": "A"}, "length")], "A", "length"),
        (
            "responses",
            [event("response.refusal.delta", delta="No"), response_end()],
            "No",
            "refusal",
        ),
        (
            "responses",
            [response_end("incomplete", incomplete_details={"reason": "max_output_tokens"})],
            "",
            "length",
        ),
        ("anthropic", anthropic_message([], "refusal"), "", "refusal"),
        ("anthropic", anthropic_message([], "pause_turn"), "", "paused"),
    ],
)
async def test_finish_reasons(apis, name, events, text, reason):
    message = await reply_to(apis[name], events)
    assert (message.text, message.normalized_finish_reason) == (text, reason)
    assert len(turns(apis[name].request(["Hi", message]))) == (2 if text else 1)


async def test_a_failed_response_raises(apis):
    failed = response_end("failed", error={"code": "server_error", "message": "Broke"})
    with pytest.raises(apis["responses"].module.ResponseFailed, match="Broke") as caught:
        await reply_to(apis["responses"], [failed])
    assert caught.value.code == "server_error"


async def test_several_choices_are_refused(apis):
    with pytest.raises(ValueError, match="n above 1"):
        await reply_to(apis["chat"], [chat_chunk() | {"choices": [{"index": 1, "delta": {}}]}])


def test_an_invalid_call_that_nobody_answered_gets_its_error(api):
    call = {"id": "c1", "name": "double", "args": "{", "error": "Bad JSON"}
    assert "Bad JSON" in str(
        turns(api.request(["Hi", Message("ai", invalid_tool_calls=[call])]))[-1]
    )


def test_anthropic_takes_system_messages_apart(apis):
    assert apis["anthropic"].request([("system", "Be brief."), "Hi"]) == {
        "system": [event("text", text="Be brief.")],
        "messages": [{"role": "user", "content": [event("text", text="Hi")]}],
    }
