"""All that OpenAI's two formats carry is kept, and any history makes a request that they take."""

import json
from dataclasses import replace

import pytest
from model_server import chat_chunk, event, model_server, response_end, response_item
from provider_rules import RULES
from support import chain

from anabranch import Message, MessagesState
from anabranch.integrations.openai import chat_request, relay_sync, responses_request

pytestmark = pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected")

REQUESTS = {"chat": chat_request, "responses": responses_request}
STOP = chat_chunk(finish_reason="stop")
PAY = {"name": "pay", "arguments": "{}"}


@pytest.fixture
def reply_to(apis):
    async def relayed(name, events):
        with model_server(events) as url:
            graph = chain(MessagesState, model=apis[name].node(url)).compile()
            async with graph.stream_events({"messages": ["Hi"]}) as run:
                (shown,) = [await message async for message in run.messages]
                reply = (await run.output)["messages"][-1]
        assert shown == reply == Message.from_dict(json.loads(json.dumps(reply.to_dict())))
        assert reply.metadata["api"] == name
        return reply

    return relayed


def sent(name, *messages):
    """What follows a first turn in the request, which the API's rules must allow."""
    request = REQUESTS[name](["Hi", *messages])
    RULES[name](json.loads(json.dumps(request, ensure_ascii=False).encode()))
    return request["messages" if name == "chat" else "input"][1:]


def kinds(message):
    return [block["type"] for block in message.blocks]


def deltas(*each):
    return [*map(chat_chunk, each), STOP]


async def test_thought_signatures_go_back(reply_to):
    signed = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    call = event("function", id="c1", function=PAY, **signed)
    reply = await reply_to("chat", deltas({"tool_calls": [call]}, signed))
    assert sent("chat", reply)[0] == {
        "role": "assistant",
        "content": None,
        "tool_calls": [call],
        **signed,
    }
    assert "c2ln" not in str(sent("responses", reply))


async def test_reasoning_details_go_back_joined(reply_to):
    pieces = [event("reasoning.text", index=0, text=text) for text in ("Let me ", "see.")]
    pieces += [event("reasoning.text", index=0, signature="s")]
    pieces += [event("reasoning.encrypted", index=0, data=data) for data in "ab"]
    thoughts = ({"reasoning_details": [piece]} for piece in pieces)
    reply = await reply_to("chat", deltas(*thoughts, {"content": "Yes"}))
    assert (kinds(reply), reply.reasoning) == (["reasoning", "text"], "Let me see.")
    whole = event("reasoning.text", index=0, text="Let me see.", signature="s")
    assert sent("chat", reply)[0]["reasoning_details"] == [whole, *pieces[3:]]


async def test_content_that_is_a_list_keeps_its_order(reply_to):
    def thinking(text):
        return event("thinking", thinking=[event("text", text=text)])

    parts = [thinking("ab"), event("text", text="cd"), event("reference", ids=[1]), thinking("e")]
    contents = [thinking("a")], [thinking("b"), event("text", text="c")], "d", parts[2:], "f"
    reply = await reply_to("chat", deltas(*({"content": each} for each in contents)))
    assert (reply.reasoning, reply.text) == ("abe", "cdf")
    assert chat_request([reply])["messages"][0]["content"] == [*parts, event("text", text="f")]


async def test_citations_media_and_fields_of_a_later_day(reply_to):
    place = {"url": "https://example.com", "start_index": 0, "end_index": 2}
    image = event("image_url", image_url={"url": "data:image/png;base64,aGk="})
    search = {"index": 0, "type": "search", "arguments": "{}"}
    events = deltas(
        {"executed_tools": [search]},
        {"executed_tools": [search | {"output": "Found"}]},
        {"audio": {"id": "a1", "transcript": "Hi", "data": "YQ=="}, "mood": "gl"},
        {"audio": {"data": "Yg=="}, "mood": "ad", "images": [image]},
        {"annotations": [event("url_citation", url_citation=place)]},
        {"audio": {"expires_at": 2**40}},
    )
    events[-1] = STOP | {"citations": ["https://example.org"]}
    reply = await reply_to("chat", events)
    assert kinds(reply) == ["server_tool_call", "server_tool_result", "text", "image", "audio"]
    assert reply.blocks[2]["annotations"] == [
        event("citation", **place, extras={"type": "url_citation"}),
        event("citation", url="https://example.org"),
    ]
    assert (reply.blocks[4]["base64"], reply.metadata["extras"]) == ("YWI=", {"mood": "glad"})
    turn = {"role": "assistant", "content": "Hi", "images": [image]}
    assert sent("chat", reply) == [turn | {"audio": {"id": "a1"}}]
    reply.blocks[4]["extras"]["expires_at"] = 1
    assert sent("chat", reply) == [turn]


