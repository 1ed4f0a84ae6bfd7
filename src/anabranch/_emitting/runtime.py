"""What a run's caller hands to its nodes, beside the state."""

from dataclasses import dataclass
from typing import Any

from anabranch._emitting.context import TaskContext, require_task
from anabranch._emitting.writer import StreamWriter


@dataclass(frozen=True, slots=True)
class Runtime[ContextT]:
    """What a node gets from its run, beside the state.

    A node or a router gets it by taking a parameter `runtime: Runtime[YourContext]`.
    """

    context: ContextT
    """The run's `context=`, such as a user or a database. It is never stored or streamed."""
    stream_writer: StreamWriter
    """Puts payloads on `run.custom`."""


def runtime_of(task: TaskContext) -> Runtime[Any]:
    return Runtime(task.graph.dependencies, StreamWriter(task))


def get_runtime[ContextT = Any](context_schema: type[ContextT] | None = None) -> Runtime[ContextT]:
    """Return the `Runtime` of the node that is running, from any code that the node calls.

    Args:
        context_schema: Tells a type checker the class of `context`. It is not checked.

    Raises:
        RuntimeError: It was called outside a node.
    """
    return runtime_of(require_task("get_runtime()"))
