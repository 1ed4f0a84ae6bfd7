"""Transformers that are compiled into a LangGraph graph, on either library's base."""

import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import PIIMiddleware
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph import stream as theirs
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from model_server import chat_call, chat_reply, langchain_model, model_server
from support import collect

import anabranch as ours
from anabranch.integrations.langgraph import from_langgraph

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(deprecated|beta)")

HI = {"messages": ["Hi"]}
USAGE = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}
bases = pytest.mark.parametrize("library", [ours, theirs], ids=["ours", "theirs"])


def graph_of(node, **options):
    return StateGraph(MessagesState).add_node("n", node).add_edge(START, "n").compile(**options)


def say(state):
    return {"messages": [AIMessage("card 1234", usage_metadata=USAGE)]}


def hider(library):
    class Hide(library.StreamTransformer):
        before_builtins = True

        def init(self):
            return {}

        def process(self, event):
            if event["method"] == "values":
                event["params"]["data"] = {"messages": ["****"]}
            return True

    return Hide


@bases
@pytest.mark.parametrize("as_function", [False, True])
def test_a_compiled_filter_runs(library, as_function):
    kind = hider(library)
    graph = graph_of(say, transformers=[(lambda scope: kind(scope)) if as_function else kind])
    with from_langgraph(graph).stream_events(HI) as run:
        assert list(run.values) == [{"messages": ["****"]}] * 2


def in_a_tool(build):
    @tool
    async def ask() -> str:
        """Asks a graph that is built on the way."""
        await build().ainvoke(HI)
        return "done"

    call = AIMessage("", tool_calls=[{"id": "c", "name": "ask", "args": {}}])
    return graph_of(ToolNode([ask])), {"messages": [call]}


PLACES = {
    "node": lambda build: (graph_of(build()), HI),
    "plain node": lambda build: (graph_of(lambda state: build().invoke(state)), HI),
    "tool": in_a_tool,
    "paused": lambda build: (
        graph_of(build(interrupt_before="*"), checkpointer=InMemorySaver()),
        HI,
    ),
}


@bases
@pytest.mark.parametrize("place", PLACES)
async def test_a_subgraphs_filter_runs_in_that_subgraph(library, place):
    graph, input = PLACES[place](
        lambda **more: graph_of(say, transformers=[hider(library)], **more)
    )
    async with from_langgraph(graph).stream_events(
        input, {"configurable": {"thread_id": "1"}}
    ) as run:
        [child] = await collect(run.subgraphs)
        assert {repr(state) for state in await collect(child.values)} == {"{'messages': ['****']}"}
        assert "****" not in repr(await collect(run.values))


class Steps(theirs.StreamTransformer):
    required_stream_modes = ("updates",)
    _native = True

    def init(self):
        self.steps = theirs.StreamChannel("steps")
        return {"steps": self.steps}

    def process(self, event):
        if event["method"] == "updates":
            self.steps.push(*event["params"]["data"])
        return True


def test_their_channels_are_projections_and_one_that_two_graphs_have_runs_once():
    graph = graph_of(graph_of(say, transformers=[Steps]), transformers=[Steps])
    with from_langgraph(graph).stream_events(HI) as run:
        assert list(run.steps) == ["n", "n"]
        assert [list(child.steps) for child in run.subgraphs] == [["n"]]
        assert "steps" in {event["method"] for event in run}


async def test_their_async_hooks_and_scheduled_work_run():
    class Later(Steps):
        async def aprocess(self, event):
            if event["method"] == "updates":
                self.schedule(self.note("scheduled"), on_error="raise")
            return True

        async def note(self, word):
            self.steps.push(word)

        async def afinalize(self):
            await self.note("ended")

    async with from_langgraph(graph_of(say, transformers=[Later])).stream_events(HI) as run:
        assert await collect(run.steps) == ["scheduled", "ended"]


def test_their_stock_transformers_become_ours():
    stock = [theirs.TasksTransformer, lambda scope: theirs.UpdatesTransformer(scope)]
    with from_langgraph(graph_of(say, transformers=stock)).stream_events(HI) as run:
        assert (len(list(run.tasks)), len(list(run.updates))) == (2, 1)


def test_one_that_needs_their_mux_is_refused():
    class Deep(Steps):
        def _on_register(self, mux):
            self.mux = mux

    with pytest.raises(TypeError, match="Deep needs LangGraph's own mux"):
        from_langgraph(graph_of(say, transformers=[Deep]))


@pytest.mark.parametrize(("verdict", "texts"), [(True, ["card ****"]), (False, [])])
def test_their_filter_gets_a_returned_reply_whole(verdict, texts):
    class Mask(hider(theirs)):
        def process(self, event):
            if event["method"] != "messages":
                return True
            message, metadata = event["params"]["data"]
            masked = message.model_copy(update={"content": message.text.replace("1234", "****")})
            event["params"]["data"] = masked, metadata
            return verdict

    with from_langgraph(graph_of(say, transformers=[Mask])).stream_events(HI) as run:
        assert [token.text for token in run.tokens] == texts
        assert run.usage["total_tokens"] == 3


@pytest.mark.parametrize("nested", [False, True])
async def test_pii_middleware_hides_an_address_and_loses_no_text(nested):
    @tool
    def mail(to: str) -> str:
        """Sends a mail."""
        return f"Sent to {to}"

    first, *ending = chat_reply()
    calls = [first, chat_call('{"to":"ada@exa', "c1", "mail"), chat_call('mple.com"}'), *ending]
    filler = "and so on " * 20
    with model_server(calls, chat_reply("Wrote to ada@", "example.com ", filler, "today")) as url:
        pii = PIIMiddleware("email", apply_to_output=True, apply_to_tool_results=True)
        agent = create_agent(langchain_model("chat", url), [mail], middleware=[pii])
        async with from_langgraph(graph_of(agent) if nested else agent).stream_events(HI) as run:
            [scope] = await collect(run.subgraphs) if nested else [run]
            call, answer, *_ = await collect(scope.messages)
            pieces = "".join(chunk["args"] for chunk in await collect(call.tool_calls))
            assert json.loads(pieces) == {"to": "[REDACTED_EMAIL]"}
            assert await answer.text == f"Wrote to [REDACTED_EMAIL] {filler}today"
            assert "ada@" not in repr(await collect(scope))
