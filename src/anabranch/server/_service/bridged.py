"""Serves a LangGraph graph, which stores its threads only through LangGraph's own savers."""

from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from typing import Any

from anyio import to_thread
from langgraph.channels import BinaryOperatorAggregate
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.pregel import Pregel
from pydantic import BaseModel, ValidationError

from anabranch import Message, RemoveMessage
from anabranch.integrations.langgraph import LangGraphBridge, from_langgraph
from anabranch.server._service.graphs import Served


class Bridged(Served):
    stores = True

    @staticmethod
    def takes(graph: object) -> bool:
        return isinstance(graph, LangGraphBridge | Pregel)

    def __init__(self, name: str, graph: Any, transformers: Sequence[Any], lasting: bool) -> None:
        bridge = from_langgraph(graph) if isinstance(graph, Pregel) else graph
        theirs = bridge.graph
        if not isinstance(theirs.checkpointer, BaseCheckpointSaver):
            if lasting:
                raise ValueError(
                    f"{name!r} is a LangGraph graph, which cannot store its threads in an "
                    "anabranch saver. Compile it with one of LangGraph's checkpointers."
                )
            bridge = _with_saver(bridge, InMemorySaver())
        super().__init__(bridge, transformers)
        self._unstored = _with_saver(bridge, None)
        self.config = theirs.config or {}
        self.output_keys = _keys(theirs.output_channels)
        self.input_keys = _keys(theirs.input_channels)
        self._model: type[BaseModel] | None = None
        builder = getattr(theirs, "builder", None)
        if isinstance(builder, StateGraph) and theirs.input_channels == START:
            self.input_keys = tuple(builder.schemas[builder.input_schema])
            if isinstance(schema := builder.state_schema, type) and issubclass(schema, BaseModel):
                self._model = schema

    def without_thread(self) -> Any:
        return self._unstored

    async def misfit(self, values: Mapping[str, Any], config: Any) -> str | None:
        # LangGraph stores an input before it applies it. A bad one leaves the thread unreadable.
        merged = {} if config is None else dict((await self.state(config)).values)
        for key, value in values.items():
            channel = self.graph.graph.channels.get(key)
            if _is_overwrite(value):
                return key
            try:
                reduces = isinstance(channel, BinaryOperatorAggregate)
                merged[key] = _reduced(channel, merged, key, value) if reduces else value
            except Exception:
                return key
            if config is not None and not self.can_store([value, merged[key]]):
                return key
        return self._invalid(merged, values)

    def can_store(self, value: Any) -> bool:
        try:
            self.graph.graph.checkpointer.serde.dumps_typed(value)
        except TypeError, ValueError:  # as for a number of over 64 bits
            return False
        return True

    def _invalid(self, merged: dict[str, Any], given: Mapping[str, Any]) -> str | None:
        if self._model is None:
            return None
        try:
            self._model(**merged)
        except ValidationError as error:
            keys = (str(item["loc"][0]) for item in error.errors() if item["loc"])
            return next((key for key in keys if key in given), None)
        return None

    async def delete(self, key: str) -> None:
        await to_thread.run_sync(self.graph.graph.checkpointer.delete_thread, key)


def _is_overwrite(value: Any) -> bool:
    """LangGraph's way around a reducer, by which a client could store anything."""
    return isinstance(value, dict) and "__overwrite__" in (*value, value.get("type"))


def _reduced(channel: Any, state: Mapping[str, Any], key: str, value: Any) -> Any:
    if isinstance(value, list):  # ours are sound, and the bridge converts them later
        value = [item for item in value if not isinstance(item, Message | RemoveMessage)]
    trial = channel.from_checkpoint(state[key]) if key in state else deepcopy(channel)
    trial.update([deepcopy(value)])
    return trial.get()


def _keys(channels: str | Sequence[str]) -> tuple[str, ...] | None:
    return None if isinstance(channels, str) else tuple(channels)


def _with_saver(bridge: Any, saver: Any) -> Any:
    changed = copy(bridge)
    changed.graph = bridge.graph.copy({"checkpointer": saver})
    return changed
