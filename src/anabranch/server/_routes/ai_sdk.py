"""The endpoints for the AI SDK's `DefaultChatTransport`, and so for `useChat`."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch import Message, ToolCall
from anabranch.recording import to_json
from anabranch.server._formats.ai_sdk import AiSdkEncoder
from anabranch.server._http.fields import Fields
from anabranch.server._routes import chat_runs
from anabranch.server._routes.chat_turns import Turn
from anabranch.server._service.service import service_of

FORMAT = "ai-sdk"


async def chat(request: Request) -> Response:
    body = await service_of(request).body(request)
    thread_id = body.id("id")
    body.option("trigger", "submit-message", "regenerate-message")
    body.get("messageId", str)
    body.need("messages", list)
    items = list(body.objects("messages"))
    own = [message for item in items for message in _messages(item, subagents=False)]
    answers, encoder = {}, AiSdkEncoder()
    if items and items[-1].values["role"] == "assistant":  # the client carries this message on
        answers = dict(_approvals(items[-1]))
        encoder = AiSdkEncoder(items[-1].id("id"), list(_messages(items[-1], subagents=True)))
    answers |= body.object("resume").values
    turn = Turn(thread_id, own, body.object("state").values, answers)
    return await chat_runs.start(request, turn, body, encoder, FORMAT)


async def join(request: Request) -> Response:
    run = await chat_runs.latest(request)
    if run is None or not run.logged or run.format != FORMAT:
        return Response(status_code=204)
    if run.status != "running" and "last-event-id" not in request.headers:
        return Response(status_code=204)
    return await service_of(request).join(request, run, AiSdkEncoder())


def _messages(item: Fields, *, subagents: bool) -> Iterator[Message]:
    """An assistant's message holds a whole turn: a reply and its results for each step."""
    role: Any = item.choice("role", "user", "assistant", "system")
    message_id = item.id("id")
    item.need("parts", list)
    parts = [part for part in item.objects("parts") if subagents or not _of_subagent(part)]
    if role != "assistant":
        for part in parts:
            if not part.id("type").startswith("data-"):
                part.choice("type", "text")
        yield Message(role, _text(parts), id=message_id)
        return
    for _, group in groupby(parts, lambda part: part.id("type") == "step-start"):
        step = list(group)
        tools = [part for part in step if _is_tool(part)]
        if (text := _text(step)) or tools:
            yield Message("ai", text, tool_calls=[*map(_call, tools)])
        for part in tools:
            yield from _result(part)


def _of_subagent(part: Fields) -> bool:
    metadata = part.object("callProviderMetadata" if _is_tool(part) else "providerMetadata")
    return "subagent" in metadata.object("anabranch").values


def _is_tool(part: Fields) -> bool:
    return part.id("type").startswith("tool-") or part.id("type") == "dynamic-tool"


def _text(parts: list[Fields]) -> str:
    return "\n".join(part.need("text", str) for part in parts if part.id("type") == "text")


def _call(part: Fields) -> ToolCall:
    name, args = part.get("toolName", str) or part.id("type")[5:], part.values.get("input")
    return {"id": part.id("toolCallId"), "name": name, "args": args if type(args) is dict else {}}


def _result(part: Fields) -> Iterator[Message]:
    state, call_id = part.id("state"), part.id("toolCallId")
    if state == "output-available":
        output = part.values.get("output")
        text = output if isinstance(output, str) else to_json(output)
        yield Message("tool", text, tool_call_id=call_id, status="success")
    elif state in ("output-error", "output-denied"):
        text = part.get("errorText", str, default="The call was denied.")
        yield Message("tool", text, tool_call_id=call_id, status="error")


def _approvals(item: Fields) -> Iterator[tuple[str, Any]]:
    for part in item.objects("parts"):
        if _is_tool(part) and part.id("state") == "approval-responded":
            approval = part.object("approval")
            yield approval.id("id"), approval.need("approved", bool)


ROUTES = [
    Route("/ai-sdk/{graph}", chat, methods=["POST"]),
    Route("/ai-sdk/{graph}/{thread_id:path}/stream", join, methods=["GET"]),
    Route("/ai-sdk/{graph}/{thread_id:path}/cancel", chat_runs.cancel, methods=["POST"]),
]
