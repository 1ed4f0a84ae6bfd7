import json
import re
from uuid import uuid4

import httpx
import pytest
from chat_graphs import chat_server

from anabranch.history import IN_DOUBT

both = pytest.mark.parametrize("graph", ["ours", "bridged"])


@pytest.fixture(scope="module")
def url():
    with chat_server("uvicorn") as url:
        yield url


@pytest.fixture
def thread():
    return uuid4().hex[:8]


@pytest.fixture
def play(node, url, thread):
    def play(graph, *actions):
        results = node("ag_ui.mjs", f"{url}/ag-ui/{graph}", thread, json.dumps(actions))
        assert "secret" not in json.dumps(results)
        if {name for name, *_ in actions} <= {"say", "answer", "regenerate"} and graph != "tangled":
            assert not any(of(result, "MESSAGES_SNAPSHOT") for result in results)
        return results

    return play


def of(result, kind):
    return [event for event in result["events"] if event["type"] == kind]


def outcome(result):
    assert result["events"][-1]["type"] == "RUN_FINISHED"
    return result["events"][-1]["outcome"]


def said(result, role="assistant"):
    return [m["content"] for m in result["messages"] if m["role"] == role and m.get("content")]


@both
def test_later_turns_and_regenerating_do_not_double_the_thread(play, graph):
    again = ["regenerate"]
    results = play(
        graph, ["say", "a"], again, ["say", "weather"], ["say", "b"], again, ["say", "c"]
    )
    assert all(outcome(result) == {"type": "success"} for result in results)
    assert said(results[-1]) == ["1: a", "Done.", "7: a,1: a,weather,b", said(results[-1])[-1]]
    assert said(results[-1])[-1].startswith("9: ")


@both
def test_tools_with_a_reused_id_and_an_error(play, graph):
    *_, result = play(graph, ["say", "weather"], ["say", "crash"])
    calls = [call for message in result["messages"] for call in message.get("toolCalls", ())]
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [{"city": "Oslo"}, {}]
    answers = [message for message in result["messages"] if message["role"] == "tool"]
    assert [m["toolCallId"] for m in answers] == [c["id"] for c in calls] == ["call_0", "call_0~1"]
    assert (answers[0]["content"], answers[1]["metadata"]) == ("Sun in Oslo", {"failed": True})
    assert outcome(result) == {"type": "success"}


def test_reasoning_custom_events_channels_and_state(play):
    state = {"tone": "dry", "admin": True}
    first, second = play("ours", ["say", "think"], ["state", [state, "a"]])
    assert said(first, "reasoning") == ["Hm."]
    assert {e["name"]: e["value"] for e in of(first, "CUSTOM")} == {"custom": "a\n\nb", "sizes": 4}
    assert second["state"] == {"notes": ["n", "n"], "tone": "dry"}


@both
def test_an_approval_inside_a_subagent(play, graph):
    asked, answered = play(graph, ["say", "delegate refund"], ["answer", True])
    (started,), (question,) = of(asked, "SUBAGENT_STARTED"), outcome(asked)["interrupts"]
    assert (started["name"], started["parentToolCallId"]) == ("helper", "call_0")
    assert of(asked, "SUBAGENT_FINISHED")[0]["outcome"] == {"type": "suspended"}
    assert (question["message"], question["toolCallId"]) == ("Refund a?", "call_0~1")
    results = [(e["toolCallId"], e["content"]) for e in of(answered, "TOOL_CALL_RESULT")]
    assert results == [("call_0~1", "a: True"), ("call_0", "Done.")]
    assert ["subagentRunId" in e for e in of(answered, "TEXT_MESSAGE_START")] == [True, False]
    assert outcome(answered) == {"type": "success"}


@both
def test_a_new_message_in_place_of_an_answer(play, graph):
    _, result = play(graph, ["say", "refund"], ["instead", "b"])
    assert (said(result), outcome(result)) == (
        ["4: refund,b"],
        {"type": "success"},
    )


