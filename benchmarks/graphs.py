"""The graphs that workloads share, each built in the same way on both libraries."""

import asyncio
import operator
from functools import cache
from typing import Annotated, TypedDict

import anyio
import langgraph.config
import langgraph.graph
import langgraph.types
import trio
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk

import anabranch

NO_LIMIT = {"recursion_limit": 10**9}


class State(TypedDict, total=False):
    size: int
    paced: bool
    n: int
    done: Annotated[int, operator.add]


def loop_turn():
    """The backend's own way to yield to the loop, so that pacing costs everyone the same."""
    if anyio.get_cancelled_exc_class() is trio.Cancelled:
        return trio.lowlevel.checkpoint
    return lambda: asyncio.sleep(0)


async def count(stream):
    arrived = 0
    async for _ in stream:
        arrived += 1
    return arrived


async def count_each(streams, reader=count):
    """Read every stream in a task of its own. Gives the count that they agree on."""
    counts = set()

    async def read(stream):
        counts.add(await reader(stream))

    async with anyio.create_task_group() as group:
        for stream in streams:
            group.start_soon(read, stream)
    (arrived,) = counts
    return arrived


def single(library, node, schema=State):
    return library.StateGraph(schema).add_node("node", node).add_edge("__start__", "node").compile()


def loop(library, node, schema=State, **options):
    builder = library.StateGraph(schema).add_node("node", node).add_edge("__start__", "node")

    def again(state):
        return "node" if state["n"] < state["size"] else "__end__"

    async def again_async(state):  # LangGraph would run a plain router in a thread
        return again(state)

    router = again_async if asyncio.iscoroutinefunction(node) else again
    return builder.add_conditional_edges("node", router).compile(**options)


async def step(state):
    return {"n": state["n"] + 1}


def plain_step(state):
    return {"n": state["n"] + 1}


async def our_events(state):
    send, turn, paced = anabranch.get_stream_writer().send, loop_turn(), state.get("paced")
    for n in range(state["size"]):
        await send(n)
        if paced:
            await turn()


async def their_events(state):
    write, turn, paced = langgraph.config.get_stream_writer(), loop_turn(), state.get("paced")
    for n in range(state["size"]):
        write(n)
        if paced:
            await turn()


async def our_tokens(state):
    turn, paced = loop_turn(), state.get("paced")
    async with anabranch.stream_message() as reply:
        for _ in range(state["size"]):
            await reply.text("word ")
            if paced:
                await turn()


class FakeModel(BaseChatModel):
    """LangGraph takes tokens only from a chat model, so this is the least that one can be."""

    size: int
    paced: bool = False

    @property
    def _llm_type(self):
        return "fake"

    def _generate(self, *args, **kwargs):
        raise NotImplementedError("It only streams.")

    async def _astream(self, *args, **kwargs):
        for _ in range(self.size):
            yield ChatGenerationChunk(message=AIMessageChunk("word "))
            if self.paced:
                await asyncio.sleep(0)


async def their_tokens(state):
    await FakeModel(size=state["size"], paced=bool(state.get("paced"))).ainvoke("hi")


@cache
def fan_out(library):
    async def work(state):
        return {"done": 1}

    send = anabranch.Send if library is anabranch else langgraph.types.Send

    async def scatter(state):
        return [send("child", {}) for _ in range(state["size"])]

    builder = library.StateGraph(State).add_node("child", single(library, work))
    return builder.add_conditional_edges("__start__", scatter).compile()


OUR_EVENTS, THEIR_EVENTS = single(anabranch, our_events), single(langgraph.graph, their_events)
OUR_TOKENS, THEIR_TOKENS = single(anabranch, our_tokens), single(langgraph.graph, their_tokens)
OUR_LOOP, THEIR_LOOP = loop(anabranch, step), loop(langgraph.graph, step)
