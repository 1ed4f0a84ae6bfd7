"""Spans, as OpenTelemetry's own SDK exports them."""

import json
from contextlib import suppress

import anyio
import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode, get_current_span
from support import chain

from anabranch import (
    START,
    MessagesState,
    RunAborted,
    StateGraph,
    StreamTransformer,
    ToolNode,
    current_place,
    interrupt,
    redact,
    stream_message,
    tools_condition,
)
from anabranch.checkpoint import InMemorySaver
from anabranch.integrations.langgraph import from_langgraph
from anabranch.integrations.otel import trace
from anabranch.testing import ScriptedModel, ScriptedReply

QUESTION = {"messages": ["A secret question"]}
USAGE = {"input_tokens": 7, "output_tokens": 3, "input_token_details": {"cache_read": 4}}


class Traces:
    def __init__(self):
        self.exporter, self.provider = (
            InMemorySpanExporter(),
            TracerProvider(shutdown_on_exit=False),
        )
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("test").start_as_current_span

    def transformer(self, **options):
        return trace(self.provider, **options)

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def paths(self):
        """Each span, after all those above it. A parent that never ended is a `KeyError`."""
        spans = {span.context.span_id: span for span in self.exporter.get_finished_spans()}

        def path(span):
            return f"{path(spans[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(path, spans.values()))

    def text(self):
        return "".join(span.to_json() for span in self.exporter.get_finished_spans())


@pytest.fixture
def traces():
    return Traces()


class Lagging(StreamTransformer):
    """With this in a run, its code is ahead of its events."""

    before_builtins = True

    def init(self):
        return {}

    async def aprocess(self, event):
        await anyio.lowlevel.checkpoint()
        return True


def agent(*tools, name="desk", **options):
    calls = [{"name": each.__name__, "args": {"city": "secret"}} for each in tools]
    model = ScriptedModel(
        ScriptedReply(tool_calls=calls, usage=USAGE, metadata={"api": "chat", "model": "small"}),
        ScriptedReply("A secret answer", usage=USAGE, metadata={"response_id": "r2"}),
    )
    builder = StateGraph(MessagesState).add_node("model", model).add_node(ToolNode(tools))
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition).compile(name=name, **options)


def weather(city: str):
    """The weather."""
    return "secret sun"


async def finish(graph, *transformers, config=None):
    async with graph.stream_events(QUESTION, config, transformers=transformers) as run:
        return await run.output


async def test_a_turn_by_the_conventions_and_with_no_content(traces):
    with traces.span("request"):
        await finish(agent(weather), traces.transformer())
    run = "request > invoke_agent desk"
    assert traces.paths() == [
        "request",
        run,
        f"{run} > model",
        f"{run} > model",
        f"{run} > model > chat",
        f"{run} > model > chat small",
        f"{run} > tools",
        f"{run} > tools > execute_tool weather",
    ]
    [chat], [whole] = traces.named("chat small"), traces.named("invoke_agent desk")
    attributes = dict(chat.attributes)
    waited = attributes.pop("gen_ai.response.time_to_first_chunk")
    assert 0 <= waited <= (chat.end_time - chat.start_time) / 1e9
    assert chat.kind is SpanKind.CLIENT
    assert attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.response.model": "small",
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": 7,
        "gen_ai.usage.output_tokens": 3,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "anabranch.status": "completed",
    }
    assert whole.attributes["gen_ai.usage.input_tokens"] == 14
    assert whole.start_time <= chat.start_time <= chat.end_time <= whole.end_time
    assert "secret" not in traces.text()