@both
def test_regenerating_in_place_of_an_answer(play, graph):
    first, again = play(graph, ["say", "refund"], ["regenerate"])
    assert said(again, "tool") == []
    assert [question["message"] for question in outcome(again)["interrupts"]] == ["Refund a?"]
    assert again["messages"][-1]["id"] != first["messages"][-1]["id"]


@both
def test_a_cancelled_question_gets_none(play, graph):
    _, result = play(graph, ["say", "refund"], ["decline"])
    assert (said(result, "tool"), outcome(result)) == (["a: None"], {"type": "success"})


def test_a_question_names_no_call_unless_that_is_certain(play):
    (result,) = play("bridged", ["say", "refunds"])
    (question,) = outcome(result)["interrupts"]
    # The calls start in threads, so one may ask before any other has started.
    own = f"call_{'abc'.index(question['message'][-2])}"
    assert question.get("toolCallId", own) == own


def test_a_null_payload(play):
    (result,) = play("ours", ["say", "null"])
    assert (of(result, "CUSTOM")[-1]["value"], outcome(result)) == (None, {"type": "success"})


def test_a_breakpoint_a_question_and_a_result_from_a_plain_node(play):
    paused, asked, done = play("asking", ["say", "a"], ["answer", True], ["answer", "Ada"])
    assert outcome(paused)["interrupts"][0]["reason"] == "breakpoint"
    assert outcome(asked)["interrupts"][0]["metadata"] == {"value": "Name?"}
    assert (said(done, "tool"), outcome(done)) == (["Ada"], {"type": "success"})


@both
def test_a_failure(play, graph):
    (result,) = play(graph, ["say", "fail"])
    assert (result["events"][-1]["type"], result["events"][-1]["code"]) == (
        "RUN_ERROR",
        "ValueError",
    )


def test_parallel_nodes_and_a_retry(play):
    (result,) = play("tangled", ["say", "a"])
    assert sorted(said(result)) == ["Left side.", "Right."]
    assert [e["value"] for e in of(result, "CUSTOM")] == [{"messageId": "same"}]
    assert outcome(result) == {"type": "success"}


@both
def test_stopping_inside_a_subagent(play, graph):
    (result,) = play(graph, ["stop", "delegate wait"])
    assert of(result, "SUBAGENT_ERROR")[0]["code"] == "cancelled"
    assert outcome(result) == {"type": "cancelled"}


@both
@pytest.mark.parametrize("stop", ["stop", "leave"])
def test_the_half_reply_is_history_once(play, graph, stop):
    _, *results = play(graph, [stop, "wait"], ["say", "b"], ["regenerate"])
    for result in results:
        assert re.fullmatch("3: wait,(1: wait,)?b", said(result)[-1])  # "1:" alone is not echoed
        assert outcome(result) == {"type": "success"}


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
    (result,) = play(graph, ["reload", ["wait", f"{url}/release/{thread}"]])
    assert ("".join(said(result)), outcome(result)) == ("1: wait More.", {"type": "success"})


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"threadId": 1}, 422, "threadId"),
        ({"runId": ""}, 422, "runId"),
        ({"messages": [1]}, 422, "messages[0]"),
        ({"messages": [{"id": "1", "role": []}]}, 422, "messages[0].role"),
        ({"messages": [{"id": "1", "role": "user", "content": 1}]}, 422, "content"),
        (
            {"messages": [{"id": "1", "role": "user", "content": [{"type": "image"}]}]},
            422,
            "source",
        ),
        ({"state": []}, 422, "state"),
        ({"tools": {}}, 422, "tools"),
        ({"forwardedProps": {"resumable": "yes"}}, 422, "forwardedProps.resumable"),
        ({"resume": [{"interruptId": "x", "status": "resolved"}]}, 409, "'x'"),
    ],
)
def test_a_bad_request(url, thread, fields, status, named):
    response = httpx.post(f"{url}/ag-ui/ours", json={"threadId": thread, "runId": "r", **fields})
    assert response.status_code == status
    assert named in response.text
