import json
import re
from uuid import uuid4

import httpx
import pytest
from chat_graphs import chat_server, ours
from serving import serving
from starlette.applications import Starlette
from starlette.routing import Route

from anabranch.history import IN_DOUBT
from anabranch.server import AiSdkEncoder, RunResponse, create_app

both = pytest.mark.parametrize("graph", ["ours", "bridged"])


@pytest.fixture(scope="module")
def url():
    with chat_server("hypercorn") as url:
        yield url


@pytest.fixture
def thread():
    return uuid4().hex[:8]


@pytest.fixture
def play(node, url, thread):
    def play(graph, *actions):
        results = node("ai_sdk.mjs", f"{url}/ai-sdk/{graph}", thread, json.dumps(actions))
        assert "secret" not in json.dumps(results)
        return results

    return play


def of(result, kind):
    return [event for event in result["events"] if event["type"] == kind]


def reason(result):
    assert (result["error"], result["events"][-1]["type"]) == (None, "finish")
    return result["events"][-1]["finishReason"]


def parts(result, prefix):
    replies = [message for message in result["messages"] if message["role"] == "assistant"]
    return [part for reply in replies for part in reply["parts"] if part["type"].startswith(prefix)]


def said(result):
    return [part["text"] for part in parts(result, "text")]


@both
def test_later_turns_regenerating_and_editing_do_not_double_the_thread(play, graph):
    again = ["regenerate"]
    turns = [["say", "a"], again, ["say", "weather"], ["say", "b"], again]
    results = play(graph, *turns, ["edit", [2, "c"]], ["edit", [0, "d"]], again, ["say", "e"])
    assert {reason(result) for result in results} == {"stop"}
    assert said(results[3]) == said(results[4]) == ["1: a", "Done.", "7: a,1: a,weather,b"]
    assert said(results[5]) == ["1: a", "3: a,1: a,c"]
    assert said(results[8]) == ["1: d", "3: d,1: d,e"]


@both
def test_tools(play, graph):
    _, result = play(graph, ["say", "weather"], ["say", "crash"])
    good, bad = parts(result, "tool-")
    assert (good["input"], good["output"]) == ({"city": "Oslo"}, "Sun in Oslo")
    assert (bad["type"], bad["state"], reason(result)) == ("tool-crash", "output-error", "stop")


def test_reasoning_custom_events_channels_and_state(play):
    (result,) = play("ours", ["say", "think"])
    assert parts(result, "reasoning")[0]["text"] == "Hm."
    data = {part["type"]: part["data"] for part in parts(result, "data-")}
    assert data == {"data-custom": "a\n\nb", "data-sizes": 4, "data-state": {"notes": ["n"]}}


@both
def test_an_approval_inside_a_subagent(play, graph):
    asked, answered = play(graph, ["say", "delegate refund"], ["approve", {"a": True}])
    assert [part["state"] for part in parts(asked, "tool-")][1] == "approval-requested"
    subagent = {"name": "helper", "status": "interrupted", "toolCallId": "call_0"}
    assert parts(asked, "data-subagent")[0]["data"] == subagent
    assert [part["output"] for part in parts(answered, "tool-")] == ["Done.", "a: True"]
    origins = [part["providerMetadata"]["anabranch"] for part in parts(answered, "text")]
    assert ["subagent" in origin for origin in origins] == [True, False]
    assert (reason(asked), reason(answered), len(answered["messages"])) == ("tool-calls", "stop", 2)


@both
def test_typing_past_an_approval_and_editing_after_a_stop(play, graph):
    turns = [
        ["say", "refund"],
        ["say", "b"],
        ["stop", "wait"],
        ["edit", [4, "c"]],
        ["edit", [2, "d"]],
    ]
    _, past, _, edited, again = play(graph, *turns)
    assert said(past) == ["4: refund,b"]
    assert said(edited) == ["4: refund,b", "6: refund,b,4: refund,b,c"]
    assert said(again) == ["4: refund,d"]


def test_each_approval_reaches_its_own_call(play):
    answers = [["approve", {"b": True}], ["approve", {"a": False, "c": True}]]
    *_, result = play("ours", ["say", "refunds"], *answers)
    assert [part["output"] for part in parts(result, "tool-")] == ["a: False", "b: True", "c: True"]
    assert reason(result) == "stop"


def test_a_breakpoint_a_question_and_a_result_from_a_plain_node(play):
    *_, done = play("asking", ["say", "a"], ["answer", True], ["answer", "Ada"])
    assert [part["data"]["value"] for part in parts(done, "data-interrupt")] == [None, "Name?"]
    assert ([part["output"] for part in parts(done, "tool-")], reason(done)) == (["Ada"], "stop")


