"""Each method of LangGraph's Python SDK, unmodified, against the real server."""

import inspect
import threading

import anyio
import httpx
import langgraph.graph
import langgraph.types
import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.pregel.remote import RemoteGraph
from langgraph.store.memory import InMemoryStore
from langgraph_sdk import get_sync_client
from server.test_langgraph_clients import agent, of, one_node
from serving import serving

import anabranch
from anabranch import START
from anabranch.server import create_app

LEFT_OUT = {
    "assistants": {"create", "update", "delete", "set_latest"},
    "threads": {"stream"},
    "crons": {"create", "create_for_thread", "update", "delete", "search", "count"},
}
KEPT = {"additional_kwargs": {"source": 1}, "response_metadata": {"model_name": "z"}}
USAGE = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}


def say(text):
    return {"messages": [{"type": "human", "content": text}]}


def texts(values):
    return [message["content"] for message in values.get("messages", ())]


def chat(engine, slow):
    ours = engine == "ours"
    module, ask = (anabranch, anabranch) if ours else (langgraph.graph, langgraph.types)

    async def reply(state):
        text = state["messages"][-1].content
        if text == "fail":
            raise KeyError("a secret")
        if text == "slow":
            slow.set()
            await anyio.sleep_forever()
        return {"messages": [("ai", text.upper())]}

    def confirm(state):
        if state["messages"][-1].content == "ASK":
            return {"messages": [("ai", ask.interrupt("Sure?"))]}

    child = module.StateGraph(module.MessagesState).add_node(confirm).add_edge(START, "confirm")
    builder = module.StateGraph(module.MessagesState).add_node(reply).add_edge(START, "reply")
    return builder.add_node("child", child.compile()).add_edge("reply", "child").compile()


def rich(state):
    result = ToolMessage("t", tool_call_id="c", artifact={"page": 2})
    return {"messages": [AIMessage("a", usage_metadata=USAGE, **KEPT), result]}


@pytest.fixture(scope="module", params=["ours-hypercorn", "bridged-uvicorn"])
def served(request):
    (engine, server), slow = request.param.split("-"), threading.Event()
    graphs = {"chat": chat(engine, slow), "agent": agent(engine), "rich": one_node(engine, rich)}
    identify = lambda request: request.headers["x-user"]  # noqa: E731
    trusted = lambda identity: identity != "customer"  # noqa: E731
    app = create_app(graphs, store=InMemoryStore(), authenticate=identify, trusted=trusted)
    with serving(app, server) as url:
        yield url, slow


@pytest.fixture
def client(served, request):
    """Each test has an identity, and so threads, of its own."""
    with get_sync_client(url=served[0], api_key=None, headers={"x-user": request.node.name}) as sdk:
        yield sdk


@pytest.fixture
def thread(client):
    return client.threads.create()["thread_id"]


@pytest.fixture
def start_slow(served, client):
    def start(thread, **options):
        served[1].clear()
        run = client.runs.create(thread, "chat", input=say("slow"), **options)
        assert served[1].wait(20)
        return run["run_id"]

    return start


def refused(status, call, /, *arguments, **options):
    with pytest.raises(httpx.HTTPStatusError) as caught:
        call(*arguments, **options)
    assert caught.value.response.status_code == status
    return str(caught.value)


def ids(threads):
    return [thread["thread_id"] for thread in threads]


def test_every_method_is_called_here_or_left_out(client):
    source = inspect.getsource(inspect.getmodule(say))
    served = [
        f"client.{group}.{name}("
        for group in ("assistants", "threads", "runs", "crons", "store")
        for name in vars(type(getattr(client, group)))
        if not name.startswith("_") and name not in LEFT_OUT.get(group, ())
    ]
    assert [call for call in served if call not in source] == []
    assert len(served) >= 34


def test_what_is_left_out_says_so(client, thread):
    for call, *arguments in [
        (client.assistants.create, "chat"),
        (client.assistants.update, "chat"),
        (client.assistants.delete, "chat"),
        (client.assistants.set_latest, "chat", 1),
        (client.crons.delete, "c"),
        (client.crons.update, "c"),
        (client.crons.search,),
        (client.crons.count,),
    ]:
        assert "not supported" in refused(422, call, *arguments)
    daily = {"schedule": "0 0 * * *"}
    assert "not supported" in refused(422, client.crons.create, "chat", **daily)
    assert "not supported" in refused(422, client.crons.create_for_thread, thread, "chat", **daily)
    assert "not supported" in refused(422, client.threads.prune, [thread], strategy="keep_latest")


