"""Decides which of the replies that nodes return whole are streamed, and when.

LangGraph streams each message object in a node's result, once, and does not say which key it is
for. So in a graph with private keys, such a message waits until an update has it in a public one.

It does not stream a reply given as a pair or a dict. That one is taken from the update too, where
it has its id.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, convert_to_messages
from langgraph.types import Overwrite

from anabranch.integrations.langgraph._replies import is_from_model
from anabranch.integrations.langgraph._watcher import Namespace

type _Part = tuple[AIMessage, Mapping[str, Any]]


class Returned:
    """One per run."""

    def __init__(self, graph: Any, output_keys: Collection[str] | None) -> None:
        self._graph = graph
        self._roots = _private_keys(graph, output_keys)
        self._waiting: dict[str | None, Mapping[str, Any]] = {}
        """The metadata of each message that was held back."""
        self._known: set[str | None] = set()
        """The ids of the replies that have been streamed, or that a graph began with."""
        self._begun: set[Namespace] = set()

    def keeps(self, namespace: Namespace, message: Any, metadata: Mapping[str, Any]) -> bool:
        """Whether this `messages` part is left out, for now. A model's own stream never is."""
        if not is_from_model(metadata) and isinstance(message, AIMessage):
            if message.id in self._known and not isinstance(message, AIMessageChunk):
                return True
            if self._private_in(namespace):
                self._waiting[message.id] = metadata
                return True
        self._known.add(message.id)
        return False

    def withholds(self, message: Any) -> bool:
        """Whether this message waits to be seen in a public key, which it may never be."""
        return message.id in self._waiting

    def due(self, mode: str, namespace: Namespace, data: Any) -> Iterator[_Part]:
        """The replies that are new in this part. Stream those just before it that do not wait."""
        if mode == "values" and namespace not in self._begun:
            self._begun.add(namespace)
            self._known |= {r.id for _, r in _replies_in(data) if r.id not in self._waiting}
        # An update with metadata was made by an earlier run.
        elif mode == "updates" and "__metadata__" not in data:
            for node, update in data.items():
                for key, reply in _replies_in(update):
                    if reply.id in self._known:
                        continue
                    if key in self._private_in(namespace):
                        yield reply, self._waiting.setdefault(reply.id, {})
                    else:
                        self._known.add(reply.id)
                        yield reply, {**self._waiting.pop(reply.id, {}), "langgraph_node": node}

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


def _replies_in(update: Any) -> Iterator[tuple[str, AIMessage]]:
    """Each reply in a state, or in one or several writes of a node, after its key."""
    for writes in update if isinstance(update, list) else [update]:
        for key, value in writes.items() if isinstance(writes, dict) else ():
            value = value.value if isinstance(value, Overwrite) else value
            for item in value if isinstance(value, list) else [value]:
                if key == "messages" and isinstance(item, dict) and item.get("id"):
                    with suppress(KeyError, TypeError, ValueError):  # it may be no message
                        [item] = convert_to_messages([item])
                if isinstance(item, AIMessage) and item.id:
                    yield key, item
