"""`current_place()`: which node or tool call of a run the calling code belongs to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from anabranch._emitting.context import TaskContext, current_task
from anabranch._emitting.tool_call import current_call
from anabranch._protocol.events import Namespace
from anabranch._protocol.place import Place


class _OtherEngine(NamedTuple):
    locate: Callable[[], Place | None]
    prefix: Namespace
    caller: Place | None
    task: TaskContext | None
    """Ours, when that engine was called. If another is current, that engine has called ours."""


_other_engine: ContextVar[_OtherEngine | None] = ContextVar("anabranch_engine", default=None)


def current_place() -> Place | None:
    """The node, or the tool call, that this code is running in. Outside any, None.

    It works in plain and async code, on any engine, and is meant for logs and traces.
    """
    task, other = current_task.get(), _other_engine.get()
    if other is not None and other.task is task:
        return _below(other, other.locate())
    if task is None:
        return None
    graph, call = task.graph, current_call.get()
    if task.ended:
        return graph.called_from
    call_id = call.id if call and call.task is task and not call.ended else None
    return Place(graph.namespace, task.node, task.id, call_id, graph.called_from)


@contextmanager
def in_other_engine(locate: Callable[[], Place | None], prefix: Namespace) -> Iterator[None]:
    """Within this block, `locate` gives the place. It knows nothing of the graphs around it."""
    token = _other_engine.set(_OtherEngine(locate, prefix, current_place(), current_task.get()))
    try:
        yield
    finally:
        _other_engine.reset(token)


def _below(engine: _OtherEngine, place: Place | None) -> Place | None:
    if place is None:
        return engine.caller
    namespace = (*engine.prefix, *place.namespace)
    return place._replace(namespace=namespace, caller=_below(engine, place.caller))
