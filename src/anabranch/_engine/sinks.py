"""The sinks that the engine needs itself: one that nobody watches, and one for two watchers."""

from collections.abc import Awaitable, Coroutine
from typing import Any

from anyio.lowlevel import current_token

from anabranch._protocol.deadline import own_demand
from anabranch._protocol.sink import Outcome, ScopeInfo, Sink

_EVENTS_PER_TURN = 1024


class Unwatched:
    """For `ainvoke`. It drops events, but still makes a flooding node yield to the loop."""

    modes: frozenset[str] = frozenset()
    stop_reason = None

    def __init__(self) -> None:
        self.credit = _EVENTS_PER_TURN
        self._checkpoint = current_token().backend_class.checkpoint

    def emit(self, method: str, data: Any, interrupts: tuple[Any, ...] | None = None) -> bool:
        self.credit -= 1
        return self.credit <= 0

    def ready(self) -> Awaitable[None]:
        self.credit = _EVENTS_PER_TURN
        return self._checkpoint()

    def open(self, info: ScopeInfo) -> Sink:
        return self

    def close(self, outcome: Outcome) -> None:
        """There is nobody to tell."""

    def spawn(self, chore: Coroutine[Any, Any, None]) -> None:
        raise AssertionError("With no modes, no thread posts events to collect.")


class Both:
    """For a graph that a node streams: the node watches it, and so does the run around."""

    def __init__(self, inner: Sink, outer: Sink, outer_prefix: tuple[str, ...]) -> None:
        self._inner = inner
        self._outer = outer
        self._prefix = outer_prefix
        self.modes = {*inner.modes, *outer.modes}

    @property
    def stop_reason(self) -> BaseException | None:
        return self._inner.stop_reason

    @property
    def credit(self) -> int:
        return min(self._inner.credit, self._outer.credit)

    def emit(self, method: str, data: Any, interrupts: tuple[Any, ...] | None = None) -> bool:
        # Each side gets its own dicts and lists, as each has its own transformers.
        full = self._outer.emit(method, _copy_structure(data), interrupts)
        return self._inner.emit(method, data, interrupts) or full

    async def ready(self) -> None:
        await self._outer.ready()
        await own_demand(self._inner)

    def open(self, info: ScopeInfo) -> Sink:
        outer = self._outer.open(info)
        try:
            inner = self._inner.open(info._replace(namespace=info.namespace[len(self._prefix) :]))
        except BaseException as error:
            outer.close(Outcome("failed", error=error))
            raise
        return Both(inner, outer, self._prefix)

    def close(self, outcome: Outcome) -> None:
        self._outer.close(outcome)
        self._inner.close(outcome)

    def spawn(self, chore: Coroutine[Any, Any, None]) -> None:
        self._inner.spawn(chore)


def _copy_structure(data: Any, depth: int = 3) -> Any:
    if depth and type(data) is dict:
        return {key: _copy_structure(value, depth - 1) for key, value in data.items()}
    if depth and type(data) is tuple:
        return tuple(_copy_structure(item, depth - 1) for item in data)
    return data.copy() if type(data) in (list, set) else data
