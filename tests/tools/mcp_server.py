"""An MCP server over stdio, which lists its tools two to a page."""

import os

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

NAMES = ["math.double", "show", "wait", "was_cancelled", "exit"]
SCHEMA = {"type": "object", "properties": {"runtime": {"type": "integer"}}, "required": ["runtime"]}


async def list_tools(context, params):
    at = int((params and params.cursor) or 0)
    tools = [
        types.Tool(name=name, input_schema=SCHEMA if "." in name else {"type": "object"})
        for name in NAMES[at : at + 2]
    ]
    return types.ListToolsResult(tools=tools, next_cursor=str(at + 2) if at < 3 else None)


async def main():
    cancelled = anyio.Event()

    async def call_tool(context, params):
        nonlocal cancelled
        match params.name:
            case "math.double":
                for step in range(20):
                    await context.session.report_progress(step, 20, "working")
                doubled = {"n": params.arguments["runtime"] * 2}
                return types.CallToolResult(content=[], structured_content=doubled)
            case "show":
                return types.CallToolResult.model_validate(params.arguments)
            case "wait":
                try:
                    await context.session.report_progress(0)
                    await anyio.sleep_forever()
                finally:
                    cancelled.set()
            case "exit":
                os._exit(1)
        await cancelled.wait()
        cancelled = anyio.Event()
        return types.CallToolResult(content=[types.TextContent(text="yes")])

    server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    anyio.run(main)
