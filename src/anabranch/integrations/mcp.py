"""The tools of an MCP server, through the `mcp` SDK's `Client`. Needs the extra `mcp`."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from anyio.lowlevel import current_token
from mcp import Client, types

from anabranch import Block, Message, RunAborted, Tool, get_tool_writer
from anabranch.integrations._requests import legal_name

__all__ = ["load_tools"]

_PORTABLE = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf", "text/")
"""Every model API takes these. Any other file in a chat can make each later request fail."""


async def load_tools(
    client: Client, *, prefix: str = "", timeout: float | None = None
) -> list[Tool]:
    """Make a `Tool` of each tool that an MCP server lists.

    They work while `client` is open, and only on its event loop, so run the graph there with the
    async API.

    Args:
        client: An open client of the `mcp` SDK.
        prefix: Goes before each name, to keep the tools of several servers apart.
        timeout: The seconds that each call may take.

    Raises:
        RuntimeError: The server's list of tools never ends.
    """
    return [
        Tool(
            _caller(client, listed.name),
            name=legal_name(prefix + listed.name),  # MCP allows names that model APIs refuse
            description=listed.description or listed.title or "",
            parameters=listed.input_schema,
            timeout=timeout,
        )
        for listed in await _all_pages(client)
    ]


async def _all_pages(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools, seen = list(page.tools), set[str]()
    while (cursor := page.next_cursor) is not None:
        if cursor in seen:
            raise RuntimeError(f"The MCP server's list of tools never ends: {cursor!r} came twice.")
        seen.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
    return tools


def _caller(client: Client, name: str) -> Callable[..., Awaitable[Message]]:
    loop = current_token()

    async def call(**arguments: Any) -> Message:
        if current_token() != loop:
            raise RuntimeError(
                "An MCP tool runs only on the event loop that opened its client. Run the graph "
                "there, with ainvoke() or `async with`."
            )
        writer = get_tool_writer()

        async def report(progress: float, total: float | None, message: str | None) -> None:
            with suppress(RunAborted):  # the SDK calls this in a task that can outlast the call
                writer({"progress": progress, "total": total, "message": message})

        # When this is cancelled, the SDK tells the server.
        return _message(await client.call_tool(name, arguments, progress_callback=report))

    return call


def _message(result: types.CallToolResult) -> Message:
    blocks: list[Block] = []
    files: list[Block] = []
    for block in map(_block, result.content):
        if "base64" in block and not block["mime_type"].lower().startswith(_PORTABLE):
            files.append(block)
            block = {"type": "text", "text": f"[A file of type {block['mime_type']}, not shown.]"}
        if blocks and blocks[-1]["type"] == block["type"] == "text":
            blocks[-1]["text"] += "\n" + block["text"]  # or else a list's items would run together
        else:
            blocks.append(block)
    data = result.structured_content
    if data is not None and not any(isinstance(part, types.TextContent) for part in result.content):
        blocks.append({"type": "text", "text": json.dumps(data, ensure_ascii=False)})
    if result.is_error:
        origin = {"from_exception": True}  # servers report their tools' exceptions so
        return Message("tool", blocks or "The tool failed.", status="error", metadata=origin)
    kept = {"artifact": data, "files": files or None}
    return Message("tool", blocks, metadata={k: v for k, v in kept.items() if v is not None})


def _block(part: types.ContentBlock) -> Block:
    match part:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return {"type": "text", "text": text}
        case types.ImageContent() | types.AudioContent():
            return {"type": part.type, "base64": part.data, "mime_type": part.mime_type}
        case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
            mime_type = file.mime_type or "application/octet-stream"
            return {
                "type": "image" if mime_type.startswith("image/") else "file",
                "base64": file.blob,
                "mime_type": mime_type,
                "filename": unquote(urlsplit(file.uri).path.rpartition("/")[2]) or "file",
            }
    # A link stays text: its URI is for the server to read, and a model API would try to fetch it.
    return {"type": "text", "text": part.model_dump_json(by_alias=True, exclude_none=True)}
