"""What a run keeps to itself, and what holds however it is called."""

import asyncio
from contextvars import ContextVar
from typing import Annotated, TypedDict

import pytest

from anabranch import (
    START,
    Command,
    Message,
    MessagesState,
    RemoveMessage,
    StateGraph,
    StreamTransformer,
    add_messages,
    get_stream_writer,
    interrupt,
    redact,
)
from anabranch.checkpoint import InMemorySaver

HI = {"messages": ["hi"]}
USER = ContextVar("user", default="nobody")


def only(node, state=MessagesState, **options):
    return StateGraph(state, **options).add_node("a", node).add_edge(START, "a")


def calling(graph):
    async def node(state):
        return await graph.ainvoke(state)

    return only(node).compile()


PLACES = [lambda graph: graph, lambda graph: only(graph).compile(), calling]


async def test_a_nodes_context_variable_stays_in_its_run():
    async def sign_in(state):
        USER.set("somebody")

    graph = only(sign_in).compile()

    async def caller(state):
        await graph.ainvoke(state)
        return {"messages": [USER.get()]}

    await graph.ainvoke(HI)
    assert USER.get() == "nobody"
    assert (await only(caller).compile().ainvoke(HI))["messages"][-1].text == "nobody"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("place", PLACES)
async def test_a_stray_cancellation_fails_its_node(anyio_backend, place):
    async def node(state):
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    graph = place(only(node).compile())
    with pytest.raises(RuntimeError, match="'a' raised a cancellation of its own"):
        await graph.ainvoke(HI)
    with pytest.raises(RuntimeError, match="'a' raised a cancellation of its own"):
        async with graph.stream_events(HI) as run:
            await run.output


def test_a_loop_that_shuts_down_cancels_a_run_quietly():
    async def main():
        began = asyncio.Event()

        async def node(state):
            began.set()
            await asyncio.Event().wait()

        task = asyncio.create_task(only(node).compile().ainvoke(HI))
        await began.wait()
        return task

    assert asyncio.run(main()).cancelled()


class Guard(StreamTransformer):
    def init(self):
        return {}

    def process(self, event):
        if event["method"] == "custom":
            raise PermissionError("over budget")
        return True


@pytest.mark.parametrize("place", PLACES)
async def test_a_compiled_in_guard_holds_when_nobody_streams(place):
    graph = place(only(lambda _: get_stream_writer()(1)).compile(stream_transformers=[Guard]))
    with pytest.raises(PermissionError, match="over budget"):
        await graph.ainvoke(HI)


def test_invoke_returns_the_state_unfiltered_and_can_pause():
    inner = only(lambda _: {"messages": [interrupt("secret?")]})
    graph = only(inner.compile(stream_transformers=[Guard]))
    graph = graph.compile(InMemorySaver(), stream_transformers=[redact("secret")])
    thread = {"configurable": {"thread_id": "t"}}
    assert graph.invoke(HI, thread)["__interrupt__"][0].value == "secret?"
    assert graph.invoke(Command(resume="secret"), thread)["messages"][-1].text == "secret"


class Notes(TypedDict):
    messages: Annotated[list, add_messages]
    notes: Annotated[list, add_messages]


@pytest.mark.parametrize("nested", [False, True])
async def test_a_message_in_a_private_key_is_counted_but_not_streamed(nested):
    usage = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}

    def node(state):
        return {"notes": [Message("ai", "private", usage=usage)], "messages": [("ai", "public")]}

    work = only(node, Notes).compile() if nested else node
    async with only(work, Notes, output_schema=MessagesState).compile().stream_events(HI) as run:
        assert [token.text async for token in run.tokens] == ["public"]
        assert await run.usage == usage


async def test_a_reply_beside_a_removal_is_streamed():
    def node(state):
        return {"messages": [("ai", "summary"), RemoveMessage(state["messages"][0].id)]}

    async with only(node).compile().stream_events(HI) as run:
        assert [token.text async for token in run.tokens] == ["summary"]
