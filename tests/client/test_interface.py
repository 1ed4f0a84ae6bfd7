"""A remote graph does what the graph itself does."""

import gc
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated, TypedDict

import anyio
import langgraph.graph
import pytest
from client.remote_support import ECHO, HI, Gated, T, echo, on, served, texts
from in_process import URL, in_process
from langchain_core.messages import AIMessage
from serving import SERVERS, serving
from support import State, chain, collect

from anabranch import (
    START,
    CheckpointError,
    CheckpointsTransformer,
    Command,
    DebugTransformer,
    ExternalGraph,
    Interrupt,
    Limits,
    Message,
    MessagesState,
    Overwrite,
    RemoveMessage,
    RunAborted,
    Runtime,
    Send,
    StateGraph,
    ThreadBusy,
    ToolNode,
    add_messages,
    interrupt,
    redact,
    tools_condition,
)
from anabranch.checkpoint import InMemorySaver
from anabranch.client import Refused, RunFailed, Unauthorized, connect
from anabranch.server import create_app
from anabranch.testing import ScriptedModel, ScriptedReply

IMAGE = {"type": "image", "url": "https://example.com/a.png", "mime_type": "image/png"}


def agent():
    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    usage = {"input_tokens": 3, "output_tokens": 4}
    call = {"id": "c", "name": "add", "args": {"a": 1, "b": 2}}
    model = ScriptedModel(
        ScriptedReply("Let me see.", reasoning="Hm, a sum.", tool_calls=[call], usage=usage),
        ScriptedReply("Three.", blocks=[IMAGE, {"type": "novel", "x": [1]}], metadata={"k": 1}),
    )
    builder = StateGraph(MessagesState).add_node("model", model).add_node("tools", ToolNode([add]))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition)
    inner = builder.add_edge("tools", "model").compile()
    return chain(MessagesState, inner=inner).compile(name="g")


async def everything(graph):
    async with graph.stream_events(HI) as run:
        [child] = await collect(run.subgraphs)
        return {
            "output": await run.output,
            "usage": await run.usage,
            "values": await collect(run.values),
            "updates": await collect(child.updates),
            "tokens": await texts(run),
            "replies": [await reply.output async for reply in child.messages],
            "calls": [(call.tool_name, await call.output) async for call in child.tool_calls],
            "lifecycle": [(e["graph_name"], e["event"]) async for e in run.lifecycle],
            "methods": [event["method"] async for event in run],
        }


async def test_every_projection_is_that_of_the_local_run():
    async with served(agent()) as reach:
        remote = await everything(reach())
    assert remote == await everything(agent())
    assert remote["replies"][1].blocks[1:] == [IMAGE, {"type": "novel", "x": [1]}]


@pytest.mark.parametrize("server", SERVERS)
def test_sync_code_on_a_real_server(server):
    with serving(create_app({"g": ECHO}, api_key="key"), server) as url:
        graph = connect(url, "g", api_key="key")
        with graph.stream_events(HI, T, transformers=[redact("Hi")]) as run:
            assert "Hi" not in "".join(token.text for token in run.tokens)
        with graph.stream(HI, T) as chunks:
            assert list(chunks) == [{"echo": {"messages": [Message("ai", "You said: Hi")]}}]
        assert graph.invoke(HI, T) == graph.get_state(T).values
        assert len(list(graph.get_state_history(T))) == 6
        assert graph.outline()[:3] == ECHO.outline()[:3]
        assert graph.describe().input_keys == ECHO.input_keys
        graph.join("t").cancel()
        graph.delete_thread("t")
        assert graph.get_state(T).values == {}


async def test_leaving_a_real_connection_frees_the_thread():
    async def stall(state):
        await echo(state)
        await anyio.sleep_forever()

    with serving(create_app({"g": chain(MessagesState, stall=stall).compile()})) as url:
        graph = connect(url, "g")
        for _ in range(2):
            async with graph.stream_events(HI, T, limits=Limits(read_ahead=1)) as run:
                await anext(run.tokens)  # so the client waits for demand, and not on its socket
            gc.collect()  # trio warns of a generator that was left open
            assert not (await graph.ajoin("t")).live


async def test_a_pause_and_its_answer():
    graph = chain(ask=chain(a=lambda _: {"log": [interrupt({"sure": True})]}).compile()).compile()
    async with served(graph) as reach:
        async with (remote := reach()).stream_events({}, T) as run:
            [question] = await run.interrupts
        assert (run.status, question) == ("interrupted", Interrupt({"sure": True}, question.id))
        state = await remote.aget_state(T, subgraphs=True)
        assert (state.next, state.interrupts) == (("ask",), (question,))
        assert state.tasks[0].state.next == ("a",)
        assert await remote.ainvoke(Command(resume=None), T) == {"log": [None]}
        with pytest.raises(Refused, match="already answered"):
            await remote.ainvoke(Command(resume=1), T)
        assert (await remote.ainvoke({}))["__interrupt__"][0].value == {"sure": True}


