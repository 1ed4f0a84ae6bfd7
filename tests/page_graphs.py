"""Graphs for the tests of the page. The user's text steers them."""

import runpy
import threading
from collections import defaultdict
from pathlib import Path
from typing import Literal, TypedDict

import anyio
import langgraph.graph
import langgraph.types
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from anabranch import START, MessagesState, StateGraph, get_stream_writer, stream_message

GATES = defaultdict(threading.Event)
EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "chat" / "app.py"))


async def opened(gate):
    await anyio.to_thread.run_sync(GATES[gate].wait, 50, abandon_on_cancel=True)


class Secretive(MessagesState, total=False):
    pin: str


def echo():
    """Repeats the message. `|GATE|` in it waits for that gate, and `|fail|` raises."""

    async def model(state):
        async with stream_message() as reply:
            await reply.reasoning("Let me think.")
            await reply.text(f"Re {len(state['messages'])}: ")
            for at, part in enumerate(state["messages"][-1].text.split("|")):
                if at % 2 == 0:
                    await reply.text(part)
                elif part == "fail":
                    raise ConnectionError("secret")
                else:
                    await opened(part)
            await reply.usage(input_tokens=1200, output_tokens=34)
        return {"messages": [reply.message], "pin": "secret"}

    builder = StateGraph(Secretive, input_schema=MessagesState, output_schema=MessagesState)
    return builder.add_node(model).add_edge(START, "model").compile()


class Order(TypedDict):
    item: str
    count: int
    size: Literal["S", "L"]
    tags: list[str]


class Priced(Order):
    label: str


def form():
    def price(state):
        get_stream_writer()("Adding up")
        return {"label": f"{state['count'] + 1} {state['size']} {state['item']} {state['tags']}"}

    inner = StateGraph(Priced).add_node(price).add_edge(START, "price").compile()
    builder = StateGraph(Priced, input_schema=Order, output_schema=Priced)
    return builder.add_node("till", inner).add_edge(START, "till").compile()


def twice():
    """LangGraph gives both of its questions the same id."""

    def ask(state):
        answers = [langgraph.types.interrupt(question) for question in ("Name?", "Age?")]
        return {"messages": [AIMessage(repr(answers))]}

    builder = langgraph.graph.StateGraph(langgraph.graph.MessagesState).add_node(ask)
    return builder.add_edge(START, "ask").compile()


def theirs():
    """A LangGraph graph whose model stops in mid-answer, until the gate `theirs` opens."""

    class Model(GenericFakeChatModel):
        async def _astream(self, *args, **kwargs):
            async for chunk in super()._astream(*args, **kwargs):
                if chunk.text == "three":
                    await opened("theirs")
                yield chunk

    async def model(state):
        return {"messages": [await Model(messages=iter(["One two three"])).ainvoke("Count")]}

    builder = langgraph.graph.StateGraph(langgraph.graph.MessagesState).add_node(model)
    return builder.add_edge(START, "model").compile()


def reviewed():
    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

    def pay(amount: int):
        """Pay."""
        return f"Paid {amount}"

    calls = [{"id": f"c{n}", "name": "pay", "args": {"amount": n}} for n in (1, 2, 3)]
    model = Model(messages=iter([AIMessage("", tool_calls=calls), "Done."]), disable_streaming=True)
    return create_agent(model, [pay], middleware=[HumanInTheLoopMiddleware({"pay": True})])


def graphs():
    desk = EXAMPLE["build_agent"](lambda word: anyio.sleep(0))
    return {each.__name__: each() for each in (echo, form, twice, theirs, reviewed)} | {
        "desk": desk
    }
