"""Lets a checkpointer that has only sync methods serve LangGraph's async runs."""

import asyncio  # noqa: TID251
from collections.abc import AsyncIterator
from functools import cache, wraps
from inspect import iscoroutinefunction
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver

_METHODS = [
    name
    for name in vars(BaseCheckpointSaver)
    if iscoroutinefunction(getattr(BaseCheckpointSaver, f"a{name}", None))
]


def with_async_saver(graph: Any) -> Any:
    """The graph, with a checkpointer whose missing async methods run the sync ones in a thread."""
    saver: Any = graph.checkpointer
    if not isinstance(saver, BaseCheckpointSaver) or type(saver) is InMemorySaver:
        return graph
    # A subclass over the same attributes, not a proxy: LangGraph copies a saver to set its `serde`.
    kind: Any = type(saver)
    twin: Any = object.__new__(_completed(kind))
    twin.__dict__ = saver.__dict__
    return graph.copy({"checkpointer": twin})


@cache
def _completed(kind: Any) -> type:
    class Completed(kind):  # type: ignore[misc]
        async def alist(self, *args: Any, **options: Any) -> AsyncIterator[Any]:
            try:
                items = [item async for item in super().alist(*args, **options)]
            except NotImplementedError:
                items = await asyncio.to_thread(lambda: list(self.list(*args, **options)))
            for item in items:
                yield item

        def __del__(self) -> None:
            """Close nothing: the saver that this stands for is still in use."""

    def or_in_thread(name: str) -> Any:
        @wraps(getattr(kind, f"a{name}"))  # LangGraph reads the signature
        async def either(self: Any, *args: Any, **options: Any) -> Any:
            try:
                return await getattr(super(Completed, self), f"a{name}")(*args, **options)
            except NotImplementedError:
                return await asyncio.to_thread(getattr(self, name), *args, **options)

        return either

    for name in _METHODS:
        setattr(Completed, f"a{name}", or_in_thread(name))
    return Completed