async def test_context_config_and_breakpoints():
    @dataclass
    class Context:
        user: str

    def tell(state, runtime: Runtime[Context], config):
        return {"log": [runtime.context.user, config["configurable"]["tone"]]}

    builder = StateGraph(State, context_schema=Context).add_node(tell).add_edge(START, "tell")
    config = {"configurable": {"thread_id": "t", "tone": "dry", "pool": object()}}
    async with served(builder.compile()) as reach:
        remote = reach()
        assert await remote.ainvoke({}, config, interrupt_before=["tell"]) == {"log": []}
        assert await remote.ainvoke(None, config, context=Context("ada")) == {"log": ["ada", "dry"]}
        with pytest.raises(Refused, match=r"interrupt_after.*tell"):
            await remote.ainvoke({}, interrupt_after=["told"])


@pytest.mark.parametrize("thread", ["t", "a/runs", "..", "é ?#%2F/state"])
async def test_state_updates_and_forks(thread):
    config = on(thread)
    whole = Message("ai", blocks=[{"type": "text", "text": "Look"}, IMAGE], metadata={"k": 1})
    async with served(ECHO) as reach:
        remote = reach()
        assert await collect(remote.aget_state_history(config)) == []
        first = await remote.aupdate_state(config, {"messages": [whole]}, "echo")
        assert first["configurable"]["thread_id"] == thread
        await remote.ainvoke({"messages": [RemoveMessage(whole.id), "Hi"]}, config)
        assert (await remote.aget_state(config)).values["messages"][0].text == "Hi"
        assert (await remote.ainvoke(HI, first))["messages"][0] == whole
        await remote.adelete_thread(thread)
        await remote.adelete_thread(thread)
        assert (await remote.aget_state(config)).created_at is None


async def test_history_goes_over_pages():
    graph = chain(**{f"n{n}": lambda _, n=n: {"n": n} for n in range(60)}).compile()
    async with served(graph) as reach:
        await (remote := reach()).ainvoke({}, T)
        states = await collect(remote.aget_state_history(T))
        assert [state.values.get("n") for state in states] == [*range(59, -1, -1), None]
        some = remote.aget_state_history(T, before=states[2].config, limit=55)
        assert await collect(some) == states[3:58]
        assert await collect(remote.aget_state_history(states[4].config)) == states[4:]


async def test_checkpoints_name_the_clients_thread():
    async with served(ECHO) as reach:
        extras = [CheckpointsTransformer, DebugTransformer]
        async with (remote := reach()).stream_events(HI, T, transformers=extras) as run:
            last = (await collect(run.checkpoints))[-1]
            assert "thread/" not in repr(await collect(run.debug))
        assert (await remote.aget_state(last["config"])).values == await run.output


async def test_invoke_is_sent_no_tokens():
    async with served(ECHO) as reach:
        chunks = []
        reach.wire.meddle = lambda _, chunk: chunks.append(chunk) or chunk
        await reach().ainvoke(HI)
    assert b"You said" in b"".join(chunks) and b"text-delta" not in b"".join(chunks)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_served_langgraph_graph(anyio_backend):
    builder = langgraph.graph.StateGraph(langgraph.graph.MessagesState)
    reply = AIMessage("Hello", response_metadata={"finish_reason": "length"})
    builder.add_node("a", lambda _: {"messages": [reply]}).add_edge(START, "a")
    async with served(builder.compile()) as reach:
        output = await reach().ainvoke({"messages": [Message("human", "Hi")]}, T)
    assert [(m.role, m.text, m.finish_reason) for m in output["messages"]] == [
        ("human", "Hi", None),
        ("ai", "Hello", "length"),
    ]


async def test_as_a_node_it_streams_and_is_sent_only_its_own():
    class Outer(TypedDict, total=False):
        messages: Annotated[list, add_messages]
        secret: str

    async with served(ECHO) as reach:
        outer = chain(Outer, far=reach()).compile(InMemorySaver())
        given = {**HI, "secret": "hush"}
        async with outer.stream_events(given, T, context={"token": "hush"}) as run:
            assert await texts(run) == ["You said: ", "Hi"]
            assert [m.text for m in (await run.output)["messages"]] == ["Hi", "You said: Hi"]
        assert not any(b"hush" in request.content for request in reach.wire.requests)
        assert (await reach().aget_state(T)).values == {}


async def test_as_a_node_it_stops_with_the_outer_run():
    gated = Gated()
    async with served(gated.graph) as reach:
        async with chain(MessagesState, far=reach()).compile().stream_events(HI) as run:
            await anext(run.tokens)
        assert gated.ended.is_set()


