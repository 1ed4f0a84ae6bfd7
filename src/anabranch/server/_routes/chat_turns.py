"""Turns a chat client's request, which repeats all that it has, into what is new to the thread.

The stored thread is the truth. The ids of the user's messages tie the two together, as they
are the only ids that both formats keep.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request

from anabranch import Command, Message, RemoveMessage, StateSnapshot
from anabranch.recording import to_json
from anabranch.server._formats.chat_calls import original
from anabranch.server._formats.chat_steps import BREAKPOINT
from anabranch.server._formats.stored_messages import (
    answered_call,
    call_ids,
    field_of,
    id_of,
    messages_in,
)
from anabranch.server._service.service import service_of
from anabranch.server._trust.callers import is_trusted
from anabranch.server._trust.runs import ANSWERED


class Turn(NamedTuple):
    thread_id: str
    messages: Sequence[Message]
    """The whole chat as the client has it, without what subagents said."""
    state: Mapping[str, Any]
    answers: Mapping[str, Any]
    """By the ids of the interrupts."""
    declined: bool = False
    """Whether the client has cancelled every question."""


async def plan(request: Request, turn: Turn, keys: Collection[str] | None) -> tuple[Any, Any]:
    """The graph's input, and the id of the checkpoint to fork from, if any."""
    stored = await _stored(request, turn.thread_id)
    update = _changes(turn.state, stored.values if stored else {}, keys)
    chats = keys is None or "messages" in keys
    fresh = _unseen(turn.messages, stored) if chats else []
    asks = any(message.role == "human" for message in fresh)
    if turn.answers and not (turn.declined and (asks or _drops_a_reply(turn, stored))):
        _check_answers(turn, stored, asks)
        answers = {key: value for key, value in turn.answers.items() if key != BREAKPOINT}
        update = update if is_trusted(request) else {}
        if answers:
            return Command(resume=answers, update=update or None), None
        return (Command(update=update) if update else None), None
    if not chats:
        return update, None
    if stored and not fresh and turn.messages and turn.messages[-1].role == "human":
        base, messages = await _rewind(request, turn, stored)
        return {**update, "messages": messages}, _checkpoint_id(base.config)
    if turn.messages and not fresh and not update:
        raise HTTPException(409, "The request has no new message, state or answer for this thread.")
    return {**update, "messages": [*map(_with_original_ids, fresh)]}, None


async def _stored(request: Request, thread_id: str) -> StateSnapshot | None:
    service = service_of(request)
    if await service.thread(request, thread_id) is None:
        return None
    state = await service.state(request, thread_id)
    return state if state.created_at else None


def _changes(
    state: Mapping[str, Any], stored: Mapping[str, Any], keys: Collection[str] | None
) -> dict[str, Any]:
    """Clients send back the state that they were shown, which a reducer would add again."""
    return {
        key: value
        for key, value in state.items()
        if key != "messages"
        and (keys is None or key in keys)
        and (key not in stored or value != json.loads(to_json(stored[key])))
    }


def _unseen(messages: Sequence[Message], stored: StateSnapshot | None) -> list[Message]:
    if stored is None:
        return list(messages)
    # Only what follows the last reply: the graph may have trimmed older messages on purpose.
    tail = [*takewhile(lambda message: message.role != "ai", reversed(messages))][::-1]
    known = set(_ids(stored))
    waiting: set[str | None] = set()
    for message in messages_in(stored.values):
        if answered := answered_call(message):
            waiting.discard(answered)
        else:
            waiting = call_ids(message)
    return [
        message
        for message in tail
        if message.id not in known
        and (message.tool_call_id is None or original(message.tool_call_id) in waiting)
    ]


def _drops_a_reply(turn: Turn, stored: StateSnapshot | None) -> bool:
    """Whether the client has gone back to a message of its user's, to edit it or to regenerate."""
    if not (stored and turn.messages and turn.messages[-1].role == "human"):
        return False
    later = dropwhile(lambda m: id_of(m) != turn.messages[-1].id, messages_in(stored.values))
    return any("ai" in (field_of(m, "role"), field_of(m, "type")) for m in later)


def _with_original_ids(message: Message) -> Message:
    calls: Any = [{**call, "id": original(call["id"])} for call in message.tool_calls]
    answered = message.tool_call_id and original(message.tool_call_id)
    return replace(message, tool_calls=calls, tool_call_id=answered)


def _check_answers(turn: Turn, stored: StateSnapshot | None, asks: bool) -> None:
    pending = {item.id for item in stored.interrupts} if stored else set()
    if stored and stored.next and not pending:
        pending = {BREAKPOINT}
    if unknown := turn.answers.keys() - pending:
        raise HTTPException(
            409, f"This thread waits for no answer to {min(unknown)!r:.80}. {ANSWERED}"
        )
    if asks:
        raise HTTPException(422, "Send either answers or a new message, not both.")
    if BREAKPOINT in turn.answers and (turn.declined or turn.answers[BREAKPOINT] is False):
        raise HTTPException(422, "To decline a breakpoint, send a new message.")


async def _rewind(
    request: Request, turn: Turn, stored: StateSnapshot
) -> tuple[StateSnapshot, list[Any]]:
    """For a message that is sent again, edited or not: the thread as it was before it."""
    service, message, base = service_of(request), turn.messages[-1], stored
    if message.id in _ids(base):
        joined = await service.find_message(request, turn.thread_id, message.id)
        base = await service.state(request, turn.thread_id, joined) if joined else base
    while message.id in (ids := _ids(base)):
        if base.parent_config is None:  # it came with the thread's first input
            return base, [message, *map(RemoveMessage, ids[ids.index(message.id) + 1 :])]
        base = await service.state(request, turn.thread_id, _checkpoint_id(base.parent_config))
    # One input may have brought several messages, and those before this one still belong.
    earlier = takewhile(lambda other: other.role == "human", reversed(turn.messages))
    known = set(ids)
    together = [other for other in earlier if other.id not in known][::-1]
    return base, together if ids else [*map(_with_original_ids, turn.messages)]


def _ids(state: StateSnapshot) -> list[str]:
    return [*filter(None, map(id_of, messages_in(state.values)))]


def _checkpoint_id(config: Any) -> Any:
    return config["configurable"]["checkpoint_id"]
