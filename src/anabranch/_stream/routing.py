"""The stages that an event passes, in three tiers:

1. the `before_builtins` transformers of its own scope;
2. the built-ins, from its own scope up to the run's;
3. users' transformers, in the same order.
"""

from operator import attrgetter
from typing import TYPE_CHECKING

from anabranch._stream.registration import register_late
from anabranch._stream.stage import Stage

if TYPE_CHECKING:
    from anabranch._stream.scope import Scope

_TIER = attrgetter("tier")


def find_route(origin: Scope, method: str) -> tuple[Stage, ...]:
    """Also builds the built-ins that have waited for such an event."""
    stages, needed = [], origin.mux.plan.builtins.by_method.get(method, ())
    scope: Scope | None = origin
    while scope is not None:
        distance = origin.depth - scope.depth
        for builtin in needed:
            if builtin.key not in scope.extensions and distance in builtin.depths:
                register_late(scope, builtin)
        for stage in scope.stages:
            if (stage.methods is None or method in stage.methods) and (
                stage.reach is None or distance <= stage.reach
            ):
                stages.append(stage)
        scope = scope.parent
    return tuple(sorted(stages, key=_TIER))
