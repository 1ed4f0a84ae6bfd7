"""The server's CPU for a whole turn: the real SDK, SQLite, a chat's history and many clients.

The peer is LangGraph's `create_agent` with its SQLite saver, behind sse-starlette. Each server has
a process of its own, as has the mock provider. A turn is a tool call and then 300 tokens.
"""

import asyncio
import atexit
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager
from functools import cache, partial
from itertools import count
from threading import Thread

import uvicorn
from openai import AsyncOpenAI
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

from benchmarks.harness import Workload
from benchmarks.provider import WORD, provider, question
from benchmarks.workloads.server import TIMEOUT, post

TITLE = "A whole turn, served"
PEER = "LangGraph create_agent, sse-starlette"
CLIENTS, TOKENS = 200, 300
HISTORY = [
    {"role": ("user", "assistant")[n % 2], "content": "Some earlier words. " * 50}
    for n in range(50)
]
THREAD_IDS = count()


def our_app(client, path):
    from anabranch.checkpoint import SqliteSaver
    from anabranch.server import create_app
    from benchmarks.agents import anabranch_graph

    return create_app({"agent": anabranch_graph("chat", client)}, checkpointer=SqliteSaver(path))


def their_app(client, path):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from sse_starlette import EventSourceResponse

    from benchmarks.agents import langgraph_graph

    graph = langgraph_graph("chat", client)

    @asynccontextmanager
    async def lifespan(app):
        async with AsyncSqliteSaver.from_conn_string(path) as graph.checkpointer:
            yield

    async def frames(thread_id, body):
        config = {"configurable": {"thread_id": thread_id}}
        async for chunk, _ in graph.astream(body["input"], config, stream_mode="messages"):
            yield {"event": "messages", "data": json.dumps({"content": chunk.content})}

    async def stream(request):
        return EventSourceResponse(frames(request.path_params["id"], await request.json()))

    routes = [Route("/threads/{id}/runs/stream", stream, methods=["POST"])]
    return Starlette(routes=routes, lifespan=lifespan)


def serve(kind, descriptor, url, path):
    Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
    app = (their_app if kind == "peer" else our_app)(client, path)
    cpu = Route("/cpu", lambda _: JSONResponse(time.process_time()), methods=["POST"])
    whole = Starlette(routes=[cpu, Mount("/", app)], lifespan=app.router.lifespan_context)
    config = uvicorn.Config(whole, log_level="warning", ws="none")
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


@cache
def port_of(kind):
    stack = ExitStack()
    atexit.register(stack.close)
    url, folder = (
        stack.enter_context(provider()),
        stack.enter_context(tempfile.TemporaryDirectory()),
    )
    with socket.create_server(("127.0.0.1", 0), backlog=2 * CLIENTS) as listener:
        given = kind, str(listener.fileno()), url, os.path.join(folder, "threads.db")
        command, shared = [sys.executable, "-m", __name__, *given], [listener.fileno()]
        stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=shared))
        return listener.getsockname()[1]


async def turns(port, gap, size):
    def turn(thread_id, messages):
        body = {"assistant_id": "agent", "input": {"messages": messages}}
        body |= {"stream_mode": "messages-tuple", "if_not_exists": "create"}
        return post(port, f"/threads/{thread_id}/runs/stream", body)

    async def cpu():
        return json.loads((await post(port, "/cpu", {})).partition(b"\r\n\r\n")[2])

    threads = [f"chat-{next(THREAD_IDS)}" for _ in range(size)]
    first, asked = ({"role": "user", "content": question(*each)} for each in ([1], [TOKENS, gap]))
    async with asyncio.timeout(3 * TIMEOUT):
        await asyncio.gather(*(turn(thread, [*HISTORY[4:], first]) for thread in threads))
        before = await cpu()
        responses = await asyncio.gather(*(turn(thread, [asked]) for thread in threads))
        spent = await cpu() - before
    whole = sum(response.count(json.dumps(WORD).encode()) == TOKENS for response in responses)
    return whole, spent / size * 1e6


def contestant(kind, gap, size):
    return asyncio.run(turns(port_of(kind), gap, size))


WORKLOADS = [
    Workload(
        f"Served turns after 50 messages, {pace}",
        CLIENTS,
        partial(contestant, "ours", gap),
        {PEER: partial(contestant, "peer", gap)},
        "own",
        {PEER: goal},
    )
    for pace, gap, goal in [("burst", 0, 4), ("tokens 10 ms apart", 0.01, 2)]
]

if __name__ == "__main__":
    serve(*sys.argv[1:])
