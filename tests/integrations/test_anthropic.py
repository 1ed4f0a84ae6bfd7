"""Whatever Anthropic sends reaches readers, and goes back in a request that it accepts."""

import json
from base64 import b64encode

import pytest
from model_server import anthropic_block, anthropic_message, anthropic_reply, event, model_server
from provider_rules import check_anthropic
from support import chain

from anabranch import START, Message, MessagesState, StateGraph, ToolNode, tools_condition
from anabranch.integrations.anthropic import messages_request

pytestmark = pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected")


def text(words, **fields):
    return event("text", text=words, **fields)


def thinking(words):
    return event("thinking", thinking=words, signature=f"signed {words}")


def use(id, **fields):
    return event("tool_use", id=id, name="roll", input={"sides": 6}, **fields)


SEARCH = event("server_tool_use", id="s1", name="web_search", input={"query": "tides"})
FOUND = event("web_search_tool_result", tool_use_id="s1", content=[{"encrypted_content": "e"}])
PAGE = {"cited_text": "High at six.", "url": "https://example.com/tides", "title": None}
CITED = event("web_search_result_location", encrypted_index="i", **PAGE)
QUOTED = event("char_location", cited_text="Low.", document_index=0, document_title="Almanac")
CODE = event("server_tool_use", id="s2", name="code_execution", input={"code": "roll()"})
BY_CODE = {"caller": event("code_execution_20260120", tool_id="s2")}


def streamed(*blocks):
    """Each block as the API streams it: an empty start, then its fields as deltas."""
    for index, block in enumerate(blocks):
        start, deltas = block, []
        if block["type"] == "text":
            start = text("", **({"citations": []} if "citations" in block else {}))
            deltas += (event("citations_delta", citation=c) for c in block.get("citations", ()))
            deltas += (event("text_delta", text=w) for w in (block["text"][:2], block["text"][2:]))
        elif block["type"] == "thinking":
            start = event("thinking", thinking="", signature="")
            deltas += [event(f"{k}_delta", **{k: block[k]}) for k in ("thinking", "signature")]
        elif "input" in block:
            start, args = block | {"input": {}}, json.dumps(block["input"])
            deltas += (event("input_json_delta", partial_json=p) for p in (args[:3], args[3:]))
        yield from anthropic_block(index, start, *deltas)


@pytest.fixture
def relayed(apis):
    async def relay(events):
        with model_server(events) as url:
            graph = chain(MessagesState, model=apis["anthropic"].node(url)).compile()
            async with graph.stream_events({"messages": ["Hi"]}) as run:
                handle = await anext(run.messages)
                tokens = [token async for token in handle.text]
                reply = (await run.output)["messages"][-1]
                assert (await handle.output, "".join(tokens)) == (reply, reply.text)
        return Message.from_dict(json.loads(json.dumps(reply.to_dict())))

    return relay


def sent(*messages):
    request = messages_request(list(messages))
    check_anthropic(json.loads(json.dumps(request, ensure_ascii=False, allow_nan=False).encode()))
    return [turn["content"] for turn in request["messages"]]


async def test_every_block_goes_back_as_it_came(relayed):
    blocks = [
        event("compaction", content="Earlier.", encrypted_content="c"),
        thinking("one"),
        text("Let me look."),
        SEARCH,
        FOUND,
        event("redacted_thinking", data="sealed"),
        event("mcp_tool_use", id="m1", name="echo", server_name="lab", input={"a": 1}),
        event("mcp_tool_result", tool_use_id="m1", is_error=True, content=[text("No.")]),
        text("It says that "),
        text("the tide is high", citations=[CITED, QUOTED]),
        text("."),
        use("t1", caller=event("direct")),
        thinking("two"),
        event("hologram", depth=3),
        use("t2"),
    ]
    reply = await relayed(anthropic_message(streamed(*blocks), "tool_use"))
    assert sent("Hi", reply)[1] == blocks
    assert reply.text == "Let me look.\n\nIt says that the tide is high."
    assert [call["id"] for call in reply.tool_calls] == ["t1", "t2"]
    assert (reply.blocks[3]["type"], reply.blocks[3]["args"]) == (
        "server_tool_call",
        SEARCH["input"],
    )
    assert [reply.blocks[at]["status"] for at in (4, 7)] == ["success", "error"]
    web, quote = reply.blocks[9]["annotations"]
    assert (web["type"], web["url"], quote["title"]) == ("citation", PAGE["url"], "Almanac")
    assert {"api": "anthropic", "model": "m", "response_id": "msg_1"}.items() <= (
        reply.metadata.items()
    )


