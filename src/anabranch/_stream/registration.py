"""Builds the transformers of a scope, and files their projections."""

from collections.abc import Sequence
from contextvars import Context
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from anabranch._protocol.events import check_modes
from anabranch._stream.builtin import Builtin
from anabranch._stream.channel import StreamChannel, current_owner
from anabranch._stream.ending import retire_stages
from anabranch._stream.lane import Lane
from anabranch._stream.stage import Stage, Tier
from anabranch._stream.transformer import StreamTransformer, TransformerFactory

if TYPE_CHECKING:
    from anabranch._stream.scope import Scope

_POSITION = attrgetter("position")
_RUN_ATTRIBUTES = frozenset({
    "abort", "cause", "error", "extensions", "graph_name", "interleave", "interrupted",
    "interrupts", "map", "output", "output_keys", "path", "status", "usage",
})  # fmt: skip


class _Nursery(list[StreamChannel[Any]]):
    """Owns the channels that a transformer makes in `__init__`, before it has a stage."""

    adopt = list.append


def register_all(scope: Scope) -> None:
    plan = scope.mux.plan
    owners: dict[str, StreamTransformer] = {}
    stage = _register(scope, scope.results, (), owners, builtin=True)
    if plan.full:
        scope.logs.append(stage.adopt(scope.raw_log))
    # Built-ins can wait, unless users' keys must be checked against theirs. Nor do they in a sync
    # run, where Ctrl-C could stop a reader's thread halfway through building one.
    if not scope.factories and scope.flow.blocking is None:
        return
    for factory in plan.builtins.factories:
        _register(scope, factory(scope.namespace), (), owners, builtin=True)
    for factory in scope.factories:
        if factory in plan.builtins.factories:
            continue
        transformer, channels = _build(factory, scope)
        if plan.full or transformer.before_builtins:
            stage = _register(scope, transformer, channels, owners, builtin=False)
            check_modes(transformer.required_stream_modes, type(transformer).__name__)
            scope.modes = scope.required_modes = scope.modes.union(
                transformer.required_stream_modes
            )
            scope.results.filtered |= stage.tier == Tier.FRONT
            if stage.awaits and scope.mux.lane is None:
                scope.mux.lane = Lane(scope.mux)
    scope.forget_routes()


def register_late(scope: Scope, builtin: Builtin) -> None:
    """Make a built-in that the scope has done without. After the scope's end, it ends at once."""
    if current_owner.get() is not None:  # a transformer asks, and must not get to own its channels
        return Context().run(register_late, scope, builtin)
    ended = not scope.stages
    stage = _register(scope, builtin.factory(scope.namespace), (), {}, builtin=True)
    stage.position = 1 + scope.mux.plan.builtins.factories.index(builtin.factory)
    scope.stages.sort(key=_POSITION)
    scope.forget_routes(stage.methods)
    if ended:
        retire_stages(scope, scope.results.ended._error)


def _build(factory: TransformerFactory, scope: Scope) -> tuple[StreamTransformer, _Nursery]:
    channels = _Nursery()
    token = current_owner.set(channels)
    try:
        transformer = factory(scope.namespace)
    finally:
        current_owner.reset(token)
    if not isinstance(transformer, StreamTransformer):
        raise TypeError(
            f"The transformer factory {factory!r} returned {type(transformer).__name__}, "
            "not an anabranch.StreamTransformer."
        )
    if transformer._anabranch_emitter is not None:
        raise TypeError(
            f"The factory {factory!r} returned a {type(transformer).__name__} that is already "
            "in use. It is called once per scope, and must build a new one each time."
        )
    return transformer, channels


def _register(
    scope: Scope,
    transformer: StreamTransformer,
    channels: Sequence[StreamChannel[Any]],
    owners: dict[str, StreamTransformer],
    *,
    builtin: bool,
) -> Stage:
    stage = transformer._anabranch_emitter = Stage(scope, transformer, builtin=builtin)
    scope.stages.append(stage)
    for channel in channels:
        stage.adopt(channel)
    projections = transformer.init() if builtin else stage.call(transformer.init)
    if not isinstance(projections, dict):
        raise TypeError(
            f"{type(transformer).__name__}.init() must return a dict of projections, "
            f"not {type(projections).__name__}."
        )
    for key, projection in projections.items():
        if key in owners or (transformer._native and key in _RUN_ATTRIBUTES):
            owner = type(owners[key]).__name__ if key in owners else "the run itself"
            raise ValueError(
                f"{type(transformer).__name__} has the projection key {key!r}, "
                f"which {owner} has taken. Rename it."
            )
        owners[key] = transformer
        scope.extensions[key] = projection
        if not transformer._native:
            scope.not_native += (key,)
        if isinstance(projection, StreamChannel):
            stage.adopt(projection)._label = f"`{key}`"
    transformer.on_register(stage) if builtin else stage.call(transformer.on_register, stage)
    stage.broken, stage.registered = False, True
    return stage
