"""Graphs to serve, and a client for an app on the test's own loop."""

from contextlib import asynccontextmanager
from functools import partial

import anyio
from in_process import URL, in_process
from support import chain

from anabranch import MessagesState, stream_message
from anabranch.client import connect
from anabranch.server import create_app


def on(thread_id):
    return {"configurable": {"thread_id": thread_id}}


T, HI = on("t"), {"messages": ["Hi"]}


async def echo(state):
    async with stream_message() as reply:
        for piece in ("You said: ", state["messages"][-1].text):
            await reply.text(piece)
    return {"messages": [reply.message]}


ECHO = chain(MessagesState, echo=echo).compile()


class Gated:
    """Says "a", waits for `go`, and says "b"."""

    def __init__(self):
        self.go, self.ended, self.starts = anyio.Event(), anyio.Event(), 0
        self.graph = chain(MessagesState, speak=self.speak).compile()

    async def speak(self, state):
        self.starts += 1
        try:
            async with stream_message() as reply:
                await reply.text("a")
                await self.go.wait()
                await reply.text("b")
        finally:
            self.ended.set()
        return {"messages": [reply.message]}


@asynccontextmanager
async def served(graph, **options):
    """Gives a function that connects to it, with the transport as its attribute `wire`."""
    async with in_process(create_app({"g": graph}, **options)) as (http, transport):
        reach = partial(connect, URL, name="g", http_client=http)
        reach.wire, reach.http = transport, http
        yield reach


async def texts(run):
    return [token.text async for token in run.tokens]