def test_assistants(client):
    assert client.assistants.count() == 3
    page = client.assistants.search(
        limit=2, sort_by="name", sort_order="asc", response_format="object"
    )
    assert ([each["name"] for each in page["assistants"]], page["next"]) == (["agent", "chat"], "2")
    assert client.assistants.search(graph_id="chat") == [client.assistants.get("chat")]
    assert [each["version"] for each in client.assistants.get_versions("chat")] == [1]
    edges = client.assistants.get_graph("chat")["edges"]
    assert {(edge["source"], edge["target"]) for edge in edges} == {
        ("__start__", "reply"),
        ("reply", "child"),
        ("child", "__end__"),
    }
    assert [*client.assistants.get_schemas("chat")["input_schema"]["properties"]] == ["messages"]
    assert [*client.assistants.get_subgraphs("chat")] == ["child"]
    assert client.assistants.get_subgraphs("chat", namespace="other") == {}
    assert "tools" in RemoteGraph("agent", sync_client=client).get_graph().nodes
    refused(404, client.assistants.get, "nobody")


def test_the_store(client):
    client.store.put_item(["notes"], "k", {"a": 1})
    assert client.store.get_item(["notes"], "k")["value"] == {"a": 1}
    assert [item["key"] for item in client.store.search_items(["notes"])["items"]] == ["k"]
    assert client.store.list_namespaces()["namespaces"] == [["notes"]]
    client.store.delete_item(["notes"], "k")
    assert client.store.search_items(["notes"])["items"] == []


def test_searching_threads(client, start_slow):
    for name in ("b", "ask", "fail", "slow"):
        client.threads.create(thread_id=name, metadata={"tags": [name, "all"]})
    client.runs.wait("fail", "chat", input=say("fail"), raise_error=False)
    client.runs.wait("ask", "chat", input=say("ask"))
    run = start_slow("slow")
    assert client.threads.update("b", metadata={"on": {"x": 1}})["metadata"]["tags"] == ["b", "all"]
    assert client.threads.update("b", metadata={"on": {"y": 2}}, return_minimal=True) is None
    assert client.threads.get("b")["metadata"]["on"] == {"x": 1, "y": 2}
    for status, name in {
        "idle": "b",
        "interrupted": "ask",
        "error": "fail",
        "busy": "slow",
    }.items():
        assert ids(client.threads.search(status=status)) == [name]
    assert ids(client.threads.search(sort_by="updated_at")) == ["b", "slow", "ask", "fail"]
    by_id = {"sort_by": "thread_id", "sort_order": "asc"}
    assert ids(client.threads.search(ids=["slow", "b", "none"], **by_id)) == ["b", "slow"]
    found = client.threads.search(metadata={"on": {"y": 2}}, select=["thread_id"])
    assert found == [{"thread_id": "b"}]
    assert client.threads.count(metadata={"tags": ["all"], "graph_id": "chat"}) == 3
    values = {"messages": client.threads.get("ask")["values"]["messages"]}
    assert ids(client.threads.search(values=values)) == ["ask"]
    client.runs.cancel("slow", run, wait=True)
    assert client.threads.prune(["ask", "none", "slow"]) == {"pruned_count": 2}
    client.threads.delete("b")
    assert (client.threads.count(), ids(client.threads.search())) == (1, ["fail"])


