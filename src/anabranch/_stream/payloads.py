"""What the payloads of a source must look like. Past this point, the code takes them on trust.

Only the protocol's own fields are checked. States, custom items, and the inputs and outputs of
tools and tasks are the user's, and may be anything.
"""

import reprlib
from collections.abc import Mapping
from typing import Any, get_args

from anabranch._protocol.errors import SourceError
from anabranch._protocol.events import Status

type Fields = Mapping[str, Any]
"""The types that each field may have. One that may be None may also be left out."""

TEXT = str | None
_SEQUENCE: Any = list | tuple | None
_STATUSES = get_args(Status)

_TOOL_EVENT: Fields = {
    "event": str,
    "tool_call_id": str,
    **dict.fromkeys(("run_id", "task_id", "tool_name", "code"), TEXT),
}
_TOOL_EVENT_NEEDS = {
    "tool-started": "tool_name",
    "tool-output-delta": "delta",
    "tool-finished": "output",
    "tool-error": "message",
}
_TASK: Fields = {"id": str, "name": str, "interrupts": _SEQUENCE}
_LIFECYCLE: Fields = {"event": str, "graph_name": TEXT, "agent_name": TEXT, "cause": dict | None}


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to print thousands of digits."""
        return repr(x) if x.bit_length() < 128 else f"<an integer of {x.bit_length()} bits>"


_brief = _Brief()
_brief.maxlevel, _brief.maxdict = 3, 6


def refusal(problem: str, culprit: Any) -> SourceError:
    """The culprit is quoted in short, however large or deep it is."""
    return SourceError(f"{problem}: {_brief.repr(culprit):.200}.")


def check_fields(what: str, record: Any, fields: Fields) -> None:
    if type(record) is not dict and not isinstance(record, Mapping):  # the second test is slow
        needed = [repr(name) for name, kinds in fields.items() if not isinstance(None, kinds)]
        raise refusal(f"{what} must be a dict with {' and '.join(needed) or 'its fields'}", record)
    for name, kinds in fields.items():
        if not isinstance(record.get(name), kinds):
            if name not in record:
                raise refusal(f"{what} has no {name!r}", record)
            raise refusal(f"{what} has the wrong type of {name!r}", record[name])


def check_error(what: str, record: Mapping[str, Any], name: str) -> None:
    """An error is text, an exception, or a dict of texts, as an exception is in JSON."""
    if (error := record.get(name)) is None:
        return
    parts = [*error, *error.values()] if isinstance(error, Mapping) else [error]
    if not all(isinstance(part, str | BaseException | None) for part in parts):
        raise refusal(f"{what}'s {name!r} must be text or an exception", error)


def check_interrupts(interrupts: Any) -> tuple[Any, ...]:
    if not isinstance(interrupts, _SEQUENCE):
        raise refusal("A stream part's 'interrupts' must be a list", interrupts)
    for interrupt in interrupts or ():
        if not isinstance(getattr(interrupt, "id", ""), str):
            raise refusal("An interrupt's id must be text", interrupt.id)
    return tuple(interrupts or ())


def check_tool_event(data: Any) -> None:
    what = "A tools event"
    check_fields(what, data, _TOOL_EVENT)
    check_error(what, data, "message")
    if (needed := _TOOL_EVENT_NEEDS.get(data["event"])) and needed not in data:
        raise refusal(f"{what} has no {needed!r}", data)


def check_task(data: Any) -> None:
    check_fields("A tasks event", data, _TASK)
    check_error("A tasks event", data, "error")
    for interrupt in data.get("interrupts") or ():
        if not isinstance(interrupt, Mapping) or "value" not in interrupt:
            raise refusal("A task's interrupt must be a dict with a 'value'", interrupt)


def check_lifecycle(data: Any) -> None:
    what = "A lifecycle part"
    check_fields(what, data, _LIFECYCLE)
    if cause := data.get("cause"):
        check_fields(f"{what}'s 'cause'", cause, {"tool_call_id": TEXT})
    check_error(what, data, "error")
    if data["event"] not in _STATUSES:
        raise refusal(f"{what} needs a status as its 'event'", data["event"])
