"""The runner, in process: what its log holds, joining in any format, draining and taking over."""

import json
import operator
from contextlib import asynccontextmanager, suppress
from typing import Annotated

import anyio
import httpx
import langgraph.graph
import langgraph.types
import pytest
from hypothesis import given
from hypothesis import strategies as st
from serving import sse_frames

from anabranch import (
    START,
    Command,
    Message,
    MessagesState,
    RetryPolicy,
    StateGraph,
    ToolNode,
    stream_message,
    tools_condition,
)
from anabranch._wire.states import StatePacker, StateUnpacker
from anabranch.checkpoint import SqliteSaver
from anabranch.history import IN_DOUBT
from anabranch.integrations.langgraph import from_langgraph
from anabranch.server import InMemoryLog, RunInfo, ServerLimits, create_app
from anabranch.server._formats.langgraph import MODES


class State(MessagesState, total=False):
    notes: Annotated[list[str], operator.add]
    secret: str


class Output(MessagesState, total=False):
    notes: Annotated[list[str], operator.add]


class Agent:
    """Its model calls `pay` once, then answers. The first to reach `halt_at` waits for `go`."""

    def __init__(self, halt_at=None, retries=True, halts=1):
        self.halt_at, self.halts, self.calls = halt_at, halts, []
        self.halted, self.go = anyio.Semaphore(0), anyio.Event()

        async def pay():
            """Pay."""
            await self.reach("pay")
            return Command(update={"secret": "SECRET", "messages": [result]})

        result = Message("tool", "Paid.", tool_call_id="c")
        builder = StateGraph(State, output_schema=Output)
        builder.add_node("model", self.model, retry_policy=RetryPolicy() if retries else None)
        builder.add_node("tools", ToolNode([pay])).add_edge("tools", "model")
        builder.add_edge(START, "model").add_conditional_edges("model", tools_condition)
        self.builder = builder

    async def reach(self, point):
        self.calls.append(point)
        if point == self.halt_at and self.halts:
            self.halts -= 1
            self.halted.release()
            await self.go.wait()

    async def model(self, state):
        asks = state["messages"][-1].role == "human"
        async with stream_message() as reply:
            await reply.text("Let ")
            await reply.text("me")
            await self.reach("ask" if asks else "answer")
            if asks:
                await reply.tool_call("{}", id="c", name="pay")
        return {"messages": [reply.message], "secret": "SECRET"}


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


async def start(http, **fields):
    body = {"assistant_id": "g", "input": {"messages": ["Hi"]}, "stream_resumable": True}
    return await http.post("/threads/t/runs/stream", json=body | fields)


async def entries_of(log, response):
    run_id = response.headers["content-location"].rpartition("/")[2]
    entries, last = [], False
    while not last:
        more, last, _ = await log.read(run_id, len(entries))
        entries += more
    return entries


def chunks(response):
    lines = response.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


async def test_a_run_can_be_joined_in_any_format():
    async with client_of(create_app({"g": Agent().builder.compile()})) as http:
        own = await start(http, stream_mode=["messages-tuple", "values"])
        run = own.headers["content-location"]
        assert (await http.get(f"{run}/stream")).text == own.text
        ag_ui = await http.get("/ag-ui/g/t/stream")
        ai_sdk = await http.get("/ai-sdk/g/t/stream", headers={"last-event-id": "0"})
        assert (await http.get("/ag-ui/g/t/stream")).text == ag_ui.text
    for response, kind in ((ag_ui, "TEXT_MESSAGE_CONTENT"), (ai_sdk, "text-delta")):
        assert [c["delta"] for c in chunks(response) if c["type"] == kind] == ["Let ", "me"] * 2
        assert "Paid." in response.text


async def test_a_chats_run_can_be_joined_in_langgraphs_modes():
    log = InMemoryLog()
    async with client_of(create_app({"g": Agent().builder.compile()}, log=log)) as http:
        message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
        await http.post("/ai-sdk/g", json={"id": "t", "messages": [message], "resumable": True})
        run = await log.latest("thread//t")
        joined = await http.get(f"/threads/t/runs/{run.run_id}/stream?stream_mode=updates")
    assert [event for event, *_ in sse_frames(joined)] == ["metadata", *["updates"] * 3, "end"]


