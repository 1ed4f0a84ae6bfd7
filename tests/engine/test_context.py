"""What a run is given as `context=`."""

from dataclasses import dataclass
from typing import TypedDict

import pytest
from pydantic import BaseModel

from anabranch import END, START, Command, Runtime, StateGraph, get_runtime, interrupt
from anabranch.checkpoint import InMemorySaver

THREAD = {"configurable": {"thread_id": "t"}}


class Seen(TypedDict, total=False):
    by_node: int
    by_subgraph: int


@dataclass
class Account:
    key: str
    plan: str = "free"


class Settings(BaseModel):
    key: str = "default"


def measuring(context_schema):
    def node(state, runtime: Runtime[Account]):
        return {"by_node": len(runtime.context.key)}

    def router(state, runtime):
        return "inner" if runtime.context.key else END

    async def deep(state):
        return {"by_subgraph": len(get_runtime().context.key)}

    inner = StateGraph(Seen).add_node(deep).add_edge(START, "deep").compile()
    builder = StateGraph(Seen, context_schema=context_schema).add_node(node).add_edge(START, "node")
    return builder.add_node("inner", inner).add_conditional_edges("node", router)


SIX = {"by_node": 6, "by_subgraph": 6}


@pytest.mark.parametrize("context", [Account("secret"), {"key": "secret"}])
async def test_context_reaches_nodes_routers_and_subgraphs_and_nothing_else(context):
    saver = InMemorySaver()
    graph = measuring(Account).compile(saver)
    assert await graph.ainvoke({}, THREAD, context=context) == SIX
    async with graph.stream({}, THREAD, stream_mode=["debug", "tasks"], context=context) as chunks:
        seen = [chunk async for chunk in chunks]
    for version in ("v2", "v3"):
        async with graph.stream_events({}, THREAD, context=context, version=version) as events:
            seen += [event async for event in events]
    await graph.aupdate_state(THREAD, {"by_node": 0}, "node", context=context)
    assert (await graph.aget_state(THREAD)).next == ("inner",)
    assert "secret" not in repr([seen, await saver.read("t", history=True)])


def test_sync_calls_take_context_and_a_schemas_defaults_apply():
    graph = measuring(Settings).compile()
    assert graph.invoke({}, context={"key": "secret"}) == SIX
    assert graph.invoke({})["by_node"] == len("default")


async def test_a_resume_brings_its_own_context():
    def ask(state, runtime):
        interrupt("?")
        return {"by_node": runtime.context}

    graph = StateGraph(Seen).add_node(ask).add_edge(START, "ask").compile(InMemorySaver())
    await graph.ainvoke({}, THREAD, context=1)
    assert await graph.ainvoke(Command(resume=True), THREAD, context=2) == {"by_node": 2}


@pytest.mark.parametrize(
    ("schema", "context"), [(Account, {"kee": "secret"}), (Settings, {"key": ["secret"]})]
)
async def test_context_that_does_not_fit_is_refused_without_its_values(schema, context):
    with pytest.raises(TypeError, match=r"context= does not fit \w+: .*ke") as raised:
        await measuring(schema).compile().ainvoke({}, context=context)
    assert "secret" not in str(raised.value)
