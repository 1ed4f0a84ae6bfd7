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
    """One run of a graph, or of a subgraph, with a stream for each kind of thing that happens.

    Each stream is a `Projection`. Read any of them, in any order. Most cover this graph alone: for
    what happens inside a subgraph, read its own run, from `subgraphs`.

    ```python
    async with graph.stream_events(input) as run:
        async for token in run.tokens:
            print(token.text, end="")
        state = await run.output
    ```

    Iterating the run itself reads the raw log: every `ProtocolEvent` of this graph and of those
    below it.
    """

    values: Projection[StateT]
    """The whole state, after the input and after each step that wrote to it."""
    updates: Projection[dict[str, Any]]
    """`{node: update}` for each node that finishes.

    At a pause, the last item is `{"__interrupt__": interrupts}`.
    """
    custom: Projection[Any]
    """What this graph's nodes gave to their stream writer."""
    messages: Projection[ChatModelStream]
    """A handle for each model reply of this graph, as the reply starts.

    A finished AI message that a node returns appears here too, unless it was streamed. A node that
    is retried gives a new handle for each attempt.
    """
    tokens: Projection[Token]
    """Each piece of every reply's text, in this graph and in its subgraphs."""
    tool_calls: Projection[ToolCallStream]
    """A handle for each tool call of this graph, as the call starts."""
    subgraphs: Projection[Run[Any]]
    """A run for each graph that this one starts directly."""
    subagents: Projection[Run[Any]]
    """Those of `subgraphs` that are agents, each with its `name`.

    An agent is a named graph that a tool calls, or in a LangGraph graph, an agent with a name.
    """
    lifecycle: Projection[LifecyclePayload]
    """The start and the end of this graph and of every graph below it.

    After an early exit it ends without an error, as its last item says `cancelled`.
    """
    tasks: Projection[dict[str, Any]]
    """The start and the result of each task. Needs `TasksTransformer`."""
    checkpoints: Projection[dict[str, Any]]
    """Each checkpoint, once it is stored. Needs `CheckpointsTransformer`."""
    debug: Projection[dict[str, Any]]
    """Tasks and checkpoints, with their step and time. Needs `DebugTransformer`."""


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
