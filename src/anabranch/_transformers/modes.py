"""Projections that are just the payloads of one stream mode, from their own scope."""

from typing import Any

from anabranch._protocol.events import ProtocolEvent
from anabranch._stream.channel import StreamChannel
from anabranch._stream.transformer import StreamTransformer


class NativeTransformer(StreamTransformer):
    """What the built-ins have in common."""

    _native = True
    supports_sync = True


class _ModeTransformer(NativeTransformer):
    routed_depth = 0

    def init(self) -> dict[str, Any]:
        self._channel: StreamChannel[Any] = StreamChannel()
        return {self.required_stream_modes[0]: self._channel}

    def process(self, event: ProtocolEvent) -> bool:
        self._channel.push(event["params"]["data"])
        return True


class ValuesTransformer(_ModeTransformer):
    """Builds `run.values`: the state after each step. Every run has it."""

    required_stream_modes = routed_methods = ("values",)


class UpdatesTransformer(_ModeTransformer):
    """Builds `run.updates`: what each node returned. Every run has it."""

    required_stream_modes = routed_methods = ("updates",)


class CustomTransformer(_ModeTransformer):
    """Builds `run.custom`: what nodes gave the stream writer. Every run has it."""

    required_stream_modes = routed_methods = ("custom",)


class TasksTransformer(_ModeTransformer):
    """Adds `run.tasks`: the start and the result of each task."""

    required_stream_modes = routed_methods = ("tasks",)


class CheckpointsTransformer(_ModeTransformer):
    """Adds `run.checkpoints`: each checkpoint, once it is stored."""

    required_stream_modes = routed_methods = ("checkpoints",)


class DebugTransformer(_ModeTransformer):
    """Adds `run.debug`: tasks and checkpoints, with their step and time."""

    required_stream_modes = routed_methods = ("debug",)
