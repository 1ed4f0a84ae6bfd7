"""Serves a LangGraph graph, which stores its threads only through LangGraph's own savers."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from anyio import to_thread
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph, add_messages
from langgraph.pregel import Pregel

from anabranch import InvalidUpdateError, Message, RemoveMessage
from anabranch.integrations.langgraph import LangGraphBridge, from_langgraph
from anabranch.server._graphs import Served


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
        builder = getattr(theirs, "builder", None)
        if isinstance(builder, StateGraph) and theirs.input_channels == START:
            self.input_keys = tuple(builder.schemas[builder.input_schema])

    def without_thread(self) -> Any:
        return self._unstored

    def check_values(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if getattr(self.graph.graph.channels.get(key), "operator", None) is add_messages:
                items = value if isinstance(value, list) else [value]
                raw: Any = [m for m in items if not isinstance(m, Message | RemoveMessage)]
                try:
                    add_messages(raw, [])
                except Exception as error:
                    raise InvalidUpdateError(f"{key!r} has an item that is no message.") from error

    async def delete(self, key: str) -> None:
        await to_thread.run_sync(self.graph.graph.checkpointer.delete_thread, key)


def _keys(channels: str | Sequence[str]) -> tuple[str, ...] | None:
    return None if isinstance(channels, str) else tuple(channels)


def _with_saver(bridge: Any, saver: Any) -> Any:
    changed = copy(bridge)
    changed.graph = bridge.graph.copy({"checkpointer": saver})
    return changed
