import weakref

import pytest
from support import chain

from anabranch import MessagesState, StreamTransformer, ToolNode, Tracker, project, redact
from anabranch.testing import ScriptedModel, ScriptedReply, event


def graph(status, *namespace, **fields):
    return event("lifecycle", {"event": status, "namespace": [*namespace], **fields}, namespace)


def task(id, name="node", *namespace, **fields):
    return event("tasks", {"id": id, "name": name, **fields}, namespace)


def message(kind, *namespace, run_id="r", payload=(), **metadata):
    data = {"event": kind, **dict(payload)}, {"run_id": run_id, **metadata}
    return event("messages", data, namespace)


def tool(kind, *namespace, **fields):
    return event("tools", {"event": kind, "tool_call_id": "c", **fields}, namespace)


def fed(tracker, *events):
    return [change for each in events for change in tracker.feed(each)]


def ends(changes):
    return [(span.kind, span.status) for phase, span, _ in changes if phase == "end"]


def path(span):
    return [*(path(span.parent) if span.parent else ()), f"{span.kind} {span.name}"]


async def test_a_run_becomes_a_tree_in_which_all_that_starts_ends_once():
    inner = chain(MessagesState, write=ScriptedModel("Otters.")).compile(name="writer")

    async def ask():
        await inner.ainvoke({"messages": ["?"]})
        return "done"

    model = ScriptedModel(ScriptedReply(tool_calls=[{"name": "ask", "args": {}}]))
    outer = chain(MessagesState, model=model, tools=ToolNode([ask])).compile(name="agent")
    tracker = Tracker()
    async with outer.stream_events({"messages": ["hi"]}) as run:
        changes = fed(tracker, *[each async for each in run])
    started = [span for phase, span, _ in changes if phase == "start"]
    ended = [span for phase, span, _ in changes if phase == "end"]
    assert len(started) == len(ended) == 8
    assert set(started) == set(ended)
    assert all(s.status == "completed" and 0 < s.started_at <= s.ended_at for s in ended)
    assert path(started[-1]) == [
        *("graph agent", "task tools", "tool ask"),
        *("graph writer", "task write", "message write"),
    ]
    assert not tracker.root.children
    assert not tracker.close("cancelled")


@pytest.mark.parametrize(
    ("status", "tasks", "others"),
    [
        ("completed", "completed", "failed"),
        ("interrupted", "interrupted", "interrupted"),
        ("failed", "cancelled", "cancelled"),
        ("cancelled", "cancelled", "cancelled"),
    ],
)
@pytest.mark.parametrize("told", [True, False])
def test_a_graph_ends_what_is_open_in_it(status, tasks, others, told):
    tracker = Tracker()
    fed(tracker, task("t"), tool("tool-started"), message("message-start"))
    fed(tracker, graph("started", "node:t"))
    changes = tracker.feed(graph(status)) if told else tracker.close(status)
    assert ends(changes) == [
        *(("graph", others), ("message", others), ("tool", others)),
        *(("task", tasks), ("graph", status)),
    ]
    assert [payload is None for _, _, payload in changes] == [True] * 4 + [not told]


@pytest.mark.parametrize("start", [task("t"), tool("tool-started"), message("message-start")])
def test_an_id_that_starts_again_fails_its_earlier_holder(start):
    first, ended, second = fed(Tracker(), start, start)
    assert ended == ("end", first[1], None)
    assert (first[1].status, second[1].status) == ("failed", "started")


def test_ids_are_apart_by_namespace_and_by_run_id():
    tracker = Tracker()
    fed(tracker, message("message-start"), message("message-start", "sub:1"))
    fed(tracker, tool("tool-started"), tool("tool-started", run_id="2", tool_name="twin"))
    [(phase, span, _)] = tracker.feed(message("content-block-delta", "sub:1"))
    assert (phase, span.namespace) == ("progress", ("sub:1",))
    fed(tracker, tool("tool-finished"))
    cause = {"type": "toolCall", "tool_call_id": "c"}
    [(_, subgraph, _)] = tracker.feed(graph("started", "node:t", cause=cause))
    assert subgraph.parent.name == "twin"
    assert not fed(tracker, tool("tool-finished"), message("content-block-delta", run_id="other"))


@pytest.mark.parametrize("code", [None, "cancelled", "interrupted"])
def test_an_error_keeps_its_code_and_text(code):
    error = {"code": code, "message": "No."}
    changes = fed(Tracker(), tool("tool-started"), tool("tool-error", **error))
    changes += fed(Tracker(), message("message-start"), message("error", payload=error))
    assert {(span.status, span.error) for _, span, _ in changes} == {(code or "failed", "No.")}


