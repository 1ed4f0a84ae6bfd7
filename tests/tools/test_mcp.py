"""Tools from a real MCP server. Starting one takes a second, so a test asks it several things."""

import sys
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters, types
from mcp.server import Server
from tool_graphs import agent, asking, texts

from anabranch.history import TIMED_OUT
from anabranch.integrations.anthropic import messages_request
from anabranch.integrations.mcp import load_tools
from anabranch.integrations.openai import chat_request, responses_request

SERVER = StdioServerParameters(
    command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))]
)
CONTENT = [
    {"type": "text", "text": "one"},
    {"type": "resource", "resource": {"uri": "notes://2", "text": "two"}},
    {"type": "image", "data": "AAAA", "mimeType": "image/png"},
    {
        "type": "resource",
        "resource": {"uri": "file:///a%20b.pdf", "blob": "BBBB", "mimeType": "application/pdf"},
    },
    {"type": "resource_link", "uri": "notes://3", "name": "three"},
]


async def test_listing_progress_and_results():
    async with Client(SERVER) as client:
        tools = await load_tools(client, prefix="my_")
        assert [t.name[3:] for t in tools] == [
            "math_double",
            "show",
            "wait",
            "was_cancelled",
            "exit",
        ]
        graph = agent(*tools)

        async with graph.stream_events(asking("my_math_double", runtime=2)) as run:
            deltas = [delta async for call in run.tool_calls async for delta in call]
            result = (await run.output)["messages"][-1]
        assert deltas == [{"progress": n, "total": 20, "message": "working"} for n in range(20)]
        assert (result.text, result.metadata) == ('{"n": 4}', {"artifact": {"n": 4}})
        state = await graph.ainvoke(asking("my_math_double", runtime="2"))
        assert texts(state)[0].endswith("runtime: '2' is not of type 'integer'")

        chat = (await graph.ainvoke(asking("my_show", content=CONTENT)))["messages"]
        assert chat[-1].blocks == [
            {"type": "text", "text": "one\ntwo"},
            {"type": "image", "base64": "AAAA", "mime_type": "image/png"},
            {
                "type": "file",
                "base64": "BBBB",
                "mime_type": "application/pdf",
                "filename": "a b.pdf",
            },
            {"type": "text", "text": '{"name":"three","uri":"notes://3","type":"resource_link"}'},
        ]
        sound = {"type": "audio", "data": "CCCC", "mimeType": "audio/ogg"}
        chat += (await graph.ainvoke(asking("my_show", content=[sound])))["messages"]
        assert chat[-1].text == "[A file of type audio/ogg, not shown.]"
        assert chat[-1].metadata["files"] == [
            {"type": "audio", "base64": "CCCC", "mime_type": "audio/ogg"}
        ]
        for build in (chat_request, responses_request, messages_request):
            assert "BBBB" in repr(build(["Show me", *chat], tools))

        async with graph.stream_events(asking("my_show", content=CONTENT[:1], isError=True)) as run:
            result = (await run.output)["messages"][-1]
            assert [(c.status, c.error) async for c in run.tool_calls] == [("failed", "one")]
        assert (result.status, result.text) == ("error", "one")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_stops_and_timeouts_reach_the_server_and_its_death_is_a_result(mode):
    async with Client(SERVER, mode=mode) as client:
        graph = agent(*await load_tools(client))
        async with graph.stream_events(asking("wait")) as run:
            await anext(aiter(await anext(aiter(run.tool_calls))))
        assert texts(await graph.ainvoke(asking("was_cancelled"))) == ["yes"]

        hasty = agent(*await load_tools(client, timeout=1))
        assert texts(await hasty.ainvoke(asking("wait"))) == [TIMED_OUT]
        assert texts(await graph.ainvoke(asking("was_cancelled"))) == ["yes"]

        state = await anyio.to_thread.run_sync(graph.invoke, asking("show"))
        assert "only on the event loop that opened its client" in texts(state)[0]

        assert "Connection closed" in texts(await graph.ainvoke(asking("exit")))[0]


async def test_a_list_that_never_ends_is_an_error():
    async def list_tools(context, params):
        return types.ListToolsResult(tools=[], next_cursor="again")

    async with Client(Server("loop", on_list_tools=list_tools)) as client:
        with pytest.raises(RuntimeError, match="never ends"):
            await load_tools(client)
