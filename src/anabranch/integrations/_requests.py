"""What every request builder does first: make a history fit to send, and describe the tools.

All of it depends only on a message and those before it, so the requests of one chat begin with
the same bytes, and a provider's prompt cache holds.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from math import isfinite
from typing import Any, Literal
lazy from hashlib import sha256

from anabranch import Message, add_messages
from anabranch.history import NO_RESULT, Exchange, pair_calls
from anabranch.integrations._paragraphs import as_written
lazy from anabranch import Tool, ToolNode

type Tools = Iterable[Any] | ToolNode
type Json = dict[str, Any]

type Api = Literal["chat", "responses", "anthropic", "langchain"]
"""What a relay puts in a reply's `metadata["api"]`."""

BLANK = "(empty)"
"""Stands for a turn that must be there and has no text, which some APIs refuse."""

_TITLES = {
    "chat": "the Chat Completions API",
    "responses": "the Responses API",
    "anthropic": "Anthropic's Messages API",
    "langchain": "a LangChain model",
}
_CALLS = ("tool_call", "invalid_tool_call")
_LEGAL_ID = {
    "chat": re.compile(r".{1,40}").fullmatch,
    "responses": re.compile(r".{1,64}").fullmatch,
    "anthropic": re.compile(r"[\w-]+", re.ASCII).fullmatch,
    "langchain": re.compile(r"[\w-]{1,40}", re.ASCII).fullmatch,  # any provider may be behind it
}
_NOT_IN_NAME = re.compile(r"[^\w-]", re.ASCII)


def history(
    messages: Any, api: Api, convert: Callable[[Json], object] | None = None
) -> list[Message]:
    """The turns to send to `api`. A builder has only to give their blocks its own form.

    - Each call is a `tool_call` with a legal name and a legal id that no other has, and has one
      result, right after its reply. A result whose call is gone is left out.
    - A reply from another API has only its text and calls, without `id`, `annotations` or `extras`.
      One that names no API has all its blocks, for the builder to know by their fields.
    - A blank reply or system message is left out, and a user's says `BLANK`.
    - JSON can carry every value.
    - A file that `convert` refuses is a note that says so, or else it would end its chat for good.
      Only in a user's message that comes last, which they can still change, is it left to raise.
    """
    given = add_messages([], messages)
    exchanges: dict[str, list[Exchange]] = {}
    for exchange in pair_calls(filter(_calls_or_answers, given)):
        exchanges.setdefault(exchange.reply.id, []).append(exchange)
    turns: list[Message] = []
    used_ids: set[str] = set()
    for message in given:
        if message.role == "ai":
            turns += _reply(message, exchanges.get(message.id, ()), api, used_ids)
        elif message.role != "tool":
            if _says_something(blocks := _content(message)):
                turns.append(_with(message, blocks))
            elif message.role == "human":
                turns.append(_with(message, [{"type": "text", "text": BLANK}]))
    for at, turn in enumerate(turns):
        is_new = turn.role == "human" and at == len(turns) - 1
        may_have_files = turn.role in ("human", "tool") and not is_new
        if convert and may_have_files and any(block["type"] != "text" for block in turn.blocks):
            turns[at] = _with(
                turn, [_or_note(block, convert) for block in turn.blocks], turn.tool_call_id
            )
    return turns


def _or_note(block: Json, convert: Callable[[Json], object]) -> Json:
    try:
        convert(block)
    except ValueError as refusal:
        return {"type": "text", "text": f"[A file was left out. {refusal}]"}
    return block


def _calls_or_answers(message: Message) -> bool:
    if message.role == "tool":
        if not message.tool_call_id:
            raise ValueError(f"A tool message needs a tool_call_id: {message!r:.80}")
        return True
    for block in message.blocks if message.role == "ai" else ():
        if block.get("type") in _CALLS:
            return True
    return False


def _reply(
    reply: Message, exchanges: Iterable[Exchange], api: Api, used_ids: set[str]
) -> list[Message]:
    """A reply, then its calls' results."""
    origin = reply.metadata.get("api")
    is_foreign = origin is not None and origin != api
    answers: dict[int, list[Exchange]] = {}  # one dict can stand in a reply twice
    for exchange in exchanges:
        answers.setdefault(id(exchange.call), []).append(exchange)
    blocks: list[Json] = []
    results: list[Message] = []
    for block in reply.blocks:
        kind = block.get("type")
        if kind in _CALLS:
            call_id = _call_id(block["id"], origin == api, api, used_ids)
            blocks.append(_carried(_call(block, call_id, is_foreign)))
            exchange = answers[id(block)].pop(0)
            result = exchange.result or exchange.error(block.get("error") or NO_RESULT)
            results.append(_with(result, _content(result), call_id))
        elif not is_foreign:
            blocks.append(_typed(as_written(block) if kind == "text" else block))
        elif kind == "text":
            blocks.append(_typed({"type": "text", "text": block["text"]}))
    return [_with(reply, blocks), *results] if _says_something(blocks) else []


