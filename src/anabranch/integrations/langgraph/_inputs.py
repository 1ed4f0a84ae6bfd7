"""Turns our commands and messages, in an input, into LangGraph's and LangChain's."""

from collections.abc import Mapping
from typing import Any

from langchain_core import messages as theirs
from langgraph import types

from anabranch import Command, InvalidUpdateError, Message, RemoveMessage, Send
from anabranch.integrations.langchain._history import langchain_message

NO_ANSWER = Command[str]().resume


def to_langgraph(input: Any) -> Any:
    if isinstance(input, Command):
        return _command(input)
    if type(input) is dict:
        return {key: _value(value) for key, value in input.items()}
    return _value(input)


def with_originals(input: Mapping[str, Any], output: Any) -> Any:
    """`output` with our own message for each that came back as it went in, so it stays whole."""
    if not isinstance(output, dict):
        return output
    output = output.copy()
    for key, given in input.items():
        if isinstance(given, list) and isinstance(output.get(key), list):
            ours = {item.id: item for item in given if isinstance(item, Message)}
            output[key] = [
                own if (own := ours.get(getattr(item, "id", ""))) and _item(own) == item else item
                for item in output[key]
            ]
    return output


def own_config(config: Any) -> Any:
    """A node's config ties a run to that node's graph, but this run is a root of its own."""
    if not isinstance(config, dict | None):
        raise TypeError(f"config is a dict, not {type(config).__name__}.")
    configurable = (config or {}).get("configurable") or {}
    if not any(key.startswith("__pregel_") for key in configurable):
        return config or {}
    ties = ("__pregel_", "checkpoint_")
    kept = {key: value for key, value in configurable.items() if not key.startswith(ties)}
    return {**(config or {}), "configurable": kept}


def _command(command: Command[Any]) -> types.Command[Any]:
    if command.resume is None:
        raise InvalidUpdateError(
            "LangGraph reads resume=None as no answer. Give it by id: resume={interrupt.id: None}."
        )
    targets = [command.goto] if isinstance(command.goto, str | Send) else command.goto
    return types.Command(
        update=to_langgraph(command.update),
        goto=[
            types.Send(to.node, to_langgraph(to.arg)) if isinstance(to, Send) else to
            for to in targets
        ],
        resume=None if command.resume is NO_ANSWER else command.resume,
    )


def _value(value: Any) -> Any:
    return [_item(item) for item in value] if type(value) is list else _item(value)


def _item(item: Any) -> Any:
    if isinstance(item, RemoveMessage):
        return theirs.RemoveMessage(id=item.id)
    return langchain_message(item) if isinstance(item, Message) else item