async def test_a_custom_call_has_its_text_as_input(reply_to):
    pieces = [{"id": "c1", "custom": {"name": "sql", "input": "SEL"}}, {"custom": {"input": "ECT"}}]
    reply = await reply_to("chat", deltas(*({"tool_calls": [{"index": 0, **p}]} for p in pieces)))
    assert reply.tool_calls[0]["args"] == {"input": "SELECT"}
    whole = event("custom", id="c1", custom={"name": "sql", "input": "SELECT"})
    assert sent("chat", reply)[0]["tool_calls"] == [whole]


async def test_usage_is_the_last_total_and_counts_reasoning(reply_to):
    details = {"completion_tokens_details": {"reasoning_tokens": 6, "image_tokens": 0}}
    totals = [{"prompt_tokens": 3, "completion_tokens": n, "total_tokens": 9 + n} for n in (1, 2)]
    events = [chat_chunk({"content": "a"}) | {"usage": totals[0]}]
    reply = await reply_to("chat", [*events, chat_chunk(usage=totals[1] | details)])
    assert reply.usage == {
        "input_tokens": 3,
        "output_tokens": 8,
        "total_tokens": 11,
        "output_token_details": {"reasoning": 6, "image": 0},
    }


def spoken(id, *parts, **fields):
    return event("message", id=id, role="assistant", status="completed", content=[*parts], **fields)


def said(text, *annotations):
    return event("output_text", text=text, annotations=[*annotations])


def streamed(*items):
    """Each item begins in its turn. The searches end last, in the opposite order."""
    events = []
    for at, item in enumerate(items):
        events.append(response_item("added", at, **item))
        for place, part in enumerate(item["content"] if item["type"] == "message" else ()):
            where = {"output_index": at, "content_index": place}
            events.append(event("response.output_text.delta", delta=part["text"][:2], **where))
        if item["type"] != "web_search_call":
            events.append(response_item("done", at, **item))
    searches = [(at, item) for at, item in enumerate(items) if item["type"] == "web_search_call"]
    events += [response_item("done", at, **item) for at, item in reversed(searches)]
    return [*events, response_end(output=[*items])]


SUMMARY = [event("summary_text", text=text) for text in ("One.", "Two.")]
THOUGHT = event("reasoning", id="rs_1", summary=SUMMARY, encrypted_content="e")
CALL = event("function_call", id="fc_1", call_id="c1", namespace="bank", **PAY)
CITED = event("url_citation", url="https://example.com", title="E", start_index=0, end_index=4)
FILED = event("file_citation", file_id="f1", filename="a.pdf", index=3)
ITEMS = [
    event("compaction", id="cmp_1", encrypted_content="c"),
    spoken("msg_1", said("Looking."), phase="commentary"),
    THOUGHT,
    event("web_search_call", id="ws_1", status="completed", action={"query": "a"}),
    event("web_search_call", id="ws_2", status="failed", action={"query": "b"}),
    event("image_generation_call", id="ig_1", status="completed", result="aGk="),
    event("shell_call", id="sh_1", call_id="s1", environment=event("container_reference")),
    event("shell_call_output", id="sho_1", call_id="s1", output=[{"stdout": "ok"}]),
    event("hologram", id="ho_1", depth=3),
    spoken("msg_2", said("Here", CITED, FILED), phase="final_answer"),
    CALL,
]