async def test_deltas_that_do_not_exist_yet_are_kept(relayed):
    deltas = [event("hologram_delta", rays=rays, marks=[rays], depth=2) for rays in ("a", "b")]
    block = anthropic_block(0, event("hologram", rays="", marks=[], depth=1), *deltas)
    reply = await relayed(anthropic_message([*block, event("new_event")]))
    assert sent("Hi", reply)[1] == [event("hologram", rays="ab", marks=["a", "b"], depth=2)]


async def test_a_blank_block_between_citations_joins_the_one_before(relayed):
    cited = text("High", citations=[CITED | {"file_id": "f"}])
    reply = await relayed(anthropic_message(streamed(cited, text(" "), cited, thinking("more"))))
    assert sent("Hi", reply)[1] == [text(words, citations=[CITED]) for words in ("High ", "High")]


async def test_usage_counts_what_the_totals_leave_out(relayed):
    steps = [
        event("compaction", input_tokens=100, output_tokens=10, cache_read_input_tokens=50),
        event("message", input_tokens=7, output_tokens=3),
    ]
    last = {"input_tokens": 7, "output_tokens": 3, "server_tool_use": {"web_search_requests": 2}}
    first = {"cache_read_input_tokens": 1}
    reply = await relayed(anthropic_message([], "end_turn", first, iterations=steps, **last))
    totals = {"input_tokens": 158, "output_tokens": 13, "total_tokens": 171}
    assert reply.usage == {**totals, "input_token_details": {"cache_read": 51}}
    assert reply.metadata["usage"]["server_tool_use"] == {"web_search_requests": 2}


async def test_a_paused_reply_goes_on_through_tools_condition(apis):
    requests = []
    paused = anthropic_message(streamed(text("Looking."), SEARCH), "pause_turn")
    rest = anthropic_message(streamed(FOUND, text("High.")))
    web_search = event("web_search_20250305", name="web_search")
    with model_server(paused, rest, anthropic_reply("Bye"), requests=requests) as url:
        builder = StateGraph(MessagesState).add_node(ToolNode([]))
        builder.add_node("model", apis["anthropic"].node(url, tools=[web_search]))
        builder.add_edge(START, "model").add_edge("tools", "model")
        graph = builder.add_conditional_edges("model", tools_condition).compile()
        _, first, second = (await graph.ainvoke({"messages": ["Tides?"]}))["messages"]
    assert requests[1]["messages"][1:] == [
        {"role": "assistant", "content": [text("Looking."), SEARCH]}
    ]
    assert requests[1]["tools"] == [web_search]
    assert sent("Hi", first, second, "More")[1] == [text("Looking."), SEARCH, FOUND, text("High.")]
    assert sent("Hi", first, "Never mind.")[1] == [text("Looking.")]
    assert sent("Hi", second, "More")[1] == [SEARCH | {"input": {}}, FOUND, text("High.")]


async def test_code_that_waits_for_a_tool_goes_on_in_its_container(relayed):
    events = anthropic_message([], "tool_use")
    events[0]["message"] |= {"content": [CODE, use("t1", **BY_CODE)], "container": {"id": "box"}}
    chat = ["Hi", await relayed(events), Message("tool", "4", tool_call_id="t1")]
    assert sent(*chat)[1] == [CODE, use("t1", **BY_CODE)]
    assert messages_request(chat)["container"] == "box"
    assert sent(*chat, "Stop.")[1] == [use("t1")]
    assert "container" not in messages_request([*chat, "Stop."])


async def test_what_a_model_began_before_another_took_over_does_not_run_or_go_back(relayed):
    seam = event("fallback", to={"model": "other"})
    blocks = [thinking("one"), use("t1"), text("The ti"), seam, text("de."), use("t2")]
    reply = await relayed(anthropic_message(streamed(*blocks), "tool_use"))
    assert (reply.text, reply.metadata["model"]) == ("The tide.", "other")
    assert [call["id"] for call in reply.tool_calls] == ["t2"]
    assert sent("Hi", reply)[1] == blocks[2:]


async def test_a_call_that_is_marked_incomplete_does_not_run(relayed):
    *events, stop = streamed(use("t1"))
    reply = await relayed(anthropic_message([*events, stop | {"incomplete": True}]))
    assert (reply.tool_calls, len(reply.invalid_tool_calls)) == ([], 1)


