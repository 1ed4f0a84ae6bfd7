"""`anabranch.client` against `langgraph_sdk`'s client, on one anabranch server in its own process.

Tokens are in the client's CPU. Bytes are the bodies of one turn's requests and responses.
"""

import atexit
import os
import socket
import subprocess
import sys
from functools import cache
from itertools import count
from threading import Thread

import httpx
import httpx2
import langgraph_sdk
import uvicorn
from langgraph_sdk.client import LangGraphClient

import anabranch
from anabranch.client import connect
from anabranch.server import create_app
from benchmarks import graphs
from benchmarks.harness import Workload

TITLE = "The remote client"
SDK, VALUES = "langgraph_sdk", "langgraph_sdk, values"
THREAD_IDS = count()


async def answer(state):
    async with anabranch.stream_message() as reply:
        for _ in range(300):
            await reply.text("word ")
    return {"messages": [reply.message]}


def serve(descriptor):
    Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    served = {
        "tokens": graphs.single(anabranch, graphs.our_tokens),
        "chat": graphs.single(anabranch, answer, anabranch.MessagesState),
    }
    config = uvicorn.Config(create_app(served), log_level="warning", ws="none")
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


@cache
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command, shared = (
            [sys.executable, "-m", __name__, str(listener.fileno())],
            [listener.fileno()],
        )
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=shared)
        atexit.register(process.communicate)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


async def our_tokens(size):
    async with connect(url(), "tokens").stream_events({"size": size}) as run:
        return await graphs.count(run.tokens)


async def their_tokens(size):
    async with langgraph_sdk.get_client(url=url(), api_key=None) as client:
        parts = client.runs.stream(
            None, "tokens", input={"size": size}, stream_mode="messages-tuple"
        )
        return sum([bool(p.data[0]["content"]) async for p in parts if p.event == "messages"])


async def our_chunks(size):
    async with connect(url(), "tokens").stream({"size": size}, stream_mode="messages") as chunks:
        return sum([payload["event"] == "content-block-delta" async for payload, _ in chunks])


class Meter:
    """Give a client its `hooks`."""

    def __init__(self):
        self.responses = []
        self.hooks = {"response": [self._note]}

    async def _note(self, response):
        self.responses.append(response)

    def take(self):
        responses, self.responses = self.responses, []
        return sum(len(r.request.content) + r.num_bytes_downloaded for r in responses)


async def long_chat(turns):
    """A thread two turns short: one for the client to have seen it, and one to measure."""
    thread_id = f"chat-{next(THREAD_IDS)}"
    turn = [("human", "A question. " * 10), ("ai", "word " * 300)]
    messages = [anabranch.Message(*said) for said in turn * max(turns - 2, 0)]
    config = {"configurable": {"thread_id": thread_id}}
    await connect(url(), "chat").aupdate_state(config, {"messages": messages}, "node")
    return thread_id


ASKED = {"messages": [{"role": "user", "content": "A question. " * 10}]}


async def our_turn(turns):
    config, meter = {"configurable": {"thread_id": await long_chat(turns)}}, Meter()
    async with httpx2.AsyncClient(event_hooks=meter.hooks, trust_env=False) as http:
        graph = connect(url(), "chat", http_client=http)
        for _ in range(2):
            meter.take()
            async with graph.stream_events(ASKED, config) as run:
                assert await graphs.count(run.tokens) == 300
    return len((await run.output)["messages"]) // 2, meter.take()


async def their_turn(turns):
    thread_id, meter = await long_chat(turns), Meter()
    async with httpx.AsyncClient(base_url=url(), event_hooks=meter.hooks, trust_env=False) as http:
        for _ in range(2):
            meter.take()
            parts = LangGraphClient(http).runs.stream(thread_id, "chat", input=ASKED)
            states = [part.data async for part in parts if part.event == "values"]
    return len(states[-1]["messages"]) // 2, meter.take()


WORKLOADS = [
    Workload("Tokens, read remotely", 20_000, our_tokens, {SDK: their_tokens}, goals={SDK: 3}),
    Workload("Tokens, read remotely as raw chunks", 20_000, our_chunks, {SDK: their_tokens}),
    Workload(
        "Bytes of a turn, at 200 turns", 200, our_turn, {VALUES: their_turn}, "bytes", on_trio=False
    ),
]

if __name__ == "__main__":
    serve(*sys.argv[1:])