def _call_id(given: Any, is_own: bool, api: Api, used: set[str]) -> str:
    """An API's own ids stay, whatever they look like: some servers read meaning into them."""
    call_id: str = _carried(str(given))
    fits = bool(call_id) and (is_own or _LEGAL_ID[api](call_id))
    while not fits or call_id in used:
        call_id, fits = sha256(f"{len(used)} {call_id}".encode()).hexdigest()[:9], True
    used.add(call_id)
    return call_id


def _call(block: Json, call_id: str, is_foreign: bool) -> Json:
    """Servers parse past arguments, so broken ones go back inside an object."""
    args = block.get("args")
    if not isinstance(args, Mapping):
        args = as_object(str(args or ""))
    call = {"type": "tool_call", "id": call_id, "name": legal_name(block.get("name")), "args": args}
    return call if is_foreign else {k: v for k, v in block.items() if k != "error"} | call


def legal_name(name: str | None) -> str:
    """A name that every API takes, for a call or for who speaks. A model can make up any."""
    return _NOT_IN_NAME.sub("_", name or "unnamed")[:64]


def _content(message: Message) -> list[Json]:
    """The blocks of a message that is no reply."""
    return [_typed(b) for b in message.blocks if b.get("type") not in (*_CALLS, "reasoning")]


def _typed(block: Json) -> Json:
    """A tool may return a list of any dicts. One that is no block is sent as its JSON."""
    kind = block.get("type")
    if kind == "text" and len(block) == 2 and block["text"].isascii():
        return block
    carried: Json = _carried(block)
    if isinstance(kind, str):
        return carried
    return {"type": "text", "text": json.dumps(carried, ensure_ascii=False)}


def _carried(value: Any) -> Any:
    """`value` as JSON in UTF-8 can carry it: no half of a surrogate pair, no NaN, no object."""
    if isinstance(value, str):
        if value.isascii():
            return value
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, (dict, Mapping)):
        carried = {}
        for key, part in value.items():  # most of a history is ASCII, which needs no call
            name = key if type(key) is str and key.isascii() else _carried(str(key))
            carried[name] = part if type(part) is str and part.isascii() else _carried(part)
        return carried
    if isinstance(value, (list, tuple)):
        return [_carried(part) for part in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and isfinite(value)):
        return value
    return _carried(str(value))


def _says_something(blocks: list[Json]) -> bool:
    """No API takes reasoning that led to nothing."""
    for block in blocks:
        if block["text"].strip() if block["type"] == "text" else block["type"] != "reasoning":
            return True
    return False


def _with(message: Message, blocks: list[Json], call_id: str | None = None) -> Message:
    if blocks == message.blocks and call_id == message.tool_call_id:
        return message
    return Message(
        message.role,
        blocks=blocks,
        id=message.id,
        name=message.name,
        tool_call_id=call_id,
        status=message.status,
        usage=message.usage,
        finish_reason=message.finish_reason,
        normalized_finish_reason=message.normalized_finish_reason,
        metadata=message.metadata,
    )


def as_object(text: str) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(args := json.loads(text or "{}"), dict):
            json.dumps(args, allow_nan=False)  # Python reads NaN, which no request can carry
            return args
    return {"invalid_json": text}


def marked_result(message: Message) -> str | list[Json]:
    """A tool's result, for a format that has no flag for failure."""
    if message.status != "error" or message.text.startswith("Error"):
        return message.content
    if isinstance(message.content, str):
        return f"Error: {message.text}"
    return [{"type": "text", "text": "Error: "}, *message.content]


def describe(tools: Tools, schema_key: str) -> list[Json]:
    given = list(getattr(tools, "tools", tools))  # type: ignore[arg-type]
    return [
        {"name": tool.name, schema_key: tool.parameters}
        | ({"description": tool.description} if tool.description else {})
        for tool in map(Tool.of, given)
    ]


def cannot_send(what: object, api: Api, advice: str) -> ValueError:
    """The error for a part of a history that `api` has no form for."""
    return ValueError(f"Cannot send {what} to {_TITLES[api]}. {advice}")


def without(fields: Mapping[str, Any], *names: str) -> Json:
    """`fields` less those of these names, and less those that are None."""
    return {key: value for key, value in fields.items() if value is not None and key not in names}


def without_empty(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}