async def test_the_log_holds_nothing_private():
    log = InMemoryLog()
    async with client_of(create_app({"g": Agent().builder.compile()}, log=log)) as http:
        config = {"configurable": {"token": "SECRET"}}
        response = await start(http, stream_mode=list(MODES), config=config)
    logged = "".join(await entries_of(log, response))
    assert "Paid." in logged
    assert "SECRET" not in logged + response.text


async def test_the_log_grows_by_what_each_step_adds():
    def note(state):
        done = len(state["notes"]) == 39
        return Command(
            update={"notes": [f"{len(state['notes']):1000}"]}, goto=() if done else "note"
        )

    graph, log = StateGraph(State).add_node(note).add_edge(START, "note").compile(), InMemoryLog()
    async with client_of(create_app({"g": graph}, log=log)) as http:
        response = await start(http, input={"messages": ["x" * 20_000], "notes": []})
    assert len(list(sse_frames(response))[-2][1]["notes"]) == 40
    assert sum(map(len, await entries_of(log, response))) < 100_000 < len(response.text) / 10


VALUES = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from(["", "a", "a" * 1500]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=8,
)


@given(st.lists(VALUES | st.dictionaries(st.sampled_from("xy"), VALUES), max_size=6))
def test_packed_states_come_back_whole(states):
    packer, unpacker = StatePacker(), StateUnpacker()
    assert unpacker.unpack([json.loads(packer.pack(state)) for state in states]) == states


async def test_a_runs_record_outlasts_the_log_and_goes_with_its_thread(tmp_path):
    with SqliteSaver(tmp_path / "db") as saver:
        graphs = {"g": Agent().builder.compile()}
        async with client_of(create_app(graphs, checkpointer=saver)) as http:
            run = (await start(http)).headers["content-location"]
        async with client_of(create_app(graphs, checkpointer=saver)) as http:
            assert (await http.get(run)).json()["status"] == "success"
            await http.delete("/threads/t")
        assert await saver.alist_threads() == []


async def test_ok_needs_no_credentials_and_fails_in_a_drain():
    app = create_app({"g": Agent().builder.compile()}, api_key="key")
    async with client_of(app) as http:
        assert (await http.get("/ok", headers={"host": "10.1.2.3"})).json() == {"ok": True}
        await app.drain()
        statuses = [(await http.get(path)).status_code for path in ("/ok", "/ok?live", "/info")]
    assert statuses == [503, 200, 401]


class SharedLog(InMemoryLog):
    shared = True


class Workers:
    """Apps on one saver and one log. A drain with no grace leaves a step as a crash would."""

    def __init__(self, graph, saver, group, **options):
        self.log, self.group = SharedLog(), group
        self.options = {"graphs": {"g": graph}, "checkpointer": saver, "log": self.log, **options}

    def app(self, grace=0):
        return create_app(**self.options, grace=grace)

    def start(self, app, **fields):
        async def send():
            async with client_of(app) as http:
                modes = ["messages-tuple", "values", "lifecycle", "tasks"]
                with suppress(AssertionError):  # how httpx tells of a stream that is cut
                    await start(http, stream_mode=modes, **fields)

        self.group.start_soon(send)

    async def finish(self, path=None):
        """The run's frames and the thread's state, from a new worker."""
        app, run = self.app(), await self.log.latest("thread//t")
        async with app.lifespan(), client_of(app) as http:
            joined = await http.get(path or f"/threads/t/runs/{run.run_id}/stream")
            return joined, (await http.get("/threads/t/state")).json()


@pytest.fixture
def workers(tmp_path):
    @asynccontextmanager
    async def workers(graph, **options):
        async with SqliteSaver(tmp_path / "db") as saver, anyio.create_task_group() as group:
            yield Workers(graph, saver, group, **options)
            group.cancel_scope.cancel()

    return workers


async def crash(workers, agent):
    workers.start(app := workers.app())
    await agent.halted.acquire()
    await app.drain()


def outcome(joined):
    (before, error, _), (_, end, _) = list(sse_frames(joined))[-2:]
    return error["error"] if before == "error" else end["status"]


def shape(joined):
    return [(event.partition(":")[0], number) for event, _, number in sse_frames(joined)]


