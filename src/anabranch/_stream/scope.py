"""One graph of a run, as the mux sees it: the run itself, or a subgraph. It is that graph's `Sink`.

A scope has its own instance of every transformer, each held as a `Stage`, and its own raw log.

The way of an event
-------------------
Every event is wrapped in one envelope and goes through one loop, `deliver`. Its route has three
tiers, and is worked out once for each method, so an event never scans the open subgraphs:

    tier       whose stages                       `False` from one of them
    FRONT      its own scope's filters            drops the event
    BUILTIN    its own scope's, up to the run's
    USER       the same                           keeps it out of that stage's raw log

Then it enters the raw logs of its scope and above. Delivery is a plain call in the emitting task,
unless some transformer overrides `aprocess`: then all the run's events queue in the `Lane`.

The end of a scope
------------------
The source says how its graph ended, but transformers can still schedule work, emit, and fail the
run. So a scope ends in steps, and takes each once its `Work` is idle, which is mostly at once:

    1. Its filters see the last lifecycle event, and end. They may flush what they held back.
    2. Its users' transformers see that event, and end.
    3. The status is settled. The built-ins, the scopes above and the logs learn it.
    4. The built-ins end, and then every channel.
"""

from collections.abc import Awaitable, Collection, Coroutine, Iterable, Iterator
from operator import attrgetter
from typing import Any

from anabranch._protocol.errors import ErrorText, RunAborted
from anabranch._protocol.events import (
    DEFAULT_MODES,
    LifecyclePayload,
    Namespace,
    ProtocolEvent,
    Status,
    check_modes,
    envelope,
)
from anabranch._protocol.interrupts import as_output
from anabranch._protocol.messages import Usage, add_usage, no_usage
from anabranch._protocol.sink import Outcome, ScopeInfo
from anabranch._protocol.snapshot import snapshot
from anabranch._stream.channel import RawLog, StreamChannel, this_thread
from anabranch._stream.control import Control
from anabranch._stream.lane import Delivery, Lane
from anabranch._stream.setbacks import place_of
from anabranch._stream.stage import BUILTIN, FRONT, USER, Stage
from anabranch._stream.transformer import StreamTransformer, TransformerFactory
from anabranch._stream.work import Work

_TIER = attrgetter("tier")
_TALLIED = frozenset({"messages", "values"})
_RUN_ATTRIBUTES = frozenset({
    "abort", "cause", "error", "extensions", "graph_name", "interleave", "interrupted",
    "interrupts", "map", "name", "output", "output_keys", "path", "status", "usage",
})  # fmt: skip


class Tree:
    """What the scopes of one run share."""

    def __init__(
        self, control: Control, builtins: Collection[TransformerFactory], *, full: bool
    ) -> None:
        self.control = control
        self.builtins = builtins
        self.full = full
        self.scopes: dict[Namespace, Scope] = {}
        """Those that have not ended."""
        self.lane: Lane | None = None
        self.seq = 0
        self.source_time: int | None = None
        """The time of the latest part, if the source has times of its own."""


class _Nursery(list[StreamChannel[Any]]):
    """Has the channels that a transformer makes in `__init__`, before it has a stage."""

    adopt = list.append


class _FilteredState(StreamTransformer):
    """Copies each state as the filters leave it, before a reader or a transformer can edit it."""

    routed_methods, routed_depth = ("values",), 0

    def __init__(self, scope: Scope) -> None:
        self._of = scope

    def init(self) -> dict[str, Any]:
        return {}

    def process(self, event: ProtocolEvent) -> bool:
        self._of._state = snapshot(event["params"]["data"])
        return True