def test_states_and_copies(client, thread):
    paused = client.runs.wait(thread, "chat", input=say("ask"))
    assert paused["__interrupt__"][0]["value"] == "Sure?"
    [task] = client.threads.get_state(thread, subgraphs=True)["tasks"]
    assert (task["state"]["next"], texts(task["state"]["values"])) == (["confirm"], ["ask", "ASK"])
    assert client.threads.get_state(thread)["tasks"][0]["state"] is None
    copy = client.threads.copy(thread)["thread_id"]
    assert texts(client.runs.wait(copy, "chat", command={"resume": "yes"})) == ["ask", "ASK", "yes"]
    assert ids(client.threads.search(status="interrupted")) == [thread]
    made = client.threads.update_state(copy, say("more"), as_node="child")["checkpoint"]
    latest, *earlier = client.threads.get_history(copy)
    assert (latest["checkpoint"], texts(latest["values"])[-1]) == (made, "more")
    assert client.threads.get_history(copy, before=made) == earlier
    refused(422, client.threads.update_state, copy, {"unknown": 1})
    refused(422, client.threads.update_state, copy, {"messages": [5]})
    refused(422, client.threads.update_state, copy, say("x"), as_node="unknown")
    assert texts(client.threads.get_state(copy)["values"])[-1] == "more"


def test_runs_in_the_background(client, thread):
    run = client.runs.create(thread, "chat", input=say("a"), metadata={"why": 1})["run_id"]
    assert texts(client.runs.join(thread, run)) == ["a", "A"]
    assert texts(of(client.runs.join_stream(thread, run), "values")[-1]) == ["a", "A"]
    got = client.runs.get(thread, run)
    assert (got["status"], got["metadata"]) == ("success", {"why": 1})
    failed = client.runs.wait(thread, "chat", input=say("fail"), raise_error=False)
    assert failed["__error__"]["error"] == "KeyError" and "secret" not in str(failed)
    assert [each["status"] for each in client.runs.list(thread)] == ["error", "success"]
    assert client.runs.list(thread, status="success", select=["run_id"]) == [{"run_id": run}]
    client.runs.delete(thread, run)
    refused(404, client.runs.get, thread, run)
    assert len(client.runs.list(thread)) == 1
    batch = [{"assistant_id": "chat", "input": say("b"), "thread_id": t} for t in (None, "new")]
    assert texts(client.runs.join("new", client.runs.create_batch(batch)[1]["run_id"])) == [
        "b",
        "B",
    ]
    assert texts(client.runs.wait(None, "chat", input={**say("c"), "context": {}})) == ["c", "C"]
    refused(422, client.runs.create, thread, "chat", input={"messages": [5]})


def test_a_busy_thread_queues(client, thread, start_slow):
    slow = start_slow(thread, metadata={"why": 1})
    queued = [client.runs.create(thread, "chat", input=say(text)) for text in "ab"]
    assert [run["status"] for run in client.runs.list(thread)] == ["pending", "pending", "running"]
    assert client.runs.get(thread, slow)["metadata"] == {"why": 1}
    refused(409, client.runs.delete, thread, slow)
    refused(409, client.threads.update_state, thread, say("x"))
    refused(409, client.runs.cancel, thread, slow, action="rollback")
    client.runs.cancel_many(thread_id=thread, run_ids=[queued[0]["run_id"]])
    client.runs.cancel_many(status="running")
    assert texts(client.runs.join(thread, queued[1]["run_id"])) == ["slow", "b", "B"]
    refused(404, client.runs.cancel_many, status="all")


def test_rollback(client, thread, start_slow):
    client.runs.cancel(thread, start_slow(thread), action="rollback")
    assert client.threads.get_state(thread)["values"] == {}
    client.runs.wait(thread, "chat", input=say("a"))
    client.runs.cancel(thread, run := start_slow(thread), action="rollback")
    now = client.threads.get(thread)
    assert (texts(now["values"]), now["status"]) == (["a", "A"], "idle")
    refused(404, client.runs.get, thread, run)
    run, instead = start_slow(thread), {"multitask_strategy": "rollback"}
    refused(422, client.runs.wait, thread, "chat", input={"unknown": 1}, **instead)
    assert client.runs.get(thread, run)["status"] == "running"
    assert texts(client.runs.wait(thread, "chat", input=say("b"), **instead)) == [
        "a",
        "A",
        "b",
        "B",
    ]


def test_breakpoints(client, thread):
    assert texts(client.runs.wait(thread, "chat", input=say("a"), interrupt_before=["reply"])) == [
        "a"
    ]
    client.runs.wait(thread, "chat", interrupt_after="*")
    assert client.threads.get_state(thread)["next"] == ["child"]
    refused(422, client.runs.wait, thread, "chat", interrupt_before=["unknown"])