@pytest.mark.parametrize("point", ["ask", "pay"])
@pytest.mark.parametrize("nested", [False, True])
async def test_a_drained_run_streams_as_if_it_had_not_moved(workers, point, nested):
    def build(agent):
        outer = StateGraph(State).add_node("inner", agent.builder.compile())
        return (outer.add_edge(START, "inner") if nested else agent.builder).compile()

    async with client_of(create_app({"g": build(Agent())})) as http:
        modes = ["messages-tuple", "values", "lifecycle", "tasks"]
        unmoved = await start(http, stream_mode=modes)
    agent = Agent(point)
    async with workers(build(agent)) as site:
        site.start(app := site.app(grace=60))
        await agent.halted.acquire()
        site.group.start_soon(app.drain)
        await anyio.wait_all_tasks_blocked()
        agent.go.set()
        while not await site.log.orphans(1):
            await anyio.sleep(0.005)
        assert "answer" not in agent.calls
        joined, _ = await site.finish()
    assert agent.calls == ["ask", "pay", "answer"]
    assert shape(joined) == shape(unmoved)


@pytest.mark.parametrize(("retries", "repeat_all"), [(True, False), (False, True)])
async def test_a_node_that_may_repeat_does_and_its_cut_reply_is_marked(
    workers, retries, repeat_all
):
    agent = Agent("answer", retries)
    async with workers(agent.builder.compile(), repeat_all=repeat_all) as site:
        await crash(site, agent)
        joined, state = await site.finish("/ag-ui/g/t/stream")
    assert agent.calls == ["ask", "pay", "answer", "answer"]
    assert [c["name"] for c in chunks(joined) if c["type"] == "CUSTOM"] == ["reply-abandoned"]
    assert chunks(joined)[-1]["outcome"] == {"type": "success"}
    assert [m["type"] for m in state["values"]["messages"]] == ["human", "ai", "tool", "ai"]


async def test_a_worker_that_is_lost_at_the_very_end_loses_no_event(workers, monkeypatch):
    modes = ["messages-tuple", "values", "lifecycle", "tasks"]
    async with client_of(create_app({"g": Agent().builder.compile()})) as http:
        unbroken = await start(http, stream_mode=modes)
    async with workers(Agent().builder.compile()) as site:
        async with site.log.open(RunInfo("other", None, None, "g", "langgraph", True, 0)) as writer:
            await writer.finish("success", ())
        finish, lost = type(writer).finish, anyio.Event()

        async def hand_over_instead(writer, status, entries):
            monkeypatch.setattr(type(writer), "finish", finish)
            await writer.hand_over()
            lost.set()
            raise ConnectionError("The worker is gone.")

        monkeypatch.setattr(type(writer), "finish", hand_over_instead)
        site.start(app := site.app())
        await lost.wait()
        await app.drain()
        joined, _ = await site.finish()
    assert shape(joined) == shape(unbroken)


async def test_after_a_lost_log_a_client_is_put_right_or_refused(workers):
    agent, stale = Agent("answer", halts=2), {"last-event-id": "3"}
    async with workers(agent.builder.compile()) as site:
        await crash(site, agent)
        run = f"/threads/t/runs/{(await site.log.latest('thread//t')).run_id}/stream"
        site.log = site.options["log"] = SharedLog()
        async with site.app().lifespan():
            await agent.halted.acquire()
        site.log = site.options["log"] = SharedLog()
        async with (app := site.app()).lifespan(), client_of(app) as http:
            joined = await http.get(run, headers=stale)
            of_second_log = await http.get(run, headers={"last-event-id": "1000000003"})
            refused = [
                await http.get(f"/{f}/g/t/stream", headers=stale) for f in ("ag-ui", "ai-sdk")
            ]
            ag_ui = chunks(await http.get("/ag-ui/g/t/stream"))
            state = (await http.get("/threads/t/state")).json()
    frames = list(sse_frames(joined))
    assert (frames[0][2], frames[1][1]["events_lost"]) == (2_000_000_001, True)
    assert [data for event, data, _ in frames if event == "values"][-1] == state["values"]
    assert of_second_log.text == joined.text
    assert [response.status_code for response in refused] == [410, 410]
    assert ag_ui[1]["name"] == "events-lost"
    assert [m["content"] for m in ag_ui[-2]["messages"]] == ["Hi", "Let me", "Paid.", "Let me"]


