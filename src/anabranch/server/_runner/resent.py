"""Takes out of the operator's input what a client made up about the chat.

After a Stop, a client holds half a reply, or a call with no result. Some send those back with
their next message, and some invent a result, so that a provider will accept the chat.
"""

from collections.abc import Mapping
from typing import Any

from anabranch.history import CUT_SHORT
from anabranch.server._formats.stored_messages import (
    answered_call,
    call_ids,
    field_of,
    id_of,
    messages_in,
    role_of,
)


def speaks_for_the_graph(given: Any) -> bool:
    """Whether a new input has a reply or a tool's result."""
    return isinstance(given, Mapping) and any(map(_is_the_graphs, messages_in(given)))


def without_resent(given: Mapping[str, Any], state: Any, stopped: bool) -> dict[str, Any]:
    """`stopped` tells a run that was cancelled or failed from one that paused."""
    messages = messages_in(given)
    # At a pause, a client may answer the calls itself. If it moves on, the engine closes them.
    if state.tasks and (stopped or not _is_the_graphs(messages[-1])):
        return {**given, "messages": [m for m in messages if not _is_the_graphs(m)]}

    stored = {id_of(message): message for message in messages_in(state.values)}
    answered: set[str | None] = set()
    for message in messages_in(state.values):
        answered -= call_ids(message)  # some servers use an id again
        answered.add(answered_call(message))
    kept = []
    for message in messages:
        if id_of(message) and (own := stored.get(id_of(message))):
            if _is_final(own):
                continue
        elif (call_id := answered_call(message)) and call_id in answered:
            continue
        else:
            answered -= call_ids(message)
        kept.append(message)
    return {**given, "messages": kept}


def _is_the_graphs(message: Any) -> bool:
    return role_of(message) in ("ai", "assistant", "AIMessageChunk", "tool")


def _is_final(stored: Any) -> bool:
    """A client's copy of a cut reply may have half a call, and that of an error lacks its text."""
    ending = field_of(stored, "response_metadata") or stored
    cut: bool = field_of(ending, "finish_reason") == CUT_SHORT
    return cut or field_of(stored, "status") == "error"
