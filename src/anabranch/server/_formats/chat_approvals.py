"""The questions of LangChain's `HumanInTheLoopMiddleware`, as a chat client's yes or no.

The middleware asks about one call, or about several at once, and wants a decision for each.
LangGraph stores an answer before the middleware reads it, so one that it cannot read would fail
the question for good. Each call of several has an approval of its own, whose id is `QUESTION#N`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from anabranch.server._errors import Invalid

_NEEDS = {"edit": "edited_action", "respond": "message"}


def actions_in(value: Any) -> list[Mapping[str, Any]]:
    """The `name` and `args` of each call, if this question is the kind that can have several."""
    if not isinstance(value, Mapping):
        return []
    lists: list[Any] = [value.get("action_requests"), value.get("review_configs")]
    fits = all(
        isinstance(items, list) and all(isinstance(item, Mapping) for item in items)
        for items in lists
    )
    return lists[0] if fits and len(lists[0]) == len(lists[1]) else []


def approval_ids(question_id: str, count: int) -> list[str]:
    return [question_id] if count == 1 else [f"{question_id}#{n}" for n in range(count)]


def as_decisions(answers: Mapping[str, Any], pending: Sequence[Any]) -> dict[str, Any]:
    """`answers`, with those to the middleware's questions in the form that it reads."""
    answers = dict(answers)
    for question in pending:
        key, value = question.id, question.value
        if count := len(actions_in(value)):
            verdicts: Any = [answers.pop(id) for id in approval_ids(key, count) if id in answers]
            if key in answers or (verdicts and count == 1):
                whole = answers.get(key) if count > 1 else verdicts[0]
                verdicts = whole.get("decisions") if isinstance(whole, dict) else [whole] * count
            elif not verdicts:
                continue
            answers[key] = {"decisions": _checked(verdicts, value["review_configs"])}
        elif key in answers and isinstance(value, Mapping) and value.get("type") == "tool_approval":
            answers[key] = _decision(answers[key])
    return answers


def _decision(verdict: Any) -> Any:
    if verdict is None or isinstance(verdict, bool):
        return {"type": "approve" if verdict else "reject"}
    return verdict


def _checked(verdicts: Any, reviews: Sequence[Mapping[str, Any]]) -> list[Any]:
    if not isinstance(verdicts, list) or len(verdicts) != len(reviews):
        raise Invalid(f"This question needs {len(reviews)} decisions at once, one for each call.")
    decisions = [*map(_decision, verdicts)]
    for decision, review in zip(decisions, reviews, strict=True):
        allowed = review.get("allowed_decisions", ())
        if not isinstance(decision, dict) or decision.get("type") not in allowed:
            raise Invalid(f"Decide by one of: {', '.join(allowed)}. Or send a new message.")
        if (field := _NEEDS.get(decision["type"], "type")) not in decision:
            raise Invalid(f"A decision to {decision['type']} needs `{field}`.")
    return decisions
