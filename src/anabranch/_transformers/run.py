"""The typed run, and `run.subgraphs`, whose items are runs in their turn."""

from sys import getsizeof
from typing import Any

from anabranch._protocol.events import STREAM_MODES, LifecyclePayload, ProtocolEvent
from anabranch._stream.builtin import CHILDREN, EVERY_DEPTH, Builtin, Builtins
from anabranch._stream.channel import Projection, StreamChannel
from anabranch._stream.run import BaseRun
from anabranch._stream.transformer import Emitter
from anabranch._transformers.lifecycle import LifecycleTransformer
from anabranch._transformers.messages import ChatModelStream, MessagesTransformer
from anabranch._transformers.modes import (
    CustomTransformer,
    NativeTransformer,
    UpdatesTransformer,
    ValuesTransformer,
)
from anabranch._transformers.tokens import Token, TokensTransformer
from anabranch._transformers.tool_calls import ToolCallStream, ToolCallTransformer


class Run[StateT](BaseRun[StateT]):
    """One run of a graph, or of a subgraph in it. Iterate it for the raw log."""

    values: Projection[StateT]
    updates: Projection[dict[str, Any]]
    custom: Projection[Any]
    messages: Projection[ChatModelStream]
    tokens: Projection[Token]
    tool_calls: Projection[ToolCallStream]
    subgraphs: Projection[Run[Any]]
    lifecycle: Projection[LifecyclePayload]
    tasks: Projection[dict[str, Any]]
    """Needs `TasksTransformer`."""
    checkpoints: Projection[dict[str, Any]]
    """Needs `CheckpointsTransformer`."""
    debug: Projection[dict[str, Any]]
    """Needs `DebugTransformer`."""


class SubgraphTransformer(NativeTransformer):
    routed_methods = ("lifecycle",)
    routed_depth = 1

    def init(self) -> dict[str, Any]:
        self._channel: StreamChannel[Run[Any]] = StreamChannel(size_of=getsizeof)
        return {"subgraphs": self._channel}

    def on_register(self, emitter: Emitter) -> None:
        self._emitter = emitter

    def process(self, event: ProtocolEvent) -> bool:
        params = event["params"]
        if params["data"]["event"] == "started" and len(params["namespace"]) > len(self.scope):
            self._channel.push(self._emitter.subgraph(tuple(params["namespace"]), Run))
        return True


BUILTINS = Builtins(
    Builtin(ValuesTransformer, "values", "values"),
    Builtin(UpdatesTransformer, "updates", "updates"),
    Builtin(CustomTransformer, "custom", "custom"),
    Builtin(MessagesTransformer, "messages", "messages"),
    Builtin(TokensTransformer, "tokens", "messages", EVERY_DEPTH),
    Builtin(ToolCallTransformer, "tool_calls", "tools"),
    Builtin(SubgraphTransformer, "subgraphs", "lifecycle", CHILDREN),
    Builtin(LifecycleTransformer, "lifecycle", "lifecycle", EVERY_DEPTH),
)
BUILTIN_MODES = frozenset(STREAM_MODES[:6])