def test_a_threads_stream_has_each_run(client, thread):
    runs = [client.runs.create(thread, "chat", input=say(text))["run_id"] for text in "ab"]

    def read(after):
        modes, parts = ["run_modes", "lifecycle", "state_update"], []
        for part in client.threads.join_stream(thread, last_event_id=after, stream_mode=modes):
            parts.append(part)
            if part.data == {"run_id": runs[1], "status": "run_done"}:
                return parts

    parts = read("-")
    assert [each["status"] for each in of(parts, "run_status")] == ["running", "success"] * 2
    assert texts(of(parts, "values")[-1]) == texts(of(parts, "state_update")[-1]["state"]["values"])
    assert of(read(parts[2].id), "values") == of(parts[3:], "values")
    assert of(read(f"{runs[0]}:end"), "metadata")[0]["run_id"] == runs[1]


@pytest.mark.parametrize("logged", [False, True])
def test_the_modes_messages_and_events(client, thread, logged):
    options = {"stream_mode": ["messages", "events"], "stream_resumable": logged}
    parts = list(client.runs.stream(thread, "agent", input=say("Hi"), **options))
    so_far = [message for [message] in of(parts, "messages/partial")]
    assert [message["content"] for message in so_far[:2]] in (
        ["One ", "One moment."],
        ["One", "One moment."],
    )
    assert so_far[-1]["tool_calls"][0]["args"] == {"amount": 4}
    assert (
        of(parts, "messages/metadata")[0][so_far[0]["id"]]["metadata"]["langgraph_node"] == "model"
    )
    events = of(parts, "events")
    chunks = [e["data"]["chunk"]["content"] for e in events if e["event"] == "on_chat_model_stream"]
    assert (events[0]["event"], "".join(chunks)) == ("on_chain_start", "One moment.")
    assert "thread/" not in str(parts)
    parts = list(client.runs.stream(thread, "agent", command={"resume": "ok"}, **options))
    assert of(parts, "messages/complete")[0][0]["content"] == "Paid: ok"
    assert "on_tool_end" in [event["event"] for event in of(parts, "events")]


@pytest.mark.parametrize("logged", [False, True])
def test_messages_keep_langchains_fields(client, thread, logged):
    sent = [
        {"type": "ai", "content": "a", "usage_metadata": USAGE, **KEPT},
        {"type": "tool", "content": "t", "tool_call_id": "b", "artifact": {"page": 2}},
    ]
    given = {"messages": [*sent, {"type": "human", "content": "h", **KEPT}]}
    parts = list(client.runs.stream(thread, "rich", input=given, stream_resumable=logged))
    for values in (of(parts, "values")[-1], client.threads.get_state(thread)["values"]):
        messages = values["messages"]
        for got, wanted in zip(messages, [*given["messages"], *sent], strict=True):
            assert (
                got.items()
                >= {
                    **wanted,
                    **({"tool_call_id": got["tool_call_id"]} if "artifact" in wanted else {}),
                }.items()
            )


def test_an_end_user_cannot_do_the_operators_work(served):
    with get_sync_client(url=served[0], api_key=None, headers={"x-user": "customer"}) as user:
        user.runs.wait("t", "chat", input=say("ask"))
        run = user.runs.list("t")[0]["run_id"]
        refused(403, user.threads.update_state, "t", say("x"))
        refused(403, user.threads.copy, "t")
        refused(403, user.threads.get_state, "t", subgraphs=True)
        refused(403, user.assistants.get_schemas, "chat")
        refused(403, user.runs.cancel, "t", run, action="rollback")
        refused(403, user.runs.cancel_many, status="all", action="rollback")
        refused(403, user.runs.create, "t", "chat", input=say("x"), multitask_strategy="rollback")
        refused(403, user.runs.wait, "t", "chat", input=say("x"), interrupt_before="*")
        forged = {"assistant_id": "chat", "thread_id": "t", "command": {"update": say("x")}}
        refused(403, user.runs.create_batch, [forged])
        assert texts(user.threads.get("t")["values"]) == ["ask", "ASK"]
