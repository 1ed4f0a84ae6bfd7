"""A client reads an error result of a LangGraph graph unless its text came from an exception."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolCallLimitMiddleware, ToolRetryMiddleware, wrap_tool_call
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import ToolException, tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.types import Command

from anabranch.integrations.langgraph import from_langgraph
from anabranch.server import create_app

SECRET, REASON = "password=hunter2", "Out of stock."


def error(text, call_id, **fields):
    return ToolMessage(text, tool_call_id=call_id, status="error", **fields)


@tool(description="Returns an error.")
def refuse(runtime: ToolRuntime):
    return error(REASON, runtime.tool_call_id, artifact=SECRET)


@tool(description="Returns an error in a command, after the whole chat.")
async def steer(runtime: ToolRuntime):
    chat = [*runtime.state["messages"], error(REASON, runtime.tool_call_id)]
    return Command(update={"messages": chat})


@tool(description="Raises.")
def crash():
    raise RuntimeError(SECRET)


@tool(description="Raises, and LangChain handles it.")
async def handled():
    raise ToolException(SECRET)


handled.handle_tool_error = True


@tool(description="Catches an exception itself, and says so.")
def catch(runtime: ToolRuntime):
    try:
        int(SECRET)
    except ValueError as caught:
        return error(str(caught), runtime.tool_call_id, response_metadata={"from_exception": True})


TOOLS = [refuse, steer, crash, handled, catch]


async def deny(request, handler):
    return error(REASON, request.tool_call["id"], response_metadata={"from_exception": False})


async def fail(request, handler):
    raise PermissionError(SECRET)


async def explain(request, handler):
    try:
        return await handler(request)
    except Exception as caught:
        return error(f"Sorry: {caught.args}", request.tool_call["id"])


async def amend(request, handler):
    result = await handler(request)
    try:
        int(SECRET)
    except ValueError as caught:
        result.content += str(caught)
    return result


def calling(*names):
    return AIMessage("", tool_calls=[{"id": name, "name": name, "args": {}} for name in names])


class Model(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def agent(*replies, middleware=()):
    script = iter([*(calling(name) for name in replies), AIMessage("Done")])
    hooks = [wrap_tool_call(m) if callable(m) else m for m in middleware]
    return create_agent(Model(messages=script, disable_streaming=True), TOOLS, middleware=hooks)


def by_hand(*names, node=None, **options):
    node = node or ToolNode(TOOLS, handle_tool_errors=True, **options)
    steps = [("model", lambda state: {"messages": [calling(*names)]}), ("act", node)]
    return StateGraph(MessagesState).add_sequence(steps).add_edge(START, "model").compile()


def nested(graph):
    return StateGraph(MessagesState).add_node("inner", graph).add_edge(START, "inner").compile()


RETRY = ToolRetryMiddleware(max_retries=1, initial_delay=0)
SHOWN = {
    "a tool": (lambda: agent("refuse"), REASON),
    "a command": (lambda: agent("steer"), REASON),
    "a middleware that says so": (lambda: agent("crash", middleware=[RETRY, deny]), REASON),
    "a limit": (
        lambda: agent("refuse", "crash", middleware=[ToolCallLimitMiddleware(run_limit=1)]),
        "Tool call limit exceeded",
    ),
    "an unknown name": (lambda: agent("nope"), "nope is not a valid tool"),
    "in a subgraph": (lambda: nested(by_hand("nope")), "nope is not a valid tool"),
    "beside a crash": (lambda: by_hand("crash", "refuse"), REASON),
    "after a crash": (lambda: agent("crash", "steer", middleware=[explain]), REASON),
}
HIDDEN = {
    "handle_tool_errors": lambda: by_hand("crash"),
    "handle_tool_error": lambda: agent("handled"),
    "a hook that raises": lambda: by_hand("refuse", awrap_tool_call=fail),
    "a retry": lambda: agent("crash", middleware=[RETRY]),
    "a retry of a middleware": lambda: agent("refuse", middleware=[RETRY, fail]),
    "a middleware that catches": lambda: agent("crash", middleware=[explain]),
    "one that catches another's": lambda: agent("refuse", middleware=[explain, fail]),
    "one that adds to a result": lambda: agent("refuse", middleware=[amend]),
    "a tool that catches and says so": lambda: agent("catch"),
    "an ordinary node": lambda: by_hand("a", node=lambda _: {"messages": [error(SECRET, "a")]}),
}


async def seen(graph):
    """What a client reads: in each format's stream, and then in the stored thread."""
    transport = httpx.ASGITransport(create_app({"a": graph(), "b": graph()}))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        modes = ["values", "updates", "messages-tuple", "tools", "tasks"]
        run = {"assistant_id": "a", "input": {"messages": ["Go"]}, "stream_mode": modes}
        said = {"id": "u", "role": "user", "content": "Go"}
        responses = [
            await http.post("/threads/t/runs/stream", json={**run, "stream_subgraphs": True}),
            await http.post("/ag-ui/b", json={"threadId": "u", "runId": "r", "messages": [said]}),
            await http.get("/threads/t/state"),
            await http.post("/threads/t/history", json={}),
        ]
    return [response.raise_for_status().text for response in responses]


@pytest.mark.parametrize("case", SHOWN)
async def test_text_from_no_exception_is_shown(case):
    graph, text = SHOWN[case]
    for body in await seen(graph):
        assert text in body
        assert SECRET not in body


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # LangGraph's, whatever the caller's is
@pytest.mark.parametrize("case", HIDDEN)
async def test_text_from_an_exception_is_hidden(case):
    output = await from_langgraph(HIDDEN[case]()).ainvoke({"messages": ["Go"]})
    assert SECRET in output["messages"][2].text
    bodies = await seen(HIDDEN[case])
    assert "It failed on the server" in bodies[-1]
    assert SECRET not in "".join(bodies)


def test_the_origin_is_stored_for_another_process(tmp_path):
    file, thread = str(tmp_path / "threads.db"), {"configurable": {"thread_id": "t"}}
    script = f"""
from bridge.test_origins import by_hand, from_langgraph
with from_langgraph(by_hand("crash", "refuse")).with_database({file!r}) as graph:
    graph.invoke({{"messages": ["Go"]}}, {thread!r})
"""
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": paths}
    )

    async def read(app):
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            await app.adopt_threads("a")
            return (await http.get("/threads/t/state")).json()["values"]["messages"]

    with from_langgraph(by_hand()).with_database(file) as graph:
        *_, crashed, refused = asyncio.run(read(create_app({"a": graph})))
    assert crashed["content"].startswith("It failed on the server")
    assert refused["content"] == REASON
