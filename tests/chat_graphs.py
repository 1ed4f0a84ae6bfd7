"""Graphs for the tests of the chat formats, and a server for them. The user's text steers them."""

import json
import operator
import threading
from collections import defaultdict
from contextlib import contextmanager
from typing import Annotated

import anyio
import langgraph.graph
import langgraph.types
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver as LangGraphSaver
from langgraph.prebuilt import ToolNode as LangGraphToolNode
from serving import serving
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

from anabranch import (
    START,
    MessagesState,
    RetryPolicy,
    StateGraph,
    StreamChannel,
    StreamTransformer,
    ToolNode,
    get_stream_writer,
    interrupt,
    stream_message,
    tools_condition,
)
from anabranch.checkpoint import InMemorySaver
from anabranch.integrations.langgraph import from_langgraph
from anabranch.server import create_app

GATES = defaultdict(threading.Event)
CALLS = {
    "weather": [("weather", {"city": "Oslo"})],
    "crash": [("crash", {})],
    "refund": [("refund", {"order": "a"})],
    "refunds": [("refund", {"order": order}) for order in "abc"],
}


def weather(city: str):
    """Get the weather."""
    return f"Sun in {city}"


def crash():
    """Fail."""
    raise ValueError("secret")


def echo(messages):
    """Shows the whole stored chat, so that a doubled or lost message changes the reply."""
    if getattr(messages[-1], "tool_call_id", None):
        return "Done."
    return f"{len(messages)}: " + ",".join(m.text for m in messages if m.text.islower())


async def released(config):
    gate = GATES[config["configurable"]["thread_id"][-8:]]
    await anyio.to_thread.run_sync(gate.wait, 20, abandon_on_cancel=True)


class Input(MessagesState, total=False):
    notes: Annotated[list[str], operator.add]
    tone: str


class State(Input, total=False):
    admin: bool


class Sizes(StreamTransformer):
    routed_methods = ("custom",)

    def init(self):
        self.sizes = StreamChannel("sizes")
        return {"sizes": self.sizes}

    def process(self, event):
        self.sizes.push(len(event["params"]["data"] or ""))
        return True


def ours():
    def refund(order: str):
        return f"{order}: {interrupt(f'Refund {order}?')}"

    async def delegate(task: str):
        return (await helper.ainvoke({"messages": [task]}))["messages"][-1].text

    async def model(state, config):
        text = state["messages"][-1].text
        calls = CALLS.get(text, [])
        if text.startswith("delegate "):
            calls = [("delegate", {"task": text[9:]})]
        async with stream_message() as reply:
            for index, (name, args) in enumerate(calls):  # as some servers do, it reuses ids
                await reply.tool_call(json.dumps(args)[:1], id=f"call_{index}", name=name)
                await reply.tool_call(json.dumps(args)[1:], id=f"call_{index}")
            if text == "think":
                await reply.reasoning("Hm.")
                await get_stream_writer().send("a\n\nb")
            if text == "null":
                get_stream_writer()(None)
            if not calls:
                await reply.text(echo(state["messages"]))
            if text == "fail":
                await reply.tool_call('{"ci', id="half", name="weather")
                raise ValueError("secret")
            if text == "wait":
                await released(config)
                await reply.text(" More.")
        return {"messages": [reply.message], "notes": ["n"]}

    builder = StateGraph(State, input_schema=Input).add_node(model).add_edge(START, "model")
    builder.add_node(ToolNode([weather, crash, refund, delegate])).add_edge("tools", "model")
    builder.add_conditional_edges("model", tools_condition)
    helper = builder.compile(name="helper")
    return builder.compile(checkpointer=InMemorySaver(), stream_transformers=[Sizes])


def bridged():
    def refund(order: str):
        """Refund an order."""
        return f"{order}: {langgraph.types.interrupt(f'Refund {order}?')}"

    async def delegate(task: str):
        """Ask a helper."""
        return (await helper.ainvoke({"messages": [task]}))["messages"][-1].text

    async def model(state, config):
        text = state["messages"][-1].text
        calls = CALLS.get(text, [])
        if text.startswith("delegate "):
            calls = [("delegate", {"task": text[9:]})]
        if text == "fail":
            raise ValueError("secret")
        if calls:
            made = [{"id": f"call_{i}", "name": n, "args": a} for i, (n, a) in enumerate(calls)]
            return {"messages": [AIMessage("", tool_calls=made)]}
        chat = GenericFakeChatModel(messages=iter([echo(state["messages"])]))
        replies = [await chat.ainvoke(state["messages"])]
        if text == "wait":
            await released(config)
            replies.append(AIMessage(" More."))
        return {"messages": replies}

    builder = langgraph.graph.StateGraph(langgraph.graph.MessagesState).add_node(model)
    builder.add_node(LangGraphToolNode([weather, crash, refund, delegate], handle_tool_errors=True))
    builder.add_edge(START, "model").add_edge("tools", "model")
    builder.add_conditional_edges("model", lambda state: _route(state["messages"][-1]))
    helper = builder.compile(name="helper")
    return from_langgraph(builder.compile(LangGraphSaver()))


def _route(message):
    return "tools" if message.tool_calls else "__end__"


def tangled():
    """Two replies overlap, and one fails in mid-call and is tried again under the same id."""
    attempts = []

    async def steady(state):
        async with stream_message() as reply:
            await reply.text("Left ")
            await anyio.to_thread.run_sync(GATES[state["messages"][0].id + "!"].wait, 20)
            await reply.text("side.")
        return {"messages": [reply.message]}

    async def flaky(state):
        attempts.append(None)
        async with stream_message(id="same") as reply:
            await reply.text("Right.")
            if len(attempts) % 2:
                await reply.tool_call('{"ci', id="half", name="weather")
                raise ConnectionError("secret")
        GATES[state["messages"][0].id + "!"].set()
        return {"messages": [reply.message]}

    builder = StateGraph(MessagesState).add_node(steady).add_edge(START, "steady")
    builder.add_node(flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    return builder.add_edge(START, "flaky").compile(checkpointer=InMemorySaver())


def asking():
    """Pauses at a breakpoint, and then with a question. A plain node answers the call."""

    def call(state):
        return {
            "messages": [{"role": "ai", "tool_calls": [{"id": "c", "name": "ask", "args": {}}]}]
        }

    def ask(state):
        return {"messages": [{"role": "tool", "tool_call_id": "c", "content": interrupt("Name?")}]}

    builder = StateGraph(MessagesState).add_node(call).add_node(ask)
    builder.add_edge(START, "call").add_edge("call", "ask")
    return builder.compile(checkpointer=InMemorySaver(), interrupt_before=["ask"])


async def _release(request):
    GATES[request.path_params["thread"]].set()
    return Response()


@contextmanager
def chat_server(server):
    graphs = {"ours": ours(), "bridged": bridged(), "tangled": tangled(), "asking": asking()}
    release = Route("/release/{thread}", _release, methods=["POST"])
    app = create_app(graphs, heartbeat=0.02)  # hypercorn sees a client leave only when it writes
    with serving(Starlette(routes=[release, Mount("/", app)]), server) as url:
        try:
            yield url
        finally:
            for gate in list(GATES.values()):
                gate.set()
            GATES.clear()
