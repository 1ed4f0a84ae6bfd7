"""The same graphs here and on LangGraph give the same flat events."""

from itertools import pairwise
from types import SimpleNamespace

import anyio
import langgraph.graph
import langgraph.prebuilt
import pytest
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from support import State

import anabranch
from anabranch.testing import ScriptedModel, ScriptedReply

pytestmark = pytest.mark.filterwarnings("ignore:astream_events version='v1' is deprecated")


def build(lib, schema=State, name="root", wide=False, **nodes):
    builder = lib.StateGraph(schema)
    for key, node in nodes.items():
        builder.add_node(key, node)
    for edge in [("__start__", key) for key in nodes] if wide else pairwise(["__start__", *nodes]):
        builder.add_edge(*edge)
    return builder.compile(name=name)


async def bump(state):
    return {"n": state["n"] + 1, "log": ["bump"]}


async def note(state):
    return {"log": ["note"]}


async def idle(state):
    return None


async def boom(state):
    raise ValueError("boom")


async def double(x: int):
    """Twice x."""
    return str(2 * x)


def ask(model):
    async def node(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    return node


def ours():
    return SimpleNamespace(
        StateGraph=anabranch.StateGraph,
        chat=anabranch.MessagesState,
        model=ScriptedModel(ScriptedReply(["a", " ", "b"])),
        tools=anabranch.ToolNode,
        ai=lambda **fields: anabranch.Message("ai", **fields),
    )


def theirs():
    return SimpleNamespace(
        StateGraph=langgraph.graph.StateGraph,
        chat=langgraph.graph.MessagesState,
        model=GenericFakeChatModel(messages=iter(["a b"]), name="model"),
        tools=langgraph.prebuilt.ToolNode,
        ai=lambda **fields: AIMessage("", **fields),
    )


GIVEN = {"n": 0, "log": []}
CALL = {"id": "c", "name": "double", "args": {"x": 2}}
CASES = {
    "chain": lambda lib: (build(lib, a=bump, b=idle, c=bump), GIVEN),
    "parallel": lambda lib: (build(lib, wide=True, a=bump, b=note), GIVEN),
    "subgraph": lambda lib: (build(lib, a=build(lib, name="inner", c=bump), b=bump), GIVEN),
    "model": lambda lib: (build(lib, lib.chat, a=ask(lib.model)), {"messages": ["hi"]}),
    "tool": lambda lib: (
        build(lib, lib.chat, a=lib.tools([double])),
        {"messages": [lib.ai(tool_calls=[CALL])]},
    ),
    "failure": lambda lib: (build(lib, a=bump, b=build(lib, name="inner", c=boom)), GIVEN),
}


def plain(value):
    """Messages and errors as their text, as each library has its own classes."""
    if isinstance(value, dict) and "generations" in value:  # LangGraph's v1 wraps a reply
        return value["generations"][0][0]["text"]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if hasattr(value, "content"):
        return value.content
    return str(value) if isinstance(value, Exception) else value


async def summarize(events, version):
    names, rows = {}, []
    try:
        async for event in events:
            names[event["run_id"]] = event["name"]
            data = plain(event["data"])
            if "chat_model" in event["event"]:
                data.pop("input", None)
            if version == "v1":
                data.pop("error", None)
            parents = [names[parent] for parent in event["parent_ids"]]
            rows.append((event["event"], event["name"], parents, data))
    except ValueError as error:
        rows.append(("raised", str(error)))
    return rows


@pytest.mark.parametrize("version", ["v2", "v1"])
@pytest.mark.parametrize("case", CASES)
async def test_names_order_parents_and_data(case, version):
    peer, given = CASES[case](theirs())
    events = peer.astream_events(given, version=version)
    expected = await anyio.to_thread.run_sync(anyio.run, summarize, events, version)
    graph, given = CASES[case](ours())
    async with graph.stream_events(given, version=version) as events:
        actual = await summarize(events, version)
    if case == "parallel":  # branches interleave freely, so compare the order within each
        assert (actual[0], actual[-1][:3]) == (expected[0], expected[-1][:3])
        for name in "ab":
            assert branch(actual, name) == branch(expected, name)
        assert len(actual) == len(expected)
        assert version == "v1" or actual[-1] == expected[-1]
    else:
        assert actual == expected


def branch(rows, name):
    return [row for row in rows if row[1] == name or name in (row[3].get("chunk") or ())]