@pytest.mark.parametrize("events", [streamed(*ITEMS), [response_end(output=ITEMS)]])
async def test_every_item_goes_back_as_it_came(reply_to, events):
    reply = await reply_to("responses", events)
    assert (reply.text, reply.reasoning) == ("Looking.\n\nHere", "One.\n\nTwo.")
    assert [call["id"] for call in reply.tool_calls] == ["c1"]
    ((text, (citation, _)),) = [
        (block["text"], block["annotations"]) for block in reply.blocks if "annotations" in block
    ]
    assert text[citation["start_index"] : citation["end_index"]] == "Here"
    assert event("image", id="ig_1", mime_type="image/png", base64="aGk=") in reply.blocks
    results = [block for block in reply.blocks if block["type"] == "server_tool_result"]
    assert {b["tool_call_id"]: b["status"] == "error" for b in results} == {
        **dict.fromkeys(("ws_1", "ig_1", "sh_1"), False),
        "ws_2": True,
    }
    assert sent("responses", reply)[:-1] == ITEMS
    assert sent("chat", reply)[0]["content"] == reply.text


async def test_a_reply_that_lost_a_block_or_comes_twice_goes_without_ids(reply_to):
    reply = await reply_to("responses", streamed(THOUGHT, spoken("msg_1", said("On it")), CALL))
    for edit in ({"reasoning_blocks": []}, {"content": ""}, {"metadata": {}}):
        items = sent("responses", replace(reply, **edit))
        assert not any("id" in item or item["type"] == "reasoning" for item in items)
        assert items[-2]["name"] == "pay"
    assert len(sent("responses", reply, replace(reply, id="again"))) == 7


async def test_reasoning_goes_back_only_with_the_item_after_it(reply_to):
    text = spoken("msg_1", said("Well"))
    assert sent("responses", await reply_to("responses", streamed(text, THOUGHT))) == [text]
    reply = await reply_to("responses", streamed(THOUGHT, spoken("msg_1"), CALL))
    assert [item.get("id") for item in sent("responses", reply)] == ["rs_1", "msg_1", "fc_1", None]


def test_a_reply_that_version_1_stored_goes_back():
    thought = {"reasoning": "Hm", "item_id": "rs_1", "led_to": {"id": "fc_1", "call_id": "c1"}}
    calls = [{"id": "c1", "name": "pay", "args": {}}]
    reply = Message("ai", "On it", reasoning_blocks=[thought], tool_calls=calls)
    assert [item.get("id") for item in sent("responses", reply)] == [None, "rs_1", "fc_1", None]
    reply = replace(reply, reasoning_blocks=[{"reasoning": "Hm", "chat_field": "reasoning"}])
    assert sent("chat", reply)[0]["reasoning"] == "Hm"


@pytest.mark.parametrize(
    ("item", "name", "result", "expected"),
    [
        (event("custom_tool_call", name="sql", input="SELECT"), "sql", "1", {"output": "1"}),
        (event("apply_patch_call", operation={}), "apply_patch", "ok", {"status": "completed"}),
        (event("shell_call", action={}), "shell", "ok", {"type": "shell_call_output"}),
        (event("tool_search_call", execution="client"), "tool_search", "[{}]", {"tools": [{}]}),
        (
            event("computer_call", action={}),
            "computer",
            [event("image", file_id="f1")],
            {"output": event("computer_screenshot", file_id="f1")},
        ),
    ],
)
async def test_a_built_in_tool_that_the_program_runs(reply_to, item, name, result, expected):
    item = item | {"id": "x_1", "call_id": "c1"}
    reply = await reply_to("responses", streamed(item))
    assert (reply.tool_calls[0]["name"], reply.normalized_finish_reason) == (name, "tool_call")
    call, output = sent("responses", reply, Message("tool", result, tool_call_id="c1"))
    assert (call, output | expected) == (item, output)
    assert len(sent("responses", reply, "Never mind")) == 3


