import json

import pytest

from anabranch import START, MessagesState, SourceError, StateGraph, project, stream_message


def tools(event, **fields):
    return {"type": "tools", "ns": (), "data": {"event": event, "tool_call_id": "c", **fields}}


async def source(*parts):
    for part in parts:
        yield part


@pytest.mark.parametrize(
    ("last", "status", "outcome"),
    [
        (tools("tool-finished", output=7), "completed", 7),
        (tools("tool-error", message="No."), "failed", "No."),
        ({"type": "values", "ns": (), "data": {}, "interrupts": ("why",)}, "interrupted", None),
        ({"type": "custom", "ns": (), "data": 1}, "failed", "never finished this tool call."),
    ],
)
async def test_handles_come_from_any_source(last, status, outcome):
    start = tools("tool-started", tool_name="t", input={"a": 1})
    async with project(source(start, tools("tool-output-delta", delta=[1]), last)) as run:
        [call] = [call async for call in run.tool_calls]
        assert (call.tool_call_id, call.name, call.input) == ("c", "t", {"a": 1})
        assert ([delta async for delta in call.output_deltas], call.status) == ([[1]], status)
        if status == "failed":
            with pytest.raises(SourceError, match=outcome):
                await call.output
        else:
            assert await call.output == outcome


async def test_a_malformed_part_is_named():
    with pytest.raises(SourceError, match="'tool_call_id'"):
        async with project(
            source({"type": "tools", "ns": (), "data": {"event": "tool-finished"}})
        ) as run:
            await run.output


async def partial_args(pieces):
    async def model(state):
        async with stream_message() as reply:
            for piece in pieces:
                await reply.tool_call(piece, id="a", name="t", index=0)
                await reply.tool_call(" ", id="b", name="t", index=1)

    graph = StateGraph(MessagesState).add_node(model).add_edge(START, "model").compile()
    async with graph.stream_events({"messages": []}) as run:
        chunks = [chunk async for message in run.messages async for chunk in message.tool_calls]
    return [chunk.partial_args for chunk in chunks if chunk["id"] == "a"]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (['{"ci', 'ty": "Os', 'lo", "n": [1,'], [{}, {"city": "Os"}, {"city": "Oslo", "n": [1]}]),
        (["[1", "]"], [{}, {}]),
        (["oops"], [{}]),
    ],
)
async def test_each_chunk_has_the_arguments_up_to_it(pieces, expected):
    assert await partial_args(pieces) == expected


async def test_partial_text_only_grows_when_escapes_are_split():
    whole = 'a"é😀\n'
    seen = [args.get("s", "") for args in await partial_args(json.dumps({"s": whole}))]
    assert seen == sorted(seen)
    assert seen[-1] == whole
