"""The endpoints for AG-UI's `HttpAgent`."""

from collections.abc import Iterator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch import Message, ToolCall
from anabranch.server._formats.ag_ui import AgUiEncoder
from anabranch.server._http.body import parse_json
from anabranch.server._http.fields import Fields
from anabranch.server._routes import chat_runs
from anabranch.server._routes.chat_turns import Turn
from anabranch.server._service.service import service_of

FORMAT = "ag-ui"

_ROLES = ("user", "assistant", "system", "developer", "tool", "reasoning", "activity")


async def run(request: Request) -> Response:
    body = await service_of(request).body(request)
    thread_id, run_id = body.id("threadId"), body.id("runId")
    for unused in ("tools", "context"):
        list(body.objects(unused))
    for unused in ("parentRunId", "protocolVersion"):
        body.get(unused, str)
    history = list(_messages(body))
    answers, resolved = {}, False
    for entry in body.objects("resume"):
        cancelled = entry.choice("status", "resolved", "cancelled") == "cancelled"
        answers[entry.id("interruptId")] = None if cancelled else entry.values.get("payload")
        resolved |= not cancelled
    own = [message for message, subagent in history if subagent is None]
    turn = Turn(thread_id, own, body.object("state").values, answers, declined=not resolved)
    encoder = AgUiEncoder(thread_id, run_id, [message for message, _ in history])
    return await chat_runs.start(request, turn, body.object("forwardedProps"), encoder, FORMAT)


async def join(request: Request) -> Response:
    run = await chat_runs.latest(request)
    if run is None or not run.logged or run.format != FORMAT:
        raise HTTPException(404, "This thread has no resumable AG-UI run.")
    encoder = AgUiEncoder(request.path_params["thread_id"], run.run_id)
    return await service_of(request).join(request, run, encoder)


def _messages(body: Fields) -> Iterator[tuple[Message, str | None]]:
    for item in body.objects("messages"):
        role: Any = item.choice("role", *_ROLES)
        if role not in ("reasoning", "activity"):
            message = Message(
                role,
                _text(item),
                id=item.id("id"),
                name=item.get("name", str),
                tool_calls=[*map(_call, item.objects("toolCalls"))],
                tool_call_id=item.id("toolCallId") if role == "tool" else None,
            )
            yield message, item.get("subagentRunId", str)


def _text(message: Fields) -> Any:
    if not isinstance(message.values.get("content"), list):
        return message.get("content", str, default="")
    parts = message.objects("content")
    return "\n".join(part.need("text", str) for part in parts if part.choice("type", "text"))


def _call(call: Fields) -> ToolCall:
    function = call.object("function")
    try:
        args = parse_json(function.need("arguments", str))
    except ValueError:
        args = None  # a stopped reply leaves half a call in the client's history
    name = function.need("name", str)
    return {"id": call.id("id"), "name": name, "args": args if isinstance(args, dict) else {}}


ROUTES = [
    Route("/ag-ui/{graph}", run, methods=["POST"]),
    # `HttpAgent` can only POST.
    Route("/ag-ui/{graph}/{thread_id:path}/stream", join, methods=["GET", "POST"]),
    Route("/ag-ui/{graph}/{thread_id:path}/cancel", chat_runs.cancel, methods=["POST"]),
]