async def test_a_request_for_approval_is_denied_unless_answered(reply_to):
    reply = await reply_to("responses", streamed(event("mcp_approval_request", id="ap_1", **PAY)))
    answer = event("mcp_approval_response", approval_request_id="ap_1", approve=True)
    assert sent("responses", reply, Message("human", [answer]))[1:] == [answer]
    assert sent("responses", reply, "What?")[1] == answer | {"approve": False}


PDF, PNG = "data:application/pdf;base64,aGk=", "data:image/png;base64,aGk="
FILES = [
    (
        event("image", base64="aGk=", mime_type="image/png"),
        event("image_url", image_url={"url": PNG}),
        event("input_image", image_url=PNG, detail="auto"),
    ),
    (
        event("file", base64="aGk=", mime_type="application/pdf", filename="a.pdf"),
        event("file", file={"file_data": PDF, "filename": "a.pdf"}),
        event("input_file", file_data=PDF, filename="a.pdf"),
    ),
    (
        event("audio", base64="aGk=", mime_type="audio/mpeg"),
        event("input_audio", input_audio={"data": "aGk=", "format": "mp3"}),
        event("input_audio", audio_url="data:audio/mpeg;base64,aGk="),
    ),
]


@pytest.mark.parametrize(("block", "chat", "responses"), FILES)
def test_files_take_each_form(block, chat, responses):
    assert sent("chat", Message("human", [block]))[0]["content"] == [chat]
    assert sent("responses", Message("human", [block]))[0]["content"] == [responses]
    assert sent("responses", Message("human", [chat]))[0]["content"] == [responses]
    asks = Message("ai", tool_calls=[{"id": id, "name": "draw", "args": {}} for id in "ab"])
    result = Message("tool", [block], tool_call_id="a")
    assert sent("responses", asks, result)[2]["output"] == [responses]
    turns = sent("chat", asks, result)
    assert [turn["role"] for turn in turns] == ["assistant", "tool", "tool", "user"]
    assert turns[-1]["content"][-1] == chat


@pytest.mark.parametrize(
    ("name", "role", "block", "named"),
    [
        ("chat", "human", event("file", url="https://example.com/a.pdf"), "application/pdf.*URL"),
        ("chat", "system", FILES[0][0], "system message"),
        ("responses", "human", event("video", url="https://example.com/a.mp4"), "the video"),
    ],
)
def test_what_cannot_be_sent_is_named(name, role, block, named):
    with pytest.raises(ValueError, match=f"Cannot send .*{named}"):
        sent(name, Message(role, [block]))


@pytest.mark.parametrize("name", REQUESTS)
def test_a_history_from_anywhere_is_taken(name):
    blocks = [
        event("reasoning", reasoning="Secret", extras={"signature": "s"}),
        event("server_tool_call", id="s1", name="Secret", args={}),
        event("text", text="Half \ud83c", annotations=[event("citation", title="Secret")]),
        event("tool_call", id="x" * 99, name="no such.tool", args={"n": float("nan")}),
        event("invalid_tool_call", id="", name="", args="{", error="Bad"),
    ]
    for metadata in ({"api": "anthropic"}, {}):
        turns = sent(name, Message("ai"), "", Message("ai", blocks=blocks, metadata=metadata))
        assert "Half" in str(turns) and "Secret" not in str(turns)


@pytest.mark.parametrize(("name", "key"), [("chat", "messages"), ("responses", "input")])
def test_a_request_may_go_as_the_extra_body(apis, name, key):
    def model(state):
        with apis[name].client(url, sync=True) as client:
            resource = client.chat.completions if name == "chat" else client.responses
            stream = resource.create(model="m", stream=True, extra_body=request, **{key: []})
            return {"messages": [relay_sync(stream)]}

    request, requests = REQUESTS[name](["Hi"]), []
    with model_server(apis[name].reply("Hello"), requests=requests) as url:
        state = chain(MessagesState, model=model).compile().invoke({"messages": []})
    assert state["messages"][0].text == "Hello"
    assert requests == [{"model": "m", "stream": True, **request}]
