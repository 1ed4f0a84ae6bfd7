"""What a run's caller hands to its nodes, beside the state."""

from dataclasses import dataclass
from typing import Any

from anabranch._emitting.context import TaskContext, require_task
from anabranch._emitting.writer import StreamWriter


@dataclass(frozen=True, slots=True)
class Runtime[ContextT]:
    """Given to a node or router that takes `runtime: Runtime[YourContext]`."""

    context: ContextT
    """The run's `context=`, such as a user or a database. It is never stored or streamed."""
    stream_writer: StreamWriter
    """Puts payloads on `run.custom`."""


def runtime_of(task: TaskContext) -> Runtime[Any]:
    return Runtime(task.graph.dependencies, StreamWriter(task))


def get_runtime[ContextT = Any](context_schema: type[ContextT] | None = None) -> Runtime[ContextT]:
    """The `Runtime` of the node that is running. `context_schema` is for the type checker."""
    return runtime_of(require_task("get_runtime()"))
