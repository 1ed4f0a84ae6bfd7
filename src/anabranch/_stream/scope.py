"""The mini-mux of one graph: the run itself, or a subgraph. It is that graph's `Sink`.

An event passes the stages of its route, then enters the raw logs of its scope and above.
The route is worked out once per method, so an event never scans the open subgraphs.
"""

from collections.abc import Awaitable, Coroutine, Iterable
from time import time_ns
from typing import TYPE_CHECKING, Any

from anabranch._protocol.errors import RunAborted
from anabranch._protocol.events import ProtocolEvent, Status
from anabranch._protocol.sink import Outcome, ScopeInfo
from anabranch._stream.channel import StreamChannel, current_owner
from anabranch._stream.ending import announce_start, ending_steps
from anabranch._stream.lane import Delivery
from anabranch._stream.log import RawLog
from anabranch._stream.registration import register_all, register_late
from anabranch._stream.results import Results
from anabranch._stream.routing import find_route
from anabranch._stream.stage import Stage, Tier
from anabranch._stream.transformer import TransformerFactory
from anabranch._stream.work import Work

if TYPE_CHECKING:
    from anabranch._stream.mux import Mux


class Scope:
    def __init__(self, mux: Mux, parent: Scope | None, info: ScopeInfo) -> None:
        self.mux = mux
        self.flow = mux.flow
        self.info = info
        self.namespace = info.namespace
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: dict[Scope, None] = {}
        self.required_modes: frozenset[str] = parent.required_modes if parent else mux.plan.modes
        self.modes = self.required_modes
        inherited = parent.factories if parent else ()
        self.factories: tuple[TransformerFactory, ...] = inherited + tuple(
            f for f in info.transformers if f not in inherited
        )
        self.stages: list[Stage] = []
        self.channels: dict[StreamChannel[Any], None] = {}
        self.extensions: dict[str, Any] = {}
        self.not_native: tuple[str, ...] = ()
        """The keys of the projections that are no attributes of the run."""
        self.work = Work()
        self.work.cancelled = parent.work.cancelled if parent else None
        self.results = Results(info)
        self.raw_log = RawLog(self.flow.limits)
        self.logs: list[RawLog] = parent.logs.copy() if parent else []
        self.status: Status = "started"
        self.error_text: str | None = None
        self.announced = self.closed = False
        self._routes: dict[str | tuple[Stage, str], tuple[Stage, ...]] = {}
        mux.scopes[self.namespace] = self

    @property
    def stop_reason(self) -> BaseException | None:
        return self.flow.stop_reason

    @property
    def credit(self) -> int:
        return self.flow.credit

    def emit(self, method: str, data: Any, interrupts: tuple[Any, ...] | None = None) -> bool:
        if self.closed:
            raise RunAborted(f"A {method} event came after its graph had ended.")
        stages = self._routes.get(method) or self.route(method)
        if self.factories or interrupts is not None or self.mux.lane is not None:
            event = self.event(method, data)
            if interrupts is not None:
                event["params"]["interrupts"] = interrupts
                self.results.snapshotted = True
            self.dispatch(event, stages, [])
        else:
            # Only built-ins will see it: they need no time, edit nothing and hide nothing.
            bare: Any = {"method": method, "params": {"namespace": self.namespace, "data": data}}
            for stage in stages:
                try:
                    stage.receiver.process(bare)
                except BaseException as error:
                    stage.broke(error)
            if self.logs:
                self.log_data(method, data)
        flow = self.flow
        flow.credit -= 1
        return flow.credit <= 0

    def ready(self) -> Awaitable[None]:
        return self.flow.ready()

    def spawn(self, chore: Coroutine[Any, Any, None]) -> None:
        self.flow.group.create_task(chore)

    def open(self, info: ScopeInfo) -> Scope:
        if self.closed:
            raise RunAborted("A subgraph started after its parent had ended.")
        child = Scope(self.mux, self, info)
        self.children[child] = None
        self.work.pending += 1
        try:
            register_all(child)
        except BaseException as error:
            self.mux.fail(error)
            child.close(Outcome("failed", error=error))
            raise
        announce_start(child)
        return child

    def close(self, outcome: Outcome) -> None:
        self.closed = True
        if outcome.error is not None:
            self.cancel_work(outcome.error)
        self.work.run_when_idle(ending_steps(self, outcome))

    def cancel_work(self, reason: BaseException) -> None:
        self.work.cancel(reason)
        for child in self.children:
            child.cancel_work(reason)

    def event(self, method: str, data: Any) -> ProtocolEvent:
        return {
            "type": "event",
            "method": method,
            "params": {
                "namespace": [*self.namespace],
                "timestamp": self.mux.source_time or time_ns() // 1_000_000,
                "data": data,
            },
        }

    def route(self, method: str) -> tuple[Stage, ...]:
        if (route := self._routes.get(method)) is not None:
            return route
        with self.mux.building:
            route = self._routes[method] = find_route(self, method)
        return route

    def forget_routes(self, methods: Iterable[str] | None = None) -> None:
        if methods is None:
            self._routes.clear()
        for method in methods or ():
            self._routes.pop(method, None)

    def projection(self, key: str) -> Any:
        """Raises KeyError if no transformer has it."""
        if key not in self.extensions:
            with self.mux.building:
                if key not in self.extensions:
                    register_late(self, self.mux.plan.builtins.by_key[key])
        return self.extensions[key]

    def projections(self) -> dict[str, Any]:
        """All of them, the built-ins' first and in their own order."""
        builtins = {key: self.projection(key) for key in self.mux.plan.builtins.by_key}
        return builtins | self.extensions

    def dispatch(
        self,
        event: ProtocolEvent,
        stages: tuple[Stage, ...],
        hidden: list[RawLog],
        log: bool = True,
        sender: Stage | Scope | None = None,
    ) -> None:
        """Pass an event through `stages`. `hidden` gathers the logs that must leave it out."""
        if (lane := self.mux.lane) is not None:
            lane.submit(Delivery(self, event, stages, hidden, log), sender)
            return
        for stage in stages:
            try:
                verdict = stage.receiver.process(event)
            except BaseException as error:
                verdict = stage.broke(error)
            if verdict is False:
                if stage.tier == Tier.FRONT:
                    return
                hidden.append(stage.scope.raw_log)
        if log and self.logs:
            self.log(event, hidden)

    def inject(self, sender: Stage, event: ProtocolEvent) -> None:
        # An event that outlives its subgraph goes by the way of the transformer's own scope.
        scope = self.mux.scopes.get(tuple(event["params"]["namespace"]), self)
        key = sender, event["method"]
        if (later := scope._routes.get(key)) is None:
            route = scope.route(event["method"])
            later = scope._routes[key] = tuple(s for s in route if s.rank > sender.rank)
        # The channels that built-ins make on the way are not the sender's.
        token = current_owner.set(None)
        try:
            scope.dispatch(event, later, [], sender=sender)
        finally:
            current_owner.reset(token)

    def log(self, event: ProtocolEvent, hidden: Iterable[RawLog]) -> None:
        mux = self.mux
        event["seq"] = mux.seq = mux.seq + 1
        for raw_log in self.logs:
            if not raw_log.wanted:
                self._drop_unwanted_logs()
            elif raw_log not in hidden:
                raw_log.push(event)

    def _drop_unwanted_logs(self) -> None:
        self.logs = [raw_log for raw_log in self.logs if raw_log.wanted]
        if not self.logs:
            self.modes = frozenset(mode for mode in self.modes if self.route(mode))

    def log_data(self, method: str, data: Any) -> None:
        """Log what no user's transformer has seen, and so has no envelope."""
        if not self.logs:
            return
        mux = self.mux
        seq = mux.seq = mux.seq + 1
        when = mux.source_time or time_ns() // 1_000_000
        for raw_log in self.logs:
            if not raw_log.add(method, data, self.namespace, when, seq):
                self._drop_unwanted_logs()
