"""What each model API demands of a request's history. A checker raises `Refused` for a 400."""

import json
import re
from itertools import groupby, zip_longest


class Refused(Exception):
    """The API would not take this request."""


def demand(holds, complaint):
    if not holds:
        raise Refused(complaint)


def check_chat(body):
    """Chat Completions: a reply's calls are answered, once each, by the messages right after it."""
    demand(body["messages"], "There are no messages.")
    waiting = []
    for message in body["messages"]:
        role = message["role"]
        demand(role in ("system", "developer", "user", "assistant", "tool"), f"No role {role!r}.")
        calls = message.get("tool_calls")
        demand(calls or message.get("content") is not None, f"A {role} message has no content.")
        for part in parts if isinstance(parts := message.get("content"), list) else ():
            _check_chat_part(role, part)
        if role == "tool":
            answered = message["tool_call_id"]
            demand(answered in waiting, f"The result for {answered} follows no open call.")
            waiting.remove(answered)
            continue
        demand(not waiting, f"No result follows {waiting}.")
        demand(calls != [], "`tool_calls` is an empty list.")
        for call in calls or ():
            if call["type"] == "function":
                _check_function(call["function"])
            demand(0 < len(call["id"]) <= 40, f"Bad call id {call['id']!r}.")
            waiting.append(call["id"])
    demand(not waiting, f"No result follows {waiting}.")


def _check_chat_part(role, part):
    kinds = {"user": ("image_url", "input_audio", "file"), "assistant": ("refusal", "thinking")}
    kind = part["type"]
    demand(kind in ("text", *kinds.get(role, ())), f"A {role} message cannot hold {kind!r}.")
    demand(kind in part, f"A part of type {kind!r} lacks that field.")
    if kind == "file" and "file_data" in part["file"]:
        demand(part["file"].get("filename"), "A file's data has no filename.")


_ANSWERED_BY = {
    "function_call": "function_call_output",
    "custom_tool_call": "custom_tool_call_output",
    "apply_patch_call": "apply_patch_call_output",
    "shell_call": "shell_call_output",
    "computer_call": "computer_call_output",
    "tool_search_call": "tool_search_output",
    "mcp_approval_request": "mcp_approval_response",
}


def check_responses(body):
    """Responses: calls and outputs pair up, and reasoning comes with the item that it led to."""
    items = body["input"]
    demand(items, "There is no input.")
    if isinstance(items, str):
        return
    _check_unique([item["id"] for item in items if item.get("id")], "item")
    waiting = []
    for item, following in zip_longest(items, items[1:], fillvalue={}):
        match item.get("type", "message"):
            case kind if kind in _ANSWERED_BY:
                if kind == "function_call":
                    _check_function(item)
                    demand(0 < len(item["call_id"]) <= 64, f"Bad call id {item['call_id']!r}.")
                waiting.append((_ANSWERED_BY[kind], item.get("call_id", item.get("id"))))
            case kind if kind in _ANSWERED_BY.values():
                answered = kind, item.get("call_id", item.get("approval_request_id"))
                demand(answered in waiting, f"The output for {answered} follows no open call.")
                waiting.remove(answered)
                if kind == "function_call_output" and not isinstance(item["output"], str):
                    fits = all(part["type"].startswith("input_") for part in item["output"])
                    demand(fits, "An output holds only input parts.")
            case "reasoning":
                demand("summary" in item, f"The reasoning {item['id']} has no summary.")
                demand(following.get("id"), f"The reasoning {item['id']} lacks its next item.")
            case "message" if not isinstance(item["content"], str):
                spoken = item["role"] == "assistant"
                for part in item["content"]:
                    is_output = part["type"] in ("output_text", "refusal")
                    fits = is_output if spoken else part["type"].startswith("input_")
                    demand(fits, f"A {item['role']} message cannot hold {part['type']!r}.")
    demand(not waiting, f"No output follows {waiting}.")


