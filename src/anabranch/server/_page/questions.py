"""What a thread waits for, under ids that an answer must repeat.

An interrupt's own id is not enough: LangGraph gives the same one to all of a task's questions,
and a breakpoint has none.
"""

from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from anabranch import Command, StateSnapshot
from anabranch.recording import to_json
from anabranch.server._errors import Conflict
from anabranch.server._formats.chat_approvals import actions_in, as_decisions
from anabranch.server._trust.runs import ANSWERED


def questions_of(state: StateSnapshot) -> list[dict[str, Any]]:
    """An `approval` is `HumanInTheLoopMiddleware`'s. A `halt` is a step that is yet to finish."""
    if state.next and not state.interrupts:
        return [{"id": _id(state, state.next), "kind": "halt", "value": state.next}]
    return [
        {
            "id": _id(state, [item.id, item.value]),
            "kind": "approval" if actions_in(item.value) else "question",
            "value": item.value,
        }
        for item in state.interrupts
    ]


def answering(state: StateSnapshot, answers: Mapping[str, Any]) -> Command[Any] | None:
    """The input that gives these answers, which are by the ids from `questions_of`."""
    ids = [question["id"] for question in questions_of(state)]
    if not answers or answers.keys() - ids:
        raise Conflict(ANSWERED)
    if not state.interrupts:
        return None
    asked = zip(ids, state.interrupts, strict=True)
    own = {item.id: answers[id] for id, item in asked if id in answers}
    return Command(resume=as_decisions(own, state.interrupts))


def _id(state: StateSnapshot, question: Any) -> str:
    named = to_json([state.config, question]).encode(errors="replace")
    return blake2b(named, digest_size=16).hexdigest()
