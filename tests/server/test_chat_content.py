"""Citations, files, a provider's own tools and flawed calls, as the real chat clients see them."""

import json
import os
from base64 import b64encode
from uuid import uuid4

import httpx
import pytest
from serving import serving

from anabranch import START, Message, MessagesState, StateGraph, stream_message
from anabranch.checkpoint import InMemorySaver
from anabranch.server import create_app

WEB = {"type": "citation", "url": "https://example.com/a", "title": "A", "cited_text": "Wet."}
PAPER = {"type": "citation", "title": "Atlas", "url": "javascript:alert(1)"}
SEARCH = {"type": "server_tool_call", "id": "s", "name": "search", "args": {"q": "river"}}
FOUND = {"type": "server_tool_result", "tool_call_id": "s", "status": "success", "output": [1]}
IMAGE = {"type": "image", "base64": "aGk=", "mime_type": "image/png"}
PDF = {"type": "file", "url": "https://example.com/a.pdf", "filename": "a.pdf"}
BLOCKS = [
    SEARCH,
    FOUND,
    {"type": "text", "text": "It is wet. ", "annotations": [WEB]},
    IMAGE,
    {"type": "text", "text": "And long.", "annotations": [PAPER]},
    PDF,
    {"type": "file", "file_id": "f1"},
]
CALL = {"id": "c", "name": "pay", "args": {"sum": 1}}


async def model(state):
    match state["messages"][-1].text:
        case "returned":
            return {"messages": [Message("ai", blocks=BLOCKS)]}
        case "cut":
            return {"messages": [Message("ai", "", tool_calls=[CALL], finish_reason="length")]}
        case "screenshot":
            return {"messages": [Message("ai", "", tool_calls=[CALL])]}
        case "streamed":
            async with stream_message() as reply:
                for index, block in enumerate(BLOCKS):
                    if block is SEARCH:
                        await reply.block({**block, "args": {}}, index=index)
                    if block["type"] == "text":
                        await reply.text(block["text"], index=index)
                        await reply.text(index=index, annotations=block["annotations"])
                    else:
                        await reply.block(block, index=index)
            return {"messages": [reply.message]}
    return {"messages": [("ai", "Seen.")]}


def camera(state):
    if state["messages"][-2].text == "screenshot":
        return {
            "messages": [
                Message("tool", [{"type": "text", "text": "Here."}, IMAGE], tool_call_id="c")
            ]
        }


builder = StateGraph(MessagesState).add_node(model).add_node(camera)
graph = builder.add_edge(START, "model").add_edge("model", "camera").compile(InMemorySaver())
either = pytest.mark.parametrize("how", ["streamed", "returned"])


@pytest.fixture(scope="module")
def url():
    with serving(create_app({"g": graph}, trusted=lambda identity: True)) as url:
        yield url


@pytest.fixture
def thread():
    return uuid4().hex


@pytest.fixture
def play(node, url, thread):
    def play(format, *actions):
        script = f"{format.replace('-', '_')}.mjs"
        return node(script, f"{url}/{format}/g", thread, json.dumps(actions))

    return play


@pytest.fixture
def stored(url):
    def stored(thread):
        state = httpx.get(f"{url}/threads/{thread}/state").json()
        return [Message.from_dict(message) for message in state["values"]["messages"]]

    return stored


def kinds(items):
    return [item["type"] for item in items]


@either
def test_the_ai_sdk_gets_each_block_as_a_part_in_order(play, stored, thread, how):
    first, _, last = play("ai-sdk", ["say", how], ["move", f"{thread}2"], ["say", "more"])
    _, search, wet, web, image, long, paper, pdf, held = first["messages"][-1]["parts"]
    assert (search["type"], search["providerExecuted"]) == ("tool-search", True)
    assert (search["input"], search["output"]) == ({"q": "river"}, [1])
    assert (wet["text"], long["text"]) == ("It is wet. ", "And long.")
    assert (web["type"], web["url"], web["title"]) == ("source-url", WEB["url"], "A")
    assert web["providerMetadata"]["anabranch"]["citedText"] == "Wet."
    assert (paper["type"], paper["title"]) == ("source-document", "Atlas")
    assert (image["url"], image["mediaType"]) == ("data:image/png;base64,aGk=", "image/png")
    assert (pdf["url"], pdf["mediaType"], pdf["filename"]) == (
        PDF["url"],
        "application/pdf",
        "a.pdf",
    )
    assert held["data"]["fileId"] == "f1"
    assert first["events"][-1]["finishReason"] == "stop"
    assert first["error"] is last["error"] is None
    _, reply, _, _ = stored(f"{thread}2")
    assert kinds(reply.blocks) == kinds(BLOCKS[:-1])
    assert reply.blocks[2]["annotations"][0]["url"] == WEB["url"]