async def test_a_busy_thread_and_a_cancellation_by_another():
    async with served(Gated().graph) as reach, reach().stream_events(HI, T) as run:
        await anext(run.tokens)
        with pytest.raises(ThreadBusy):
            await reach().ainvoke(HI, T)
        await (await reach().ajoin("t")).acancel()
        seen = []
        with pytest.raises(RunAborted):
            async for event in run:
                seen.append(event)
    tasks = [event["params"]["data"] for event in seen if event["method"] == "tasks"]
    assert (run.status, tasks[-1]["error"]) == ("cancelled", "cancelled")


async def test_a_failure_names_its_class_and_hides_its_text():
    async def fail(state):
        await echo(state)
        raise PermissionError("hush")

    async with served(chain(MessagesState, fail=fail).compile()) as reach:
        with pytest.raises(RunFailed, match="with PermissionError") as caught:
            await reach().ainvoke(HI)
    assert caught.value.error_type == "PermissionError" and "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("given", "config", "kind", "words"),
    [
        ({"messages": [object()]}, T, TypeError, "type object cannot be sent"),
        ({"messages": Overwrite([])}, T, TypeError, "Overwrite.*around a reducer"),
        (Command(goto=Send("echo", {})), T, TypeError, "Send.*may not steer"),
        ({"messages": [{"role": "x"}]}, T, Refused, "a reducer or the schema turned"),
        ({"messages": float("nan")}, T, ValueError, "as JSON"),
        (HI, {"thread_id": "t"}, ValueError, "under 'configurable'"),
        (HI, {"recursion_limt": 3}, ValueError, "no key 'recursion_limt'"),
        ({"mesages": []}, T, Refused, "'mesages' is not an input"),
        (None, T, Refused, "nothing to carry on"),
    ],
)
async def test_a_bad_call_says_why(given, config, kind, words):
    async with served(ECHO) as reach:
        with pytest.raises(kind, match=words):
            await reach().ainvoke(given, config)
        with pytest.raises(CheckpointError, match="Name the thread"):
            await reach().aget_state({})


async def test_all_learn_the_keys_and_only_the_operator_the_schemas_and_drawing():
    class Question(TypedDict):
        topic: str

    class Notes(Question):
        private: str

    builder = StateGraph(Notes, input_schema=Question, output_schema=Question)
    graph = builder.add_node("idle", lambda _: {}).add_edge(START, "idle").compile()
    options = {"authenticate": lambda request: request.headers["user"], "trusted": ["op"]}
    async with served(graph, **options) as reach:
        operator, user = (reach(headers={"user": name}) for name in ("op", "ada"))
        about = await operator.adescribe()
        assert about.input_schema == about.output_schema
        assert about.input_schema["properties"] == {"topic": {"title": "Topic", "type": "string"}}
        assert await operator.adraw_mermaid() == graph.draw_mermaid()
        assert await user.adescribe() == (("topic",), ("topic",), None, None, None)
        with pytest.raises(Unauthorized):
            await user.adraw_mermaid()


async def test_a_graph_that_tells_nothing_of_itself():
    class Silent(ExternalGraph):
        async def produce(self, input, config, feeder): ...

    async with served(Silent()) as reach:
        assert await reach().adescribe() == (None,) * 5
        with pytest.raises(NotImplementedError, match="cannot draw"):
            await reach().adraw_mermaid()


@pytest.mark.parametrize(("name", "words"), [("h", "belongs to the graph 'g'"), ("x", "no graph")])
async def test_a_thread_is_out_of_reach_under_another_name(name, words):
    async with in_process(create_app({"g": ECHO, "h": ECHO})) as (http, _):
        graph, other = (connect(URL, each, http_client=http) for each in ("g", name))
        state = await graph.ainvoke(HI, T)
        for attempt in (
            lambda: other.ajoin("t"),
            lambda: other.aget_state(T),
            lambda: collect(other.aget_state_history(T)),
            lambda: other.aupdate_state(T, HI),
            lambda: other.adelete_thread("t"),
        ):
            with pytest.raises(Refused, match=words):
                await attempt()
        assert (await graph.aget_state(T)).values == state


async def test_a_wrong_name_or_address_says_so():
    async with served(ECHO) as reach:
        with pytest.raises(Refused, match=r"no graph 'h'. Graphs here: g"):
            await reach(name="h").ainvoke(HI)
        with pytest.raises(Refused, match="address of an anabranch server"):
            await connect(f"{URL}/elsewhere", "g", http_client=reach.http).ainvoke(HI)
    for options in ({"url": "localhost:80"}, {"api_key": "hush\n"}, {"timeout": 0}):
        with pytest.raises(ValueError) as caught:
            connect(**{"url": URL, "name": "g", **options})
        assert "hush" not in str(caught.value)
    assert "hush" not in repr(connect("http://ada:hush@127.0.0.1", "g", api_key="hush"))


def test_it_needs_none_of_the_servers_libraries():
    hidden = "sys.modules.update(starlette=None, uvicorn=None, pydantic=None)"
    program = f"import sys; {hidden}; import anabranch.client as c; c.connect({URL!r}, 'g')"
    subprocess.run([sys.executable, "-c", program], check=True)
