"""Tool calls and their results in a chat, and what a model is told of a call that has none."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from anabranch._protocol.endings import FLAWS, flaw_of_ending
from anabranch._protocol.messages import Message, to_message

NEVER_RAN: Final = "This call never ran: the conversation moved on before it could."
"""The result of a call that is known to have had no effect."""

IN_DOUBT: Final = "This call was stopped before it finished, and may have taken effect."
"""The result of a call that had started, or of which that is not known."""

NO_RESULT: Final = "This call has no result. It may have taken effect, or never have started."
"""What a request says of a call that its history leaves unanswered."""

TIMED_OUT: Final = "This call timed out, and may have taken effect."
"""The result of a call that passed its tool's `timeout`."""

_OBJECTION = "This call never ran, because the reply that made it {}."

FIXED_RESULTS: Final = frozenset(
    {NEVER_RAN, IN_DOUBT, NO_RESULT, TIMED_OUT, *map(_OBJECTION.format, FLAWS.values())}
)
"""Every fixed text of an error result. None holds an exception, so anyone may read them."""


@dataclass(slots=True)
class Exchange:
    """One tool call of a chat, with the reply that made it and its result."""

    reply: Any
    """The message that made the call."""
    call: Mapping[str, Any]
    """The `ToolCall` or `InvalidToolCall`."""
    result: Any = None
    """The tool message that answers it, or None."""

    @property
    def flaw(self) -> str | None:
        """Why the call may not run, in words for the model. None if it may."""
        if not isinstance(self.call["args"], Mapping):
            return self.call.get("error") or "The arguments are not a JSON object."
        reasons = ("finish_reason", "normalized_finish_reason")
        return objection(*(getattr(self.reply, reason, None) for reason in reasons))

    def error(self, text: str) -> Message:
        """Make an error result for this call, which the model reads as `text`."""
        call = self.call
        return Message("tool", text, name=call["name"], tool_call_id=call["id"], status="error")


def pair_calls(messages: Iterable[Any]) -> list[Exchange]:
    """List every call of a chat, valid or not, in order, each with its result.

    It reads LangChain's messages too. Some servers use an id again, so a result answers the latest
    reply that has its id. A result is left out if that call is answered already, or if there is
    none.
    """
    exchanges: list[Exchange] = []
    waiting: dict[str, list[Exchange]] = {}
    for message in messages:
        if call_id := getattr(message, "tool_call_id", None):
            if same_id := waiting.get(call_id):
                same_id.pop(0).result = message
            continue
        calls = (*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ()))
        made: dict[str, list[Exchange]] = {}
        for call in calls:
            exchanges.append(Exchange(message, call))
            made.setdefault(call["id"], []).append(exchanges[-1])
        waiting.update(made)
    return exchanges


def last_reply_at(chat: Sequence[Any]) -> int:
    """The position of the latest reply, or the chat's length if it has none."""
    replies = (at for at in reversed(range(len(chat))) if to_message(chat[at]).role == "ai")
    return next(replies, len(chat))


def open_calls(chat: Iterable[Any]) -> list[Exchange]:
    """The calls that have no result."""
    return [each for each in pair_calls(map(to_message, chat)) if each.result is None]


def objection(finish_reason: str | None, normalized: str | None) -> str | None:
    """Why no call may run from a reply that ended so, in words for the model. None if they may."""
    flaw = flaw_of_ending(finish_reason, normalized)
    return flaw and _OBJECTION.format(flaw)