@either
def test_ag_ui_gets_activities_and_the_providers_call(play, stored, thread, how):
    first, _, _ = play("ag-ui", ["say", how], ["move", f"{thread}2"], ["say", "more"])
    _, reply, result, web, image, paper, pdf, held = first["messages"]
    (search,) = reply["toolCalls"]
    assert search["metadata"] == {"providerExecuted": True}
    assert json.loads(search["function"]["arguments"]) == {"q": "river"}
    assert (reply["content"], result["content"]) == ("It is wet. And long.", "[1]")
    parent = {"parentMessageId": reply["id"]}
    assert web["content"] == {"url": WEB["url"], "title": "A", "citedText": "Wet.", **parent}
    assert (paper["activityType"], paper["content"]) == ("citation", {"title": "Atlas", **parent})
    assert image["content"]["source"] == {"type": "data", "value": "aGk=", "mimeType": "image/png"}
    assert (pdf["content"]["type"], held["content"]["source"]["value"]) == ("document", "f1")
    _, reply, _, _ = stored(f"{thread}2")
    assert kinds(reply.blocks) == ["text", "server_tool_call", "server_tool_result"]


def test_ag_ui_gets_a_tools_image_as_a_part(play):
    first, _ = play("ag-ui", ["say", "screenshot"], ["say", "more"])
    assert kinds(first["messages"][-1]["content"]) == ["text", "image"]


def test_a_call_of_a_reply_that_was_cut_off_is_not_offered(play):
    (result,) = play("ai-sdk", ["say", "cut"])
    assert "tool-input-available" not in kinds(result["events"])
    assert "token limit" in result["messages"][-1]["parts"][-1]["errorText"]
    assert result["events"][-1]["finishReason"] != "tool-calls"
    (result,) = play("ag-ui", ["say", "cut"])
    assert result["messages"][-1]["metadata"] == {"failed": True}


def attachment(format, mime_type, url, filename=None):
    if format == "ai-sdk":
        return {"type": "file", "mediaType": mime_type, "url": url, "filename": filename}
    source = {"type": "url", "value": url, "mimeType": mime_type}
    if url.startswith("data:"):
        source |= {"type": "data", "value": url.partition(",")[2]}
    kind = "image" if mime_type.startswith("image") else "document"
    return {"type": kind, "source": source, "metadata": {"filename": filename}}


def post(url, format, thread, *messages):
    key = "parts" if format == "ai-sdk" else "content"
    chat = [{"id": str(at), "role": "user", key: parts} for at, parts in enumerate(messages)]
    body = {"id": thread, "threadId": thread, "runId": "r", "messages": chat}
    return httpx.post(f"{url}/{format}/g", json=body, timeout=30)


@pytest.mark.parametrize("format", ["ai-sdk", "ag-ui"])
class TestAttachments:
    def test_they_become_file_blocks_and_the_chat_goes_on(self, play, stored, thread, format):
        text = {"type": "text", "text": "Look."}
        image = attachment(format, "image/png", "data:image/png;base64,aGk=")
        pdf = attachment(format, "application/pdf", PDF["url"], "a.pdf")
        play(format, ["attach", [image, text, pdf]], ["say", "more"])
        asked, *later = stored(thread)
        assert asked.blocks == [IMAGE, text, {**PDF, "mime_type": "application/pdf"}]
        assert [message.text for message in later] == ["Seen.", "more", "Seen."]

    def test_a_phones_photo_fits_the_default_limits(self, url, stored, thread, format):
        data = b64encode(os.urandom(8_000_000)).decode()
        photo = attachment(format, "image/jpeg", f"data:image/jpeg;base64,{data}")
        assert "Seen." in post(url, format, thread, [photo]).text
        assert stored(thread)[0].blocks[0]["base64"] == data

    @pytest.mark.parametrize("link", ["blob:a", "file:///a.png", "data:image/png;base64,?"])
    def test_a_bad_one_is_refused_only_once(self, url, stored, thread, format, link):
        bad = [attachment(format, "image/png", link)]
        assert post(url, format, thread, bad).status_code == 422
        assert "Seen." in post(url, format, thread, bad, [{"type": "text", "text": "Hi"}]).text
        assert "left out" in stored(thread)[0].text


def test_a_flood_of_values_is_refused_before_it_is_parsed(url):
    headers = {"content-type": "application/json"}
    answer = httpx.post(f"{url}/ai-sdk/g", content=b"[" + b"[]," * 2**22, headers=headers)
    assert (answer.status_code, "values" in answer.text) == (422, True)
