"""How a scope is announced, and how it ends: once, in order, and with a true status."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anabranch._protocol.errors import ErrorText
from anabranch._protocol.events import LifecyclePayload, ProtocolEvent, Status
from anabranch._protocol.sink import Outcome
from anabranch._stream.log import RawLog
from anabranch._stream.stage import Stage, Tier

if TYPE_CHECKING:
    from anabranch._stream.scope import Scope


def announce_start(scope: Scope) -> None:
    scope.announced = True
    stages = scope.route("lifecycle")
    if scope.results.filtered:
        # Filters get a copy: nothing that they do to it can break the bookkeeping.
        scope.dispatch(_lifecycle(scope, "started"), _of_tier(stages, Tier.FRONT), [], log=False)
        stages = tuple(stage for stage in stages if stage.tier != Tier.FRONT)
    scope.dispatch(_lifecycle(scope, "started"), stages, [])


def ending_steps(scope: Scope, reported: Outcome) -> Iterator[bool]:
    """Each `yield` waits for the work that the step before it set off, which is mostly none.

    The scope's own transformers end first. They can still fail the run, so the status is
    settled again before the built-ins, the scopes above and the logs learn it.
    """
    if not scope.announced:
        announce_start(scope)
        yield True
    outcome = _settle(scope, reported)
    text: str | None = None
    if outcome.status == "failed" and outcome.error is not None:
        text = ErrorText.of(outcome.error)
    told = outcome.status
    hidden: list[RawLog] = []
    stages = scope.route("lifecycle")
    if scope.factories:
        own = tuple(stage for stage in stages if stage.scope is scope)
        for tier in (Tier.FRONT, Tier.USER):
            event = _lifecycle(scope, told, text)
            hidden = []
            scope.dispatch(event, _of_tier(own, tier), hidden, log=False, sender=scope)
            yield True
            if tier == Tier.FRONT and text is not None:
                text = _filtered_text(scope, event)
            for stage in _of_tier(scope.stages, tier):
                stage.end(_settle(scope, reported).error)
                yield True
        outcome = _settle(scope, reported)
        if outcome.status != told:
            # The filters have ended, so the text of a late error is not for events.
            text = type(outcome.error).__name__ if outcome.status == "failed" else None
        stages = tuple(s for s in stages if s.tier == Tier.BUILTIN or s.scope is not scope)
    scope.status, scope.error_text = outcome.status, text
    scope.dispatch(_lifecycle(scope, outcome.status, text), stages, hidden, sender=scope)
    yield True
    _finish(scope, outcome)


def _settle(scope: Scope, reported: Outcome) -> Outcome:
    if scope.parent is None and (failure := scope.mux.failure) is not None:
        return Outcome("failed", error=failure)
    # A subgraph that has finished stays finished, unless its transformers may have lost work.
    work = scope.work
    stopped = scope.stop_reason is not None and (scope.parent is None or bool(scope.factories))
    cut = work.cut or stopped
    if reported.error is None and work.cancelled is not None and cut:
        return Outcome("cancelled", error=work.cancelled)
    return reported


def _filtered_text(scope: Scope, event: ProtocolEvent) -> str:
    """The error text is the one thing in a lifecycle event that a filter may rewrite."""
    data = event["params"].get("data")
    rewritten = data.get("error") if isinstance(data, dict) else None
    intact = not any(stage.broken for stage in _of_tier(scope.stages, Tier.FRONT))
    return rewritten if intact and isinstance(rewritten, str) else "The error text is withheld."


def _finish(scope: Scope, outcome: Outcome) -> None:
    if not (scope.results.filtered and scope.results.snapshotted):
        scope.results.state = outcome.output
    with scope.mux.building:
        retire_stages(scope, outcome.error)
    scope.logs = []
    scope.forget_routes()
    if scope.mux.scopes.get(scope.namespace) is scope:
        del scope.mux.scopes[scope.namespace]
    if (parent := scope.parent) is not None:
        del parent.children[scope]
        parent.work.done()


def retire_stages(scope: Scope, error: BaseException | None) -> None:
    """End the built-ins, then every channel."""
    for stage in scope.stages:
        transformer = stage.transformer
        try:
            if stage.tier == Tier.BUILTIN:
                transformer.finalize() if error is None else transformer.fail(error)
        except Exception as failure:
            scope.mux.fail(failure)
        stage.release()
    for channel in list(scope.channels):
        channel._end(error)
    scope.stages = []


def _of_tier(stages: tuple[Stage, ...] | list[Stage], tier: int) -> tuple[Stage, ...]:
    return tuple(stage for stage in stages if stage.tier == tier)


def _lifecycle(scope: Scope, status: Status, error: str | None = None) -> ProtocolEvent:
    data: LifecyclePayload = {"event": status, "namespace": [*scope.namespace]}
    if scope.info.graph_name is not None:
        data["graph_name"] = scope.info.graph_name
    if scope.info.cause is not None:
        data["cause"] = scope.info.cause.copy()
    if error is not None:
        data["error"] = error
    return scope.event("lifecycle", data)
