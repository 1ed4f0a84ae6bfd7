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
from anabranch.server._formats.chat_approvals import as_decisions
from anabranch.server._formats.chat_calls import original
from anabranch.server._formats.chat_steps import BREAKPOINT
from anabranch.server._formats.stored_messages import (
    answered_call,
    call_ids,
    id_of,
    messages_in,
    role_of,
)
from anabranch.server._http.old_turns import was_shortened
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
    echoes: bool = False
    """Whether `state` is a copy of what the client was last shown, which may be stale."""
    input: Mapping[str, Any] = frozendict()
    """To be written as it is, unlike `state`."""
    offered: Mapping[str, Any] = frozendict()
    """For those of the graph's input keys that have these names. It is no reason for a run."""
    may_go_back: bool = True
    """False if the format says that the last message is a new one."""


class NothingNew(HTTPException):
    """The request only repeats the thread, whose `state` this has."""

    def __init__(self, state: StateSnapshot) -> None:
        super().__init__(409, "The request has no new message, state or answer for this thread.")
        self.state = state


async def plan(request: Request, turn: Turn, keys: Collection[str] | None) -> tuple[Any, Any]:
    """The graph's input, and the id of the checkpoint to fork from, if any."""
    service, stored = service_of(request), await _stored(request, turn.thread_id)
    if stored is None and was_shortened(request):
        raise HTTPException(413, "This chat is too long for a new thread to take.")
    values = stored.values if stored else {}
    update = _changes(turn.state, values, keys)
    if turn.echoes:  # stale or edited, a whole value must not be added to what it was made from
        reduced = values.keys() & service.reduced_keys(request.path_params["graph"])
        update = {k: v for k, v in update.items() if k not in reduced and k not in turn.offered}
    update |= turn.input
    chats = keys is None or "messages" in keys
    fresh = _unseen(turn.messages, stored) if chats else []
    asks = any(message.role == "human" for message in fresh)
    if turn.answers and not (turn.declined and (asks or _drops_a_reply(turn, stored))):
        turn = turn._replace(
            answers=as_decisions(turn.answers, stored.interrupts if stored else ())
        )
        _check_answers(turn, stored, asks)
        answers = {key: value for key, value in turn.answers.items() if key != BREAKPOINT}
        update = update if is_trusted(request) else {}
        if answers:
            return Command(resume=answers, update=update or None), None
        return (Command(update=update) if update else None), None
    given = {key: value for key, value in turn.offered.items() if key in (keys or ())} | update
    if not chats:
        return given, None
    if stored and turn.messages and turn.messages[-1].role == "human":
        holder = await _before_a_summary(request, turn, stored) if fresh else stored
        if holder is not None:
            base, messages = await _rewind(request, turn, holder)
            return {**given, "messages": messages}, _checkpoint_id(base.config)
    # A page that has just loaded has no chat yet, and only its initial state.
    has_loaded = turn.echoes and not (turn.messages or turn.input) and messages_in(values)
    if stored and not fresh and (has_loaded or not update):
        raise NothingNew(stored)
    return {**given, "messages": [*map(_with_original_ids, fresh)]}, None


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
    return any(role_of(m) == "ai" for m in later)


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


async def _before_a_summary(
    request: Request, turn: Turn, state: StateSnapshot
) -> StateSnapshot | None:
    """An earlier state with the client's last message, if the graph has since taken that out."""
    asked, own = _users_ids(state), {message.id for message in turn.messages}
    if not turn.may_go_back or (asked and asked[-1] in own):
        return None
    # Whatever was taken out came before the oldest message that is left.
    while ids := _users_ids(state) or _ids(state):
        parent = (await _where_it_joined(request, turn, ids[0], state)).parent_config
        if parent is None:
            break
        state = await service_of(request).state(request, turn.thread_id, _checkpoint_id(parent))
        if turn.messages[-1].id in _users_ids(state):
            return state
    return None


async def _where_it_joined(
    request: Request, turn: Turn, message_id: str, state: StateSnapshot
) -> StateSnapshot:
    service, at = service_of(request), _checkpoint_id(state.config)
    joined = await service.find_message(request, turn.thread_id, message_id, at)
    return await service.state(request, turn.thread_id, joined) if joined else state


async def _rewind(
    request: Request, turn: Turn, stored: StateSnapshot
) -> tuple[StateSnapshot, list[Any]]:
    """For a message that is sent again, edited or not: the thread as it was before it."""
    service, message, base = service_of(request), turn.messages[-1], stored
    if message.id in _ids(base):
        base = await _where_it_joined(request, turn, message.id, base)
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


def _users_ids(state: StateSnapshot) -> list[str]:
    asked = (m for m in messages_in(state.values) if role_of(m) in ("human", "user"))
    return [*filter(None, map(id_of, asked))]


def _checkpoint_id(config: Any) -> Any:
    return config["configurable"]["checkpoint_id"]
