"""A streaming runtime for agent graphs, on asyncio and trio."""

from anabranch._engine.add_messages import MessagesState, add_messages
from anabranch._engine.retry import RetryPolicy
from anabranch._engine.snapshots import StateSnapshot, TaskSnapshot
from anabranch._graph.compiled import CompiledGraph, StateGraph
from anabranch._graph.interface import Graph
from anabranch._graph.outline import GraphOutline
from anabranch._protocol.blocks import (
    Block,
    Citation,
    FileBlock,
    InvalidToolCall,
    ReasoningBlock,
    ServerToolCall,
    ServerToolResult,
    TextBlock,
    ToolCall,
)
from anabranch._protocol.commands import END, START, Command, Overwrite, RunConfig, Send, Writes
from anabranch._protocol.control import RunControl
from anabranch._protocol.errors import (
    AnabranchError,
    CheckpointError,
    ErrorText,
    GraphRecursionError,
    InvalidGraphError,
    InvalidResume,
    InvalidUpdateError,
    NodeTimeoutError,
    OpenedTooLate,
    ReaderLagged,
    RunAborted,
    SourceError,
    StructuredOutputError,
    ThreadBusy,
    ToolError,
    ToolTimeoutError,
)
from anabranch._protocol.events import (
    LifecyclePayload,
    MessageMetadata,
    MessagePayload,
    ProtocolEvent,
    StreamMode,
    StreamPart,
    TaskPayload,
    ToolPayload,
    convert_to_protocol_event,
)
from anabranch._protocol.interrupts import Interrupt
from anabranch._protocol.messages import Message, RemoveMessage, Usage, add_usage
from anabranch._protocol.place import Place

# Building a graph needs none of these, so they are loaded on first use.
lazy from anabranch._emitting.interrupt import interrupt
lazy from anabranch._emitting.message_writer import MessageWriter
lazy from anabranch._emitting.place import current_place
lazy from anabranch._emitting.reply import Reply, stream_message
lazy from anabranch._emitting.runtime import Runtime, get_runtime
lazy from anabranch._emitting.tool_call import ToolWriter, get_tool_writer
lazy from anabranch._emitting.writer import StreamWriter, get_stream_writer
lazy from anabranch._graph.external import ExternalGraph
lazy from anabranch._graph.session import RunContext, project
lazy from anabranch._protocol.assembler import MessageAssembler
lazy from anabranch._protocol.tracker import Span, Tracker
lazy from anabranch._stream.channel import Projection, ReplayChannel, StreamChannel
lazy from anabranch._stream.limits import Limits
lazy from anabranch._stream.mux import StreamMux
lazy from anabranch._stream.parts import PartFeeder
lazy from anabranch._stream.promise import Promise
lazy from anabranch._stream.reader import Reader
lazy from anabranch._stream.run import BaseRun
lazy from anabranch._stream.transformer import (
    Emitter,
    StreamTransformer,
    TransformerFactory,
    transformer_requires_async,
)
lazy from anabranch._sync.handles import SyncChatModelStream, SyncRun, SyncToolCallStream
lazy from anabranch._tools.hook import ToolCallRequest
lazy from anabranch._tools.node import ToolNode, tools_condition
lazy from anabranch._tools.runtime import ToolRuntime
lazy from anabranch._tools.tool import Tool
lazy from anabranch._transformers.flat import Flattener
lazy from anabranch._transformers.flat_events import FlatEvent, MessageChunk
lazy from anabranch._transformers.lifecycle import LifecycleTransformer
lazy from anabranch._transformers.message_views import MessageView
lazy from anabranch._transformers.messages import (
    ChatModelStream,
    MessagesTransformer,
    Token,
    ToolCallChunk,
)
lazy from anabranch._transformers.modes import (
    CheckpointsTransformer,
    CustomTransformer,
    DebugTransformer,
    TasksTransformer,
    UpdatesTransformer,
    ValuesTransformer,
)
lazy from anabranch._transformers.redact import redact
lazy from anabranch._transformers.run import Run, SubgraphTransformer
lazy from anabranch._transformers.smooth import smooth
lazy from anabranch._transformers.tool_calls import ToolCallStream

__all__ = [
    "END",
    "START",
    "AnabranchError",
    "BaseRun",
    "Block",
    "ChatModelStream",
    "CheckpointError",
    "CheckpointsTransformer",
    "Citation",
    "Command",
    "CompiledGraph",
    "CustomTransformer",
    "DebugTransformer",
    "Emitter",
    "ErrorText",
    "ExternalGraph",
    "FileBlock",
    "FlatEvent",
    "Flattener",
    "Graph",
    "GraphOutline",
    "GraphRecursionError",
    "Interrupt",
    "InvalidGraphError",
    "InvalidResume",
    "InvalidToolCall",
    "InvalidUpdateError",
    "LifecyclePayload",
    "LifecycleTransformer",
    "Limits",
    "Message",
    "MessageAssembler",
    "MessageChunk",
    "MessageMetadata",
    "MessagePayload",
    "MessageView",
    "MessageWriter",
    "MessagesState",
    "MessagesTransformer",
    "NodeTimeoutError",
    "OpenedTooLate",
    "Overwrite",
    "PartFeeder",
    "Place",
    "Projection",
    "Promise",
    "ProtocolEvent",
    "Reader",
    "ReaderLagged",
    "ReasoningBlock",
    "RemoveMessage",
    "ReplayChannel",
    "Reply",
    "RetryPolicy",
    "Run",
    "RunAborted",
    "RunConfig",
    "RunContext",
    "RunControl",
    "Runtime",
    "Send",
    "ServerToolCall",
    "ServerToolResult",
    "SourceError",
    "Span",
    "StateGraph",
    "StateSnapshot",
    "StreamChannel",
    "StreamMode",
    "StreamMux",
    "StreamPart",
    "StreamTransformer",
    "StreamWriter",
    "StructuredOutputError",
    "SubgraphTransformer",
    "SyncChatModelStream",
    "SyncRun",
    "SyncToolCallStream",
    "TaskPayload",
    "TaskSnapshot",
    "TasksTransformer",
    "TextBlock",
    "ThreadBusy",
    "Token",
    "Tool",
    "ToolCall",
    "ToolCallChunk",
    "ToolCallRequest",
    "ToolCallStream",
    "ToolError",
    "ToolNode",
    "ToolPayload",
    "ToolRuntime",
    "ToolTimeoutError",
    "ToolWriter",
    "Tracker",
    "TransformerFactory",
    "UpdatesTransformer",
    "Usage",
    "ValuesTransformer",
    "Writes",
    "add_messages",
    "add_usage",
    "convert_to_protocol_event",
    "current_place",
    "get_runtime",
    "get_stream_writer",
    "get_tool_writer",
    "interrupt",
    "project",
    "redact",
    "smooth",
    "stream_message",
    "tools_condition",
    "transformer_requires_async",
]