def test_a_breakpoint_in_a_subgraph_pauses_the_call_and_the_task_around_it():
    tracker, cause = Tracker(), {"type": "toolCall", "tool_call_id": "c"}
    fed(tracker, task("t"), tool("tool-started"), graph("started", "node:t", "1", cause=cause))
    changes = fed(tracker, graph("interrupted", "node:t", "1"), task("t", result={}))
    assert ends(changes) == [(kind, "interrupted") for kind in ("graph", "tool", "task")]


def test_an_owner_is_named_only_where_it_is_certain():
    tracker = Tracker()
    a, b, _ = (span for _, span, _ in fed(tracker, task("1", "a"), task("2", "b"), task("3", "b")))
    assert tracker.owner((), node="a") is a
    assert tracker.owner((), "2") is b
    assert tracker.owner((), node="b") is tracker.owner(()) is tracker.root


def test_tasks_are_inferred_on_request():
    events = [
        message("message-start", task_id="t", langgraph_node="a"),
        message("message-finish"),
        event("updates", {"a": None, "b": None, "__interrupt__": ()}),
    ]
    changes = fed(Tracker(infer_tasks=True), *events)
    assert [(phase, span.name) for phase, span, _ in changes if span.kind == "task"] == [
        *(("start", "a"), ("end", "a"), ("start", "b"), ("end", "b"))
    ]
    assert ends(fed(Tracker(), *events)) == [("message", "completed")]


def test_what_has_ended_is_let_go():
    tracker, kept = Tracker(), weakref.WeakSet()
    for _, span, _ in fed(tracker, task("t"), graph("started", "node:t"), tool("tool-started")):
        span.attached = Tracker()
        kept.add(span.attached)
    del span
    fed(tracker, graph("completed", "node:t"), tool("tool-finished"), task("t", result={}))
    assert not kept


def at(timestamp, happening):
    return {**happening, "params": {**happening["params"], "timestamp": timestamp}}


def test_what_is_closed_ends_at_the_time_of_the_last_event_even_a_token():
    tracker = Tracker()
    fed(tracker, at(5, message("message-start")), at(9, message("content-block-delta")))
    (_, span, _), _ = tracker.close("cancelled")
    assert (span.started_at, span.ended_at) == (5, 9)


async def source(*events):
    for each in events:
        yield {"type": each["method"], "ns": (), "data": each["params"]["data"]}


def text(piece):
    delta = {"type": "text-delta", "text": piece}
    return message("content-block-delta", payload={"index": 0, "delta": delta})


@pytest.mark.parametrize("status", ["completed", "interrupted"])
async def test_handles_that_a_source_leaves_open_end_as_a_tracker_says(status):
    events = message("message-start"), text("Hi"), tool("tool-started", tool_name="t")
    async with project(source(graph("started"), *events, graph(status))) as run:
        changes = fed(Tracker(), *[each async for each in run])
        reply, call = await anext(aiter(run.messages)), await anext(aiter(run.tool_calls))
    assert ends(changes)[:2] == [("message", reply.status), ("tool", call.status)]


async def test_a_message_whose_start_was_dropped_is_still_redacted():
    class DropsStarts(StreamTransformer):
        before_builtins = True
        routed_methods = ("messages",)

        def init(self):
            return {}

        def process(self, event):
            return event["params"]["data"][0]["event"] != "message-start"

    events = message("message-start"), text("a sec"), text("ret, sec"), message("message-finish")
    async with project(source(*events), [DropsStarts, redact("secret")]) as run:
        payloads = [e["params"]["data"][0] async for e in run if e["method"] == "messages"]
    assert "".join(p["delta"]["text"] for p in payloads[:-1]) == "a [REDACTED], sec"
    assert payloads[-1]["event"] == "message-finish"


@pytest.mark.parametrize("status", ["completed", "interrupted", "cancelled"])
async def test_an_emitter_tells_an_ending_hook_how_its_scope_ended(status):
    seen = []

    class Ending(StreamTransformer):
        routed_methods = ()

        def init(self):
            return {}

        def on_register(self, emitter):
            self.emitter = emitter
            seen.append(emitter.status)

        def finalize(self, error=None):
            seen.append(self.emitter.status)

        fail = finalize

    async with project(source(graph("started"), graph(status)), [Ending]) as run:
        assert [each["event"] async for each in run.lifecycle] == ["started", status]
    assert seen == ["started", status]
