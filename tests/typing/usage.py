"""Checked by mypy, never run. An ignore comment that is not needed fails the check."""

from collections.abc import Awaitable, Callable
from typing import Any, TypedDict, assert_type

from anabranch import Message, StateGraph, Token, ToolCallRequest, ToolNode, ToolRuntime


class State(TypedDict):
    n: int


graph = StateGraph(State).compile()


async def read_async() -> None:
    assert_type(await graph.ainvoke({"n": 1}), State)
    async with graph.stream_events({"n": 1}) as run:
        assert_type(await run.output, State)
        assert_type(await run.output(), State)
        async for batch in run.values.tee(2)[0].batches():
            assert_type(batch, list[State])
        async for message in run.messages:
            assert_type(await message.text, str)
            assert_type(await message.output, Message)
        async for child in run.subgraphs:
            assert_type(await anext(child.tokens), Token)
        print(run.mesages)  # type: ignore[attr-defined]


def read_sync() -> None:
    with graph.stream_events({"n": 1}) as run:
        assert_type(run.output, State)
        for message in run.messages:
            assert_type(message.output, Message)
        for update in run.updates:
            assert_type(update, dict[str, Any])
        print(run.valeus)  # type: ignore[attr-defined]


async def read_flat() -> None:
    async with graph.stream_events({"n": 1}, version="v2") as events:
        async for event in events:
            assert_type(event["parent_ids"], list[str])
    with graph.stream_events({"n": 1}, version="v1") as events:
        for event in events:
            print(event["nmae"])  # type: ignore[typeddict-item]


def count(runtime: ToolRuntime[str, State]) -> None:
    assert_type(runtime.context, str)
    assert_type(runtime.state, State)


async def hook(
    request: ToolCallRequest, execute: Callable[[ToolCallRequest], Awaitable[Message]]
) -> Message:
    request.override(args={})  # type: ignore[call-arg]
    return await execute(request.override(tool_call={**request.tool_call, "args": {}}))


ToolNode([count], wrap_tool_call=hook)