@both
def test_a_failure_and_the_turn_after_it(play, graph):
    failed, after = play(graph, ["say", "fail"], ["say", "b"])
    assert failed["events"][-1]["type"] == "error"
    assert failed["error"].startswith("ValueError: ")
    expected = "3: fail,1: fail,b" if graph == "ours" else "2: fail,b"  # ours had streamed text
    assert (said(after)[-1], reason(after)) == (expected, "stop")


def test_parallel_nodes_and_a_retry(play):
    (result,) = play("tangled", ["say", "a"])
    assert sorted(said(result)) == ["Left side.", "Right.", "Right."]
    assert parts(result, "data-reply-abandoned")[0]["data"] == {"messageId": "same"}
    assert (parts(result, "tool-")[0]["state"], reason(result)) == ("output-error", "stop")


@both
def test_stopping_inside_a_subagent(play, graph):
    (result,) = play(graph, ["stop", "delegate wait"])
    assert parts(result, "data-subagent")[0]["data"]["status"] == "cancelled"
    assert (result["error"], result["events"][-1]) == (None, {"type": "abort"})


@both
@pytest.mark.parametrize("stop", ["stop", "leave"])
def test_the_half_reply_is_history_once(play, graph, stop):
    _, *results = play(graph, [stop, "wait"], ["say", "b"], ["regenerate"])
    for result in results:
        assert re.fullmatch("3: wait,(1: wait,)?b", said(result)[-1])  # "1:" alone is not echoed
        assert reason(result) == "stop"


@both
@pytest.mark.parametrize("before", [[], [["say", "a"]]], ids=["first", "later"])
def test_regenerating_after_a_stop_drops_the_half_reply(play, graph, url, thread, before):
    *_, result = play(
        graph, *before, ["stop", "wait"], ["release", f"{url}/release/{thread}"], ["regenerate"]
    )
    expected = "1: a3: a,1: a,wait More." if before else "1: wait More."
    assert "".join(said(result)) == expected


@both
def test_the_model_is_told_of_a_stopped_call(play, graph, url, thread):
    play(graph, ["stop", "delegate wait"], ["say", "b"])
    chat = httpx.get(f"{url}/threads/{thread}/state").json()["values"]["messages"]
    assert [message["content"] for message in chat[:-1]] == ["delegate wait", "", IN_DOUBT, "b"]


@both
def test_a_resumable_run_outlives_its_client(play, graph, url, thread):
    before, result, after = play(
        graph, ["join"], ["reload", ["wait", f"{url}/release/{thread}"]], ["join"]
    )
    assert ("".join(said(result)), reason(result)) == ("1: wait More.", "stop")
    assert [(idle["events"], idle["error"]) for idle in (before, after)] == [([], None)] * 2


def test_the_encoder_serves_an_endpoint_of_ones_own(node):
    async def endpoint(request):
        run = ours().with_checkpointer(None).stream_events({"messages": ["weather"]})
        return RunResponse(run, AiSdkEncoder())

    with serving(Starlette(routes=[Route("/", endpoint, methods=["POST"])])) as url:
        (result,) = node("ai_sdk.mjs", url, "chat", json.dumps([["say", "a"]]))
    assert (said(result), reason(result)) == (["Done."], "stop")


def test_a_new_thread_takes_a_trusted_callers_whole_history(thread):
    text = {"type": "text", "text": "a"}
    tool = {"type": "tool-weather", "toolCallId": "c", "state": "output-available", "output": 1}
    turns = [
        ("user", [text]),
        ("assistant", [tool, {"type": "step-start"}, text]),
        ("user", [text]),
    ]
    messages = [{"id": str(n), "role": role, "parts": p} for n, (role, p) in enumerate(turns)]
    with serving(create_app({"ours": ours()}, trusted=lambda identity: True)) as url:
        response = httpx.post(f"{url}/ai-sdk/ours", json={"id": thread, "messages": messages})
    assert '"delta":"5: a,a,a"' in response.text
    assert response.text.split("\n")[-4] == "data: [DONE]"


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"id": None}, 422, "`id`"),
        ({"trigger": "go"}, 422, "trigger"),
        ({"messages": {}}, 422, "messages"),
        ({"messages": [{"id": "1", "role": "user"}]}, 422, "messages[0].parts"),
        ({"messages": [{"id": "1", "role": "user", "parts": [{"type": "text"}]}]}, 422, "text"),
        ({"messages": [{"id": "1", "role": "user", "parts": [{"type": "file"}]}]}, 422, "url"),
        ({"resumable": 1}, 422, "resumable"),
        ({"resume": {"x": 1}}, 409, "'x'"),
    ],
)
def test_a_bad_request(url, thread, fields, status, named):
    response = httpx.post(f"{url}/ai-sdk/ours", json={"id": thread, "messages": [], **fields})
    assert response.status_code == status
    assert named in response.text
