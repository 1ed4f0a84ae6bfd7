"""The items of the Responses format that stand for tools, as blocks and back again.

An item that the program must answer is a `tool_call`. One that the provider ran is a
`server_tool_call`, then a `server_tool_result` or the `image` that it made.
"""

import json
from contextlib import suppress
from typing import Any

from anabranch.integrations._requests import Json, without, without_empty
from anabranch.integrations.openai._common import extras_of, function_of

_CLIENT_ARGS = {
    "custom_tool_call": ("input",),
    "apply_patch_call": ("operation",),
    "shell_call": ("action",),
    "local_shell_call": ("action",),
    "computer_call": ("action", "actions", "pending_safety_checks"),
    "tool_search_call": ("arguments",),
}
"""The calls, other than of functions, that a program may have to answer, and their arguments."""

_ABOUT = ("type", "id", "call_id", "status", "created_by")
_RESULTS = ("output", "outputs", "result", "results", "error")


def is_for_program(item: Json, tools: list[Json]) -> bool:
    """Whether the program is to answer this item. `tools` are those of the request."""
    match item["type"]:
        case "shell_call":
            return not (item.get("environment") or {}).get("type", "").startswith("container")
        case "tool_search_call":
            return item.get("execution") == "client"
        case "custom_tool_call" if any(tool.get("type") == "x_search" for tool in tools):
            # xAI reports the searches that it runs in this form.
            return any(tool.get("name") == item.get("name") for tool in tools)
    return item["type"] in _CLIENT_ARGS or item["type"] == "function_call"


def call_fields(item: Json) -> Json:
    """The `id`, `name` and `extras` of the `tool_call` for an item."""
    kind = item["type"]
    extras = without(item, "call_id", "name", "created_by", *_CLIENT_ARGS.get(kind, ("arguments",)))
    if kind == "function_call":
        own = without(extras, "type", "status")
        return {"id": item.get("call_id"), "name": item.get("name"), "extras": own}
    name = item.get("name") or kind.removesuffix("_call")
    return {"id": item.get("call_id"), "name": name, "extras": extras}


def call_args(item: Json) -> Json:
    """The arguments of a call that is not of a function."""
    return {key: item[key] for key in _CLIENT_ARGS[item["type"]] if key in item}


def call_item(call: Json, extras: Json) -> Json:
    """The item for a `tool_call`. With no `extras`, any call is one of a function."""
    kind = extras.get("type")
    if kind is None:
        return {"type": "function_call", **extras, "call_id": call["id"], **function_of(call)}
    named = {"name": call["name"]} if kind == "custom_tool_call" else {}
    return {**call["args"], **extras, **named, "call_id": call["id"]}


def output_item(call: Json, output: str | list[Json], failed: bool) -> Json | None:
    """The item that answers the item `call`. None if `output` does not fit that kind of call."""
    kind = f"{call['type'].replace('tool_search_call', 'tool_search')}_output"
    head = {"type": kind, "call_id": call["call_id"], **without_empty(caller=call.get("caller"))}
    parts = [] if isinstance(output, str) else output
    if whole := next((part for part in parts if part["type"] == kind), None):
        return head | whole
    if call["type"] in ("function_call", "custom_tool_call"):
        return head | {"output": output}
    if call["type"] == "computer_call":
        for part in parts:
            if part["type"] == "input_image":
                return head | {"output": without(part, "detail") | {"type": "computer_screenshot"}}
    if not isinstance(output, str):
        return None
    match call["type"]:
        case "apply_patch_call":
            return head | {"status": "failed" if failed else "completed", "output": output}
        case "local_shell_call":
            return head | {"id": call["call_id"], "output": output}
        case "shell_call":
            streams = {"stdout": "", "stderr": ""} | {"stderr" if failed else "stdout": output}
            outcome = {"type": "exit", "exit_code": int(failed)}
            return head | {"output": [streams | {"outcome": outcome}]}
        case "tool_search_call":
            return head | {"execution": "client", "tools": _listed(output)}
    return None


def _listed(text: str) -> list[Any]:
    with suppress(ValueError):
        if isinstance(found := json.loads(text), list):
            return found
    return []


def is_server_call(item: Json) -> bool:
    return bool(item["type"].endswith("_call") or item["type"] == "program")


def blocks_of(item: Json, call_ids: dict[str | None, str]) -> list[Json]:
    """The blocks for an item that the provider made itself.

    `call_ids` has the item id of each earlier call, by its `call_id`.
    """
    kind = item["type"]
    about = {key: item[key] for key in _ABOUT[:-1] if key in item}
    failed = item.get("error") or item.get("status") == "failed"
    result = {"type": "server_tool_result", "status": "error" if failed else "success"}
    if kind.endswith("_output"):
        call_id = call_ids.get(item.get("call_id")) or item.get("call_id") or ""
        return [
            result | {"tool_call_id": call_id, "output": without(item, *_ABOUT), "extras": about}
        ]
    if not is_server_call(item):
        return [item]
    call_id = call_ids[item.get("call_id")] = item.get("id") or item.get("call_id") or kind
    name = item.get("name") or kind.removesuffix("_call")
    args = without(item, *_ABOUT, *_RESULTS)
    blocks = [{"type": "server_tool_call", "id": call_id, "name": name, "args": args}]
    blocks[0]["extras"] = about
    output = {key: item[key] for key in _RESULTS if key in item}
    if output or not ("call_id" in item or kind == "program"):  # or else an item follows with it
        blocks.append(result | {"tool_call_id": call_id, "output": output})
    if kind == "image_generation_call" and output.get("result"):
        form = item.get("output_format") or "png"
        mime_type = f"image/{form}{'+xml' * (form == 'svg')}"
        image = {"type": "image", "id": call_id, "mime_type": mime_type}
        blocks.append(image | {"base64": output.pop("result")})
    return blocks


def add_server_block(block: Json, items: list[Json], calls: dict[str, Json]) -> None:
    """Undo `blocks_of`: add an item to `items`, or fill in one of the earlier `calls`."""
    extras = extras_of(block)
    match block:
        case {"type": "server_tool_call", "id": call_id, "args": dict(args)}:
            items.append(args | extras)
            calls[call_id] = items[-1]
        case {"type": "server_tool_result", "output": dict(output)} if extras:
            items.append(output | extras)
        case {"type": "server_tool_result", "tool_call_id": call_id, "output": dict(output)}:
            calls.get(call_id, {}).update(output)
        case {"type": "image", "id": call_id, "base64": data}:
            calls.get(call_id, {})["result"] = data
        case _:
            items.append(without(block, "created_by"))
