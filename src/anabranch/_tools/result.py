"""From what a tool or a hook returns to the message that answers its call."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from anabranch._protocol.commands import Command, Overwrite, Send
from anabranch._protocol.errors import ToolError
from anabranch._protocol.langchain import is_langchain
from anabranch._protocol.messages import Message, to_message
lazy from anabranch._tools.schema import to_json


class Answer(NamedTuple):
    message: Message
    commands: list[Command[Any]]


def read_result(call: Mapping[str, Any], value: Any, earlier: Iterable[Command[Any]]) -> Answer:
    """A `Command` may carry the result, and is kept beside it, after the `earlier` ones."""
    parts = value if isinstance(value, list | tuple) else [value]
    commands = [part for part in parts if isinstance(part, Command)]
    if commands:
        results = [part for part in parts if not isinstance(part, Command)]
        results += [item for each in commands for item in _results_in(each, call["id"])]
        value = results[0] if results else "Done."
    message = _message(call, value)
    kept = [_for(message, each) if each.graph else each for each in earlier]
    return Answer(message, [*kept, *(_for(message, each) for each in commands)])


def _message(call: Mapping[str, Any], value: Any) -> Message:
    if isinstance(value, Send):  # as JSON, it would be silently ignored
        raise TypeError("A tool cannot return a Send. Return Command(goto=Send(...)).")
    if is_langchain(value) or (_answers(value, call["id"]) and _is_message(value)):
        value = to_message(value)
    fields: dict[str, Any] = {"tool_call_id": call["id"], "name": call["name"], "status": "success"}
    if not isinstance(value, Message):
        return Message("tool", value if isinstance(value, str) else to_json(value), **fields)
    if value.role != "tool":
        return Message("tool", value.content, **fields)
    fields["status"] = value.status or "success"
    if value.tool_call_id == call["id"]:
        return replace(value, name=value.name or call["name"], status=fields["status"])
    # With an id of its own: a message that is returned twice must not replace itself in the chat.
    return Message("tool", value.content, metadata=value.metadata, **fields)


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("role", value.get("type")) == "tool"


def _answers(item: Any, call_id: str | None) -> bool:
    if isinstance(item, Mapping):
        return bool(item.get("tool_call_id") == call_id)
    return getattr(item, "tool_call_id", None) == call_id


def _writes(command: Command[Any]) -> dict[str, list[Any]]:
    update = command.update if isinstance(command.update, Mapping) else {}
    writes = {key: w.value if type(w) is Overwrite else w for key, w in update.items()}
    return {key: write if isinstance(write, list) else [write] for key, write in writes.items()}


def _results_in(command: Command[Any], call_id: str | None) -> list[Any]:
    return [
        item for items in _writes(command).values() for item in items if _answers(item, call_id)
    ]


def _for(message: Message, command: Command[Any]) -> Command[Any]:
    """The command without its copy of the result, which the node adds.

    One for a parent gets the final `message` in that place, as a parent may not share the chat.
    If it does, it knows the message by its id.
    """
    call_id = message.tool_call_id
    for key, items in _writes(command).items():
        if any(_answers(item, call_id) for item in items):
            kept = [item for item in items if command.graph or not _answers(item, call_id)]
            write: Any = [message if _answers(item, call_id) else item for item in kept]
            if type(command.update[key]) is Overwrite:
                write = Overwrite(write)
            return replace(command, update={**command.update, key: write})
    return command


def described(error: BaseException) -> str:
    """What the model reads of an exception."""
    if isinstance(error, BaseExceptionGroup):  # its own text names no cause
        return "\n".join(map(described, error.exceptions))
    return str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