def check_anthropic(body):
    """Messages: the turn after a reply opens with its calls' results, and nothing is blank."""
    messages = body["messages"]
    demand(messages, "There are no messages.")
    for message in messages:
        demand(message["role"] in ("user", "assistant"), f"No role {message['role']!r}.")
        is_prefill = message is messages[-1] and message["role"] == "assistant"
        demand(message["content"] or is_prefill, "A message is empty.")
    for block in anthropic_blocks(body.get("system", "")):
        demand(block["type"] == "text", "The system prompt holds only text.")
        _check_block("system", block)
    waiting, made, running, served = [], [], set(), set()
    for role, run in groupby(messages, lambda message: message["role"]):  # the API joins these
        blocks = [block for message in run for block in anthropic_blocks(message["content"])]
        for block in blocks:
            _check_block(role, block)
            _check_server_tool(role, block, running, served)
        if role == "assistant" and blocks:
            kinds = [block["type"] for block in blocks]
            demand(not kinds[-1].endswith("thinking"), "A reply ends in thinking.")
        answered = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        demand(sorted(answered) == sorted(waiting), f"{waiting} are answered by {answered}.")
        leading = blocks[: len(answered)]
        demand(all(b["type"] == "tool_result" for b in leading), "Results must open their turn.")
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        made += waiting
    demand(not waiting, f"No result follows {waiting}.")
    _check_unique(made, "call")
    if role == "assistant" and blocks:
        text = blocks[-1].get("text", "")
        demand(text == text.rstrip(), "A reply to carry on from ends in white space.")


def anthropic_blocks(content):
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content


def _check_server_tool(role, block, running, served):
    """A call that the server runs has its result before the user says more than results."""
    caller = block.get("caller", {}).get("tool_id")
    demand(not caller or caller in served, f"The caller {caller} is not in the history.")
    if block["type"] in ("server_tool_use", "mcp_tool_use"):
        running.add(block["id"])
        served.add(block["id"])
    elif block["type"].endswith("_tool_result"):
        demand(block["tool_use_id"] in running, f"{block['tool_use_id']} follows no server call.")
        running.remove(block["tool_use_id"])
    elif role == "user" and block["type"] != "tool_result":
        demand(not running, f"No result follows the server's calls {running}.")


_SOURCES = {
    "image": ("image/jpeg", "image/png", "image/gif", "image/webp"),
    "document": ("application/pdf", "text/plain"),
}
_NOT_ANTHROPICS = ("reasoning", "tool_call", "server_tool_call", "server_tool_result", "file")


def _check_block(role, block):
    demand(block["type"] not in _NOT_ANTHROPICS, f"There is no block of type {block['type']}.")
    demand(not block.keys() & {"extras", "annotations", "index"}, f"Unknown fields in {block}.")
    match block["type"]:
        case "text":
            demand(block["text"].strip(), "A text block is blank.")
            for citation in block.get("citations", ()):
                demand("file_id" not in citation, "A citation cannot name a file.")
        case "image" | "document" as kind:
            demand(role == "user" and "source" in block, f"A misplaced or sourceless {kind}.")
            if "data" in (source := block["source"]):
                demand(source["media_type"] in _SOURCES[kind], f"No {source['media_type']} {kind}.")
        case "thinking":
            demand(role == "assistant" and block.get("signature"), "Thinking is not signed.")
        case "tool_use":
            demand(role == "assistant", "Only the assistant makes calls.")
            demand(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), f"Bad call id {block['id']!r}.")
            demand(re.fullmatch(r"[a-zA-Z0-9_-]+", block["name"]), f"Bad name {block['name']!r}.")
            demand(isinstance(block["input"], dict), "A call's input is not an object.")
        case "tool_result":
            demand(role == "user", "Only the user gives results.")
            demand(block.get("content") or not block.get("is_error"), "An error result is empty.")
            for part in anthropic_blocks(block.get("content", "")):
                _check_block(role, part)


def _check_function(function):
    demand(function["name"], "A call has no name.")
    try:  # OpenAI takes any text here, but compatible servers parse it
        json.loads(function["arguments"])
    except TypeError, ValueError:
        raise Refused(f"The arguments of {function['name']} are not JSON text.") from None


def _check_unique(ids, kind):
    demand(len(ids) == len(set(ids)), f"Two {kind}s share an id: {ids}.")


RULES = {"chat": check_chat, "responses": check_responses, "anthropic": check_anthropic}
