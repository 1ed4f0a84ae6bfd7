"""A valid run with every kind of part, and ways to read a run to the bottom."""

import io
from collections import Counter
from contextlib import suppress

from rich.console import Console

from anabranch import (
    CheckpointsTransformer,
    DebugTransformer,
    Interrupt,
    Message,
    OpenedTooLate,
    RunAborted,
    SourceError,
    TasksTransformer,
    redact,
    smooth,
)
from anabranch.view import show

CLEAR = SourceError, RunAborted, OpenedTooLate
USAGE = {"input_tokens": 3, "output_tokens": 4, "total_tokens": 7, "input_token_details": {"a": 1}}


def part(kind, data, *ns, **extra):
    return {"type": kind, "ns": ns, "data": data, **extra}


def said(event, *ns, **fields):
    metadata = {"run_id": f"run{len(ns)}", "langgraph_node": "agent", "task_id": "1"}
    return part("messages", ({"event": event, **fields}, metadata), *ns)


def start(index, **content):
    return said("content-block-start", index=index, content=content)


def delta(index, *ns, **delta):
    return said("content-block-delta", *ns, index=index, delta=delta)


def finish(index, **content):
    return said("content-block-finish", index=index, content=content)


def tool(event, **fields):
    return part("tools", {"event": event, "tool_call_id": "c", **fields})


CALL = {"id": "c", "name": "look"}
CAUSE = {"type": "toolCall", "tool_call_id": "c"}
TASK = {"id": "1", "name": "agent"}
REPLY = Message("ai", [{"type": "text", "text": "hi"}], id="m", tool_calls=[{**CALL, "args": {}}])
QUESTION = Interrupt("sure?", "i")
VALID = [
    part("lifecycle", {"event": "started", "graph_name": "team"}),
    part("values", {"messages": [REPLY]}, timestamp=1000),
    part("tasks", {**TASK, "input": {}, "triggers": ("start",)}),
    said("message-start", id="m", role="ai"),
    start(0, type="reasoning", reasoning=""),
    delta(0, type="reasoning-delta", reasoning="let me see"),
    delta(0, type="block-delta", fields={"signature": "s"}),
    start(1, type="text", text=""),
    delta(1, type="text-delta", text="the sec"),
    delta(1, type="text-delta", text="ret is out"),
    start(2, type="tool_call_chunk", args="", **CALL),
    delta(2, type="tool-call-delta", args='{"q": 1}'),
    delta(3, type="data-delta", data="AAAA"),
    finish(0, type="reasoning", reasoning="let me see"),
    finish(1, type="text", text="the secret is out"),
    finish(2, type="tool_call", args={"q": 1}, **CALL),
    said("message-finish", usage=USAGE, finish_reason="stop"),
    tool("tool-started", tool_name="look", input={"q": 1}, task_id="1"),
    tool("tool-output-delta", delta="a secret"),
    part("lifecycle", {"event": "started", "graph_name": "helper", "cause": CAUSE}, "agent:1"),
    said("message-start", "agent:1", id="n"),
    delta(0, "agent:1", type="text-delta", text="half"),
    said("error", "agent:1", message="lost", code="Timeout", usage=USAGE),
    part("custom", {"done": 1}, "agent:1", "inner:2"),
    part("lifecycle", {"event": "failed", "error": "boom"}, "agent:1"),
    tool("tool-finished", output=REPLY),
    tool("tool-started", tool_name="look"),
    tool("tool-error", message="no", code="cancelled"),
    part("updates", {"agent": {"n": 1}}),
    part("tasks", {**TASK, "result": {}, "error": None, "interrupts": [{"value": 1, "id": "i"}]}),
    part("checkpoints", {"values": {}, "next": [], "tasks": [{**TASK, "interrupts": [QUESTION]}]}),
    part("debug", {"type": "task", "step": 1, "payload": TASK}),
    part("custom:counts", 2),
    part("updates", {"__interrupt__": (QUESTION,)}),
    part("values", {"n": 1}, interrupts=(QUESTION,)),
    part("lifecycle", {"event": "interrupted"}),
]


async def items(stream):
    found = []
    with suppress(*CLEAR):
        async for item in stream:
            found.append(item)
    return found


async def result(promise):
    with suppress(*CLEAR):
        return await promise


async def read_all(run):
    """Only a clear error may come of it, and the whole must hold all that streamed."""
    for name in ("values", "updates", "custom", "lifecycle", "tasks", "checkpoints", "debug"):
        await items(getattr(run, name))
    assert all(type(token.text) is str for token in await items(run.tokens))
    for message in await items(run.messages):
        text, reasoning = await items(message.text), await items(message.reasoning)
        assert all(type(chunk.partial_args) is dict for chunk in await items(message.tool_calls))
        if whole := await result(message):
            assert Counter(whole.text) >= Counter("".join(text))
            assert Counter(whole.reasoning) >= Counter("".join(reasoning))
            assert all(isinstance(call["args"], dict) for call in whole.tool_calls)
    for call in await items(run.tool_calls):
        await items(call)
        await result(call)
    for child in await items(run.subgraphs):
        await read_all(child)
    await items(run)
    for promise in (run.output, run.interrupts, run.usage):
        await result(promise)
    assert run.status != "started"


async def _projections(graph, *filters):
    extras = [TasksTransformer, CheckpointsTransformer, DebugTransformer, *filters]
    async with graph.stream_events(None, transformers=extras) as run:
        await read_all(run)


async def _flat(graph):
    async with graph.stream_events(None, version="v2") as events:
        await items(events)


async def _view(graph):
    async with graph.stream_events(None) as run:
        with suppress(*CLEAR):
            await show(run, console=Console(file=io.StringIO()))


READERS = {
    "projections": _projections,
    "redact": lambda graph: _projections(graph, redact("secret")),
    "smooth": lambda graph: _projections(graph, smooth()),
    "flat": _flat,
    "view": _view,
}