async def test_a_log_that_is_lost_at_the_very_end_still_gives_the_state(workers, monkeypatch):
    lost = anyio.Event()

    async def fail(writer, status, entries):
        lost.set()
        raise ConnectionError("The worker is gone.")

    async with workers(Agent().builder.compile()) as site:
        async with site.log.open(RunInfo("other", None, None, "g", "langgraph", True, 0)) as writer:
            monkeypatch.setattr(type(writer), "finish", fail)
        site.start(app := site.app())
        await lost.wait()
        await app.drain()
        monkeypatch.undo()
        run = f"/threads/t/runs/{(await site.log.latest('thread//t')).run_id}"
        site.log = site.options["log"] = SharedLog()
        async with (app := site.app()).lifespan(), client_of(app) as http:
            joined = await http.get(f"{run}/stream", headers={"last-event-id": "3"})
            output = (await http.get(f"{run}/join")).json()
    assert [event for event, _ in shape(joined)] == ["metadata", "metadata", "values", "end"]
    assert (outcome(joined), len(output["messages"])) == ("success", 4)
    assert "SECRET" not in joined.text


async def test_a_call_that_had_started_is_in_doubt(workers):
    agent = Agent("pay")
    async with workers(agent.builder.compile()) as site:
        await crash(site, agent)
        joined, state = await site.finish("/ag-ui/g/t/stream")
    assert agent.calls == ["ask", "pay", "answer"]
    assert state["values"]["messages"][2]["content"] == IN_DOUBT
    assert [c["content"] for c in chunks(joined) if c["type"] == "TOOL_CALL_RESULT"] == [IN_DOUBT]


async def test_any_other_node_ends_the_run_and_its_thread_is_settled(workers):
    agent = Agent("answer", retries=False)
    async with workers(agent.builder.compile()) as site:
        await crash(site, agent)
        joined, state = await site.finish()
    assert (outcome(joined), state["next"]) == ("WorkerLost", [])
    assert agent.calls == ["ask", "pay", "answer"]


async def test_attempts_are_limited(workers):
    agent = Agent("ask", halts=2)
    async with workers(agent.builder.compile(), limits=ServerLimits(max_attempts=2)) as site:
        await crash(site, agent)
        async with site.app().lifespan():
            await agent.halted.acquire()
        joined, _ = await site.finish()
    assert (outcome(joined), agent.calls) == ("WorkerLost", ["ask", "ask"])


async def test_a_run_that_is_cancelled_between_workers_stays_so(workers):
    agent = Agent("ask")
    async with workers(agent.builder.compile()) as site:
        await crash(site, agent)
        await site.log.cancel((await site.log.latest("thread//t")).run_id)
        joined, _ = await site.finish()
    assert (outcome(joined), agent.calls) == ("interrupted", ["ask"])


async def test_no_crash_takes_a_run_past_a_breakpoint(tmp_path):
    agent, config = Agent("pay"), {"configurable": {"thread_id": "t"}}
    with SqliteSaver(tmp_path / "db") as saver:
        graph = agent.builder.compile(checkpointer=saver, interrupt_before=["tools"])
        await graph.ainvoke({"messages": ["Hi"]}, config)
        assert not await graph.arecover(config, repeat_all=True)
        async with anyio.create_task_group() as group:
            group.start_soon(graph.ainvoke, None, config)
            await agent.halted.acquire()
            group.cancel_scope.cancel()
        assert await graph.arecover(config)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("grace", [60, 0], ids=["drain", "crash"])
async def test_a_langgraph_graph_moves_too(workers, tmp_path, grace):
    agent = Agent("first")

    def node(name):
        async def run(state):
            await agent.reach(name)
            return {"messages": [("ai", name)]}

        return run

    builder = langgraph.graph.StateGraph(langgraph.graph.MessagesState)
    builder.add_node("first", node("first"), retry_policy=langgraph.types.RetryPolicy())
    builder.add_node("last", node("last")).add_edge(START, "first").add_edge("first", "last")
    with from_langgraph(builder.compile()).with_database(str(tmp_path / "theirs")) as graph:
        async with workers(graph) as site:
            site.start(app := site.app(grace))
            await agent.halted.acquire()
            site.group.start_soon(app.drain)
            await anyio.wait_all_tasks_blocked()
            if grace:
                agent.go.set()
            while not await site.log.orphans(1):
                await anyio.sleep(0.005)
            joined, state = await site.finish()
    assert (outcome(joined), agent.calls) == ("success", ["first"] * (1 if grace else 2) + ["last"])
    assert [message["content"] for message in state["values"]["messages"]] == [
        "Hi",
        "first",
        "last",
    ]
