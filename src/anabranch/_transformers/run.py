"""The typed run, and `run.subgraphs`, whose items are runs in their turn."""

from typing import Any

from anabranch._protocol.events import LifecyclePayload, ProtocolEvent
from anabranch._stream.channel import Projection, StreamChannel
from anabranch._stream.run import BaseRun
from anabranch._stream.transformer import Emitter
from anabranch._transformers.lifecycle import LifecycleTransformer
from anabranch._transformers.messages import ChatModelStream, MessagesTransformer, Token
from anabranch._transformers.modes import (
    CustomTransformer,
    NativeTransformer,
    UpdatesTransformer,
    ValuesTransformer,
)
from anabranch._transformers.tool_calls import ToolCallStream, ToolCallTransformer


class Run[StateT, NameT = Any](BaseRun[StateT, NameT]):
    """One run of a graph, or of a subgraph in it. Iterate it for the raw log."""

    values: Projection[StateT]
    updates: Projection[dict[str, Any]]
    custom: Projection[Any]
    messages: Projection[ChatModelStream]
    tokens: Projection[Token]
    tool_calls: Projection[ToolCallStream]
    subgraphs: Projection[Run[Any]]
    subagents: Projection[Run[Any]]
    """Those of `subgraphs` that have a `name` as agents."""
    lifecycle: Projection[LifecyclePayload]
    tasks: Projection[dict[str, Any]]
    """Needs `TasksTransformer`."""
    checkpoints: Projection[dict[str, Any]]
    """Needs `CheckpointsTransformer`."""
    debug: Projection[dict[str, Any]]
    """Needs `DebugTransformer`."""


_SCOPE_BYTES = 6000
"""What a subgraph's handle holds beside its output and the items of its projections."""


class SubgraphTransformer(NativeTransformer):
    """Builds `run.subgraphs` and `run.subagents`, of direct children. Every run has it."""

    routed_methods = ("lifecycle",)
    routed_depth = 1

    def init(self) -> dict[str, Any]:
        self._subgraphs: StreamChannel[Run[Any]] = StreamChannel(size_of=lambda _: _SCOPE_BYTES)
        self._subagents: StreamChannel[Run[Any]] = StreamChannel(size_of=lambda _: _SCOPE_BYTES)
        return {"subgraphs": self._subgraphs, "subagents": self._subagents}

    def on_register(self, emitter: Emitter) -> None:
        self._emitter = emitter

    def process(self, event: ProtocolEvent) -> bool:
        params = event["params"]
        if params["data"]["event"] == "started" and len(params["namespace"]) > len(self.scope):
            namespace = tuple(params["namespace"])
            self._subgraphs.push(self._emitter.subgraph(namespace, Run, self._subgraphs))
            if "agent_name" in params["data"]:
                self._subagents.push(self._emitter.subgraph(namespace, Run, self._subagents))
        return True


BUILTINS = (
    ValuesTransformer,
    UpdatesTransformer,
    CustomTransformer,
    MessagesTransformer,
    ToolCallTransformer,
    SubgraphTransformer,
    LifecycleTransformer,
)
"""The transformers of every scope of `stream_events`, in the order in which they see an event."""