async def test_content_on_request_is_what_filters_let_through(traces):
    await finish(agent(weather), redact("secret"), traces.transformer(content=True))
    [call], [chat] = traces.named("execute_tool weather"), traces.named("chat")
    assert json.loads(call.attributes["gen_ai.tool.call.arguments"]) == {"city": "[REDACTED]"}
    assert call.attributes["gen_ai.tool.call.result"] == "[REDACTED] sun"
    assert json.loads(chat.attributes["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "A [REDACTED] answer"}]}
    ]


@pytest.mark.parametrize("before", [(), (Lagging,)])
async def test_a_span_in_a_node_or_a_tool_is_its_child(traces, before):
    def look(state):
        with traces.span("in a node"):
            get_current_span().set_attribute("mine", True)

    def plain(city: str):
        """Runs in a thread."""
        with traces.span("in plain"):
            return ""

    async def delegate(city: str):
        """Calls a graph."""
        get_current_span().set_attribute("delegated", True)
        with traces.span("in delegate"):
            await chain(MessagesState, look=look).compile(name="inner").ainvoke(QUESTION)
        return ""

    await finish(agent(plain, delegate), *before, traces.transformer())
    tools = "invoke_agent desk > tools > execute_tool"
    assert [path for path in traces.paths() if path.rpartition("> ")[2].startswith("in ")] == [
        f"{tools} delegate > in delegate",
        f"{tools} delegate > invoke_agent inner > look > in a node",
        f"{tools} plain > in plain",
    ]
    assert len(traces.paths()) == 13
    assert traces.named("execute_tool delegate")[0].attributes["delegated"]
    assert not get_current_span().get_span_context().is_valid


class Model(GenericFakeChatModel):
    disable_streaming: bool = True

    def bind_tools(self, tools, **options):
        return self


def langgraph_agent(name, *tools):
    calls = [{"id": each.name, "name": each.name, "args": {}} for each in tools]
    model = Model(messages=iter([AIMessage("", tool_calls=calls), "Done"]))
    return create_agent(model, tools, name=name)


@pytest.mark.parametrize("as_node", [False, True])
async def test_so_it_is_in_a_langgraph_graph(traces, as_node):
    @tool
    def plain():
        """Runs in a thread."""
        with traces.span("in plain"):
            return ""

    @tool
    async def delegate():
        """Calls a graph."""
        with traces.span("in delegate"):
            pass
        await langgraph_agent("inner", plain).ainvoke(QUESTION)
        return ""

    graph, top = from_langgraph(langgraph_agent("desk", delegate)), ""
    if as_node:
        graph, top = (
            chain(MessagesState, ask=graph).compile(name="top"),
            "invoke_agent top > ask > ",
        )
    await finish(graph, traces.transformer())
    outer = f"{top}invoke_agent desk > tools > execute_tool delegate"
    assert [path for path in traces.paths() if path.rpartition("> ")[2].startswith("in ")] == [
        f"{outer} > in delegate",
        f"{outer} > invoke_agent inner > tools > execute_tool plain > in plain",
    ]
    assert len(traces.paths()) == 16 + 2 * as_node
    assert all("gen_ai.provider.name" in span.attributes for span in traces.named("chat"))


async def test_work_that_outlives_its_tool_call_belongs_to_the_node(traces):
    call_ended, logged = anyio.Event(), anyio.Event()

    async def log():
        await call_ended.wait()
        with traces.span("log"):
            logged.set()

    async def quick(city: str):
        """Leaves work running."""
        background.start_soon(log)

    async def slow(city: str):
        """Keeps the node open."""
        await logged.wait()

    async with (
        anyio.create_task_group() as background,
        agent(quick, slow).stream_events(QUESTION, transformers=[traces.transformer()]) as run,
    ):
        async for event in run:
            if event["method"] == "tools" and event["params"]["data"]["event"] == "tool-finished":
                call_ended.set()
    assert not traces.named("execute_tool")
    assert "invoke_agent desk > tools > log" in traces.paths()


async def test_a_run_of_its_own_in_a_node_adds_no_spans(traces):
    def look(state):
        with traces.span("in a node"):
            pass

    @tool
    async def delegate():
        """Calls a graph whose events stay its own."""
        await chain(MessagesState, look=look).compile().ainvoke(QUESTION)
        return ""

    await finish(from_langgraph(langgraph_agent("desk", delegate)), traces.transformer())
    assert "invoke_agent desk > tools > execute_tool delegate > in a node" in traces.paths()
    assert len(traces.paths()) == 8


def test_compiled_in_it_traces_invoke_and_sync_runs_once(traces):
    def look(state):
        with traces.span("in a node"):
            pass

    inner = chain(MessagesState, look=look).compile(
        name="in", stream_transformers=[traces.transformer()]
    )
    graph = chain(MessagesState, ask=inner).compile(
        name="out", stream_transformers=[traces.transformer()]
    )
    with traces.span("request"):
        graph.invoke(QUESTION)
        with graph.stream_events(QUESTION) as run:
            assert run.output
    whole = "request > invoke_agent out > ask > invoke_agent in > look > in a node"
    assert (traces.paths().count(whole), len(traces.paths())) == (2, 11)


async def test_compiled_into_a_subgraph_it_traces_only_that(traces):
    def look(state):
        with traces.span(f"in {current_place().node}"):
            pass

    inner = chain(MessagesState, look=look).compile(
        name="in", stream_transformers=[traces.transformer()]
    )
    await finish(chain(MessagesState, ask=inner, after=look).compile())
    inside = ["invoke_agent in", "invoke_agent in > look", "invoke_agent in > look > in look"]
    assert traces.paths() == ["in after", *inside]


@pytest.mark.parametrize("content", [False, True])
async def test_a_failure_is_an_error_of_all_that_it_ends(traces, content):
    model = ScriptedModel(ScriptedReply("Half", error=ValueError("a secret")))
    with pytest.raises(ValueError):
        await finish(
            chain(MessagesState, model=model).compile(), traces.transformer(content=content)
        )
    spans = traces.exporter.get_finished_spans()
    assert [(s.status.status_code, s.attributes["error.type"]) for s in spans] == [
        (StatusCode.ERROR, "ValueError")
    ] * 3
    assert ("secret" in traces.text()) is content


async def test_a_stop_and_a_pause_are_no_errors(traces):
    async def talk(state):
        async with stream_message() as reply:
            await reply.text("Half")
            await anyio.sleep_forever()

    graph = chain(MessagesState, talk=talk).compile()
    async with graph.stream_events(QUESTION, transformers=[traces.transformer()]) as run:
        await run.tokens.receive()
        run.abort()
        with suppress(RunAborted):
            await run.output
    graph = chain(MessagesState, ask=lambda state: interrupt("?")).compile(InMemorySaver())
    await finish(graph, traces.transformer(), config={"configurable": {"thread_id": "t"}})
    spans = traces.exporter.get_finished_spans()
    statuses = [span.attributes["anabranch.status"] for span in spans]
    assert statuses == ["cancelled"] * 3 + ["interrupted"] * 2
    assert {span.status.status_code for span in spans} == {StatusCode.UNSET}


async def test_the_wait_for_a_model_counts_and_a_written_message_is_no_call(traces):
    async def talk(state):
        async with stream_message(requested_at=1000.0) as reply:
            await reply.text("Late")
        return {"messages": [reply.message, ("ai", "Written by the node")]}

    await finish(chain(MessagesState, talk=talk).compile(), traces.transformer())
    [chat] = traces.named("chat")
    assert chat.start_time == 1000 * 10**9
    assert chat.attributes["gen_ai.response.time_to_first_chunk"] > 10**9