def test_thinking_with_its_seal_in_the_block_goes_back():
    sealed = [{"reasoning": "a", "signature": "signed a"}, {"reasoning": "", "redacted_data": "d"}]
    reply = Message("ai", "Hi", reasoning_blocks=[*sealed, {"reasoning": "unsigned"}])
    assert sent("Hi", reply)[1] == [thinking("a"), event("redacted_thinking", data="d"), text("Hi")]


def called(id, name="roll", **args):
    blocks = [event("tool_call", id=id, name=name, args=args, extras={"theirs": 1})]
    return Message("ai", blocks=blocks, metadata={"api": "chat"})


FOREIGN = [
    event("reasoning", reasoning="Hm", extras={"signature": "theirs"}),
    event("server_tool_call", id="w", name="web_search", args={}),
    event("image", url="https://example.com/a.png"),
    text("Look. ", id="msg_1", annotations=[event("citation", url="https://example.com")]),
]
AWKWARD = {
    "nothing but a system message": [("system", "Be brief.")],
    "blank turns": [("system", " "), " ", ("ai", "\n"), ""],
    "odd ids and names": ["Hi", called("functions.roll:0", "dice.roll"), called("")],
    "one id twice": ["Hi", called("c"), Message("tool", "1", tool_call_id="c"), called("c")],
    "an empty failure": ["Hi", called("c"), Message("tool", " ", tool_call_id="c", status="error")],
    "what JSON cannot carry": ["\ud83d", called("c", a=float("nan"), b={1: "\udc00"}, c={2})],
    "data for a result": ["Hi", called("c"), Message("tool", [{"rows": 2}], tool_call_id="c")],
    "odd extras": [Message("human", [text("Hi", extras=1), event("image", url="u", extras=1)])],
    "another API's blocks": ["Hi", Message("ai", blocks=FOREIGN, metadata={"api": "responses"})],
    "a node's own blocks": ["Hi", Message("ai", blocks=FOREIGN[1:])],
}


@pytest.mark.parametrize("case", AWKWARD)
def test_any_history_is_accepted_and_is_sent_the_same_way_next_time(case):
    chat = AWKWARD[case]
    now, later = sent(*chat, "Go on."), sent(*chat, "Go on.", called("c"), "More.")
    assert later[: len(now)] == now
    assert "theirs" not in str(sent(*chat))


DATA = b64encode(b"a,b").decode()
PNG = event("image", source=event("base64", media_type="image/png", data=DATA))
PDF = event("document", source=event("base64", media_type="application/pdf", data=DATA))
URL = "https://example.com/a"
FILES = [
    (event("image", base64=DATA, mime_type="image/png"), PNG),
    (event("file", url=f"data:image/png;base64,{DATA}"), PNG),
    (event("image_url", image_url={"url": f"data:image/png;base64,{DATA}"}), PNG),
    (PNG, PNG),
    (event("image", url=URL), event("image", source=event("url", url=URL))),
    (event("file", base64=DATA, filename="a.pdf"), PDF | {"title": "a.pdf"}),
    (event("input_file", file_data=f"data:application/pdf;base64,{DATA}"), PDF),
    (
        event("file", file_id="f", extras={"citations": {"enabled": True}}),
        event("document", source=event("file", file_id="f"), citations={"enabled": True}),
    ),
    (
        event("file", base64=DATA, mime_type="text/csv"),
        event("document", source=event("text", media_type="text/plain", data="a,b")),
    ),
]


@pytest.mark.parametrize(("given", "wanted"), FILES)
def test_a_file_is_converted_for_a_user_and_for_a_tool(given, wanted):
    result = Message("tool", [text("Here"), given], tool_call_id="c")
    asked, _, (answered,) = sent(Message("human", [given]), called("c"), result)
    assert (asked, answered["content"]) == ([wanted], [text("Here"), wanted])


@pytest.mark.parametrize(
    ("role", "block", "named"),
    [
        ("human", event("audio", base64=DATA, filename="a.mp3"), "the audio 'a.mp3'"),
        ("human", event("image", base64=DATA, mime_type="image/tiff"), "image/tiff"),
        ("human", event("file", url=f"{URL}.zip"), "application/zip"),
        ("human", event("image", base64=DATA), "mime_type"),
        ("human", event("input_image", file_id="f"), "another provider's"),
        ("system", PNG, "system message"),
    ],
)
def test_what_cannot_be_sent_is_named(role, block, named):
    with pytest.raises(ValueError, match=f"Cannot send .*{named}"):
        messages_request([Message(role, [block])])
