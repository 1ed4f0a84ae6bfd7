"""Keeps a message that a node writes to a private key out of the stream.

LangGraph streams each message in a node's result, once, and does not say which key it is for.
So in a graph with private keys, such a message waits until an update has it in a public one.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from langchain_core.messages import AIMessage
from langgraph.types import Overwrite

from anabranch.integrations.langgraph._replies import is_from_model
from anabranch.integrations.langgraph._watcher import Namespace

type _Part = tuple[AIMessage, Mapping[str, Any]]


class Withheld:
    """One per run."""

    def __init__(self, graph: Any, output_keys: Collection[str] | None) -> None:
        self._graph = graph
        self._roots = _private_keys(graph, output_keys)
        self._parts: dict[str | None, _Part] = {}

    def keeps(self, namespace: Namespace, message: Any, metadata: Mapping[str, Any]) -> bool:
        """Whether this `messages` part has to wait. A model's own stream never does."""
        if is_from_model(metadata) or not isinstance(message, AIMessage):
            return False
        if waits := bool(self._private_in(namespace)):
            self._parts[message.id] = message, metadata
        return waits

    def released_by(self, namespace: Namespace, updates: Mapping[str, Any]) -> Iterator[_Part]:
        if not self._parts:
            return
        private = self._private_in(namespace)
        for node, update in updates.items():
            for writes in update if isinstance(update, list) else [update]:
                for key in writes if isinstance(writes, dict) else ():
                    for message in () if key in private else _replies_in(writes[key]):
                        if part := self._parts.pop(message.id, None):
                            yield message, {**part[1], "langgraph_node": node}

    def _private_in(self, namespace: Namespace) -> set[str]:
        graph, private = self._graph, self._roots
        for segment in namespace:
            if segment.isdigit():  # counts the calls from one task
                continue
            node = graph.nodes.get(segment.partition(":")[0])
            if node is None or not node.subgraphs:
                return set()
            graph = node.subgraphs[0]
            shared = private if node.bound is graph else set()  # a node has its parent's keys
            private = shared | _private_keys(graph, getattr(graph, "output_channels", None))
        return private


def _private_keys(graph: Any, output_keys: Collection[str] | None) -> set[str]:
    if output_keys is None or isinstance(output_keys, str):
        return set()
    return set(graph.stream_channels_list).difference(output_keys)


def _replies_in(value: Any) -> list[AIMessage]:
    value = value.value if isinstance(value, Overwrite) else value
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, AIMessage)]
