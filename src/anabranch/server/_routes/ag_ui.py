"""The endpoints for AG-UI's `HttpAgent`."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch import Message
from anabranch.server._formats.ag_ui import AgUiEncoder, ThreadEncoder, thread_frames
from anabranch.server._formats.ag_ui_messages import held_of
from anabranch.server._http.body import parse_json
from anabranch.server._http.fields import Fields
from anabranch.server._http.old_turns import was_shortened
from anabranch.server._http.sse import HEADERS
from anabranch.server._routes import chat_runs
from anabranch.server._routes.chat_content import (
    Block,
    clients_reply,
    inline_file,
    linked_file,
    provider_result,
    read_parts,
)
from anabranch.server._routes.chat_turns import NothingNew, Turn
from anabranch.server._service.service import service_of

FORMAT = "ag-ui"

_ROLES = ("user", "assistant", "system", "developer", "tool", "reasoning", "activity")


async def run(request: Request) -> Response:
    body = await service_of(request).body(request)
    thread_id, run_id = body.id("threadId"), body.id("runId")
    tools = [*map(_tool, body.objects("tools"))]
    front_end = {"tools": tools, "context": [item.values for item in body.objects("context")]}
    for unused in ("parentRunId", "protocolVersion"):
        body.get(unused, str)
    history = list(_messages(body))
    answers, resolved = {}, False
    for entry in body.objects("resume"):
        cancelled = entry.choice("status", "resolved", "cancelled") == "cancelled"
        answers[entry.id("interruptId")] = None if cancelled else entry.values.get("payload")
        resolved |= not cancelled
    own = [message for message, subagent in history if subagent is None]
    props = body.object("forwardedProps")
    # Under the names that graphs written for AG-UI and for CopilotKit have in their states.
    offered = {
        "ag-ui": front_end,
        "copilotkit": {"actions": tools, "context": front_end["context"]},
    }
    turn = Turn(
        thread_id,
        own,
        body.object("state").values,
        answers,
        declined=not resolved,
        echoes=True,
        input=props.object("input").values,
        offered={**offered, **({"tools": tools} if tools else {})},
    )
    held = held_of(own)
    options = {
        "thread_id": thread_id,
        "run_id": run_id,
        "history": [message for message, _ in history],
        "held": held,
        "partial": was_shortened(request),
    }
    try:
        return await chat_runs.start(
            request, turn, props, FORMAT, partial(_encoder, request), options, ag_ui=front_end
        )
    except NothingNew as reload:
        frames = thread_frames(thread_id, run_id, reload.state, held)
        return Response("".join(f"{frame}\n\n" for frame in frames), headers=HEADERS)


async def join(request: Request) -> Response:
    run = await chat_runs.latest(request)
    if run is None or not run.logged:
        raise HTTPException(404, "This thread has no resumable run.")
    ids = {"thread_id": request.path_params["thread_id"], "run_id": run.run_id}
    return await service_of(request).join(
        request, run, FORMAT, lambda o: _encoder(request, o or ids)
    )


def _encoder(request: Request, options: Mapping[str, Any]) -> AgUiEncoder:
    graph = service_of(request).setup.graph(request.path_params["graph"])
    if graph.storage != "none" and "messages" in graph.reduced_keys:
        return ThreadEncoder(**options)
    return AgUiEncoder(options["thread_id"], options["run_id"], options.get("history", ()))


def _tool(tool: Fields) -> dict[str, Any]:
    """As a function tool of Chat Completions, which is what LangChain's `bind_tools` takes."""
    function = {
        "name": tool.id("name"),
        "description": tool.get("description", str, default=""),
        "parameters": tool.get("parameters", dict, default={"type": "object", "properties": {}}),
    }
    return {"type": "function", "function": function}


def _messages(body: Fields) -> Iterator[tuple[Message, str | None]]:
    items = list(body.objects("messages"))
    by_provider: dict[str | None, Message] = {}
    for item in items:
        role: Any = item.choice("role", *_ROLES)
        if role in ("reasoning", "activity"):
            continue
        blocks = _blocks(item, newest=item is items[-1])
        names: Any = {"id": item.id("id"), "name": item.get("name", str)}
        if role == "assistant":
            calls = [*map(_call, item.objects("toolCalls"))]
            message = clients_reply(blocks + calls, FORMAT, **names)
            by_provider |= {c["id"]: message for c in calls if c["type"] == "server_tool_call"}
        else:
            call_id = item.id("toolCallId") if role == "tool" else None
            message = Message(role, blocks, tool_call_id=call_id, **names)
        if reply := by_provider.pop(message.tool_call_id, None):
            reply.blocks.append(provider_result(message))
        else:
            yield message, item.get("subagentRunId", str)


def _blocks(message: Fields, *, newest: bool) -> list[Block]:
    if isinstance(message.values.get("content"), list):
        return read_parts(message.objects("content"), _content, newest=newest)
    return [{"type": "text", "text": message.get("content", str, default="")}]


def _content(part: Fields) -> Block:
    kind = part.choice("type", "text", "image", "audio", "video", "document")
    if kind == "text":
        return {"type": "text", "text": part.need("text", str)}
    source, metadata = part.object("source"), part.values.get("metadata")
    filename = part.object("metadata").get("filename", str) if type(metadata) is dict else None
    # Not a provider's file id: with the server's key, it could name another user's file.
    if source.choice("type", "data", "url") == "data":
        return inline_file(source, "value", source.id("value"), source.id("mimeType"), filename)
    file = linked_file(source, "value", source.get("mimeType", str), filename)
    return file if kind == "document" else {**file, "type": kind}


def _call(call: Fields) -> Block:
    function = call.object("function")
    try:
        args = parse_json(function.need("arguments", str))
    except ValueError:
        args = None  # a stopped reply leaves half a call in the client's history
    by_provider = call.object("metadata").values.get("providerExecuted")
    return {
        "type": "server_tool_call" if by_provider else "tool_call",
        "id": call.id("id"),
        "name": function.need("name", str),
        "args": args if isinstance(args, dict) else {},
    }


ROUTES = [
    Route("/ag-ui/{graph}", run, methods=["POST"]),
    # `HttpAgent` can only POST.
    Route("/ag-ui/{graph}/{thread_id:path}/stream", join, methods=["GET", "POST"]),
    Route("/ag-ui/{graph}/{thread_id:path}/cancel", chat_runs.cancel, methods=["POST"]),
]
