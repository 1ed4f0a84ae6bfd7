"""The endpoints for the AI SDK's `DefaultChatTransport`, and so for `useChat`."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any
from uuid import uuid4

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from anabranch import Message
from anabranch.server._formats.ai_sdk import AiSdkEncoder
from anabranch.server._formats.chat_steps import as_text, given
from anabranch.server._http.fields import Fields
from anabranch.server._routes import chat_runs
from anabranch.server._routes.chat_content import (
    Block,
    clients_reply,
    linked_file,
    provider_result,
    read_parts,
)
from anabranch.server._routes.chat_turns import Turn
from anabranch.server._service.service import service_of

FORMAT = "ai-sdk"


async def chat(request: Request) -> Response:
    body = await service_of(request).body(request)
    thread_id = body.id("id")
    trigger = body.option("trigger", "submit-message", "regenerate-message")
    goes_back = bool(body.get("messageId", str)) or trigger == "regenerate-message"
    body.need("messages", list)
    items = list(body.objects("messages"))
    own = [message for item in items for message in _messages(item, newest=item is items[-1])]
    answers = {}
    options: dict[str, Any] = {"message_id": str(uuid4()), "history": []}
    if items and items[-1].values["role"] == "assistant":  # the client carries this message on
        answers = dict(_approvals(items[-1]))
        history = list(_messages(items[-1], subagents=True))
        options = {"message_id": items[-1].id("id"), "history": history}
    answers |= body.object("resume").values
    turn = Turn(thread_id, own, body.object("state").values, answers, may_go_back=goes_back)
    return await chat_runs.start(request, turn, body, FORMAT, lambda o: AiSdkEncoder(**o), options)


async def join(request: Request) -> Response:
    run = await chat_runs.latest(request)
    if run is None or not run.logged:
        return Response(status_code=204)
    if run.status != "running" and "last-event-id" not in request.headers:
        return Response(status_code=204)
    ids: dict[str, Any] = {"message_id": run.run_id}
    return await service_of(request).join(request, run, FORMAT, lambda o: AiSdkEncoder(**o or ids))


def _messages(item: Fields, *, newest: bool = False, subagents: bool = False) -> Iterator[Message]:
    """An assistant's message holds a whole turn: a reply and its results for each step."""
    role: Any = item.choice("role", "user", "assistant", "system")
    message_id = item.id("id")
    item.need("parts", list)
    parts = [part for part in item.objects("parts") if subagents or not _of_subagent(part)]
    if role != "assistant":
        content = (part for part in parts if not part.id("type").startswith("data-"))
        yield Message(role, read_parts(content, _content, newest=newest), id=message_id)
        return
    for _, group in groupby(parts, lambda part: part.id("type") == "step-start"):
        step = list(group)
        if blocks := _reply_blocks(step):
            yield clients_reply(blocks, FORMAT)
        for part in step:
            if _is_tool(part) and not part.get("providerExecuted", bool):
                yield from _result(part)


def _reply_blocks(parts: list[Fields]) -> list[Block]:
    blocks: list[Block] = []
    text: Block = {}
    for part in parts:
        kind = part.id("type")
        if kind == "text" and part.need("text", str):
            blocks.append(text := _content(part))
        elif kind == "file":
            blocks += read_parts([part], _content, newest=False)
        elif kind in ("source-url", "source-document"):
            note = given(type="citation", url=part.get("url", str), title=part.get("title", str))
            text.setdefault("annotations", []).append(note)
        elif _is_tool(part) and part.get("providerExecuted", bool):
            blocks.append({**_call(part), "type": "server_tool_call"})
            blocks += map(provider_result, _result(part))
        elif _is_tool(part):
            blocks.append(_call(part))
    return blocks


def _of_subagent(part: Fields) -> bool:
    metadata = part.object("callProviderMetadata" if _is_tool(part) else "providerMetadata")
    return "subagent" in metadata.object("anabranch").values


def _is_tool(part: Fields) -> bool:
    return part.id("type").startswith("tool-") or part.id("type") == "dynamic-tool"


def _content(part: Fields) -> Block:
    if part.choice("type", "text", "file") == "text":
        return {"type": "text", "text": part.need("text", str)}
    return linked_file(part, "url", part.get("mediaType", str), part.get("filename", str))


def _call(part: Fields) -> Block:
    name, args = part.get("toolName", str) or part.id("type")[5:], part.values.get("input")
    call = {"type": "tool_call", "id": part.id("toolCallId"), "name": name}
    return {**call, "args": args if type(args) is dict else {}}


def _result(part: Fields) -> Iterator[Message]:
    state, call_id = part.id("state"), part.id("toolCallId")
    if state == "output-available":
        output = part.values.get("output")
        yield Message("tool", as_text(output), tool_call_id=call_id, status="success")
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
