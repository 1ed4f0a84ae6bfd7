"""Runs the transformers that a LangGraph graph was compiled with, on either library's base."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from langgraph import stream as theirs

import anabranch as ours
from anabranch.integrations.langgraph._showing import Showing

_STOCK: dict[str, Any] = {
    "TasksTransformer": ours.TasksTransformer,
    "CheckpointsTransformer": ours.CheckpointsTransformer,
    "DebugTransformer": ours.DebugTransformer,
    **{
        f"{name}Transformer": None  # every run has its projection
        for name in (
            "Values",
            "Updates",
            "Custom",
            "Messages",
            "Lifecycle",
            "Subgraph",
            "ToolCall",
            "Subagent",
        )
    },
}
"""What stands in for each transformer that ships with LangGraph or `create_agent`."""


def adapted(factories: Iterable[Any]) -> tuple[Any, ...]:
    """Factories of our transformers that do the work of these."""
    found = []
    for factory in factories:
        if not isinstance(factory, type):
            found.append(_Factory(factory) if callable(factory) else factory)
        elif _is_stock(factory):
            found += filter(None, [_STOCK[factory.__name__]])
        elif issubclass(factory, theirs.StreamTransformer):
            _check(factory)
            found.append(_Factory(factory))
        else:
            found.append(factory)
    return tuple(found)


def _is_stock(kind: type) -> bool:
    return kind.__name__ in _STOCK and kind.__module__.startswith(("langgraph.", "langchain."))


def _overrides(kind: type, *hooks: str) -> bool:
    base = theirs.StreamTransformer
    return any(getattr(kind, hook, None) is not getattr(base, hook, None) for hook in hooks)


def _check(kind: type) -> None:
    for name, value in vars(theirs.StreamTransformer).items():
        is_private_hook = callable(value) and name.startswith("_") and not name.endswith("__")
        if is_private_hook and _overrides(kind, name):
            raise TypeError(
                f"{kind.__name__} needs LangGraph's own mux, as it overrides {name}(), so this "
                "graph cannot be bridged. Write it on anabranch.StreamTransformer, with "
                "on_register()."
            )


class _Factory:
    """Equal to another over the same factory, so a subgraph does not repeat its parent's."""

    def __init__(self, make: Callable[[tuple[str, ...]], Any]) -> None:
        self._make = make

    def __eq__(self, other: object) -> bool:
        return self._make is (other._make if isinstance(other, _Factory) else other)

    def __hash__(self) -> int:
        return object.__hash__(self._make)

    def __repr__(self) -> str:
        return repr(self._make)

    def __call__(self, scope: tuple[str, ...]) -> Any:
        made = self._make(scope)
        if not isinstance(made, theirs.StreamTransformer):
            return made
        if _is_stock(kind := type(made)):
            return (_STOCK[kind.__name__] or _Idle)(scope)
        _check(kind)
        awaits = _overrides(kind, "aprocess", "afinalize", "afail")
        # What we read from a transformer's class, its name in an error included.
        attributes = {
            "required_stream_modes": tuple(made.required_stream_modes),
            "before_builtins": made.before_builtins,
            "requires_async": made.requires_async,
            "supports_sync": not made.requires_async and (made.supports_sync or not awaits),
            "_native": getattr(made, "_native", False),
        }
        return _adapter_class(kind.__name__, awaits, frozendict(attributes))(scope, made)


@cache
def _adapter_class(name: str, awaits: bool, attributes: frozendict[str, Any]) -> Any:
    return type(name, (_AsyncAdapter if awaits else _Adapter,), dict(attributes))


class _Idle(ours.StreamTransformer):
    routed_methods = ()

    def init(self) -> dict[str, Any]:
        return {}


class _Adapter(ours.StreamTransformer):
    """One of LangGraph's transformers as one of ours. Its channels feed channels of ours."""

    def __init__(self, scope: tuple[str, ...], inner: Any) -> None:
        super().__init__(scope)
        self._inner = inner
        inner.schedule = self.schedule

    def init(self) -> dict[str, Any]:
        projections = self._inner.init()
        if not isinstance(projections, dict):
            return projections  # type: ignore[no-any-return]  # the run refuses it
        return {key: _as_ours(value) for key, value in projections.items()}

    def on_register(self, emitter: ours.Emitter) -> None:
        is_pii = type(self._inner).__module__ == "langchain.agents.middleware.pii"
        self._showing = Showing(emitter, filters=self.before_builtins, all_as_values=is_pii)

    def process(self, event: ours.ProtocolEvent) -> bool:
        if (shown := self._showing.before(event)) is None:
            return not self.before_builtins
        return self._showing.after(event, shown, self._inner.process(shown))

    def finalize(self) -> None:
        self._inner.finalize()

    def fail(self, err: BaseException) -> None:
        self._inner.fail(err)


class _AsyncAdapter(_Adapter):
    async def aprocess(self, event: ours.ProtocolEvent) -> bool:
        if (shown := self._showing.before(event)) is None:
            return not self.before_builtins
        return self._showing.after(event, shown, await self._inner.aprocess(shown))

    async def afinalize(self) -> None:
        await self._inner.afinalize()

    async def afail(self, err: BaseException) -> None:
        await self._inner.afail(err)


def _as_ours(projection: Any) -> Any:
    if not isinstance(projection, theirs.StreamChannel):
        return projection
    channel = ours.StreamChannel[Any](projection.name)
    for method in ("push", "close", "fail"):
        setattr(projection, method, getattr(channel, method))
    return channel