class Scope:
    __slots__ = (
        "_announced", "_closed", "_filtered", "_kept_by", "_logs", "_required_modes", "_routes",
        "_snapshotted", "_state", "channels", "children", "control", "ended", "error_text",
        "extensions", "factories", "flow", "info", "interrupts", "modes", "namespace", "natives",
        "parent", "raw_log", "run_ended", "stages", "status", "tree", "usage", "work",
    )  # fmt: skip

    def __init__(
        self, tree: Tree, parent: Scope | None, info: ScopeInfo, modes: frozenset[str]
    ) -> None:
        self.tree = tree
        self.control = tree.control
        self.flow = tree.control.flow
        self.info = info
        self.namespace = info.namespace
        self.parent = parent
        self.children: dict[Scope, None] = {}
        self.modes = self._required_modes = modes
        inherited = parent.factories if parent else ()
        self.factories: tuple[TransformerFactory, ...] = inherited + tuple(
            f for f in info.transformers if f not in inherited
        )
        self.stages: list[Stage] = []
        self.channels: dict[StreamChannel[Any], None] = {}
        self.extensions: dict[str, Any] = {}
        self.natives: dict[str, Any] = {}
        """The projections that are also attributes of the run."""
        self.work: Work = Work(self.control, parent.work.cancelled if parent else None)
        turn = this_thread.turn
        outer, turn.owner = turn.owner, self
        self.raw_log = RawLog()
        self.raw_log._label = "the raw log"
        self.ended: StreamChannel[None] = StreamChannel()
        """It has no items. Promises wait for its end."""
        turn.owner = outer
        self.run_ended: StreamChannel[None] = parent.run_ended if parent else self.ended
        self._logs: list[RawLog] = parent._logs.copy() if parent else []
        if tree.full:
            self._logs.append(self.raw_log)
        self.status: Status = "started"
        self.error_text: str | None = None
        self.interrupts: dict[object, Any] = {}
        self.usage: Usage = no_usage()
        self._state: Any = None
        self._filtered = self._snapshotted = self._announced = self._closed = False
        self._kept_by: tuple[StreamChannel[Any], ...] = ()
        self._routes: dict[str | tuple[Stage | int, str], tuple[Stage, ...]] = {}
        tree.scopes[self.namespace] = self

    def adopt(self, channel: StreamChannel[Any]) -> None:
        """Have a channel end with this scope."""
        channel._flow, channel._siblings = self.flow, self.channels
        self.channels[channel] = None

    def output(self) -> Any:
        return snapshot(as_output(self._state, self.info.output_keys, self.interrupts.values()))

    # The `Sink` protocol

    @property
    def stop_reason(self) -> BaseException | None:
        return self.flow.stop_reason

    @property
    def credit(self) -> int:
        return self.flow.credit

    def emit(self, method: str, data: Any, interrupts: tuple[Any, ...] | None = None) -> bool:
        if self._closed:
            raise RunAborted(f"A {method} event came after its graph had ended.")
        tree = self.tree
        event = envelope(method, self.namespace, data, tree.source_time)
        if interrupts is not None:
            event["params"]["interrupts"] = interrupts
            self._snapshotted = True
        if (stages := self._routes.get(method)) is None:
            stages = self._route(method)
        if tree.lane is None:
            self.deliver(event, stages, [], True)
        else:
            self._dispatch(event, stages, [])
        flow = self.flow
        flow.credit -= 1
        return flow.credit <= 0

    def ready(self) -> Awaitable[None]:
        return self.flow.ready()

    def spawn(self, chore: Coroutine[Any, Any, None]) -> None:
        self.flow.group.create_task(chore)

    def open(self, info: ScopeInfo) -> Scope:
        if self._closed:
            raise RunAborted("A subgraph started after its parent had ended.")
        child = Scope(self.tree, self, info, self._required_modes)
        self.children[child] = None
        self.work.pending += 1
        child.register_all()
        child.announce()
        return child

    def close(self, outcome: Outcome) -> None:
        self._closed = True
        if self.parent is None:
            self.control.setbacks.settle(self._settle(outcome).error)
        if outcome.error is not None:
            self.cancel_work(outcome.error)
        self.work.run_when_idle(self._ending_steps(outcome))

    def cancel_work(self, reason: BaseException) -> None:
        self.work.cancel(reason)
        for child in self.children:
            child.cancel_work(reason)

    # Building the stages

    def register_all(self) -> None:
        """If a transformer cannot be built, this fails the run, ends the scope, and raises."""
        builtins, turn, nursery = self.tree.builtins, this_thread.turn, _Nursery()
        outer = turn.owner
        owners: dict[str, StreamTransformer] = {}
        try:
            for factory in (*builtins, *[f for f in self.factories if f not in builtins]):
                turn.owner = nursery
                transformer = factory(self.namespace)
                if factory in builtins:
                    stage = turn.owner = Stage(self, transformer, BUILTIN)
                else:
                    stage = turn.owner = self._admit(factory, transformer)
                while nursery:
                    stage.adopt(nursery.pop(0))
                self._register(stage, owners)
            if self._filtered:
                self._register(Stage(self, _FilteredState(self), BUILTIN), owners)
                self.stages.insert(0, self.stages.pop())
        except BaseException as error:
            self.control.fail(error)
            self.close(Outcome("failed", error=error))
            raise
        finally:
            turn.owner = outer
        self._routes.clear()

    def _register(self, stage: Stage, owners: dict[str, StreamTransformer]) -> None:
        transformer = stage.transformer
        transformer._anabranch_emitter = stage
        self.stages.append(stage)
        projections, native = transformer.init(), transformer._native
        if not isinstance(projections, dict):
            raise TypeError(
                f"{type(transformer).__name__}.init() must return a dict of projections, "
                f"not {type(projections).__name__}."
            )
        for key, projection in projections.items():
            if key in owners or (native and key in _RUN_ATTRIBUTES):
                owner = type(owners[key]).__name__ if key in owners else "the run itself"
                raise ValueError(
                    f"{type(transformer).__name__} has the projection key {key!r}, "
                    f"which {owner} has taken. Rename it."
                )
            owners[key], self.extensions[key] = transformer, projection
            if native:
                self.natives[key] = projection
            if hasattr(type(projection), "_conclude"):  # quicker than asking an abstract class
                stage.adopt(projection)._label = f"`{key}`"
        transformer.on_register(stage)
        stage.broken, stage.registered = False, True

    def _admit(self, factory: TransformerFactory, transformer: StreamTransformer) -> Stage:
        """Check a user's transformer, and give it the modes and the lane that it needs."""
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
        stage = Stage(self, transformer, FRONT if transformer.before_builtins else USER)
        stage.check(sync=self.tree.full and self.flow.blocking is not None)
        check_modes(transformer.required_stream_modes, type(transformer).__name__)
        routed = DEFAULT_MODES if stage.methods is None else DEFAULT_MODES & {*stage.methods}
        modes = self._required_modes.union(routed, transformer.required_stream_modes)
        self.modes = self._required_modes = modes
        self._filtered |= stage.tier == FRONT
        if "aprocess" in stage.awaited and self.tree.lane is None:
            self.tree.lane = Lane(self.control)
        return stage

    # The way of an event

    def event(self, method: str, data: Any) -> ProtocolEvent:
        return envelope(method, self.namespace, data, self.tree.source_time)

    def _route(self, method: str) -> tuple[Stage, ...]:
        if (route := self._routes.get(method)) is None:
            route = self._routes[method] = tuple(sorted(self._reached(method, 0), key=_TIER))
        return route

    def _reached(self, method: str, distance: int) -> tuple[Stage, ...]:
        """The stages here and above that see such an event from `distance` levels below."""
        if (stages := self._routes.get((distance, method))) is None:
            stages = tuple([
                stage
                for stage in self.stages
                if (stage.methods is None or method in stage.methods)
                and (stage.reach is None or distance <= stage.reach)
            ])  # fmt: skip
            if self.parent is not None:
                stages += self.parent._reached(method, distance + 1)
            if distance:  # sibling subgraphs all ask the same
                self._routes[distance, method] = stages
        return stages

    def _dispatch(
        self,
        event: ProtocolEvent,
        stages: tuple[Stage, ...],
        hidden: list[RawLog],
        log: bool = True,
        sender: Stage | Scope | None = None,
    ) -> None:
        if (lane := self.tree.lane) is None:
            self.deliver(event, stages, hidden, log)
        else:
            lane.submit(Delivery(self, event, stages, hidden, log), sender)

    def deliver(
        self, event: ProtocolEvent, stages: tuple[Stage, ...], hidden: list[RawLog], log: bool
    ) -> bool:
        """Pass an event through `stages`, then `log` it. False if a filter dropped it.

        `hidden` gathers the logs that must leave it out.
        """
        turn = this_thread.turn
        outer = turn.owner
        try:
            for stage in stages:
                turn.owner = stage
                try:
                    passed = stage.broke(None) if stage.broken else stage.transformer.process(event)
                except BaseException as error:
                    passed = stage.broke(error)
                if passed is False and self.refuse(stage, event, hidden):
                    return False
        finally:
            turn.owner = outer
        if log:
            if event["method"] in _TALLIED or self.control.setbacks.waiting:
                self._tally(event)
            if self._logs:
                self._log(event, hidden)
        return True

    def refuse(self, stage: Stage, event: ProtocolEvent, hidden: list[RawLog]) -> bool:
        """Act on a stage's `False`. True if the event goes no further."""
        hidden.append(stage.scope.raw_log)
        if stage.tier == FRONT and stage.broken and event["method"] == "messages":
            self._tally(event)  # nothing gets past that filter any more, but the tokens are spent
        return stage.tier == FRONT

    def _tally(self, event: ProtocolEvent) -> None:
        """Take from an event what the run's results need."""
        method, params = event["method"], event["params"]
        try:
            if method == "messages" and "usage" in (payload := params["data"][0]):
                scope: Scope | None = self
                while scope is not None and payload["usage"]:
                    add_usage(scope.usage, payload["usage"])
                    scope = scope.parent
            elif method == "values":
                for interrupt in params.get("interrupts", ()):
                    self.interrupts[getattr(interrupt, "id", len(self.interrupts))] = interrupt
            if self.control.setbacks.waiting:
                self.control.setbacks.watch(self.namespace, event)
        except Exception as error:  # a transformer has made nonsense of it
            self.control.fail(error)

    def _log(self, event: ProtocolEvent, hidden: Collection[RawLog]) -> None:
        tree = self.tree
        event["seq"] = tree.seq = tree.seq + 1
        for raw_log in self._logs:
            if not (raw_log._keeping or raw_log.wanted):
                self._logs = [log for log in self._logs if log is not raw_log]
                if not self._logs:
                    self.modes = frozenset(mode for mode in self.modes if self._route(mode))
            elif raw_log not in hidden:
                raw_log.push(event)

    # What stages ask of their scope

    def inject(self, sender: Stage, event: ProtocolEvent) -> None:
        # An event that outlives its subgraph goes by the way of the transformer's own scope.
        scope = self.tree.scopes.get(tuple(event["params"]["namespace"]), self)
        key = sender, event["method"]
        if (later := scope._routes.get(key)) is None:
            route = scope._route(event["method"])
            later = scope._routes[key] = tuple(s for s in route if s.rank() > sender.rank())
        scope._dispatch(event, later, [], sender=sender)

    def log_push(self, method: str, data: Any) -> None:
        """Log a push to a named channel. No transformer sees it."""
        if self._logs:
            self._log(self.event(method, data), ())

    def subgraph(self, namespace: Namespace, kept_by: StreamChannel[Any] | None) -> Scope:
        child = self.tree.scopes[namespace]
        if kept_by is not None:
            child._kept_by += (kept_by,)
        return child

    # Its start and its end

    def announce(self) -> None:
        self._announced = True
        for stage in self.stages if self.factories else ():
            stage.prepare_context()
        stages = self._route("lifecycle")
        if self._filtered:
            # Filters get a copy: nothing that they do to it can break the bookkeeping.
            self._dispatch(self._lifecycle("started"), _of_tier(stages, FRONT), [], log=False)
            stages = tuple(stage for stage in stages if stage.tier != FRONT)
        self._dispatch(self._lifecycle("started"), stages, [])

    def _ending_steps(self, reported: Outcome) -> Iterator[bool]:
        """Each `yield` waits for the work that the step before it set off."""
        if not self._announced:
            self.announce()
            yield True
        outcome = self._settle(reported)
        text: str | None = None
        if outcome.status == "failed" and outcome.error is not None:
            text = ErrorText.of(outcome.error)
        told = outcome.status
        hidden: list[RawLog] = []
        stages = self._route("lifecycle")
        if self.factories:
            own = tuple(stage for stage in stages if stage.scope is self)
            for tier in (FRONT, USER):
                event = self._lifecycle(told, text)
                hidden = []
                self._dispatch(event, _of_tier(own, tier), hidden, log=False, sender=self)
                yield True
                if tier == FRONT and text is not None:
                    text = self._filtered_text(event)
                for stage in _of_tier(self.stages, tier):
                    stage.end(self._settle(reported))
                    yield True
            outcome = self._settle(reported)
            if outcome.status != told:
                # The filters have ended, so the text of a late error is not for events.
                text = type(outcome.error).__name__ if outcome.status == "failed" else None
            stages = tuple(s for s in stages if s.tier == BUILTIN or s.scope is not self)
        self.status, self.error_text = outcome.status, text
        self.control.ended |= self.parent is None
        self._dispatch(self._lifecycle(outcome.status, text), stages, hidden, sender=self)
        yield True
        self._finish(outcome)

    def _settle(self, reported: Outcome) -> Outcome:
        if self.parent is None and (failure := self.control.failure) is not None:
            return Outcome("failed", error=failure)
        # A subgraph that has finished stays finished, unless its transformers may have lost work.
        work = self.work
        stopped = self.stop_reason is not None and (self.parent is None or bool(self.factories))
        if reported.error is None and work.cancelled is not None and (work.cut or stopped):
            return Outcome("cancelled", error=work.cancelled)
        return reported

    def _filtered_text(self, event: ProtocolEvent) -> str:
        """The error text is the one thing in a lifecycle event that a filter may rewrite."""
        data = event["params"].get("data")
        rewritten = data.get("error") if isinstance(data, dict) else None
        intact = not any(stage.broken for stage in _of_tier(self.stages, FRONT))
        return rewritten if intact and isinstance(rewritten, str) else "The error text is withheld."

    def _finish(self, outcome: Outcome) -> None:
        # Behind a filter, the output is the last snapshot that got through, if there were any.
        if not (self._filtered and self._snapshotted):
            self._state = outcome.output
        for channel in self._kept_by:
            channel.count(self._state)
        for stage in self.stages:
            if stage.tier == BUILTIN:
                stage.end(outcome)
            stage.release()
        self.stages, self._logs, self._routes, self._kept_by = [], [], {}, ()
        self._end_channels(outcome.error)
        if self.tree.scopes.get(self.namespace) is self:
            del self.tree.scopes[self.namespace]
        parent, self.parent = self.parent, None
        if parent is not None:
            del parent.children[self]
            parent.work.done()
        else:
            self.flow.budget.end()
            self.control.on_stop.clear()

    def _end_channels(self, error: BaseException | None) -> None:
        setbacks, channels = self.control.setbacks, list(self.channels)
        if error is None or self.parent is None:
            setbacks.clear(self.namespace)
            for channel in channels:
                channel._end(error)
        else:
            cut = [channel for channel in channels if channel._conclude(error)]
            setbacks.add(place_of(self.namespace), cut + setbacks.take(self.namespace))

    def _lifecycle(self, status: Status, error: str | None = None) -> ProtocolEvent:
        data: LifecyclePayload = {"event": status, "namespace": [*self.namespace]}
        if self.info.graph_name is not None:
            data["graph_name"] = self.info.graph_name
        if self.info.agent_name is not None:
            data["agent_name"] = self.info.agent_name
        if self.info.cause is not None:
            data["cause"] = self.info.cause.copy()
        if error is not None:
            data["error"] = error
        return self.event("lifecycle", data)


def _of_tier(stages: Iterable[Stage], tier: int) -> tuple[Stage, ...]:
    return tuple(stage for stage in stages if stage.tier == tier)
