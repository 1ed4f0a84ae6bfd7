"""Tries an input on a copy of a LangGraph graph's state, before LangGraph stores it."""

from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from typing import Any

from langgraph.channels import BinaryOperatorAggregate
from langgraph.graph import START, StateGraph
from pydantic import BaseModel, ValidationError

from anabranch import Command, InvalidUpdateError, Message, RemoveMessage
from anabranch.integrations.langgraph._inputs import NO_ANSWER


def input_keys(graph: Any) -> tuple[str, ...] | None:
    if (builder := _builder(graph)) is None:
        return None if isinstance(graph.input_channels, str) else tuple(graph.input_channels)
    keys = tuple(builder.schemas[builder.input_schema])
    return None if keys == ("__root__",) else keys  # the state is one value, with no keys


async def check_input(graph: Any, input: Any, load: Callable[[], Awaitable[Any]] | None) -> None:
    """`load` gives the state that the input would be applied to, if there is one."""
    values = input.update if isinstance(input, Command) else input
    if values and isinstance(values, Mapping):
        state = dict((await load()).values) if load else None
        if (key := _misfit(graph, values, state)) is not None:
            raise InvalidUpdateError(f"The value of {key!r} does not fit the graph's state.")
    answers = input.resume if isinstance(input, Command) else NO_ANSWER
    if answers is not NO_ANSWER and not _can_store(graph, answers):
        raise InvalidUpdateError("The graph's checkpointer cannot store this answer.")


def _misfit(graph: Any, values: Mapping[str, Any], state: dict[str, Any] | None) -> str | None:
    merged = state or {}
    for key, value in values.items():
        channel = graph.channels.get(key)
        if _is_overwrite(value):
            return key
        try:
            reduces = isinstance(channel, BinaryOperatorAggregate)
            merged[key] = _reduced(channel, merged, key, value) if reduces else value
        except Exception:
            return key
        if state is not None and not _can_store(graph, [value, merged[key]]):
            return key
    schema = getattr(_builder(graph), "state_schema", None)
    try:
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema(**merged)
    except ValidationError as error:
        keys = (str(item["loc"][0]) for item in error.errors() if item["loc"])
        return next((key for key in keys if key in values), None)
    return None


def _builder(graph: Any) -> Any:
    builder = getattr(graph, "builder", None)
    return builder if isinstance(builder, StateGraph) and graph.input_channels == START else None


def _can_store(graph: Any, value: Any) -> bool:
    try:
        if serde := getattr(graph.checkpointer, "serde", None):
            serde.dumps_typed(value)
    except TypeError, ValueError:  # as for a number of over 64 bits
        return False
    return True


def _is_overwrite(value: Any) -> bool:
    """LangGraph's way around a reducer, by which a client could store anything."""
    return isinstance(value, dict) and "__overwrite__" in (*value, value.get("type"))


def _reduced(channel: Any, state: Mapping[str, Any], key: str, value: Any) -> Any:
    if isinstance(value, list):  # ours are sound, and the bridge converts them later
        value = [item for item in value if not isinstance(item, Message | RemoveMessage)]
    trial = channel.from_checkpoint(state[key]) if key in state else deepcopy(channel)
    trial.update([deepcopy(value)])
    return trial.get()
