"""Tools that were written for LangChain."""

from dataclasses import dataclass
from functools import wraps
from typing import Annotated

import anyio
import pytest
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import (
    BaseTool,
    InjectedToolArg,
    InjectedToolCallId,
    StructuredTool,
    ToolException,
    tool,
)
from langchain_core.tools import Tool as SimpleTool
from langgraph import prebuilt, types
from tool_graphs import THREAD, agent, asking, texts

from anabranch import START, Command, MessagesState, StateGraph, Tool, ToolRuntime, interrupt
from anabranch.history import TIMED_OUT
from anabranch.integrations.anthropic import messages_request
from anabranch.integrations.openai import chat_request, responses_request


@dataclass
class Session:
    user: str


def lookup(
    n: int,
    user: Annotated[str, InjectedToolArg],
    call_id: Annotated[str, InjectedToolCallId],
    chat: Annotated[list, prebuilt.InjectedState("messages")],
    theirs: prebuilt.ToolRuntime[Session],
    ours: ToolRuntime[Session],
    config: RunnableConfig,
):
    """Look it up."""
    theirs.emit_output_delta("half")
    seen = [n, user, call_id, len(chat), theirs.context.user, ours.context.user]
    return [*seen, config["configurable"]["thread_id"]], {"rows": 2}


@wraps(lookup)
async def alookup(**args):
    await anyio.lowlevel.checkpoint()
    return lookup(**args)


def made(kind):
    function = lookup if kind == "plain" else alookup
    return tool(function, response_format="content_and_artifact")


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_injected_arguments_and_artifacts(kind):
    graph = agent(made(kind), stored=True)
    async with graph.stream_events(asking("lookup", n="3"), THREAD, context=Session("ada")) as run:
        assert [delta async for call in run.tool_calls async for delta in call] == ["half"], texts(
            await run.output
        )
    result = (await graph.aget_state(THREAD)).values["messages"][-1]
    assert result.text == '[3, "ada", "c0", 1, "ada", "ada", "t"]'
    assert (result.status, result.metadata) == ("success", {"artifact": {"rows": 2}})


@pytest.mark.parametrize(
    ("args", "context", "text"),
    [
        ({"n": 1, "user": "bob"}, Session("ada"), "user: Unexpected keyword argument"),
        ({}, Session("ada"), "Invalid arguments for 'lookup'. n: Field required"),
        ({"n": 1}, None, "Give the run's context a field of that name."),
    ],
)
async def test_the_model_neither_sets_nor_reads_what_is_injected(args, context, text):
    state = await agent(made("plain")).ainvoke(asking("lookup", **args), context=context)
    assert texts(state)[0].endswith(text)


def test_request_builders_take_them():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    tools, about = [made("plain")], {"name": "lookup", "description": "Look it up."}
    assert chat_request(["Hi"], tools)["tools"][0]["function"] == about | {"parameters": schema}
    assert responses_request(["Hi"], tools)["tools"][0]["parameters"] == schema
    assert messages_request(["Hi"], tools)["tools"] == [about | {"input_schema": schema}]


async def test_other_ways_to_write_one():
    class Subclass(BaseTool):
        name: str = "subclass"
        description: str = "Doubles."

        def _run(self, n: int):
            raise NotImplementedError

        async def _arun(self, n: int):
            return n * 2

    def refuse(n):
        raise ToolException("No.")

    schema = {"type": "object", "properties": {"n": {"type": "string"}}}
    by_schema = StructuredTool(name="schema", description="", args_schema=schema, func=refuse)
    handled = StructuredTool.from_function(refuse, description="No.", handle_tool_error=True)
    state = await agent(Subclass(), by_schema, handled).ainvoke(
        asking("subclass", "schema", "refuse", n=2)
    )
    assert [(message.status, message.text[-28:]) for message in state["messages"][1:]] == [
        ("success", "4"),
        ("error", "n: 2 is not of type 'string'"),
        ("error", "No."),
    ]
    simple = Tool(SimpleTool("upper", str.upper, "Shouts."))
    (key,) = simple.parameters["properties"]
    assert texts(await agent(simple).ainvoke(asking("upper", **{key: "a"}))) == ["A"]


async def test_an_async_one_can_ask_and_time_out():
    cancelled = []

    @tool
    async def wait():
        """Waits."""
        interrupt("Wait?")
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.append(True)

    graph = agent(Tool(wait, timeout=1), stored=True)
    assert (await graph.ainvoke(asking("wait"), THREAD))["__interrupt__"][0].value == "Wait?"
    assert texts(await graph.ainvoke(Command(resume=True), THREAD)) == [TIMED_OUT]
    assert cancelled == [True]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("command", [types.Command, Command])
async def test_either_library_s_command_hands_off(command, is_async):
    def plain(call_id: Annotated[str, InjectedToolCallId]):
        update = {"messages": [ToolMessage("Left.", tool_call_id=call_id)]}
        return command(graph=command.PARENT, goto="next", update=update)

    async def asynchronous(call_id: Annotated[str, InjectedToolCallId]):
        return plain(call_id)

    leave = tool("leave", description="Leaves.")(asynchronous if is_async else plain)
    builder = StateGraph(MessagesState).add_node("agent", agent(leave)).add_edge(START, "agent")
    builder.add_node("next", lambda state: {"messages": ["next"]})
    state = await builder.compile().ainvoke(asking("leave"))
    assert [message.text for message in state["messages"][1:]] == ["Left.", "next"]
